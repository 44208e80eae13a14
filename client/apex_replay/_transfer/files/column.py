"""One array of a file, whatever the file's format."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from apex_replay._transfer.page import page_items
from apex_replay._values.variable import Encoded
from apex_replay_core import limits
from apex_replay_core.arrays import Array
from apex_replay_core.codec.nest import ARRAY, Nest
from apex_replay_core.codec.values import cell_sizes
from apex_replay_core.dtypes import DTYPES
from apex_replay_core.errors import InvalidInput

# Some rows of a column: numbers, or the values of a variable field.
Chunk = Array | Encoded
# What has been learnt of one file by reading it through, so that later passes can skip that.
Memo = dict[object, Any]
_Key = TypeVar("_Key")


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """One array of a file. It can be read any number of times while the file is open."""

    name: str  # in the file
    rows: int
    row: Nest
    row_bytes: int  # in memory; where rows differ, the mean of the largest stretch of them
    # Yields all the rows, in chunks of about this many. A scalar is one row.
    chunks: Callable[[int], Iterator[Chunk]]
    is_scalar: bool = False
    is_list: bool = False  # its rows are lists, which only happen to be of one length
    problem: str = ""  # why it cannot be a field, as the rest of a sentence about it

    @property
    def is_number(self) -> bool:
        """Whether each row is one real number or flag."""
        is_real = not (self.problem or self.row.variable or self.row.dtype.startswith("complex"))
        return is_real and math.prod(self.row.shape) == 1

    def in_pages(self) -> Iterator[Chunk]:
        """Reads this column alone, a page at a time."""
        return self.chunks(page_items(self.row_bytes))

    def whole(self) -> Array:
        """Reads all of a short column of numbers."""
        return np.concatenate([np.empty(0, self.row.dtype), *map(flat, self.in_pages())])


class Part(NamedTuple):
    """The columns that share their rows: a whole file, or a group that holds one episode."""

    name: str  # of that group
    columns: dict[str, Callable[[], Column]]  # each is opened only if it is wanted
    left_out: Sequence[str] = ()  # what the file has beside its parts


def numbers(
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    chunks: Callable[[int], Iterator[Chunk]],
) -> Column:
    """The column of an array of this shape."""
    problem = ""
    if dtype.name not in DTYPES:
        problem = f"has dtype {dtype}"
    elif len(shape) - 1 > limits.DIMENSIONS:
        problem = f"has rows of {len(shape) - 1} axes, but the limit is {limits.DIMENSIONS}"
    row = Nest(ARRAY, dtype=dtype.name, shape=shape[1:])
    row_bytes = dtype.itemsize * math.prod(row.shape)
    return Column(name, shape[0] if shape else 0, row, row_bytes, chunks, not shape, False, problem)


def unusable(name: str, problem: str, rows: int = 1) -> Column:
    return Column(name, rows, Nest(ARRAY, dtype="uint8"), 1, lambda _: iter(()), problem=problem)


def computed(name: str, rows: int, dtype: str, values_at: Callable[[Array], Array]) -> Column:
    """A column that no file has. `values_at` gives the values of the rows with these numbers."""

    def chunks(step: int) -> Iterator[Chunk]:
        for start in range(0, rows, step):
            yield values_at(np.arange(start, min(start + step, rows)))

    return numbers(name, (rows,), DTYPES[dtype], chunks)


def usual_rows(columns: Iterable[Column]) -> int:
    counts = collections.Counter(column.rows for column in columns if column.rows)
    return max(counts, key=lambda rows: (counts[rows], rows), default=0)


def array_of(chunk: Chunk) -> Array:
    return chunk.cells if isinstance(chunk, Encoded) else chunk


def like(chunk: Chunk, array: Array) -> Chunk:
    """The inverse of `array_of`, for other rows of the same column."""
    return Encoded(chunk.variable, array) if isinstance(chunk, Encoded) else array


def flat(chunk: Chunk) -> Array:
    return array_of(chunk).reshape(-1)


def joined(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    return like(chunks[0], np.concatenate([array_of(chunk) for chunk in chunks]))


def largest_row_bytes(chunks: Iterable[Encoded]) -> int:
    """The mean size of a row in the chunk where that is greatest, for `Column.row_bytes`."""
    return max((int(cell_sizes(c.cells).sum()) // len(c.cells) for c in chunks), default=0) + 1


class Cursor:
    """Owns a position in a column, and the rest of the chunk there. One thread uses it."""

    def __init__(self, column: Column, chunk_rows: int) -> None:
        self._column = column
        self._chunks = column.chunks(chunk_rows)
        self._rest: Chunk = np.empty(0)

    def read(self, rows: int) -> Chunk:
        """The next rows, of which there must be at least one."""
        pieces = []
        while rows:
            if not len(array_of(self._rest)):
                if (chunk := next(self._chunks, None)) is None:
                    raise InvalidInput(f"{self._column.name!r} is not as long as its header says")
                self._rest = chunk
            pieces.append(self._rest[:rows])
            self._rest = self._rest[rows:]
            rows -= len(array_of(pieces[-1]))
        if not len(array_of(self._rest)):
            self._rest = np.empty(0)  # an empty view would keep its chunk in memory
        return joined(pieces)

    def finish(self) -> None:
        """Reads to the end, which is where a checksum is compared."""
        for _ in self._chunks:
            pass


def selected(column: Column, rows: int, is_kept: Callable[[Array], Array]) -> Column:
    """The column with only the `rows` rows whose numbers `is_kept` maps to true."""

    def chunks(step: int) -> Iterator[Chunk]:
        start = 0
        for chunk in column.chunks(step):
            count = len(array_of(chunk))
            kept = is_kept(np.arange(start, start + count))
            start += count
            if kept.any():
                yield chunk if kept.all() else chunk[kept]

    return dataclasses.replace(column, rows=rows, chunks=chunks)


def side_by_side(columns: Mapping[_Key, Column], rows: int) -> Iterator[dict[_Key, Chunk]]:
    """Reads columns that all have `rows` rows together, a page at a time."""
    step = page_items(sum(column.row_bytes for column in columns.values()))
    cursors = {key: Cursor(column, step) for key, column in columns.items()}
    for start in range(0, rows, step):
        yield {key: cursor.read(min(step, rows - start)) for key, cursor in cursors.items()}
    for cursor in cursors.values():
        cursor.finish()


def is_nonzero(chunk: Chunk) -> Array:
    """For each row, whether it holds anything but zeros."""
    array = array_of(chunk)
    return np.asarray(array.astype(np.bool_).reshape(len(array), -1).any(axis=1))
