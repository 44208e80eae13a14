"""Writes a table's items, priorities and episodes to an .npz file."""

import os
from collections.abc import Iterator
from pathlib import Path

from apex_replay._backend import Backend
from apex_replay._scan import Scan
from apex_replay._transfer.exports import writer
from apex_replay._transfer.exports.layout import FileLayout
from apex_replay._transfer.page import PAGE_BYTES, page_items
from apex_replay._transfer.progress import Progress
from apex_replay_core.arrays import Array
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput

# With several shards, a file keeps their items in order only page by page.
_PAGES_A_SHARD = 64


def export_to(backend: Backend, path: Path, force: bool, progress: Progress) -> int:
    if os.path.exists(path) and not force:
        raise InvalidInput(f"{path} exists; add --force, or force=True, to replace it")
    scan = Scan(backend)
    if scan.schema is None or not scan.sizes:
        raise InvalidInput(f"table {backend.table!r} is empty, so there is nothing to export")
    layout, pages = FileLayout.for_export(scan.schema), _pages(scan, scan.schema, progress)
    return writer.write(path, layout, pages, lambda fraction: progress("writing", fraction, ""))


def _pages(scan: Scan, schema: Schema, progress: Progress) -> Iterator[list[Array]]:
    """Each has the arrays of `FileLayout.arrays`."""
    step, done = page_items(schema.item_bytes), 0
    if len(scan.sizes) > 1:
        step = min(step, max(scan.sizes) // _PAGES_A_SHARD + 1)
    for shard, page, rows in scan.pages(step, PAGE_BYTES):
        arrays, lengths = [], []
        for field, column in zip(schema.fields, page.columns.arrays, strict=True):
            if variable := field.variable:
                joined, sizes = column.joined(rows)
                arrays.append(joined.view(variable.dtype or "uint8").reshape(-1, *variable.shape))
                lengths.append(sizes // variable.element_bytes)
            else:
                arrays.append(column[rows])
        arrays += [*lengths, page.priorities[rows]]
        if page.episodes is not None:
            # An episode that went on at another shard kept its name, but is a new one.
            arrays += [page.episodes[rows, 0] ^ shard, page.episodes[rows, 1].copy()]
        yield arrays
        done += rows.stop
        progress("reading", done / sum(scan.sizes), f"{done:,} items")
