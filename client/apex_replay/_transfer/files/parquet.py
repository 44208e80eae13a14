"""Reads the columns of a Parquet file with pyarrow, some rows at a time.

A struct's fields are columns of their own. Lists of numbers are arrays if all have one length, and
ragged if only their outer length differs. Any other list or map, and text with nulls, is free-form.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from apex_replay._transfer.files.column import Chunk, Column, Memo, Part, numbers, unusable
from apex_replay._transfer.page import PAGE_BYTES
from apex_replay._values import variable
from apex_replay._values.objects import Objects
from apex_replay._values.variable import Encoded
from apex_replay_core.arrays import Array
from apex_replay_core.codec import values
from apex_replay_core.codec.nest import BYTES, OBJECTS, RAGGED, TEXT, Variable, variable_nest
from apex_replay_core.errors import InvalidInput

DAMAGE = (pa.ArrowException, OSError, UnicodeDecodeError, KeyError)

# Without a buffer, pyarrow reads a column's whole row group, which may be all of the file.
_BUFFER_BYTES = 256 << 10
_MEASURED_ROWS = 1024


class _Survey(NamedTuple):
    """What reading a column through has shown."""

    lengths: list[set[int]]  # of its lists at each depth, though never more than two
    nulls: list[bool]  # whether there are any at each depth, the last being that of the values
    row_bytes: int


@contextlib.contextmanager
def parts(path: Path, memo: Memo) -> Iterator[Collection[Part]]:
    # pyarrow gets an open file, since it would take a name that looks like a URL for one.
    with pa.OSFile(str(path)) as file:
        metadata = pq.read_metadata(file)
        columns: dict[str, Callable[[], Column]] = {}
        schema = pq.ParquetFile(file, metadata=metadata).schema_arrow
        fields: list[tuple[tuple[str, ...], Any]] = [((each.name,), each.type) for each in schema]
        while fields:
            steps, kind = fields.pop(0)
            if pa.types.is_struct(kind):
                fields[:0] = [((*steps, field.name), field.type) for field in kind]
                continue
            leaf = _Leaf(file, metadata, steps, kind)
            if leaf.name in columns:
                raise InvalidInput(f"it has two columns named {leaf.name!r}")
            columns[leaf.name] = functools.partial(leaf.column, memo)
        yield [Part("", columns)]


class _Leaf:
    """A column that is no struct, and may lie in one."""

    def __init__(self, file: Any, metadata: Any, steps: tuple[str, ...], kind: Any) -> None:
        self.name = "/".join(steps)
        self._file = file
        self._metadata = metadata
        self._steps = steps
        self._given_kind = kind
        self._rows = metadata.num_rows
        self._depth = 0  # of its lists
        self._kind = _plain(kind)  # of the values in those lists
        while _is_list(self._kind):
            self._depth += 1
            self._kind = _plain(self._kind.value_type)

    def column(self, memo: Memo) -> Column:
        kind = self._kind
        types = pa.types
        is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
        if not self._rows or (is_number and not self._depth):
            return self._arrays(()) if is_number else unusable(self.name, "is empty", 0)
        if types.is_decimal(kind) or (types.is_temporal(kind) and self._depth):
            return unusable(self.name, f"has the type {self._given_kind}", self._rows)
        if self.name not in memo:
            memo[self.name] = self._survey()
        survey: _Survey = memo[self.name]
        if is_number and (column := self._lists(survey)):
            return column
        field = Variable(OBJECTS)
        if not (self._depth or any(survey.nulls)):
            if _is_text(kind) or types.is_temporal(kind):
                field = Variable(TEXT)
            elif "binary" in str(kind) and not types.is_nested(kind):
                field = Variable(BYTES)
        return self._variable(field, survey, functools.partial(self._cells, field))

    def _lists(self, survey: _Survey) -> Column | None:
        """Reads a column of lists. Returns None if they are not arrays, even ragged ones."""
        outer, *inner = survey.lengths
        has_gaps = any(survey.nulls[1:-1]) or (
            survey.nulls[-1] and not pa.types.is_floating(self._kind)
        )
        if has_gaps or any(len(lengths) != 1 or 0 in lengths for lengths in inner):
            return None
        shape = tuple(min(lengths) for lengths in inner)
        if len(outer) == 1 and 0 not in outer and not survey.nulls[0]:
            is_fixed = pa.types.is_fixed_size_list(_plain(self._given_kind))
            shape = (min(outer), *shape)
            if isinstance(tensor := self._given_kind, pa.FixedShapeTensorType):
                shape = tuple(tensor.shape)
                axes = tensor.permutation or []
                if axes != sorted(axes):
                    return unusable(self.name, "holds tensors that are not in C order", self._rows)
            return dataclasses.replace(self._arrays(shape), is_list=not is_fixed)
        field = Variable(RAGGED, self._dtype().name, shape)

        def cells(array: Any) -> Array:
            lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
            joined = np.ascontiguousarray(self._numbers(array)).view(np.uint8)
            return values.split(joined, lengths * field.element_bytes)

        return self._variable(field, survey, cells)

    def _arrays(self, shape: tuple[int, ...]) -> Column:
        def chunks(rows: int) -> Iterator[Chunk]:
            for array in self._read(rows):
                yield self._numbers(array).reshape(len(array), *shape)

        return numbers(self.name, (self._rows, *shape), self._dtype(), chunks)

    def _variable(self, field: Variable, survey: _Survey, cells: Callable[[Any], Array]) -> Column:
        def chunks(rows: int) -> Iterator[Chunk]:
            return (Encoded(field, cells(array)) for array in self._read(rows))

        return Column(self.name, self._rows, variable_nest(field, ()), survey.row_bytes, chunks)

    def _dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = pa.array([], self._kind).to_numpy(zero_copy_only=False).dtype
        return dtype

    def _numbers(self, array: Any) -> Array:
        """All that the rows hold, in order. A null is NaN, which is how pandas stores that."""
        for _ in range(self._depth):
            array = _decoded(array.flatten())
        if array.null_count and not pa.types.is_floating(self._kind):
            raise InvalidInput(
                f"{self.name!r} has nulls, which its type {self._kind} cannot hold in a table; "
                "fill them in, or save the column as floats, whose nulls become NaN"
            )
        found: Array = array.to_numpy(zero_copy_only=False)
        return found

    def _cells(self, field: Variable, array: Any) -> Array:
        if pa.types.is_temporal(array.type):
            array = array.cast(pa.string())
        if field.kind == OBJECTS:
            given = Objects(array.to_pylist(maps_as_pydicts="strict"))
            found = variable.encode(self.name, given, has_rows=True)
            assert found
            return found.cells
        array.validate(full=True)  # which checks that text is UTF-8
        return values.object_array(array.cast(pa.large_binary()).to_pylist())

    def _survey(self) -> _Survey:
        lengths: list[set[int]] = [set() for _ in range(self._depth)]
        nulls = [False] * (self._depth + 1)
        row_bytes = 1
        # A first guess, from what all columns take before a dictionary's values are repeated.
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        guess = max(group.total_byte_size // max(group.num_rows, 1) for group in groups)
        for array in self._read(min(max(PAGE_BYTES // (guess + 1), 1), _MEASURED_ROWS)):
            row_bytes = max(row_bytes, array.nbytes // len(array))
            for depth, own in enumerate(lengths):
                nulls[depth] |= bool(array.null_count)
                if len(own) < 2:
                    ends = pc.min_max(pc.list_value_length(array)).as_py().values()
                    own.update(length for length in ends if length is not None)
                array = _decoded(array.flatten())
            nulls[-1] |= bool(array.null_count)
        return _Survey(lengths, nulls, row_bytes)

    def _read(self, rows: int) -> Iterator[Any]:
        # A reader of its own, since the size of a batch is a setting of the reader.
        reader = pq.ParquetFile(
            self._file,
            metadata=self._metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        first, *others = self._steps
        for batch in reader.iter_batches(rows, columns=[".".join(self._steps)], use_threads=False):
            if len(batch):
                array = batch.column(first)
                yield _decoded(pc.struct_field(array, others) if others else array)


def _is_list(kind: Any) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _plain(kind: Any) -> Any:
    """The type of what `_decoded` gives."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _decoded(array: Any) -> Any:
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
