"""Reads an export's arrays side by side, some rows at a time."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from apex_replay._transfer.export_layout import MANIFEST, FileLayout
from apex_replay._transfer.files.column import Chunk, Column, Cursor, array_of, flat, side_by_side
from apex_replay._transfer.import_options import ImportRequest
from apex_replay._transfer.page import PAGE_BYTES, Page, checked_positions
from apex_replay._values.variable import Encoded
from apex_replay_core import limits
from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec import values
from apex_replay_core.codec.nest import Field
from apex_replay_core.errors import InvalidInput

_MAX_MANIFEST_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 20


class ExportReader:
    """For an open file.

    Attributes:
        schema, items: of what `pages` yields.
        template: the schema's containers.
        size_bytes: of all its arrays.
        priority: the name of the array of priorities.
    """

    def __init__(self, columns: Mapping[str, Column], request: ImportRequest) -> None:
        manifest = columns[MANIFEST]
        if not manifest.is_number or manifest.rows > _MAX_MANIFEST_BYTES:
            raise InvalidInput(f"{MANIFEST!r} is not the manifest of an export")
        self._columns = {
            name: column
            for name, column in columns.items()
            if name != MANIFEST and not column.is_scalar
        }
        for column in self._columns.values():
            if column.problem:
                raise InvalidInput(f"it is an export, but {column.name!r} {column.problem}")
        rows = {name: column.row for name, column in self._columns.items()}
        self._layout = layout = FileLayout.from_manifest(manifest.whole().tobytes(), rows)
        self.schema = layout.schema
        self.priority = layout.priority
        self.template = self.schema.nest.build(None for _ in layout.columns)
        self.size_bytes = sum(column.rows * column.row_bytes for column in self._columns.values())
        # The values of variable fields have other rows.
        self._values = {
            field: self._columns.pop(layout.columns[field]) for field in self.schema.variable
        }
        self.items = max(column.rows for column in self._columns.values())
        if any(column.rows != self.items for column in self._columns.values()):
            raise InvalidInput("it is an export, but its arrays differ in their rows")
        if request.priority is not None:
            raise InvalidInput("it is an export, which has its priorities; leave out --priority")
        if request.episodes and not self.schema.has_episodes:
            raise InvalidInput(
                "it is an export of a table without episodes, so its rows need not follow "
                "each other; leave out --episodes"
            )

    def pages(self) -> Iterator[Page]:
        layout = self._layout
        readers = {
            layout.columns[field]: _VariableField(self.schema.fields[field], column, lengths)
            for (field, column), lengths in zip(self._values.items(), layout.lengths, strict=True)
        }
        episode_mask = np.random.default_rng().integers(2**62)  # so that a second import is apart
        start = 0
        for chunks in side_by_side(self._columns, self.items):
            arrays = {name: array_of(chunk) for name, chunk in chunks.items()}
            count = len(arrays[layout.priority])
            for rows in _in_pages(list(readers.values()), arrays, count):
                own = {name: array[rows] for name, array in arrays.items()}
                fields: dict[str, Chunk] = dict(own)
                for name, reader in readers.items():
                    fields[name] = reader.read(own[reader.lengths_name])
                page = Page(
                    rows.stop - rows.start,
                    self.schema.nest.build(fields[name] for name in layout.columns),
                    own[layout.priority],
                    is_exported=True,
                    first_row=start + rows.start,
                )
                if layout.episode and layout.position:
                    episodes = own[layout.episode].astype(np.int64) ^ episode_mask
                    positions = checked_positions(own[layout.position])
                    page = page._replace(episodes=episodes, positions=positions)
                if layout.end:
                    page = page._replace(ends=own[layout.end])
                yield page
            start += count
        for reader in readers.values():
            reader.finish()


class _VariableField:
    """Owns the position in the array of one field's values. One thread reads it, in order."""

    def __init__(self, field: Field, column: Column, lengths_name: str) -> None:
        self.name = column.name
        self.lengths_name = lengths_name
        self._field = field
        self._column = column
        self._left = column.rows
        self._cursor = Cursor(column, max(_CHUNK_BYTES // column.row_bytes, 1))

    def sizes(self, lengths: Array) -> Ints:
        """The bytes of values with these lengths."""
        most = min(self._left, limits.ITEM_BYTES // self._column.row_bytes)
        if (wrong := (lengths < 0) | (lengths > most)).any():
            raise InvalidInput(
                f"{self.lengths_name!r} has the length {lengths[wrong][0]:,}, but must have 0 to "
                f"{most:,}: the elements that are left in {self.name!r}, and fit in an item"
            )
        return lengths.astype(np.int64) * self._column.row_bytes

    def read(self, lengths: Array) -> Encoded:
        assert self._field.variable
        sizes = self.sizes(lengths)
        count = int(lengths.sum())
        self._left -= count
        if self._left < 0:
            raise self._wrong_sum()
        found = flat(self._cursor.read(count)) if count else np.empty(0, np.uint8)
        joined = np.ascontiguousarray(found, found.dtype.newbyteorder("="))
        cells = values.split(joined.view(np.uint8), sizes)
        values.check_contents(self._field, set(cells.flat))
        return Encoded(self._field.variable, cells)

    def finish(self) -> None:
        if self._left:
            raise self._wrong_sum()

    def _wrong_sum(self) -> InvalidInput:
        return InvalidInput(
            f"{self.lengths_name!r} does not add up to the {self._column.rows:,} elements of "
            f"{self.name!r}"
        )


def _in_pages(
    readers: Sequence[_VariableField], arrays: dict[str, Array], items: int
) -> Iterator[slice]:
    """Divides some rows, whose lengths are among these arrays, by the bytes of their values."""
    sizes = np.zeros(items, np.int64)
    for reader in readers:
        sizes += reader.sizes(arrays[reader.lengths_name]).reshape(items, -1).sum(axis=1)
    values.check_item_bytes("a row", int(sizes.max()))
    starts = np.unique(sizes.cumsum() // PAGE_BYTES, return_index=True)[1].tolist()
    return map(slice, starts, [*starts[1:], items])
