"""mypy, run on a user's code against an installation."""

import re
import sys

from building import attempt

PRELUDE = """
from typing import assert_type
import gymnasium as gym
import numpy as np
from numpy.typing import NDArray
import apex_replay as ar
from apex_replay_server import Local, Server
from apex_replay_server.ray import RayServer
env, learner = gym.make("CartPole-v1"), ar.Learner("host")
"""
MISTAKES = [
    "Server(capcity=5)",
    "Server(sampler='rnak')",
    "Local(shards=2)",
    "RayServer(shrads=2)",
    "ar.Learner('host', normalize='memroy')",
    "ar.Learner('host', bacth_size=4)",
    "ar.Client('host').sample(1, normalize='memroy')",
    "ar.Actor('host', autoreset='samestep')",
    "ar.Actor.for_env('host', env, n_stpe=3)",
    "ar.Actor.for_env('host', env, autoreset='samestep')",
    "ar.SequenceActor.for_env('host', env, n_step=3)",
    "learner.smaple()",
    "learner.sample().weight.detach()",
    "from apex_replay_server import Sever",
]
RIGHT = [
    "ar.Learner(Local(capacity='1M', seed=0))",
    "Server(capacity='2M', min_size=1e3, alpha=1, tables={'a': {'sampler': 'rank'}})",
    "ar.Actor('host', num_envs=2, autoreset=gym.vector.AutoresetMode.SAME_STEP)",
    "assert_type(ar.Actor.for_env('host', env, n_step=3), ar.Actor)",
    "assert_type(learner.sample().weight, NDArray[np.float32])",
    "assert_type(next(iter(learner)), ar.Batch)",
    "learner.sample().to('cpu').weight.detach()",
]


def type_errors(installation, folder, sources):
    """What `mypy --strict` says of these sources, by their names: a list of (name, line, text)."""
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    python = ["--python-executable", installation.bin / "python"]
    done = attempt(
        sys.executable, "-m", "mypy", "--strict", *python, *(f"{n}.py" for n in sources), cwd=folder
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    found = re.findall(r"^(\w+)\.py:(\d+): error: (.*)", done.stdout, re.MULTILINE)
    return [(name, int(line), text) for name, line, text in found]


def assert_just_the_mistakes_are_errors(installation, folder):
    source = PRELUDE + "\n".join(MISTAKES + RIGHT)
    errors = type_errors(installation, folder, {"use": source})
    assert {source.splitlines()[line - 1] for _, line, _ in errors} == set(MISTAKES), errors
