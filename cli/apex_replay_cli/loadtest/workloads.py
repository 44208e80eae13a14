"""What the load test writes: a tape of episodes, which every actor plays in a loop.

A step's action is its place on the tape, so a learner can tell what each item must be.
"""

import importlib.util
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import apex_replay as ar

Array = NDArray[Any]
_COMPARED_BYTES = 1 << 18  # at a time, so that they stay in the cache

WORKLOADS = ("tiny", "vector", "atari")
N_STEP = 3
GAMMA = 0.99
# Longer than a block, so that looping gives the store no repeats to share.
_TAPE_STEPS = 6000
_ATARI_GAME = "ms_pacman"


class Tape(NamedTuple):
    """Step i's obs is frames[at[i]], or the `depth` frames from there; its next_obs is one on."""

    frames: Array
    depth: Array  # a scalar; 0 for no stack
    at: Array
    reward: Array
    terminated: Array
    truncated: Array

    def save(self, folder: Path) -> None:
        for name, array in self._asdict().items():
            np.save(folder / f"{name}.npy", array)

    @classmethod
    def load(cls, folder: Path) -> "Tape":
        """Maps the files, so that all processes share one copy."""
        files = (folder / f"{name}.npy" for name in cls._fields)
        return cls(*(np.asarray(np.load(file, mmap_mode="r")) for file in files))

    def episodes(self) -> list[list[tuple[Any, ...]]]:
        """For each step of each episode, the positional arguments of `Actor.add`."""
        depth, episodes = int(self.depth), list[list[tuple[Any, ...]]]([[]])
        columns = (self.at, self.reward, self.terminated, self.truncated)
        for step, (at, reward, *ends) in enumerate(
            zip(*(c.tolist() for c in columns), strict=True)
        ):
            obs, next_obs = (
                self.frames[i : i + depth] if depth else self.frames[i] for i in (at, at + 1)
            )
            episodes[-1].append((obs, step, reward, next_obs, *ends))
            if any(ends):
                episodes.append([])
        return episodes[:-1]


def record(workload: str) -> Tape:
    if workload == "atari":
        return _tape(_atari_episodes(np.random.default_rng(0)), depth=4)
    return noise_tape(4 if workload == "tiny" else 376)


def noise_tape(width: int) -> Tape:
    return _tape(_noise_episodes(np.random.default_rng(0), width), depth=0)


# Its frames, its rewards, and whether it terminated rather than was truncated.
_Episode = tuple[Array, Array, bool]


def _tape(episodes: Iterator[_Episode], depth: int) -> Tape:
    frames, steps, first = list[Array](), list[tuple[int, float, bool, bool]](), 0
    while len(steps) < _TAPE_STEPS:
        own, rewards, terminated = next(episodes)
        for step, reward in enumerate(rewards.tolist()):
            is_last = step == len(rewards) - 1
            steps.append((first + step, reward, is_last and terminated, is_last and not terminated))
        frames.append(own)
        first += len(own)
    return Tape(np.concatenate(frames), np.array(depth), *map(np.array, zip(*steps, strict=True)))


def _noise_episodes(rng: np.random.Generator, width: int) -> Iterator[_Episode]:
    while True:
        steps = int(rng.integers(1, 400))
        frames = rng.standard_normal((steps + 1, width), np.float32)
        yield frames, rng.standard_normal(steps), rng.random() < 0.8


def _atari_episodes(rng: np.random.Generator) -> Iterator[_Episode]:
    if not importlib.util.find_spec("ale_py") or not importlib.util.find_spec("gymnasium"):
        raise ar.InvalidInput('the atari workload needs ale-py: pip install ".[atari]"')
    from ale_py.vector_env import AtariVectorEnv

    env: Any = AtariVectorEnv(_ATARI_GAME, 1)
    obs = env.reset(seed=0)[0]
    while True:
        frames, rewards, has_ended = list(obs[0]), [], False
        while not has_ended:
            action = rng.integers(env.single_action_space.n, size=1)
            obs, reward, terminated, truncated, _ = env.step(action)
            frames.append(obs[0, -1].copy())
            rewards.append(float(reward[0]))
            has_ended = terminated[0] or truncated[0]
        yield np.array(frames), np.array(rewards), bool(terminated[0])
        obs = env.step(np.zeros(1, np.int64))[0]


class Checker:
    """Knows the item that each step of a tape must give, by a plain reconstruction."""

    def __init__(self, tape: Tape, n_step: int = N_STEP, unchecked: Collection[str] = ()) -> None:
        """`unchecked` are the flags and numbers that the items lack."""
        ends, rewards = (tape.terminated | tape.truncated).tolist(), tape.reward.tolist()
        lasts, sums = [], []
        for step in range(len(ends)):
            last = step
            while last < step + n_step - 1 and not ends[last]:
                last += 1
            lasts.append(last)
            sums.append(sum(GAMMA**i * r for i, r in enumerate(rewards[step : last + 1])))
        discount = GAMMA ** (np.array(lasts) - np.arange(len(ends)) + 1) * ~tape.terminated[lasts]
        depth = np.arange(max(int(tape.depth), 1))
        self._frames = _as_words(tape.frames, len(tape.frames))
        self._frames_of = {
            "obs": tape.at[:, None] + depth,
            "next_obs": tape.at[lasts, None] + 1 + depth,
        }
        self._flags = {"terminated": tape.terminated[lasts], "truncated": tape.truncated[lasts]}
        self._numbers = {"reward": np.array(sums), "discount": discount}
        for name in unchecked:
            (self._flags if name in self._flags else self._numbers).pop(name)

    def wrong_items(self, batch: ar.Batch) -> int:
        """Observations must match in every byte, and sums to the rounding of a float32."""
        data = batch.data
        steps = np.clip(data["action"], 0, len(self._numbers["reward"]) - 1)
        is_right = steps == data["action"]
        for name, flags in self._flags.items():
            is_right &= data[name] == flags.take(steps)
        for name, numbers in self._numbers.items():
            with np.errstate(invalid="ignore"):  # damage may have made a signalling NaN
                is_right &= np.abs(data[name] - numbers.take(steps)) < 1e-6
        for name, frames_of in self._frames_of.items():
            wanted = frames_of.take(steps, axis=0).reshape(-1)
            rows = _as_words(data[name], len(wanted))
            step = max(_COMPARED_BYTES // rows[0].nbytes, 1)
            for at in range(0, len(wanted), step):
                differs = rows[at : at + step] != self._frames.take(wanted[at : at + step], axis=0)
                if differs.any():
                    is_right[(at + differs.nonzero()[0]) // frames_of.shape[1]] = False
        return len(steps) - int(np.count_nonzero(is_right))


def _as_words(array: Array, rows: int) -> Array:
    """Its bytes in so many rows, of the widest integers that fit."""
    table = np.ascontiguousarray(array).reshape(rows, -1).view(np.uint8)
    return table.view(f"u{math.gcd(table.shape[1], 8)}")
