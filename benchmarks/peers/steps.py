"""A tape's steps as an environment would give them. This runs in the peers' environments too."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from .case import require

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


def goal_steps(tape_folder: str) -> list[tuple]:
    """As `single_steps`, with dict observations. A frame's last three values are its goal."""

    def observed(frame: np.ndarray) -> dict[str, np.ndarray]:
        parts = {"observation": frame[:-3], "achieved_goal": frame[-3:]}
        return parts | {"desired_goal": np.zeros(3, np.float32)}

    return [
        (observed(obs), action, reward, observed(next_obs), *ends)
        for obs, action, reward, next_obs, *ends in single_steps(tape_folder)
    ]


def goal_reward(achieved: np.ndarray, desired: np.ndarray, info: object) -> np.ndarray:
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def unrelabelled(batches: list[dict], tape_folder: str) -> dict[str, np.ndarray]:
    """The rows that have kept their goal, for the check. Raises if any other row is wrong."""
    tape, kept = load(tape_folder), []
    ends = np.flatnonzero(tape.terminated | tape.truncated)
    step_of = {frame[-3:].tobytes(): at for at, frame in enumerate(tape.frames[tape.at + 1])}
    for batch in batches:
        obs, next_obs, steps = batch["obs"], batch["next_obs"], batch["action"]
        is_new = obs["desired_goal"].any(axis=1)
        goals, own = next_obs["desired_goal"][is_new], steps[is_new]
        taken_from = np.array([step_of[goal.tobytes()] for goal in goals])
        rewards = goal_reward(next_obs["achieved_goal"][is_new], goals, {})
        is_right = (own <= taken_from) & (taken_from <= ends[ends.searchsorted(own)])
        require(is_right.all() and 0.6 < is_new.mean() < 0.95, "a goal is not of a later step")
        require((batch["reward"][is_new] == rewards).all(), "a new reward is wrong")
        for name in ("obs", "next_obs"):
            batch[name] = np.c_[batch[name]["observation"], batch[name]["achieved_goal"]]
        kept.append({name: array[~is_new] for name, array in batch.items()})
    return {name: np.concatenate([batch[name] for batch in kept]) for name in kept[0]}


def steps_of_slices(data: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Sequences with one more row of `obs`, as one-step items for the check."""
    require((np.diff(data["action"]) == 1).all(), "a sequence's steps do not follow each other")
    data = data | {"obs": data["obs"][:, :-1], "next_obs": data["obs"][:, 1:]}
    return {name: array.reshape(-1, *array.shape[2:]) for name, array in data.items()}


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
