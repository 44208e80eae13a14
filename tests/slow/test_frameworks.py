"""PyTorch and JAX are no dependencies, so they and their examples get their own environment."""

import re
from pathlib import Path

import numpy as np
import psutil
import pytest

import apex_replay as ar
from building import copy_sources, users_environment
from installation import CONSTRAINTS, Installation
from pages import ADAPTER_PAGES, PAGES, RELEASED, code, script_of
from support import ROOT, contents, running
from type_checking import assert_just_the_mistakes_are_errors, type_errors

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RECIPES = (ROOT / "docs/recipes.md").read_text()
DQN, TD3 = ROOT / "examples/apex_dqn.py", ROOT / "examples/jax_td3.py"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    sources = copy_sources(folder / "sources")
    frameworks = ("torch", "jax==0.10.2", "optax==0.2.9", "tensordict")
    simulators = ("gymnasium[mujoco]", "mujoco==4.2.0", "mujoco-mjx==4.2.0", "brax==0.14.2")
    return Installation(folder, "-c", CONSTRAINTS, f"{sources}[atari]", *frameworks, *simulators)


def column(output, name):
    return [float(value) for value in re.findall(rf"\b{name} (\S+)", output)]


def test_tensors_of_the_real_frameworks(installed):
    assert installed.python(Path(__file__).with_name("framework_job.py")) == "all checks passed"


def test_the_manuals_changes_to_a_cleanrl_script(installed):
    job = Path(__file__).with_name("cleanrl_job.py")
    added = re.findall(r"^\+(.+)", code((ROOT / "docs/agents.md").read_text(), "diff"), re.M)
    assert len(added) > 5
    assert set(added) <= {line.strip() for line in job.read_text().splitlines()}
    assert installed.python(job) == "all checks passed"


def test_actors_take_mujoco_brax_and_mjx(installed):
    job = Path(__file__).with_name("simulator_job.py")
    assert installed.python(job, script_of("docs/simulators.md")).endswith("all checks passed")


def test_the_manuals_code_passes_strict_mypy_and_mistakes_do_not(installed, tmp_path):
    assert_just_the_mistakes_are_errors(installed, tmp_path)
    scripts = {page.stem.lower() + "_page": script_of(page) for page in PAGES if script_of(page)}
    # Each recipe stands alone, and the page on clusters needs Ray, which is checked apart.
    del scripts["cluster_page"], scripts["recipes_page"]
    del scripts["simulators_page"]  # Brax has no types
    for page in ADAPTER_PAGES:  # whose frameworks are not here
        del scripts[f"{Path(page).stem}_page"]
    preamble, *recipes = (code(part, "python") for part in RECIPES.split("\n## "))
    scripts |= {f"recipe_{number}": preamble + recipe for number, recipe in enumerate(recipes)}
    assert "DataLoader(learner" in scripts["agents_page"]
    assert type_errors(installed, tmp_path, scripts) == []


def test_a_learner_feeds_a_data_loader(installed, serve, sharded_client, sharded_address):
    queue = serve(sampler="fifo", capacity=64).address
    ar.Client(queue).insert({"id": np.arange(64)})
    sharded_client.insert({"id": np.arange(64)}, 1)
    job = Path(__file__).with_name("loader_job.py")
    assert installed.python(job, sharded_address, queue) == "all checks passed"
    assert sharded_client.info().max_priority == 1.25


# While the release's page has the same code, one run stands for both.
@pytest.mark.parametrize(
    "page", {script_of(page): page for page in (RELEASED / "agents.md", "docs/agents.md")}.values()
)
def test_the_agent_of_the_manual_learns(installed, serve, page):
    address = serve(shards=2, min_size="1k").address
    installed.python("-c", script_of(page, address))
    with ar.Client(address) as client:
        assert client.fetch_params().data["0.weight"].shape == (64, 4)
    # Each end is in 3 windows. Random play ends every 22 steps.
    data = contents(address).data
    assert len(data["reward"]) / ((data["terminated"] | data["truncated"]).sum() / 3) > 50


def actors_of(learner):
    children = psutil.Process(learner.pid).children()
    return [child for child in children if "--multiprocessing-fork" in child.cmdline()]


def test_dqn_learns_acrobot_across_a_kill(installed, tmp_path):
    command = [installed.bin / "python", DQN, "--run-dir", tmp_path]
    with running(
        [*command, "--updates", 3000, "--capacity", "1M"], env=users_environment()
    ) as first:
        before = "".join(first.stdout.readline() for _ in range(6))
        assert column(before, "updates") == [*range(250, 1501, 250)], first.stderr.read()
        assert len(actors_of(first)) == 2
        first.kill()
        first.communicate(timeout=30)  # its actors and its shard hold these pipes until they end

    after = installed.python(*command[1:])  # with the first run's options
    assert column(after, "updates") == [*range(1750, 3001, 250)]
    assert column(after, "steps")[0] > column(before, "steps")[-1]
    assert max(column(after, "return")) > -150
    with np.load(tmp_path / "model.npz") as saved:
        assert saved["updates"] == saved["adam/0/step"] == 3000


def test_dqn_stops_when_an_actor_dies(installed):
    with running([installed.bin / "python", DQN], env=users_environment()) as learner:
        assert learner.stdout.readline().startswith("updates 250")
        actors_of(learner)[0].kill()
        assert "an actor has died" in learner.communicate(timeout=90)[1]
    assert learner.returncode == 1


def test_dqn_runs_on_atari(installed, serve):
    address = serve(min_size=500, samples_per_insert=1).address
    small = ["--updates", 10, "--batch-size", 32, "--envs", 2, "--evaluation-episodes", 1]
    output = installed.python(DQN, "--env", "ALE/Pong-v5", "--address", address, *small)
    assert column(output, "updates") == [10]
    assert -21 <= column(output, "return")[0] < 0
    with ar.Client(address) as client:
        batch, info = client.sample(32), client.info()
    assert (batch.obs.shape, batch.obs.dtype) == ((32, 4, 84, 84), np.uint8)
    assert np.ptp(batch.priority) > 0
    assert info.size_bytes / info.size < 1000


def test_td3_learns_pendulum(installed):
    returns = column(installed.python(TD3), "return")
    assert returns[0] < -600
    assert max(returns[-3:]) > -250
