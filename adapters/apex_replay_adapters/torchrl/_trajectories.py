"""Finds which steps of TorchRL's batches follow each other, within a batch and across batches."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_MOST_OPEN = 65_536  # as many as a Client remembers
# The keys that a step has beside "next" without taking them from the step before.
_NOT_CARRIED = ("done", "terminated", "truncated", "reward", "is_init")
_IDS = (("collector", "traj_ids"), ("episode",))


class Trajectories:
    """Owns, for each trajectory that may go on, its episode's name and where it stopped."""

    def __init__(self) -> None:
        self._next_name = 0
        self._open: dict[int, tuple[int, bytes]] = {}

    @contextlib.contextmanager
    def naming(self, columns: dict[str, Any], shape: Sequence[int]) -> Iterator[NDArray[np.int64]]:
        """Gives each step an episode's name. If the block raises, its trajectories do not go on.

        Steps belong together if they have one id; or with no ids, one row of an [envs, T] batch.
        A batch goes on from an earlier one only if it starts from the observation that that ended
        with, since a new collector uses the same ids again.
        """
        steps, length = int(np.prod(shape)), shape[-1] if shape else 1
        ids = next((found for path in _IDS if (found := _at(columns, path)) is not None), None)
        streams = np.arange(steps) // length if ids is None else _rows(ids)[:, 0]
        ends = np.zeros(steps, np.bool_)
        for flag in ("done", "terminated", "truncated")[: 3 if ids is None else 2]:
            if (flags := _at(columns, ("next", flag))) is not None:
                ends |= _rows(flags).any(axis=1)
        is_last = ends | (np.arange(1, steps + 1) % length == 0)
        is_last[:-1] |= streams[1:] != streams[:-1]
        pairs = list(_carried(columns, columns.get("next", {})))
        names, still_open = np.empty(steps, np.int64), dict[int, tuple[int, bytes]]()
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(is_last) + 1)]):
            stream = streams.item(start)
            name, digest = still_open.pop(stream, self._open.pop(stream, (0, b"")))
            if digest != _digest(own[start] for own, _ in pairs):
                name = self._next_name = self._next_name + 1
            names[start:stop] = name
            if not ends[stop - 1]:
                still_open[stream] = (name, _digest(following[stop - 1] for _, following in pairs))
        yield names
        self._open |= still_open
        for stream in list(itertools.islice(self._open, max(len(self._open) - _MOST_OPEN, 0))):
            del self._open[stream]


def _at(columns: Any, path: Sequence[str]) -> Any:
    for key in path:
        columns = columns.get(key) if isinstance(columns, dict) else None
    return columns if isinstance(columns, torch.Tensor) else None


def _rows(column: Any) -> NDArray[Any]:
    return np.asarray(column.cpu().reshape(len(column), -1))


def _carried(root: dict[str, Any], following: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """The tensors that a step has both for itself and under "next"."""
    for key in sorted(root.keys() & following.keys()):
        own, other = root[key], following[key]
        if isinstance(own, dict) and isinstance(other, dict):
            yield from _carried(own, other)
        elif isinstance(own, torch.Tensor) and key not in _NOT_CARRIED:
            yield own, other


def _digest(tensors: Iterable[Any]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for tensor in tensors:
        digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.digest()
