"""Reads the arrays of an .npz file, some rows at a time. Nothing is ever unpickled."""

import contextlib
import dataclasses
import functools
import math
import shutil
import struct
import sys
import tempfile
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from apex_replay._transfer.files import foreign
from apex_replay._transfer.files.column import Chunk, Column, Memo, Part, numbers
from apex_replay._transfer.files.paths import EPISODE_GROUP, natural_order
from apex_replay._values import variable
from apex_replay_core import limits
from apex_replay_core.arrays import Array
from apex_replay_core.codec.nest import BYTES, TEXT, Variable, variable_nest
from apex_replay_core.dtypes import DTYPES, NARROW_NAMES
from apex_replay_core.errors import InvalidInput

DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, tokenize.TokenError, SyntaxError)
PICKLED = "needs pickle, which can run any code"

# The header before a zip entry's data. It ends in the lengths of the two fields that follow it.
_ENTRY_HEADER = struct.Struct("<26xHH")
_READ_BYTES = 64 << 10
# How many chunks of an array in Fortran order are in memory at a time.
_WINDOW_CHUNKS = 4
# A pickled object up to this size is taken for a setting, such as a seed of None.
_SMALL_PICKLE_BYTES = 1024
# What numpy.savez makes of narrow floats, and the way to save them.
_UNNAMED_FLOATS = {
    "void16": 'save bfloat16 as array.view([("bfloat16", "<u2")])',
    "void8": 'save a float8 by its name, as in array.view([("float8_e4m3fn", "u1")])',
}
# NumPy parses a header with `ast`, which fails in Python 3.11 if two threads use it at once.
_parsing = threading.Lock()


def saved_dtype(name: str) -> np.dtype[Any]:
    """How an .npy file holds a dtype. It has no name for a narrow float, so those are records.

    The one field of a record has the dtype's name and its bits, as in [("bfloat16", "<u2")].
    """
    dtype = DTYPES[name]
    return np.dtype([(name, f"<u{dtype.itemsize}")]) if name in NARROW_NAMES else dtype


def _meant_dtype(saved: np.dtype[Any]) -> np.dtype[Any]:
    """The inverse of `saved_dtype`."""
    name = saved.names[0] if saved.names else ""
    return DTYPES[name] if name in NARROW_NAMES and saved == saved_dtype(name) else saved


@contextlib.contextmanager
def parts(path: Path, memo: Memo) -> Iterator[Collection[Part]]:
    with zipfile.ZipFile(path) as archive:
        # Archivers add folders and notes of their own, such as __MACOSX/._obs.npy.
        entries = [each for each in archive.infolist() if not each.filename.startswith("__MACOSX/")]
        foreign.check_archive([entry.filename for entry in entries])
        columns = {
            entry.filename.removesuffix(".npy"): functools.partial(_column, archive, entry)
            for entry in entries
            if entry.filename.endswith(".npy")
        }
        yield _in_groups(columns) or [Part("", dict(columns))]


def _in_groups(columns: Mapping[str, Callable[[], Column]]) -> list[Part]:
    """A part for each episode, if all arrays are named like episode_0/obs."""
    groups: dict[str, Part] = {}
    for name, column in columns.items():
        group, _, rest = name.partition("/")
        if not (rest and EPISODE_GROUP.fullmatch(group)):
            return []
        groups.setdefault(group, Part(group, {})).columns[rest] = column
    return [groups[name] for name in sorted(groups, key=natural_order)]


def _column(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Column:
    array = _Array(archive, entry)
    name = array.name
    dtype = array.dtype
    row_shape = array.shape[1:]
    column = numbers(name, array.shape, dtype, array.chunks)
    if dtype.hasobject:
        # numpy.savez pickles a dict of arrays as one value, which must not pass for a setting.
        is_setting = column.is_scalar and entry.file_size - array.start <= _SMALL_PICKLE_BYTES
        problem = f"has dtype {dtype} and {PICKLED} (save a dict as the arrays {name}/KEY)"
        rows = column.rows if is_setting or not column.is_scalar else 1
        return dataclasses.replace(column, rows=rows, is_scalar=is_setting, problem=problem)
    if way := _UNNAMED_FLOATS.get(dtype.name):
        problem = f"has dtype {dtype}, which does not say what it holds ({way})"
        return dataclasses.replace(column, problem=problem)
    is_text = dtype.kind in "US" and dtype.itemsize and 0 not in row_shape
    if is_text and len(row_shape) <= limits.DIMENSIONS:
        row = variable_nest(Variable(TEXT if dtype.kind == "U" else BYTES), row_shape)
        return dataclasses.replace(column, row=row, problem="")
    return column


class _Array:
    """One entry of the archive, as its header describes it."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        self.name = entry.filename.removesuffix(".npy")
        self._archive = archive
        self._entry = entry
        with archive.open(entry) as stream:
            try:
                is_first = npy.read_magic(stream) == (1, 0)
                read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
                with _parsing:
                    self.shape, is_fortran, saved = read(stream)
                if min(self.shape, default=0) < 0:
                    raise ValueError(f"its shape is {self.shape}")
            except (ValueError, TypeError) as error:
                raise InvalidInput(f"{self.name!r} is not a NumPy array: {error}") from None
            self.start = stream.tell()
        self.dtype = _meant_dtype(saved)
        self._rows = self.shape[0] if self.shape else 1
        self._row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        self._is_fortran = is_fortran and len(self.shape) > 1 and math.prod(self.shape) > 0

    def chunks(self, rows: int) -> Iterator[Chunk]:
        with self._archive.open(self._entry) as stream:
            stream.read(self.start)
            read = self._in_fortran_order if self._is_fortran else self._in_c_order
            for array in read(stream, rows):
                yield self._as_text(array) if self.dtype.kind in "US" else array

    def _in_c_order(self, stream: IO[bytes], rows: int) -> Iterator[Array]:
        for start in range(0, self._rows, rows):
            count = min(rows, self._rows - start)
            data = stream.read(count * self._row_bytes)
            # Reading to the end is also what makes zipfile compare the checksum.
            is_last = start + count == self._rows
            if len(data) < count * self._row_bytes or (is_last and stream.read(1)):
                raise self._wrong_length()
            yield np.frombuffer(data, self.dtype).reshape(count, *self.shape[1:])

    def _in_fortran_order(self, stream: IO[bytes], rows: int) -> Iterator[Array]:
        window_rows = rows * _WINDOW_CHUNKS
        with contextlib.ExitStack() as stack:
            source, offset = self._seekable(stream, self._rows <= window_rows, stack)
            for start in range(0, self._rows, window_rows):
                window = self._gather(source, offset, start, min(window_rows, self._rows - start))
                for first in range(0, len(window), rows):
                    yield np.array(window[first : first + rows], order="C")
                del window  # before the next one is made

    def _gather(self, source: IO[bytes], offset: int, start: int, count: int) -> Array:
        """Some rows of an array in Fortran order, which has a run of all rows for each element."""
        elements = math.prod(self.shape[1:])
        size = self.dtype.itemsize
        run_bytes = self._rows * size
        window = np.empty((elements, count), self.dtype)
        step = max(_READ_BYTES // run_bytes, 1)
        for first in range(0, elements, step):
            runs = window[first : first + step]
            source.seek(offset + first * run_bytes + start * size)
            wanted = (len(runs) - 1) * run_bytes + count * size
            if len(data := source.read(wanted)) < wanted:
                raise self._wrong_length()
            runs[:] = np.ndarray(runs.shape, self.dtype, data, strides=(run_bytes, size))
        return window.reshape(*reversed(self.shape[1:]), count).T

    def _seekable(
        self, stream: IO[bytes], is_one_window: bool, stack: contextlib.ExitStack
    ) -> tuple[IO[bytes], int]:
        """A file that holds the array's bytes, and their offset. The checksum is compared first."""
        while stream.read(_READ_BYTES):
            pass
        if stream.tell() - self.start != self._rows * self._row_bytes:
            raise self._wrong_length()
        if self._entry.compress_type == zipfile.ZIP_STORED and self._archive.filename:
            file = stack.enter_context(open(self._archive.filename, "rb"))  # noqa: SIM115
            file.seek(self._entry.header_offset)
            lengths = _ENTRY_HEADER.unpack(file.read(_ENTRY_HEADER.size))
            return file, file.tell() + sum(lengths) + self.start
        # zipfile seeks in a compressed entry by unpacking it again, here once for each window. A
        # temporary file saves that time, where there is room for one.
        if not is_one_window:
            with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
                copy = attempt.enter_context(tempfile.TemporaryFile())
                stream.seek(self.start)
                shutil.copyfileobj(stream, copy)
                copy.flush()
                stack.push(attempt.pop_all())
                return copy, 0
        return stream, self.start

    def _as_text(self, strings: Array) -> Chunk:
        strings = np.ascontiguousarray(strings, strings.dtype.newbyteorder("="))
        if strings.dtype.kind == "U" and (strings.view(np.uint32) > sys.maxunicode).any():
            raise InvalidInput(f"{self.name!r} has a character that is not one of Unicode's")
        return variable.encode(self.name, strings, has_rows=True) or strings

    def _wrong_length(self) -> InvalidInput:
        return InvalidInput(f"{self.name!r} is not as long as its header says")
