"""Finds which steps of TorchRL's batches follow each other, by the rule of its SliceSampler.

The last axis of a batch is time. Steps that are next to each other in a row belong together if
they have the same id; or with no ids, if the first is not done. Each row goes on from the same
row of the batch before, by that same rule, unless its observations show that it was reset.
"""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from apex_replay_adapters.torchrl._tensordicts import Key, Steps

# The keys that a step has beside "next" without taking them from the step before.
_NOT_CARRIED = ("done", "terminated", "truncated", "reward", "is_init")
# So many pairs of neighbouring steps show whether a step's "next" is the next step's observation.
_TELLING_PAIRS = 8


class Markers(NamedTuple):
    """Where to look for the bounds of trajectories."""

    ids: Sequence[Key]  # the first that the steps have counts
    ends: Sequence[Key]  # with no ids, any of these ends a trajectory


class Tails(NamedTuple):
    """The last step of each row of a batch."""

    episodes: NDArray[np.int64]  # -1 where no step may follow
    marks: NDArray[Any]  # (rows, k): the id, or a checksum for each observation under "next"
    must_match: bool  # a step follows only if it has one of those


NO_TAILS = Tails(np.empty(0, np.int64), np.empty((0, 0)), False)


def episodes_of(
    steps: Steps, length: int, markers: Markers, before: Tails, next_episode: int
) -> tuple[NDArray[np.int64], Tails]:
    """Numbers each step's episode, for a batch whose rows have this length.

    New episodes get the numbers from `next_episode` on, and need fewer than there are steps.
    """
    leaves = steps.leaves
    is_first = np.zeros((steps.rows // length, length), np.bool_)
    is_over = np.zeros(len(is_first), np.bool_)
    if id_key := next((key for key in markers.ids if key in leaves), None):
        ids = _by_step(leaves[id_key])[:, 0].reshape(is_first.shape)
        is_first[:, 1:] = ids[:, 1:] != ids[:, :-1]
        first_marks, last_marks = ids[:, :1], ids[:, -1:].copy()
        must_match: bool | None = True
    else:
        for key in leaves.keys() & markers.ends:
            ends = (_by_step(leaves[key]) == 1).any(axis=1).reshape(is_first.shape)
            is_first[:, 1:] |= ends[:, :-1]
            is_over |= ends[:, -1]
        carried = _carried_keys(steps)
        first_marks = _checksums(steps, carried, slice(0, None, length))
        following = [("next", *key) for key in carried]
        last_marks = _checksums(steps, following, slice(length - 1, None, length))
        must_match = _carries_over(steps, carried, is_first)

    goes_on = np.zeros(len(is_first), np.bool_)
    if before.marks.shape == first_marks.shape:
        goes_on = before.episodes >= 0
        matches = (before.marks == first_marks).any(axis=1)
        if must_match is None:  # as with single steps, where only earlier calls can tell
            must_match = before.must_match or bool((matches & goes_on).any())
        if must_match:
            goes_on &= matches
    is_first[:, 0] = True
    pieces = is_first.cumsum().reshape(is_first.shape) - 1
    episode_of_piece = next_episode + np.arange(pieces[-1, -1] + 1)
    if goes_on.any():
        episode_of_piece[pieces[goes_on, 0]] = before.episodes[goes_on]
    episodes = episode_of_piece[pieces]
    open_episodes = np.where(is_over, -1, episodes[:, -1])
    return episodes.reshape(-1), Tails(open_episodes, last_marks, bool(must_match))


def _carried_keys(steps: Steps) -> list[Key]:
    return [
        key
        for key, leaf in sorted(steps.leaves.items())
        if ("next", *key) in steps.leaves
        and key[-1] not in _NOT_CARRIED
        and isinstance(leaf, torch.Tensor)
        and leaf.numel()
    ]


def _carries_over(steps: Steps, carried: list[Key], is_first: NDArray[np.bool_]) -> bool | None:
    """Whether the observations can show a reset. None if no two steps follow each other.

    A rollout that is cut short has no flag at its end, and the next one starts from a reset. Only
    an observation that otherwise reappears from "next" shows that. There may be none, since a
    policy may overwrite it, and an n-step transform moves "next" ahead.
    """
    has_next = np.zeros_like(is_first)
    has_next[:, :-1] = ~is_first[:, 1:]
    if not len(rows := np.flatnonzero(has_next)[:_TELLING_PAIRS]):
        return None
    following = _checksums(steps, [("next", *key) for key in carried], rows)
    return bool((following == _checksums(steps, carried, rows + 1)).all(axis=0).any())


def _checksums(steps: Steps, keys: list[Key], rows: Any) -> NDArray[np.int64]:
    """(rows, keys)"""
    sums = np.empty((len(np.arange(steps.rows)[rows]), len(keys)), np.int64)
    for column, key in enumerate(keys):
        sums[:, column] = _checksum_of_rows(steps.leaves[key][rows])
    return sums


def _checksum_of_rows(tensor: Any) -> list[int]:
    flat = tensor.cpu().clone(memory_format=torch.contiguous_format).reshape(-1)
    return [zlib.crc32(row) for row in flat.view(torch.uint8).numpy().reshape(len(tensor), -1)]


def _by_step(leaf: Any) -> NDArray[Any]:
    array: NDArray[Any] = leaf if isinstance(leaf, np.ndarray) else leaf.numpy(force=True)
    return array.reshape(len(array), -1)
