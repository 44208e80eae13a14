"""The CPU time and peak memory of `apex-replay import`, beside those of only reading the file.

    python benchmarks/import_files.py FOLDER

It writes its files into FOLDER (about 1.5 GB) unless they are there, and needs the extras hdf5 and
parquet. Each figure is of one whole process, its start included, and leaves out the service.
"""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from apex_replay_server import Server

# The measured process is a grandchild, since a child starts with its parent's peak memory.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
    "print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
)
READ_WHOLE = {
    ".npz": "import numpy; dict(numpy.load(sys.argv[1]))",
    ".parquet": "import pyarrow.parquet as pq; pq.read_table(sys.argv[1])",
    ".hdf5": (
        "import h5py; all = []; h5py.File(sys.argv[1]).visititems("
        "lambda _, x: all.append(x[()]) if isinstance(x, h5py.Dataset) else None)"
    ),
}


def locomotion(rng: np.random.Generator) -> dict[str, Any]:
    """A million steps with HalfCheetah's shapes."""
    obs = rng.standard_normal((1000, 1001, 17), np.float32)
    return {
        "observations": obs[:, :-1].reshape(-1, 17),
        "next_observations": obs[:, 1:].reshape(-1, 17),
        "actions": rng.standard_normal((1_000_000, 6), np.float32),
        "rewards": rng.standard_normal(1_000_000, np.float32),
        "terminals": np.zeros(1_000_000, np.bool_),
        "timeouts": np.arange(1_000_000) % 1000 == 999,
    }


def write_npz(path: Path, rng: np.random.Generator) -> None:
    np.savez(path, **locomotion(rng))


def write_d4rl(path: Path, rng: np.random.Generator) -> None:
    with h5py.File(path, "w") as file:
        for name, array in locomotion(rng).items():
            file.create_dataset(name, data=array, compression="gzip")


def write_robomimic(path: Path, rng: np.random.Generator) -> None:
    """200 demonstrations of 100 steps, with a camera of which a few rows change in each step."""
    with h5py.File(path, "w") as file:
        for index in range(200):
            demo = file.create_group(f"data/demo_{index}")
            images = rng.integers(0, 256, (1, 84, 84, 3), np.uint8).repeat(101, axis=0)
            images[:, :8] = rng.integers(0, 256, (101, 8, 84, 3), np.uint8)
            for name, obs in {"image": images, "eef_pos": rng.random((101, 3))}.items():
                demo[f"obs/{name}"], demo[f"next_obs/{name}"] = obs[:-1], obs[1:]
            demo.update(actions=rng.random((100, 7)), rewards=rng.random(100))
            demo["dones"] = np.arange(100) >= 95


def write_rollouts(path: Path, rng: np.random.Generator) -> None:
    """100,000 completions of up to 1,000 tokens, in one row group."""
    edges = np.append(0, rng.integers(1, 1000, 100_000).cumsum())
    tokens = rng.integers(0, 150_000, edges[-1], np.int32)
    columns = {
        "prompt": [f"question {row // 8} " * 50 for row in range(100_000)],
        "tokens": pa.ListArray.from_arrays(edges, tokens),
        "logprobs": pa.ListArray.from_arrays(edges, rng.random(edges[-1], np.float32)),
        "reward": rng.random(100_000),
    }
    pq.write_table(pa.table(columns), path)


FILES: dict[str, Callable[[Path, np.random.Generator], None]] = {
    "d4rl.npz": write_npz,
    "d4rl.hdf5": write_d4rl,
    "robomimic.hdf5": write_robomimic,
    "rollouts.parquet": write_rollouts,
}


def measured(*arguments: object) -> str:
    command = [sys.executable, "-c", MEASURE, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    cpu_s, peak = map(float, done.stdout.split()[-2:])
    return f"{cpu_s:.1f} s, {peak * (1 if sys.platform == 'darwin' else 1024) / 1e6:,.0f} MB"


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    print("| File | Size | Import | Reading it whole |\n|---|---|---|---|")
    for name, write in FILES.items():
        if not (path := folder / name).exists():
            write(path, np.random.default_rng(0))
        with Server(port=0) as server:
            ours = measured("-m", "apex_replay_cli", "import", server.address, path)
        plain = measured("-c", f"import sys; {READ_WHOLE[path.suffix]}", path)
        print(f"| {name} | {path.stat().st_size / 1e6:,.0f} MB | {ours} | {plain} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
