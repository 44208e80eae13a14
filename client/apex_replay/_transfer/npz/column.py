"""Reads one array of an .npz, some rows at a time. Nothing is ever unpickled."""

import contextlib
import math
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.lib import format as npy

from apex_replay_proto.arrays import Array
from apex_replay_proto.codec.nest import ARRAY, BYTES, TEXT, Nest, Variable, variable_nest
from apex_replay_proto.errors import InvalidInput

# The header before a zip entry's data. It ends in the lengths of the two fields that follow it.
_ENTRY_HEADER = struct.Struct("<26xHH")
_READ_BYTES = 64 << 10


class Column:
    """An open entry of the archive. `stack` closes it, and any other file that it opens.

    It owns its position in the entry, so one thread reads it.
    """

    def __init__(
        self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, stack: contextlib.ExitStack
    ) -> None:
        self.name = entry.filename.removesuffix(".npy")
        self._archive, self._entry, self._stack = archive, entry, stack
        self._stream = stream = stack.enter_context(archive.open(entry))
        try:
            is_first = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, is_fortran, self.dtype = read(stream)
            if min(shape, default=0) < 0:
                raise ValueError(f"its shape is {shape}")
        except (ValueError, TypeError) as error:
            raise InvalidInput(f"{self.name!r} is not a NumPy array: {error}") from None
        self.is_scalar = not shape
        self.rows = shape[0] if shape else 0
        self.row = Nest(ARRAY, dtype=self.dtype.name, shape=shape[1:])
        if self.dtype.kind in "US" and self.dtype.itemsize and 0 not in self.row.shape:
            self.row = variable_nest(Variable(TEXT if self.dtype.kind == "U" else BYTES), shape[1:])
        self._header_bytes = stream.tell()
        self.size_bytes = entry.file_size - self._header_bytes
        self.row_bytes = self.dtype.itemsize * math.prod(self.row.shape)
        self.is_fortran = is_fortran and len(shape) > 1 and math.prod(shape) > 0
        self._done = 0

    def read(self, rows: int) -> Array:
        """The next rows of an array in C order."""
        self._done += rows
        size = rows * self.row_bytes
        data = self._stream.read(size)
        # Reading to the end is also what makes zipfile compare the checksum.
        if len(data) < size or (self._done == self.rows and self._stream.read(1)):
            raise self._wrong_length()
        return np.frombuffer(data, self.dtype).reshape(rows, *self.row.shape)

    def pages(self, rows: int, window_pages: int) -> Iterator[Array]:
        """The whole array. In Fortran order, `window_pages` pages are in memory at a time."""
        if not self.is_fortran:
            for start in range(0, self.rows, rows):
                yield self.read(min(rows, self.rows - start))
            return
        window_rows = rows * window_pages
        source, offset = self._seekable(is_one_window=self.rows <= window_rows)
        for start in range(0, self.rows, window_rows):
            window = self._gather(source, offset, start, min(window_rows, self.rows - start))
            for first in range(0, len(window), rows):
                yield np.array(window[first : first + rows], order="C")
            del window  # before the next one is made

    def _gather(self, source: IO[bytes], offset: int, start: int, count: int) -> Array:
        """Some rows of an array in Fortran order, which has a run of all rows for each element."""
        elements, size = math.prod(self.row.shape), self.dtype.itemsize
        run_bytes = self.rows * size
        window = np.empty((elements, count), self.dtype)
        step = max(_READ_BYTES // run_bytes, 1)
        for first in range(0, elements, step):
            runs = window[first : first + step]
            source.seek(offset + first * run_bytes + start * size)
            wanted = (len(runs) - 1) * run_bytes + count * size
            if len(data := source.read(wanted)) < wanted:
                raise self._wrong_length()
            runs[:] = np.ndarray(runs.shape, self.dtype, data, strides=(run_bytes, size))
        return window.reshape(*reversed(self.row.shape), count).T

    def _seekable(self, is_one_window: bool) -> tuple[IO[bytes], int]:
        """A file that holds the array's bytes, and their offset. The checksum is compared first."""
        while self._stream.read(_READ_BYTES):
            pass
        if self._stream.tell() - self._header_bytes != self.rows * self.row_bytes:
            raise self._wrong_length()
        if self._entry.compress_type == zipfile.ZIP_STORED and self._archive.filename:
            file = self._stack.enter_context(open(self._archive.filename, "rb"))  # noqa: SIM115
            file.seek(self._entry.header_offset)
            lengths = _ENTRY_HEADER.unpack(file.read(_ENTRY_HEADER.size))
            return file, file.tell() + sum(lengths) + self._header_bytes
        # zipfile seeks in a compressed entry by unpacking it again, here once for each window. A
        # temporary file saves that time, where there is room for one.
        if not is_one_window:
            with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
                copy = attempt.enter_context(tempfile.TemporaryFile())
                self._stream.seek(self._header_bytes)
                shutil.copyfileobj(self._stream, copy)
                copy.flush()
                self._stack.push(attempt.pop_all())
                return copy, 0
        return self._stream, self._header_bytes

    def _wrong_length(self) -> InvalidInput:
        return InvalidInput(f"{self.name!r} is not as long as its header says")
