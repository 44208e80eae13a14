"""A tape's steps as an environment would give them. This runs in the peers' environments too."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

ROBOTS, ROBOT_EPISODE_STEPS = 4096, 64
_ROBOT_FLOATS, _ROBOT_JOINTS = 48, 12


def load(tape_folder: str) -> SimpleNamespace:
    files = Path(tape_folder).glob("*.npy")
    return SimpleNamespace(**{file.stem: np.load(file) for file in files})


def single_steps(tape_folder: str) -> list[tuple]:
    """The arguments of `Actor.add`. A stack has its frames on the last axis, as cpprb needs."""
    tape = load(tape_folder)
    observations, depth = tape.frames, int(tape.depth)
    if depth:
        observations = np.lib.stride_tricks.sliding_window_view(observations, depth, axis=0).copy()
    columns = (c.tolist() for c in (tape.at, tape.reward, tape.terminated, tape.truncated))
    return [
        (observations[at], place, reward, observations[at + 1], *ends)
        for place, (at, reward, *ends) in enumerate(zip(*columns, strict=True))
    ]


def as_on_the_tape(batches: list[dict]) -> dict[str, np.ndarray]:
    """Joins batches of `single_steps`, and gives their fields the shapes that the check expects."""
    data = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    for name, array in data.items():
        if array.ndim == 4:
            data[name] = np.ascontiguousarray(np.moveaxis(array, 3, 1))
        elif not name.endswith("obs"):
            data[name] = array.reshape(-1)
    return data


def robot_tape() -> dict[str, np.ndarray]:
    """The fields of a Tape with one episode for each robot."""
    rng, steps = np.random.default_rng(0), ROBOTS * ROBOT_EPISODE_STEPS
    places = np.arange(steps)
    is_last = places % ROBOT_EPISODE_STEPS == ROBOT_EPISODE_STEPS - 1
    terminated = is_last & (rng.random(steps) < 0.8)
    return {
        "frames": rng.standard_normal((steps + ROBOTS, _ROBOT_FLOATS), np.float32),
        "depth": np.array(0),
        "at": places + places // ROBOT_EPISODE_STEPS,
        "reward": rng.standard_normal(steps, np.float32),
        "terminated": terminated,
        "truncated": is_last & ~terminated,
    }


def robot_steps(tape_folder: str) -> list[SimpleNamespace]:
    """A cycle of steps, in which each robot plays its episode from a different step on.

    `next_obs` is the next step's `obs`, as in a same-step environment. `true_next_obs` has the last
    observation where an episode ends. An action's first value is its place on the tape.
    """
    tape, robots, length = load(tape_folder), np.arange(ROBOTS), ROBOT_EPISODE_STEPS
    places = [robots * length + (robots + time) % length for time in range(length)]
    observations = [tape.frames[tape.at[own]] for own in places]
    return [
        SimpleNamespace(
            obs=observations[time],
            action=own[:, None].repeat(_ROBOT_JOINTS, axis=1).astype(np.float32),
            reward=tape.reward[own],
            next_obs=observations[(time + 1) % length],
            true_next_obs=tape.frames[tape.at[own] + 1],
            terminated=tape.terminated[own],
            truncated=tape.truncated[own],
        )
        for time, own in enumerate(places)
    ]
