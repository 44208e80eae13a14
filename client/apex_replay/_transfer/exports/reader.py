"""Reads an export's arrays side by side, some rows at a time."""

from collections.abc import Iterator, Mapping

import numpy as np

from apex_replay._transfer.exports import values
from apex_replay._transfer.exports.layout import MANIFEST, FileLayout
from apex_replay._transfer.files.column import Chunk, Column, array_of, side_by_side
from apex_replay._transfer.page import Page, checked_positions
from apex_replay._transfer.request import Request
from apex_replay_core.errors import InvalidInput

_MAX_MANIFEST_BYTES = 16 << 20


class ExportReader:
    """For an open file.

    Attributes:
        schema, items: of what `pages` yields.
        template: the schema's containers.
        size_bytes: of all its arrays.
        priority: the name of the array of priorities.
    """

    def __init__(self, columns: Mapping[str, Column], request: Request) -> None:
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
        self.schema, self.priority = layout.schema, layout.priority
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
            layout.columns[field]: values.Values(self.schema.fields[field], column, lengths)
            for (field, column), lengths in zip(self._values.items(), layout.lengths, strict=True)
        }
        episode_mask = np.random.default_rng().integers(2**62)  # so that a second import is apart
        start = 0
        for chunks in side_by_side(self._columns, self.items):
            arrays = {name: array_of(chunk) for name, chunk in chunks.items()}
            count = len(arrays[layout.priority])
            for rows in values.in_pages(list(readers.values()), arrays, count):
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
                yield page
            start += count
        for reader in readers.values():
            reader.finish()
