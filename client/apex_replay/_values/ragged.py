"""Rows that differ in length."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from apex_replay._values.convert import cast, shown, to_array, whole_option
from apex_replay._values.warn_once import never_warn
from apex_replay_core.arrays import Array, Ints
from apex_replay_core.dtypes import DTYPES, common_dtype
from apex_replay_core.errors import InvalidInput

_ONE_ROW = "for a single environment, give its one row in a list: Ragged([row])"


class Ragged:
    """Arrays that differ in their first axis, such as tokens or a graph's nodes: one for each row.

        client.insert({"tokens": Ragged([[5, 8, 2], [7]])})
        actor.add(Ragged([nodes]), ...)         # a single environment gives one row
        batch.tokens.padded(fill=0)             # shape (batch, longest)

    It copies the rows. In a batch of sequences, the rows run over the batch, and then over time.

    Args:
        rows: anything that NumPy reads as arrays. None is an empty row.
        dtype: by default, one that holds all of the rows.
        shape: that of a row after its first axis. These two are needed only if every row of a
            table's first insert is empty.

    Attributes:
        values: all of the rows, joined along their first axis.
        lengths: (rows,) int64.
    """

    __slots__ = ("_edges", "_is_typed", "_shape", "lengths", "values")

    def __init__(
        self, rows: Iterable[Any], dtype: Any = None, shape: tuple[int, ...] | None = None
    ) -> None:
        if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
            raise InvalidInput(f"Ragged was given {shown(rows)}, but takes rows; {_ONE_ROW}")
        given = list(rows)
        arrays = [_row(index, row) for index, row in enumerate(given)]
        # An empty list says nothing of its elements, and an empty array less than a full one.
        typed = [a for a in arrays if len(a)] or [
            array for array, row in zip(arrays, given, strict=True) if hasattr(row, "dtype")
        ]
        wanted = _dtype(dtype, typed)
        if not isinstance(shape, tuple | list | None):
            raise InvalidInput(f"shape is {shape!r:.60}, but must be a tuple, such as (3,)")
        shape = next((a.shape[1:] for a in typed), ()) if shape is None else tuple(shape)
        parts = [np.empty((0, *shape), wanted)]
        for index, array in enumerate(arrays):
            if len(array) and array.shape[1:] != shape:
                raise InvalidInput(
                    f"row {index} of a Ragged has shape {array.shape}, but only its first axis "
                    f"may differ: the others must be {shape}"
                )
            if len(array):
                parts.append(cast(f"row {index}", array, wanted, "the Ragged", never_warn))
        self._set(np.concatenate(parts), np.array([len(a) for a in arrays], np.int64))
        self._is_typed = bool(typed) or dtype is not None

    @classmethod
    def _of(cls, values: Array, lengths: Ints) -> Self:
        """`lengths` may have an axis of time, which an insert of the result then has too."""
        ragged = cls.__new__(cls)
        ragged._set(values, lengths)
        return ragged

    def _set(self, values: Array, lengths: Ints) -> None:
        self.values: Any = values
        self.lengths: Any = lengths.reshape(-1)
        self._shape = lengths.shape
        self._is_typed = True
        # These stay on the host, so that finding a row never waits for a device.
        self._edges: Ints = np.concatenate([[0], self.lengths.cumsum()])

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """One row, as a view of `values`. A slice, a mask or an array of indices gives a Ragged."""
        if hasattr(index, "detach"):  # PyTorch, which may be on a device
            index = to_array("index", index)
        starts = self._edges[:-1][index]
        stops = self._edges[1:][index]
        if not np.ndim(starts):
            return self.values[int(starts) : int(stops)]
        lengths = (stops - starts).reshape(-1)
        taken = (stops.reshape(-1) - lengths.cumsum()).repeat(lengths) + np.arange(lengths.sum())
        found = self._of(values_at(self.values, taken), stops - starts)
        found.lengths = self.lengths[np.arange(len(self))[index].reshape(-1)]
        return found

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError("a Ragged is no single array; use its .values, .lengths or .padded()")

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, values {self.values.dtype} {tuple(self.values.shape)})"

    def padded(self, fill: Any = 0, length: int | None = None) -> Any:
        """An array like `values`, of shape (rows, length, ...), with `fill` after each row's end.

        `length` is the longest row's by default, and may not be less.
        """
        lengths = np.diff(self._edges)
        values = self.values
        longest = int(lengths.max(initial=0))
        length = longest if length is None else whole_option("length", length, 0, 2**40)
        if length < longest:
            raise InvalidInput(
                f"length is {length:,}, but a row has {longest:,} elements; to cut rows short, "
                f"take padded()[:, :{length}]"
            )
        shape = (len(self), length, *values.shape[1:])
        is_real = np.arange(length) < lengths[:, None]
        if hasattr(values, "at"):  # JAX, whose arrays never change
            full = values.__array_namespace__().full(shape, fill, values.dtype)
            return full.at[is_real.nonzero()].set(values)
        if isinstance(values, np.ndarray):
            fill = cast("fill", to_array("fill", fill), values.dtype, "the Ragged", never_warn)
            padded = np.full(shape, fill)
        else:  # PyTorch
            padded = values.new_full(shape, fill)
        _indexable(padded)[is_real] = _indexable(values)
        return padded

    def _rows(self, items: Any) -> Any:
        """The rows of some items of a batch, with all of their steps."""
        return self[np.arange(len(self)).reshape(self._shape)[items]]

    def _map(self, function: Callable[[Any], Any]) -> Self:
        moved = self.__new__(type(self))
        moved.values = function(self.values)
        moved.lengths = function(self.lengths)
        moved._edges = self._edges
        moved._shape = self._shape
        moved._is_typed = self._is_typed
        return moved


def values_at(values: Any, index: Any) -> Any:
    """`values[index]`, for an array of NumPy, JAX or PyTorch of any dtype."""
    found = _indexable(values)[index]
    return found if found.dtype == values.dtype else found.view(values.dtype)


def _indexable(values: Any) -> Any:
    """PyTorch cannot index some unsigned and float8 dtypes by an array, so this views integers."""
    if hasattr(values, "detach") and str(values.dtype).startswith(("torch.uint", "torch.float8")):
        return values.view(getattr(sys.modules["torch"], f"int{8 * values.element_size()}"))
    return values


def _row(index: int, row: Any) -> Array:
    array = to_array(f"row {index} of a Ragged", [] if row is None else row)
    if not array.ndim:
        raise InvalidInput(f"row {index} of a Ragged is one number, not an array; {_ONE_ROW}")
    return array


def _dtype(given: Any, rows: list[Array]) -> np.dtype[Any]:
    if given is None:
        return common_dtype(row.dtype for row in rows) if rows else DTYPES["float64"]
    try:
        is_name = isinstance(given, str) and given in DTYPES  # NumPy may not know it yet
        return DTYPES[given if is_name else np.dtype(given).name]
    except (TypeError, KeyError):
        raise InvalidInput(f"dtype is {given!r}, but must be one of {', '.join(DTYPES)}") from None
