"""Writes an .npz from pages of rows.

A zip file holds one array after the other, and a header needs the number of rows. So the pages are
first spooled, compressed, beside the file. The file appears whole or not at all.
"""

import secrets
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import lz4.block
import numpy as np
from numpy.lib import format as npy

from apex_replay._transfer.npz.layout import MANIFEST, FileLayout
from apex_replay_proto.arrays import Array, byte_rows
from apex_replay_proto.codec.schema import DTYPES, Field

# An array that LZ4 shrinks to less than this is worth deflating.
_COMPRESSIBLE = 0.7

# Where each compressed piece of one array starts in the spool, and its size.
_Pieces = list[tuple[int, int]]


def write(
    path: Path, layout: FileLayout, pages: Iterable[list[Array]], report: Callable[[float], None]
) -> int:
    """Each page has the fields, then the layout's added arrays. Returns the number of items.

    After the last page, `report` is told the share of the file that is written so far.
    """
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with tempfile.TemporaryFile(dir=path.parent) as spool:
            items, pieces = _spool(pages, len(layout.columns) + len(layout.added), spool)
            with zipfile.ZipFile(partial, "x", compresslevel=1) as archive:
                _fill(archive, layout, items, pieces, spool, report)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return items


def _spool(
    pages: Iterable[list[Array]], arrays: int, spool: IO[bytes]
) -> tuple[int, list[_Pieces]]:
    items, pieces = 0, [_Pieces() for _ in range(arrays)]
    for page in pages:
        items += len(page[0])
        for own, array in zip(pieces, page, strict=True):
            if array.size:
                own.append((spool.tell(), spool.write(lz4.block.compress(byte_rows(array)))))
    return items, pieces


def _fill(
    archive: zipfile.ZipFile,
    layout: FileLayout,
    items: int,
    pieces: list[_Pieces],
    spool: IO[bytes],
    report: Callable[[float], None],
) -> None:
    # The added arrays get paths that no field has: those start with a name.
    added = [Field((i,), DTYPES["int64" if i else "float64"], ()) for i in range(len(layout.added))]
    done, total = 0, spool.tell()
    arrays = zip(
        [*layout.columns, *layout.added], [*layout.schema.fields, *added], pieces, strict=True
    )
    by_path = {field.path: (name, field, own) for name, field, own in arrays}
    for path in (*layout.schema.nest.paths_in_key_order(), *(field.path for field in added)):
        name, field, own = by_path[path]
        is_small = sum(size for _, size in own) < _COMPRESSIBLE * items * field.size_bytes
        archive.compression = zipfile.ZIP_DEFLATED if is_small else zipfile.ZIP_STORED
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            _write_header(member, field, items)
            for start, size in own:
                spool.seek(start)
                member.write(lz4.block.decompress(spool.read(size)))
                report((done := done + size) / total)
    with archive.open(f"{MANIFEST}.npy", "w") as member:
        npy.write_array(member, np.frombuffer(layout.manifest(), np.uint8))


def _write_header(member: IO[bytes], field: Field, items: int) -> None:
    header = {"descr": field.dtype.str, "fortran_order": False, "shape": (items, *field.shape)}
    npy.write_array_header_1_0(member, header)
