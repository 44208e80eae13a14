"""The data of the items. Every field follows from an item's `value`, which is unique in a run."""

import numpy as np

TERMINATED, TRUNCATED = 1, 2  # as a value's remainder by ENDINGS
ENDINGS = 4
VERSIONS = 8
_NOISE = np.random.default_rng(0).integers(256, size=1 << 16, dtype=np.uint8)


def is_terminated(value):
    return value % ENDINGS == TERMINATED


def ends_episode(value):
    return value % ENDINGS > 0


def version(value):
    """Scattered, so that an expiry leaves holes everywhere."""
    return value // ENDINGS * 5 % 31 % VERSIONS


def reward(value):
    return value // ENDINGS % 13 - 4.0


def step_discount(value):
    return 1 - value // ENDINGS % 3 / 4


def next_state(value):
    """The achieved goal in a step's next_obs. That is the obs of the step with the next value."""
    return value // ENDINGS + 1


def fields(values, picture_bytes):
    """As a StepActor would store them, for values of any shape."""
    values = np.asarray(values, np.int64)
    return {
        "obs": _observation(next_state(values) - 1, picture_bytes),
        "action": values,
        "reward": reward(values).astype(np.float32),
        "next_obs": _observation(next_state(values), picture_bytes),
        "terminated": is_terminated(values),
        "truncated": values % ENDINGS == TRUNCATED,
        "step_discount": step_discount(values).astype(np.float32),
        "extras": {"version": version(values)},
    }


def _observation(states, picture_bytes):
    obs = {"achieved_goal": states[..., None] * 1.0, "desired_goal": states[..., None] * -1.0}
    if picture_bytes:
        pictures = np.lib.stride_tricks.sliding_window_view(_NOISE, picture_bytes)
        obs["picture"] = pictures[states * 61 % len(pictures)]
    return obs
