"""What several test files need."""

import contextlib
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording.recorder import Recorder
from apex_replay._scan import Scan
from apex_replay_proto.v1 import replay_pb2 as pb

ROOT = Path(__file__).parents[2]
METHODS = list(pb.DESCRIPTOR.services_by_name["Replay"].methods)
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
    elif expected is None:
        assert got is None, path
    elif isinstance(expected, ar.Ragged):
        assert_same((got.lengths, got.values), (expected.lengths, expected.values), path)
    elif getattr(got, "dtype", None) == np.dtype(object):
        # By repr, since True == 1 and NaN != NaN.
        wanted = expected.tolist() if isinstance(expected, np.ndarray) else list(expected)
        assert repr(got.tolist()) == repr(wanted), path
    else:
        expected = np.asarray(expected)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), path
        if got.tobytes() != expected.tobytes():
            np.testing.assert_array_equal(got, expected, path)
            pytest.fail(f"{path} is equal, but not in its bytes")


def key_order(nest):
    """Equal for two nests whose dicts have their keys in the same order."""
    if isinstance(nest, dict):
        return [(name, key_order(child)) for name, child in nest.items()]
    return tuple(map(key_order, nest)) if isinstance(nest, tuple) else None


def map_nest(function, *nests):
    first = nests[0]
    if isinstance(first, dict):
        return {name: map_nest(function, *(nest[name] for nest in nests)) for name in first}
    if isinstance(first, tuple):
        return tuple(map_nest(function, *parts) for parts in zip(*nests, strict=True))
    return function(*nests)


class Contents(NamedTuple):
    keys: np.ndarray
    priorities: np.ndarray
    data: dict
    episodes: np.ndarray


def contents(address, **keywords):
    """Everything in a table, shard after shard and oldest first: keys, priorities and data."""
    with ar.Client(address, timeout=20, **keywords) as client:
        found = sorted(Scan(client._backend).pages(1 << 20, 0), key=lambda each: each[0])
    no_episodes = np.empty((0, 2), np.int64)
    pages = [
        (p.keys, p.priorities, p.columns.data(), no_episodes if p.episodes is None else p.episodes)
        for _, p, _ in found
    ]
    return Contents(*map_nest(joined, *pages))


def joined(*arrays):
    if isinstance(arrays[0], ar.Ragged):
        return ar.Ragged(
            [row for each in arrays for row in each],
            arrays[0].values.dtype,
            arrays[0].values.shape[1:],
        )
    return None if arrays[0] is None else np.concatenate(arrays)


def rows(nest, index):
    return map_nest(lambda array: array[index], nest)


def stacked(items):
    return map_nest(lambda *values: np.stack([np.asarray(value) for value in values]), *items)


def native(kernels):
    """The C kernels of a package of kernels."""
    try:
        return importlib.import_module(f"{kernels.__name__}._native")
    except ImportError:
        return missing("the C kernels, which a C compiler builds")


def emptied(server):
    with ar.Client(server.address) as client:
        client.clear()
    return server.address


def sealing_every(steps):
    """Makes actors seal their steps into blocks this often, so that block edges fall everywhere."""

    def hold_at_most(recorder, _):
        recorder.seal_at = min(recorder._room, steps)

    return mock.patch.object(Recorder, "hold_at_most", hold_at_most)


def no_timed_sealing():
    """Keeps the writer's thread from sealing steps, which it may otherwise do between any two."""
    return mock.patch.object(Recorder, "is_due", mock.Mock(return_value=False))


def shard_of(keys):
    return keys % 256 - 1


def assert_distribution(counts, probabilities):
    """A chi-square test that a right sampler fails once in a million runs."""
    from scipy import stats  # slow to import, and spawned environments import this module

    counts, probabilities = np.asarray(counts), np.asarray(probabilities)
    assert not counts[probabilities == 0].any()
    wanted = probabilities[probabilities > 0] * counts.sum()
    assert wanted.min() >= 5, "too few draws for this test"
    assert stats.chisquare(counts[probabilities > 0], wanted).pvalue > 1e-6


def unchanging(info):
    """The parts of a TableInfo that a refused call must leave alone."""
    return info.size, info.size_bytes, info.inserted, info.trimmed, info.mass, info.stale_updates


def shard_pids(server):
    return [shard.pid for shard in server._shards]


def add_counting(actor, steps, start=0, episode=10**9, **each):
    """Adds steps whose observations count up. Keywords are functions of the step's number."""
    for t in range(start, start + steps):
        options = {name: value(t) for name, value in each.items()}
        actor.add(t, t % 2, 1.0, t + 1, t % episode == episode - 1, **options)


def kill_shard(server, index=0):
    """Returns once another process has taken its place."""
    pid = shard_pids(server)[index]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: shard_pids(server)[index] != pid)


@contextlib.contextmanager
def on_a_small_disk(folder, *options):
    """A service whose data directory is a file system of 8 MB, which only it can see."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        missing("unshare, and leave to make a mount namespace")
    script = 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@" --data-dir "$0"'
    with running([*unshare, "sh", "-c", script, folder, *COMMAND, "serve", *options]) as process:
        yield process.stdout.readline().split()[-1], process
