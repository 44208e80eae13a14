"""apex-replay demo: its arithmetic, a whole run, and the ways in which a run ends early."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import click
import numpy as np
import psutil
import pytest

from apex_replay_cli.demo import network, run, settings
from support import eventually, run_command, running

# Its table never reaches min_size, so it cannot succeed before a test has ended it.
ENDLESS_DEMO = [
    sys.executable,
    "-c",
    "from apex_replay_cli.demo import settings; settings.MIN_SIZE = settings.CAPACITY; "
    "import apex_replay_cli.__main__",
    "demo",
]


def random_params(rng, actions=3):
    params = network.initial_params(rng, hidden=6, actions=actions)
    return {name: array.astype(np.float64) for name, array in params.items()}


def constant_params(value, advantages):
    params = random_params(np.random.default_rng(0), len(advantages))
    return params | {"w3": params["w3"] * 0, "b3": np.array([value, *advantages], float)}


def test_the_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    params, rows, nudge = random_params(rng), 16, 1e-6
    obs, action = rng.normal(size=(rows, 4)), rng.integers(3, size=rows)
    targets, weight = rng.normal(size=rows), rng.uniform(0.1, 1, rows)

    def errors(params):
        return targets - network.q_values(params, obs)[np.arange(rows), action]

    def loss(name, index, change):
        array = params[name].copy()
        array[index] += change
        return np.mean(weight * errors(params | {name: array}) ** 2 / 2)

    td_errors, gradient = network.td_errors_and_gradient(params, obs, action, targets, weight)
    np.testing.assert_allclose(td_errors, errors(params))
    for name, array in params.items():
        slopes = [
            (loss(name, index, nudge) - loss(name, index, -nudge)) / (2 * nudge)
            for index in np.ndindex(array.shape)
        ]
        assert np.any(slopes), name
        np.testing.assert_allclose(
            gradient[name].ravel(), slopes, rtol=1e-5, atol=1e-6, err_msg=name
        )


def test_the_online_network_chooses_the_action_and_the_target_network_values_it():
    online = constant_params(0, [-1, 1])  # chooses action 1
    target = constant_params(10, [5, 1])  # Q = [12, 8]
    reward, discount = np.array([1.0, 3.0]), np.array([0.5, 0.0])
    targets = network.double_q_targets(online, target, reward, discount, np.ones((2, 4)))
    assert targets.tolist() == [1 + 0.5 * 8, 3]


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_it_learns_cartpole_whatever_service_the_environment_describes():
    environment = os.environ | {"APEX_REPLAY_CONFIG": "absent.toml"}
    done = run_command("demo", "--seed", 1, "--time-limit", 340, timeout_s=380, env=environment)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    final = re.search(r"Final greedy mean return: ([\d.]+) over 100 fresh episodes", done.stdout)
    assert 195 <= float(final[1]) <= 500
    assert re.search(r"items +[1-9][\d,]* +updates +[1-9]", done.stdout)
    assert "\x1b" not in done.stdout


def test_the_final_episodes_decide_whatever_the_checks_found(monkeypatch, capsys):
    monkeypatch.setattr(run, "_train", lambda *_: constant_params(0, [1, 0]))  # always left
    with pytest.raises(click.ClickException, match="misses the goal of 195"):
        run.run(seed=0, time_limit_s=1)
    assert re.search(r"mean return: 9\.\d\d over 100", capsys.readouterr().out)


@pytest.mark.slow
def test_it_gives_up_at_the_time_limit():
    with running([*ENDLESS_DEMO, "--time-limit", 1]) as demo:
        output, errors = demo.communicate(timeout=60)
    assert demo.returncode == 1
    assert "Error: gave up after 1 s and 0 updates" in errors
    assert "Reached" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "status", "text"), [("demo", 1, 'pip install ".[demo]"'), ("--help", 0, "demo")]
)
def test_without_gymnasium(argument, status, text):
    code = "import sys; sys.modules['gymnasium'] = None; import apex_replay_cli.__main__"
    done = subprocess.run([sys.executable, "-c", code, argument], capture_output=True, text=True)
    assert done.returncode == status
    assert text in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def demo_under_way():
    """The demo and its children, which must all have ended soon after the block."""
    with running(ENDLESS_DEMO, start_new_session=True) as demo:
        # The first line of progress follows the start of the last child.
        assert any("items" in line for line in demo.stdout)
        children = psutil.Process(demo.pid).children(recursive=True)
        assert len(children) == settings.SHARDS + settings.ACTORS + 1
        assert any(re.search(r"items +[1-9]", line) for line in demo.stdout)
        try:
            yield demo, children
            eventually(lambda: not any(map(is_alive, children)))
        finally:
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_leaves_no_process_and_no_traceback(number, status):
    with demo_under_way() as (demo, _):
        os.killpg(demo.pid, number)  # to the group, as a terminal sends Ctrl-C
        errors = demo.communicate(timeout=20)[1]
        assert demo.returncode == status
        assert "Traceback" not in errors


@pytest.mark.slow
def test_a_dead_actor_is_reported():
    with demo_under_way() as (demo, children):
        next(child for child in children if '"index": 2' in child.cmdline()[-1]).kill()
        errors = demo.communicate(timeout=20)[1]
        assert demo.returncode == 1
        assert "actor 2 died (signal 9)" in errors
