"""Reads the datasets of an HDF5 file with h5py, some rows at a time.

A file can refer to others, by external links, virtual datasets and external storage. None of those
is followed, since a downloaded file could otherwise copy any file of its user's into a table.
"""

import contextlib
import dataclasses
import functools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from apex_replay._transfer.files.column import (
    Chunk,
    Column,
    Memo,
    Part,
    largest_row_bytes,
    numbers,
    unusable,
)
from apex_replay._transfer.files.paths import EPISODE_GROUP, natural_order
from apex_replay._values import variable
from apex_replay._values.ragged import Ragged
from apex_replay._values.variable import Encoded
from apex_replay_core import limits
from apex_replay_core.arrays import Array
from apex_replay_core.codec import values
from apex_replay_core.codec.nest import BYTES, RAGGED, TEXT, Field, Variable, variable_nest
from apex_replay_core.dtypes import DTYPES
from apex_replay_core.errors import InvalidInput

DAMAGE = (OSError, RuntimeError, KeyError, ValueError, TypeError)

_IN_OTHER_FILES = (
    "refers to other files, which import never opens unasked (if you trust it, copy its values "
    "into a dataset of this file)"
)
_LEADS_NOWHERE = "is a link that leads nowhere, or through too many others"
_MAX_ENTRIES = 16 * limits.FIELDS
_MAX_LINKS = 8
# A compressed chunk is unpacked whole for any of its rows, so up to this much is read ahead.
_READ_AHEAD_BYTES = 64 << 20
_MEASURED_ROWS = 256


@contextlib.contextmanager
def parts(path: Path, memo: Memo) -> Iterator[Iterable[Part]]:
    # With no cache for each dataset, since chunks are read whole and once.
    with h5py.File(path, "r", rdcc_nbytes=0) as file:
        yield _parts(file, memo)


def _parts(file: Any, memo: Memo) -> Iterator[Part]:
    """A part for each group such as robomimic's data/demo_0, or else one for the whole file."""
    for parent in (file, _child(file, "data")):
        if not isinstance(parent, h5py.Group):
            continue
        names = sorted(filter(EPISODE_GROUP.fullmatch, parent), key=natural_order)
        if not names or isinstance(_child(parent, names[0]), h5py.Dataset):
            continue
        beside = [posixpath.join(parent.name[1:], name) for name in set(parent).difference(names)]
        if parent is not file:
            beside += [name for name in file if name != "data"]
        for name in names:
            path = posixpath.join(parent.name[1:], name)
            if not isinstance(group := _child(parent, name), h5py.Group):
                cause = group if isinstance(group, str) else "is no group, as its neighbours are"
                raise InvalidInput(f"{path!r} {cause}")
            yield Part(path, _columns(group, memo), sorted(beside))
        return
    yield Part("", _columns(file, memo))


def _child(group: Any, name: str, links_left: int = _MAX_LINKS) -> Any:
    """A group or a dataset of this same file; or else the reason why there is none."""
    link = group.get(name, getlink=True)
    if isinstance(link, h5py.HardLink):
        return group[name]
    if isinstance(link, h5py.ExternalLink):
        return _IN_OTHER_FILES
    if link is None or not links_left:
        return _LEADS_NOWHERE
    # A soft link is followed a step at a time, since an external link may lie on its way.
    found = group.file if link.path.startswith("/") else group
    steps = [step for step in link.path.split("/") if step not in ("", ".")]
    for step in steps:
        if not isinstance(found, h5py.Group):
            return found if isinstance(found, str) else _LEADS_NOWHERE
        found = _child(found, step, 0 if len(steps) > 1 else links_left - 1)
    return found


def _columns(root: Any, memo: Memo) -> dict[str, Callable[[], Column]]:
    columns: dict[str, Callable[[], Column]] = {}
    groups = [("", root)]
    entries = 0
    for prefix, group in groups:
        for own_name in group:
            if (entries := entries + 1) > _MAX_ENTRIES:
                raise InvalidInput(f"it has over {_MAX_ENTRIES:,} groups and datasets for an item")
            name = f"{prefix}{own_name}"
            child = _child(group, own_name)
            if isinstance(child, h5py.Dataset):
                columns[name] = functools.partial(_column, name, child, memo)
            elif isinstance(child, str):
                columns[name] = functools.partial(unusable, name, child)
            elif isinstance(child, h5py.Group):
                if name.count("/") >= limits.NEST_DEPTH:
                    raise InvalidInput(f"{name!r} is nested over {limits.NEST_DEPTH} levels deep")
                groups.append((f"{name}/", child))
    return columns


def _column(name: str, dataset: Any, memo: Memo) -> Column:
    # Checked before the shape, since a virtual dataset may open its sources to get that.
    settings = dataset.id.get_create_plist()
    if settings.get_layout() == h5py.h5d.VIRTUAL or settings.get_external_count():
        return unusable(name, _IN_OTHER_FILES)
    shape = dataset.shape or ()
    column = numbers(name, shape, dataset.dtype, functools.partial(_chunks, dataset))
    for index in range(settings.get_nfilters()):
        if not h5py.h5z.filter_avail(code := settings.get_filter(index)[0]):
            problem = f"needs HDF5's filter {code} (set HDF5_PLUGIN_PATH to hdf5plugin's plugins)"
            return dataclasses.replace(column, problem=problem)
    kind = _variable_of(dataset.dtype)
    if kind is None or not column.rows or 0 in shape or len(shape) - 1 > limits.DIMENSIONS:
        return column

    def chunks(rows: int) -> Iterator[Encoded]:
        return (_encoded(name, kind, array) for array in _chunks(dataset, rows))

    if dataset.name not in memo:
        _check_lengths(name, dataset)
        memo[dataset.name] = largest_row_bytes(chunks(_MEASURED_ROWS))
    row = variable_nest(kind, shape[1:])
    return Column(name, column.rows, row, memo[dataset.name], chunks)


def _check_lengths(name: str, dataset: Any) -> None:
    """libhdf5 allocates the length that a variable value claims, before it finds that it is wrong.

    A value is stored as 4 bytes of length, an address, and 4 bytes of index. Compressed chunks are
    not looked into; gzip's own checksum covers those.
    """
    settings = dataset.id.get_create_plist()
    file = dataset.file.id
    if not dataset.dtype.hasobject or settings.get_nfilters():
        return
    address_bytes, _ = file.get_create_plist().get_sizes()
    stored = np.dtype([("length", "<u4"), ("rest", f"V{address_bytes + 4}")])

    def check(found: Array) -> None:
        if (length := int(found["length"].max(initial=0))) > file.get_filesize():
            raise InvalidInput(f"it is damaged: a value of {name!r} claims a length of {length:,}")

    def check_chunk(chunk: Any) -> None:
        check(np.frombuffer(dataset.id.read_direct_chunk(chunk.chunk_offset)[1], stored))

    if dataset.chunks:
        dataset.id.chunk_iter(check_chunk)
    elif (offset := dataset.id.get_offset()) is not None:
        check(np.memmap(dataset.file.filename, stored, "r", offset, (dataset.size,)))


def _variable_of(dtype: np.dtype[Any]) -> Variable | None:
    if strings := h5py.check_string_dtype(dtype):
        return Variable(TEXT if strings.encoding == "utf-8" else BYTES)
    elements = h5py.check_vlen_dtype(dtype)
    if elements is not None and np.dtype(elements).name in DTYPES:
        return Variable(RAGGED, np.dtype(elements).name)
    return None


def _encoded(name: str, kind: Variable, array: Any) -> Encoded:
    if kind.kind == RAGGED:
        found = variable.encode(name, Ragged(array.flat, kind.dtype), has_rows=True)
        assert found
        return Encoded(kind, found.cells.reshape(array.shape))
    cells = values.object_array(map(bytes, array.flat), array.shape)
    values.check_contents(Field((name,), DTYPES["uint32"], (), kind), set(cells.flat))
    return Encoded(kind, cells)


def _chunks(dataset: Any, rows: int) -> Iterator[Chunk]:
    if not dataset.shape:
        yield np.reshape(dataset[()], 1)
        return
    if dataset.chunks and not dataset.dtype.hasobject:
        chunk_rows = dataset.chunks[0]
        row_bytes = dataset.nbytes // max(len(dataset), 1)
        rows = max(
            rows - rows % chunk_rows, min(chunk_rows, _READ_AHEAD_BYTES // (row_bytes + 1)), 1
        )
    for start in range(0, len(dataset), rows):
        yield dataset[start : start + rows]
