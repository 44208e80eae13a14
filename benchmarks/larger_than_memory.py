"""A learner on a table of ten times its max_bytes: larger_than_memory.py TORCHRL_PYTHON [FOLDER].

Each system runs in a memory cgroup of its own, which also bounds its page cache, so this needs
Linux and root. TORCHRL_PYTHON is the interpreter that `make bench` sets up in .venv-torchrl.
"""

import ctypes
import itertools
import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cgroups import capped_group, inside

MAX_BYTES, CAP_BYTES = 400_000_000, 1_000_000_000
STEPS, BATCH, N_STEP, TAPE = 172_000, 512, 3, 1000
SECONDS, TURNS = 4, 3
OPTIONS = {"port": 0, "capacity": STEPS, "max_bytes": MAX_BYTES, "max_disk_bytes": "1000G"}


def rate(step):
    """Items a second, after a second in which the page cache fills."""
    for seconds in (1, SECONDS):
        started, batches = time.perf_counter(), 0
        while (took_s := time.perf_counter() - started) < seconds:
            step()
            batches += 1
    return BATCH * batches / took_s


def peak_bytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def fill(folder):
    import psutil

    import apex_replay as ar
    from apex_replay_server import Server

    frames = np.load(folder / "frames.npy")
    with Server(data_dir=folder / "ours", **OPTIONS) as server, ar.Client(server.address) as client:
        empty = peak_bytes(pid := psutil.Process().children()[0].pid)
        with ar.Actor(server.address, n_step=N_STEP) as actor:
            for t in range(STEPS):
                actor.add(frames[t % TAPE], t, 0.0, frames[t % TAPE + 1], t % TAPE == TAPE - 1)
        return {"empty": empty, "peak": peak_bytes(pid), "size_bytes": client.info().size_bytes}


def ours(folder):
    import psutil

    import apex_replay as ar
    from apex_replay_server import Server

    errors, started = np.random.default_rng(0).random(BATCH), time.perf_counter()
    with (
        Server(data_dir=folder / "ours", **OPTIONS) as server,
        ar.Learner(server.address) as learner,
    ):
        start_s = time.perf_counter() - started
        found = rate(lambda: learner.update(learner.sample(), errors))
        batch, peak = learner.sample(), peak_bytes(psutil.Process().children()[0].pid)
    assert (batch.obs == np.load(folder / "frames.npy")[batch.action % TAPE]).all()
    return {"rate": found, "peak": peak, "start_s": start_s}


def reads(folder, threads, how):
    """Two stored frames for each item, anywhere in our own files, and nothing done with them."""
    files, threads = sorted(folder.glob("ours/*/*/log-*")), int(threads)
    sizes = np.array([file.stat().st_size for file in files])
    size, rng = int(sizes.sum() / STEPS), np.random.default_rng()
    opened = [os.open(file, os.O_RDONLY | os.O_DIRECT * (how == "direct")) for file in files]
    for file in opened:
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
    buffers = [memoryview(mmap.mmap(-1, size + 2 * mmap.PAGESIZE)) for _ in range(threads)]

    def read(buffer, places):
        for file, at in places if how == "advised" else ():
            os.posix_fadvise(opened[file], at, size, os.POSIX_FADV_WILLNEED)
        for file, at in places:
            start = at - at % mmap.PAGESIZE * (how == "direct")
            stop = at + size + -(at + size) % mmap.PAGESIZE * (how == "direct")
            os.preadv(opened[file], [buffer[: stop - start]], start)

    def step():
        chosen = rng.choice(len(files), 2 * BATCH, p=sizes / sizes.sum())
        places = np.stack([chosen, rng.integers(np.maximum(sizes[chosen] - size, 1))], 1)
        list(pool.map(read, buffers, [each.tolist() for each in np.array_split(places, threads)]))

    with ThreadPoolExecutor(threads) as pool:
        return {"rate": rate(step)}


def torchrl(folder, advice):
    """It holds each frame once, raw. The first call writes the file, and later ones map it."""
    import torch
    from torchrl.data import LazyMemmapStorage, PrioritizedReplayBuffer

    frames = torch.from_numpy(
        np.load(folder / "frames.npy")[:TAPE].reshape(TAPE, -1).view(np.int64)
    )
    storage = LazyMemmapStorage(STEPS, scratch_dir=folder / "torchrl", existsok=True)
    buffer = PrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage, batch_size=BATCH)
    for _ in range(STEPS // TAPE):
        buffer.extend(frames)
    mapped, madvise = storage._storage, ctypes.CDLL(None).madvise
    address, length = ctypes.c_void_p(mapped.data_ptr()), ctypes.c_size_t(mapped.nbytes)
    assert madvise(address, length, mmap.MADV_DONTNEED) == 0
    forget(folder)
    errors, found = torch.rand(BATCH), {}

    def step():
        _, info = buffer.sample(return_info=True)
        buffer[(info["index"] + N_STEP) % STEPS]
        buffer.update_priority(info["index"], errors)

    for name, threads in itertools.product(advice.split(), (2, 16)):
        assert madvise(address, length, getattr(mmap, f"MADV_{name}")) == 0
        torch.set_num_threads(threads)
        found[f"{name}, {threads} threads"] = rate(step)
    return found


def forget(folder):
    """Takes the files out of the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(folder, *arguments, python=sys.executable):
    forget(folder)
    with capped_group(CAP_BYTES) as group:
        command = inside(group, python, __file__, "--run", folder, *arguments)
        return json.loads(subprocess.check_output(command).splitlines()[-1])


def main(torchrl_python, within=None):
    from camera import camera

    with tempfile.TemporaryDirectory(dir=within) as name:
        np.save((folder := Path(name)) / "frames.npy", camera(10)[: TAPE + 1])
        filled = measure(folder, "fill")
        ways = [("1", "advised"), ("2", "advised"), ("32", "buffered"), ("32", "direct")]
        floors = {way: measure(folder, "reads", *way)["rate"] for way in ways}
        best = max(floors, key=floors.get)
        turns = [(measure(folder, "ours"), measure(folder, "reads", *best)) for _ in range(TURNS)]
        peer = measure(folder, "torchrl", "NORMAL RANDOM", python=torchrl_python)
    own, floor = (statistics.median(turn[side]["rate"] for turn in turns) for side in (0, 1))
    peak = max(filled["peak"], *(turn[0]["peak"] for turn in turns)) - filled["empty"]
    print(f"stored: {filled['size_bytes'] / MAX_BYTES:.1f} x max_bytes")
    print(f"learner: {own:,.0f} items/s, of {[round(turn[0]['rate']) for turn in turns]}")
    print(f"random reads: {floor:,.0f} items/s with {best}, a ratio of {own / floor:.2f}; {floors}")
    peer_rate = max(peer.values())
    print(f"TorchRL: {peer_rate:,.0f} items/s, a ratio of {own / peer_rate:.2f}; {peer}")
    print(
        f"the shard's peak: {peak / MAX_BYTES:.2f} x max_bytes, over {filled['empty'] / 1e6:.0f} MB"
    )
    print(f"a start: {statistics.median(turn[0]['start_s'] for turn in turns):.1f} s")


if __name__ == "__main__":
    if sys.argv[1] == "--run":
        print(json.dumps(globals()[sys.argv[3]](Path(sys.argv[2]), *sys.argv[4:])))
    else:
        main(*sys.argv[1:])
