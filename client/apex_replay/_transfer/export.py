"""Writes a table's items, priorities and episodes to an .npz file, whole or not at all.

A zip file holds one array after the other, and a header needs the number of rows. So the scanned
pages are first spooled, compressed, beside the file.
"""

import contextlib
import dataclasses
import os
import secrets
import stat
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import lz4.block
import numpy as np
from numpy.lib import format as npy

from apex_replay._backend import Backend
from apex_replay._scan import Scan
from apex_replay._transfer.export_layout import MANIFEST, FileLayout
from apex_replay._transfer.files.npz import saved_dtype
from apex_replay._transfer.import_options import Progress
from apex_replay._transfer.page import PAGE_BYTES, page_items
from apex_replay_core.arrays import Array, byte_rows
from apex_replay_core.codec.nest import Nest
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_core.file_system import try_to_set_group

# With several shards, a file keeps their items in order only page by page.
_PAGES_A_SHARD = 64
# An array that LZ4 shrinks to less than this is worth deflating.
_COMPRESSIBLE = 0.7


def export_to(backend: Backend, path: Path, force: bool, progress: Progress) -> int:
    if os.path.exists(path) and not force:
        raise InvalidInput(f"{path} exists; add --force, or force=True, to replace it")
    scan = Scan(backend)
    if scan.schema is None or not scan.sizes:
        raise InvalidInput(f"table {backend.table!r} is empty, so there is nothing to export")
    layout = FileLayout.for_export(scan.schema)
    pages = _pages(scan, scan.schema, progress)
    return _write(path, layout, pages, lambda fraction: progress("writing", fraction, ""))


def _pages(scan: Scan, schema: Schema, progress: Progress) -> Iterator[list[Array]]:
    """Each has the arrays of `FileLayout.arrays`."""
    step = page_items(schema.item_bytes)
    done = 0
    if len(scan.sizes) > 1:
        step = min(step, max(scan.sizes) // _PAGES_A_SHARD + 1)
    for shard, page, rows in scan.pages(step, PAGE_BYTES):
        arrays = []
        lengths = []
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
        if page.episode_ends is not None:
            arrays.append(page.episode_ends[rows])
        yield arrays
        done += rows.stop
        progress("reading", done / sum(scan.sizes), f"{done:,} items")


@dataclasses.dataclass
class _Spooled:
    """Where the compressed pieces of one array lie in the spool."""

    row: Nest
    rows: int = 0
    size_bytes: int = 0
    pieces: list[tuple[int, int]] = dataclasses.field(
        default_factory=list
    )  # each one's offset and size


def _write(
    path: Path, layout: FileLayout, pages: Iterable[list[Array]], report: Callable[[float], object]
) -> int:
    """Each page has the layout's `arrays`. Returns the number of items.

    After the last page, `report` is told the share of the file that is written so far.
    """
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with tempfile.TemporaryFile(dir=path.parent) as spool:
            arrays = {name: _Spooled(row) for name, row in layout.arrays().items()}
            _spool(pages, list(arrays.values()), spool)
            with (
                _create_like(partial, path) as file,
                zipfile.ZipFile(file, "w", compresslevel=1) as archive,
            ):
                _fill(archive, layout, arrays, spool, report)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return arrays[layout.priority].rows


@contextlib.contextmanager
def _create_like(new: Path, old: Path) -> Iterator[IO[bytes]]:
    """A new file that is at no time open to anyone who cannot read `old`, if that exists."""
    before = old.stat() if old.exists() else None
    mode = 0o666 if before is None else 0o600
    with open(new, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if before is not None:
            mode = stat.S_IMODE(before.st_mode)
            if not try_to_set_group(new, before.st_gid):
                mode &= ~stat.S_IRWXG
            new.chmod(mode)
        yield file


def _spool(pages: Iterable[list[Array]], arrays: list[_Spooled], spool: IO[bytes]) -> None:
    for page in pages:
        for own, array in zip(arrays, page, strict=True):
            own.rows = own.rows + len(array)
            own.size_bytes = own.size_bytes + array.nbytes
            if array.size:
                own.pieces.append((spool.tell(), spool.write(lz4.block.compress(byte_rows(array)))))


def _fill(
    archive: zipfile.ZipFile,
    layout: FileLayout,
    arrays: dict[str, _Spooled],
    spool: IO[bytes],
    report: Callable[[float], object],
) -> None:
    done = 0
    total = spool.tell()
    schema = layout.schema
    names = dict(zip((each.path for each in schema.fields), layout.columns, strict=True))
    in_key_order = [names[path] for path in schema.nest.paths_in_key_order()]
    for name in dict.fromkeys([*in_key_order, *arrays]):
        own = arrays[name]
        is_small = sum(size for _, size in own.pieces) < _COMPRESSIBLE * own.size_bytes
        archive.compression = zipfile.ZIP_DEFLATED if is_small else zipfile.ZIP_STORED
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            descr = npy.dtype_to_descr(saved_dtype(own.row.dtype))
            header = {"descr": descr, "fortran_order": False}
            npy.write_array_header_1_0(member, header | {"shape": (own.rows, *own.row.shape)})
            for start, size in own.pieces:
                spool.seek(start)
                member.write(lz4.block.decompress(spool.read(size)))
                report((done := done + size) / total)
    with archive.open(f"{MANIFEST}.npy", "w") as member:
        npy.write_array(member, np.frombuffer(layout.manifest(), np.uint8))
