"""The manual's pages on the frameworks."""

import re
import sys
from pathlib import Path

import gymnasium as gym
import minari
import pytest
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import SAC

from pages import RELEASED, code, script_of
from support import ROOT, running

pytestmark = pytest.mark.slow


def printed_by(script):
    with running([sys.executable, "-c", script]) as process:
        output, log = process.communicate(timeout=150)
    assert process.returncode == 0, log
    return [line for line in output.splitlines() if "[torchrl]" not in line]


def printed_here(script, capsys):
    """Saves a new process's seconds of imports, where another test starts one with the same."""
    capsys.readouterr()
    exec(script, {})
    return capsys.readouterr().out.splitlines()


def test_stable_baselines3(serve):
    address = serve(sampler="uniform", capacity="1M").address
    assert printed_by(script_of("docs/sb3.md", address)) == ["500", "500"]


def test_the_pages_of_the_release(serve, capsys):
    address = serve(sampler="uniform", capacity="1M").address
    assert printed_here(script_of(RELEASED / "sb3.md", address), capsys) == ["500", "500"]
    *_, shape, size = printed_here(script_of(RELEASED / "torchrl.md"), capsys)
    assert (shape, size) == ("torch.Size([16, 4, 4])", "500")
    assert printed_here(script_of(RELEASED / "pettingzoo.md"), capsys)[-1] == "{0, 1, 2, 3}"


def test_the_lines_for_the_rl_zoo():
    """The Zoo evaluates these two values, with none of our names in scope."""
    lines = re.findall(r'(replay_\w+): "(.*)"', code((ROOT / "docs/sb3.md").read_text(), "yaml"))
    own = {name: eval(expression, {}) for name, expression in lines}
    model = SAC("MlpPolicy", "Pendulum-v1", **own).learn(9)
    assert model.replay_buffer.client.info().size == 9


def test_the_lines_in_the_readme(capsys):
    changed = code((ROOT / "README.md").read_text(), "diff").splitlines()
    script = "from stable_baselines3 import SAC\nenv = 'Pendulum-v1'\n"
    script += "".join(f"{line[1:]}\n" for line in changed if not line.startswith("-"))
    script += "print(model.learn(9).replay_buffer.client.info().size)"
    assert printed_here(script, capsys) == ["9"]


def test_torchrl():
    assert printed_by(script_of("docs/torchrl.md")) == ["torch.Size([16, 4, 4])", "500"]


@pytest.mark.filterwarnings("ignore:.*is set to None")
def test_minari(monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    env, flags = gym.make("CartPole-v1"), [False] * 5
    obs = [env.reset(seed=0)[0], *(env.step(1)[0] for _ in flags)]
    episode = EpisodeBuffer(None, 0, None, obs, [1] * 5, [1.0] * 5, flags, flags)
    minari.create_dataset_from_buffers("cartpole/random-v0", [episode], env)
    script = script_of("docs/minari.md") + "print(steps, batch.obs.shape, batch.obs.dtype)\n"
    script += "print(model.replay_buffer.size())"
    assert printed_here(script, capsys) == ["5 (512, 4) float32", "5"]
    released = script_of(RELEASED / "minari.md") + "print(steps, batch.obs.shape)"
    assert printed_here(released, capsys) == ["5 (512, 4)"]


def test_pettingzoo():
    assert printed_by(script_of("docs/pettingzoo.md"))[-1] == "{0, 1, 2, 3}"
