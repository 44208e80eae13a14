"""The data of the items. It all follows from a few numbers for each, its `Marks`."""

from typing import NamedTuple

import numpy as np

import apex_replay as ar

TERMINATED, TRUNCATED = 1, 2  # as a value's remainder by ENDINGS
ENDINGS = 4
VERSIONS = 8
_NOISE = np.random.default_rng(0).integers(256, size=1 << 16, dtype=np.uint8)
_LATENT = np.arange(1, 21)  # enough bytes to be stored as a large value
_TOKENS = ar.Ragged([np.arange(n * 7 % 6) + n for n in range(211)], np.int16)  # row 0 is empty


class Marks(NamedTuple):
    """`value` is unique in a run. The others start as that, and a write gives them new ones."""

    value: int
    reward: int
    version: int
    latent: int
    tokens: int


PADDING = Marks(0, 0, 0, 0, 0)
# The field that each mark gives. Those are of each kind: small, large, and of variable size.
WRITABLE = {
    "reward": "reward",
    "version": "extras.version",
    "latent": "extras.latent",
    "tokens": "extras.tokens",
}


class Shape(NamedTuple):
    """Which fields the items of a run have, beside those that all have."""

    picture_bytes: int
    has_tokens: bool


def first_marks(value):
    return Marks(*[value] * len(Marks._fields))


def is_terminated(value):
    return value % ENDINGS == TERMINATED


def ends_episode(value):
    return value % ENDINGS > 0


def version(mark):
    """Scattered, so that an expiry leaves holes everywhere."""
    return mark // ENDINGS * 5 % 31 % VERSIONS


def reward(mark):
    return mark // ENDINGS % 13 - 4.0


def step_discount(value):
    return 1 - value // ENDINGS % 3 / 4


def next_state(value):
    """The achieved goal in a step's next_obs. That is the obs of the step with the next value."""
    return value // ENDINGS + 1


def scalars(marks):
    """The fields that a filter may test."""
    return {
        "action": marks.value,
        "terminated": is_terminated(marks.value),
        "reward": reward(marks.reward),
        "extras.version": version(marks.version),
    }


def fields(marks, shape):
    """As a StepActor would store them. `marks` is an array or list of them, of any shape."""
    marks = np.asarray(marks, np.int64) if len(marks) else np.zeros((0, len(PADDING)), np.int64)
    own = Marks(*np.moveaxis(marks, -1, 0))
    extras = {"version": version(own.version), "latent": own.latent[..., None] * _LATENT}
    if shape.has_tokens:
        extras["tokens"] = _TOKENS[np.atleast_1d(own.tokens % len(_TOKENS))]
    return {
        "obs": _observation(next_state(own.value) - 1, shape.picture_bytes),
        "action": own.value,
        "reward": reward(own.reward).astype(np.float32),
        "next_obs": _observation(next_state(own.value), shape.picture_bytes),
        "terminated": is_terminated(own.value),
        "truncated": own.value % ENDINGS == TRUNCATED,
        "step_discount": step_discount(own.value).astype(np.float32),
        "extras": extras,
    }


def _observation(states, picture_bytes):
    obs = {"achieved_goal": states[..., None] * 1.0, "desired_goal": states[..., None] * -1.0}
    if picture_bytes:
        pictures = np.lib.stride_tricks.sliding_window_view(_NOISE, picture_bytes)
        obs["picture"] = pictures[states * 61 % len(pictures)]
    return obs


def flat(data, prefix=""):
    """By dotted names."""
    found = {}
    for name, own in data.items():
        found |= flat(own, f"{prefix}{name}.") if isinstance(own, dict) else {prefix + name: own}
    return found


def is_under(name, branches):
    return any(f"{name}.".startswith(f"{branch}.") for branch in branches)


def only(data, names, prefix=""):
    """Those fields or branches, still nested. None stands for all."""
    if names is None:
        return data
    kept = {}
    for name, own in data.items():
        if is_under(prefix + name, names):
            kept[name] = own
        elif isinstance(own, dict) and (inner := only(own, names, f"{prefix}{name}.")):
            kept[name] = inner
    return kept
