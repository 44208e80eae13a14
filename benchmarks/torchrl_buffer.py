"""The CPU time of the TorchRL buffer's calls, in microseconds: torchrl_buffer.py [--service].

Run it in the environment that `make test-adapters` sets up. PyTorch gets one thread. With
--service the table is in a Server, and only the client's time is counted.
"""

import contextlib
import functools
import sys
import time

import numpy as np
import torch
from tensordict import TensorDict

from apex_replay_adapters.torchrl import ReplayBuffer
from apex_replay_server import Server

BATCH, ROLLOUT, TURNS, CALLS = 256, 200, 9, 30


def rollout(trajectory):
    """With the keys that a collector gives for HalfCheetah."""

    def observed():
        flags = ("done", "terminated", "truncated")
        entries = {name: torch.zeros(ROLLOUT, 1, dtype=torch.bool) for name in flags}
        return entries | {"observation": torch.randn(ROLLOUT, 17)}

    steps = observed() | {"action": torch.randn(ROLLOUT, 6)}
    steps["next"] = observed() | {"reward": torch.randn(ROLLOUT, 1)}
    steps["collector"] = {"traj_ids": torch.full((ROLLOUT,), trajectory)}
    return TensorDict(steps, [ROLLOUT])


def cpu_us(call):
    """The median over some turns."""
    times = []
    for _ in range(TURNS):
        started = time.process_time()
        for _ in range(CALLS):
            call()
        times.append((time.process_time() - started) / CALLS * 1e6)
    return np.median(times)


def measure(address, slice_len):
    with ReplayBuffer(address, batch_size=BATCH, slice_len=slice_len) as buffer:
        buffer.empty()
        for trajectory in range(100):
            buffer.extend(steps := rollout(trajectory))
        sample = buffer.sample().set("td_error", torch.rand(BATCH, 1))
        calls = {
            f"extend({ROLLOUT})": functools.partial(buffer.extend, steps),
            "add": functools.partial(buffer.add, steps[0]),
            f"sample({BATCH})": buffer.sample,
            "update": functools.partial(buffer.update_tensordict_priority, sample),
        }
        found = ", ".join(f"{name} {cpu_us(call):,.0f}" for name, call in calls.items())
        print(f"slice_len={slice_len}: {found}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with Server(port=0) if "--service" in sys.argv else contextlib.nullcontext() as server:
        for length in (None, 8):
            measure(server and server.address, length)
