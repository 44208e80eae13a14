"""Joins the draws for `Learner.sample(batches=K)` into one, of shape (K, B, ...). No I/O."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from apex_replay._sampling.columns import Recycler
from apex_replay._sampling.rounds import Drawn
from apex_replay._values import variable
from apex_replay._values.ragged import Ragged
from apex_replay_core import keys, windows
from apex_replay_core.arrays import Array, typed_rows
from apex_replay_core.codec.nest import Path, path_name
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.values import object_array
from apex_replay_core.errors import ReplayError


def stacked(draws: Sequence[Drawn], batches: int, table: Schema | None, memory: Recycler) -> Drawn:
    """Each draw has the rows of one batch or more. Episodes are padded to the longest of all."""
    first = draws[0]
    episodes = None
    if table and isinstance(first.window, windows.Episode):
        episodes = windows.schema_of(table, first.window)
    stacker = _Stacker(batches, episodes, memory)

    def stack(name: str, fill: int = 0) -> Any:
        parts = [getattr(drawn, name) for drawn in draws]
        return None if parts[0] is None else stacker.arrays(parts, fill)

    return Drawn(
        stack("key"),
        stack("relative_probability"),
        stack("probability"),
        stack("priority"),
        stacker.nests([drawn.data for drawn in draws], ()),
        table=stack("table"),
        step_key=stack("step_key", keys.NONE),
        left_out=stacker.nests([drawn.left_out or {} for drawn in draws], ()),
    )


class _Stacker:
    """Joins parts along their first axis, and splits that in two. One thread uses it, once."""

    def __init__(self, batches: int, episodes: Schema | None, recycler: Recycler) -> None:
        """`episodes` is the schema of a row of an Episode, if the batches are of those."""
        self._batches = batches
        self._recycler = recycler
        self._fixed_axes = 2 if episodes else 1  # from here on, all parts have one shape
        self._empty_values = {
            field.path: variable.decode(field.variable, object_array([b""]))
            for field in (episodes.fields if episodes else ())
            if field.variable
        }

    def nests(self, parts: Sequence[Any], path: Path) -> Any:
        first = parts[0]
        if len(parts) > 1 and len(set(map(self._kind_of, parts))) > 1:
            raise ReplayError(
                "the table was cleared, or given other options, between two of the batches, and "
                f"they differ in {path_name(path) or 'their fields'}; sample again"
            )
        if isinstance(first, np.ndarray):
            return self.arrays(parts, self._empty_values.get(path, 0))
        if isinstance(first, dict):
            return {name: self.nests([p[name] for p in parts], (*path, name)) for name in first}
        if isinstance(first, tuple):
            children = enumerate(zip(*parts, strict=True))
            found = [self.nests(own, (*path, index)) for index, own in children]
            return getattr(first, "_make", tuple)(found)
        if isinstance(first, Ragged):
            lengths = self.arrays([part.lengths.reshape(part._shape) for part in parts], 0)
            return Ragged._of(self._joined([part.values for part in parts]), lengths)
        return None

    def arrays(self, parts: Sequence[Array], fill: Any) -> Array:
        are_alike = all(part.shape[1:] == parts[0].shape[1:] for part in parts[1:])
        rows = self._joined(parts) if are_alike else self._padded(parts, fill)
        return rows.reshape(self._batches, len(rows) // self._batches, *rows.shape[1:])

    def _joined(self, parts: Sequence[Array]) -> Array:
        if len(parts) == 1:
            return parts[0]
        if (whole := _whole_of(parts)) is not None:
            return whole
        return np.concatenate(parts, out=self._empty(parts, parts[0].shape[1:]))

    def _padded(self, parts: Sequence[Array], fill: Any) -> Array:
        longest = max(part.shape[1] for part in parts)
        rows = self._empty(parts, (longest, *parts[0].shape[2:]))
        start = 0
        for part in parts:
            own = rows[start : start + len(part)]
            own[:, : part.shape[1]] = part
            own[:, part.shape[1] :] = fill
            start += len(part)
        return rows

    def _empty(self, parts: Sequence[Array], row_shape: tuple[int, ...]) -> Array:
        dtype = parts[0].dtype
        rows = sum(map(len, parts))
        row_bytes = math.prod(row_shape) * dtype.itemsize
        if dtype.hasobject or not rows * row_bytes:
            return np.empty((rows, *row_shape), dtype)
        return typed_rows(self._recycler.empty(rows, row_bytes), dtype, row_shape)

    def _kind_of(self, part: Any) -> object:
        """What must be the same in all the batches."""
        if isinstance(part, np.ndarray):
            return part.dtype, part.ndim, part.shape[self._fixed_axes :]
        if isinstance(part, dict):
            return frozenset(part)
        if isinstance(part, Ragged):
            return Ragged, part.values.dtype, part.values.shape[1:]
        return len(part or ())  # of a tuple


def _whole_of(parts: Sequence[Array]) -> Array | None:
    """A view of all the parts, if they follow each other in memory, as those of one round do."""
    first = parts[0]
    base = first.base
    if type(base) is not np.ndarray or base.dtype.hasobject or not base.flags.c_contiguous:
        return None
    if any(part.base is not base for part in parts):
        return None
    # A round hands its batches out in order, so those in between can be nowhere else.
    start = first.ctypes.data
    if parts[-1].ctypes.data - start != sum(part.nbytes for part in parts[:-1]):
        return None
    shape = (sum(map(len, parts)), *first.shape[1:])
    return np.ndarray(shape, first.dtype, base, start - base.ctypes.data)
