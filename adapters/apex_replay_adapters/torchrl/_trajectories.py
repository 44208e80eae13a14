"""Finds which steps of TorchRL's batches follow each other, by the rule of its SliceSampler.

The last axis of a batch is time. Steps that are next to each other in a row belong together if
they have the same id; or with no ids, if the first is not done. Each row goes on from the same
row of the batch before, by that same rule.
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


class Markers(NamedTuple):
    """Where to look for the bounds of trajectories."""

    ids: Sequence[Key]  # the first that the steps have counts
    ends: Sequence[Key]  # with no ids, any of these ends a trajectory


class Tails(NamedTuple):
    """The last step of each row of a batch."""

    episodes: NDArray[np.int64]  # -1 where no step may follow
    marks: NDArray[Any]  # (rows, k). A step follows only if it has one of these, or k is 0.


NO_TAILS = Tails(np.empty(0, np.int64), np.empty((0, 0)))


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
    else:
        for key in leaves.keys() & markers.ends:
            ends = (_by_step(leaves[key]) == 1).any(axis=1).reshape(is_first.shape)
            is_first[:, 1:] |= ends[:, :-1]
            is_over |= ends[:, -1]
        first_marks, last_marks = _checksums(steps, length)

    goes_on = np.zeros(len(is_first), np.bool_)
    if before.marks.shape == first_marks.shape:
        goes_on = before.episodes >= 0
        if first_marks.size:
            goes_on &= (before.marks == first_marks).any(axis=1)
    is_first[:, 0] = True
    pieces = is_first.cumsum().reshape(is_first.shape) - 1
    episode_of_piece = next_episode + np.arange(pieces[-1, -1] + 1)
    if goes_on.any():
        episode_of_piece[pieces[goes_on, 0]] = before.episodes[goes_on]
    episodes = episode_of_piece[pieces]
    return episodes.reshape(-1), Tails(np.where(is_over, -1, episodes[:, -1]), last_marks)


def _checksums(steps: Steps, length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each row and each observation: its checksum before the first step and after the last.

    A rollout that is cut short has no flag at its end, and the next one starts from a reset. Only
    the observations show that. One that goes on is enough, since a policy may overwrite others.
    """
    carried = [
        key
        for key, leaf in sorted(steps.leaves.items())
        if ("next", *key) in steps.leaves
        and key[-1] not in _NOT_CARRIED
        and isinstance(leaf, torch.Tensor)
        and leaf.numel()
    ]
    firsts, lasts = np.empty((2, steps.rows // length, len(carried)), np.int64)
    for column, key in enumerate(carried):
        firsts[:, column] = _checksum_of_rows(steps.leaves[key][::length])
        lasts[:, column] = _checksum_of_rows(steps.leaves["next", *key][length - 1 :: length])
    return firsts, lasts


def _checksum_of_rows(tensor: Any) -> list[int]:
    flat = tensor.cpu().clone(memory_format=torch.contiguous_format).reshape(-1)
    return [zlib.crc32(row) for row in flat.view(torch.uint8).numpy().reshape(len(tensor), -1)]


def _by_step(leaf: Any) -> NDArray[Any]:
    array: NDArray[Any] = leaf if isinstance(leaf, np.ndarray) else leaf.numpy(force=True)
    return array.reshape(len(array), -1)
