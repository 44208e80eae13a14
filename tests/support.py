"""What several test files need."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "apex_replay_cli"]


def missing(what):
    """Skips for want of a program, except in CI, which must have everything."""
    if os.environ.get("CI"):
        pytest.fail(f"CI lacks {what}")
    pytest.skip(f"NOT TESTED: this needs {what}")


def eventually(condition, timeout_s=20):
    """The first true value of `condition()`, for what happens in another process."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_command(*arguments, timeout_s=120, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout_s,
        **options,
    )


@contextlib.contextmanager
def running(command, **options):
    """A process with its output piped, which is killed at the end if it still runs."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*map(str, command)], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_same(got, expected, path="data"):
    """Nests are alike in containers, dtypes, shapes and bytes."""
    if isinstance(expected, dict):
        assert isinstance(got, dict), path
        assert got.keys() == expected.keys(), path
        for name in expected:
            assert_same(got[name], expected[name], f"{path}.{name}")
    elif isinstance(expected, tuple):
        assert isinstance(got, tuple), path
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    else:
        expected = np.asarray(expected)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), path
        if got.tobytes() != expected.tobytes():
            np.testing.assert_array_equal(got, expected, path)
            pytest.fail(f"{path} is equal, but not in its bytes")


def map_nest(function, *nests):
    first = nests[0]
    if isinstance(first, dict):
        return {name: map_nest(function, *(nest[name] for nest in nests)) for name in first}
    if isinstance(first, tuple):
        return tuple(map_nest(function, *parts) for parts in zip(*nests, strict=True))
    return function(*nests)
