"""The way from a draw to a CUDA GPU, against a bare copy of the same bytes from pinned memory.

    python benchmarks/to_device.py [WORKLOAD ...]

It needs PyTorch. Each figure is the microseconds for a batch of 512: the median of several rounds,
in which the ways take turns, and in brackets the least and the most.

    move    Only the move, of batches that were drawn before, with a wait for the GPU after each.
    loop    Draw, move, and update with TD errors that are on the GPU.
    train   The same with 2 ms of work on the GPU, during which the next batch is drawn and moved.
"""

import itertools
import statistics
import sys
import time

import torch

import apex_replay as ar
from apex_replay_cli.loadtest.workloads import WORKLOADS, record
from apex_replay_server import Local, Server
from common import play

ROUNDS, ROUND_S, TRAIN_S, ITEMS = 5, 0.15, 0.002, 30_000
WAYS = {
    "to": lambda batch: batch.to("cuda"),
    "to, non_blocking": lambda batch: batch.to("cuda", non_blocking=True),
    "pin_memory, to, non_blocking": lambda batch: batch.pin_memory().to("cuda", non_blocking=True),
    "PyTorch, array by array": lambda batch: batch.apply(lambda a: torch.from_numpy(a).cuda()),
}


def mean_us(step):
    started, steps = time.perf_counter(), 0
    while time.perf_counter() < started + ROUND_S:
        step()
        steps += 1
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / steps * 1e6


def report(title, steps):
    """The first round only warms up."""
    rounds = [[mean_us(step) for step in steps.values()] for _ in range(1 + ROUNDS)][1:]
    print(f"  {title}")
    for name, times in zip(steps, zip(*rounds, strict=True), strict=True):
        spread = f"({min(times):,.0f} to {max(times):,.0f})"
        print(f"    {name:32}{statistics.median(times):8,.0f} {spread}", flush=True)


def cycles_for(duration_s):
    """The argument of torch.cuda._sleep, which stands in for a training step."""
    cycles = 1_000_000
    step_us = mean_us(lambda: (torch.cuda._sleep(cycles), torch.cuda.synchronize()))
    return int(cycles * duration_s * 1e6 / step_us)


def bare_copy(batch):
    size_bytes = batch.weight.nbytes + sum(array.nbytes for array in batch.data.values())
    source = torch.randint(256, (size_bytes,), dtype=torch.uint8).pin_memory()
    target = torch.empty_like(source, device="cuda")
    return {f"bare copy of {size_bytes:,} B": lambda: target.copy_(source)}


def moving(way, batches):
    batches = itertools.cycle(batches)
    return lambda: (way(next(batches)), torch.cuda.synchronize())


def looping(way, learner):
    def step():
        batch = way(learner.sample())
        learner.update(batch, batch.reward + 1)

    return step


def training(way, learner, cycles):
    batch = way(learner.sample())

    def step():
        nonlocal batch
        torch.cuda._sleep(cycles)
        errors, following = batch.reward + 1, way(learner.sample())
        learner.update(batch, errors)
        batch = following

    return step


def measure(address, tape):
    play(address, tape, ITEMS)
    with ar.Learner(address, batch_size=512) as learner:
        batches, cycles = [learner.sample() for _ in range(8)], cycles_for(TRAIN_S)
        moves = {name: moving(way, batches) for name, way in WAYS.items()}
        report("move", bare_copy(batches[0]) | moves)
        loops = {"no GPU": lambda batch: batch} | WAYS
        report("loop", {name: looping(way, learner) for name, way in loops.items()})
        report("train", {name: training(way, learner, cycles) for name, way in WAYS.items()})


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    card, threads = torch.cuda.get_device_name(), torch.get_num_threads()
    print(f"{card}, PyTorch {torch.__version__} with {threads} threads")
    for workload in sys.argv[1:] or WORKLOADS:
        tape = record(workload)
        print(f"{workload}, Local")
        with Local() as replay:
            measure(replay, tape)
        print(f"{workload}, Server")
        with Server(port=0) as server:
            measure(server.address, tape)
