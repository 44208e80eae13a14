"""Reads the arrays of an .npz side by side, some rows at a time. Nothing is ever unpickled."""

import contextlib
import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from apex_replay_cli.npz.layout import MANIFEST, FileLayout
from apex_replay_proto.arrays import Array
from apex_replay_proto.errors import InvalidInput, ReplayError
from apex_replay_proto.schema import ARRAY, DTYPES, Nest

_MAX_MANIFEST_BYTES = 16 << 20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, tokenize.TokenError, SyntaxError)


class _Column:
    def __init__(self, name: str, stream: IO[bytes], stack: contextlib.ExitStack) -> None:
        self._name, self._stream, self._stack = name, stream, stack
        try:
            is_first = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, is_fortran, self._dtype = read(stream)
        except (ValueError, TypeError) as error:
            raise InvalidInput(f"{name!r} is not a NumPy array: {error}") from None
        way_out = f"leave it out with --skip {name!r}"
        if self._dtype.name not in DTYPES:
            raise InvalidInput(
                f"{name!r} has dtype {self._dtype}, but must hold bools or numbers. Object arrays "
                f"need pickle, which can run any code; save plain arrays, or {way_out}"
            )
        if not shape or min(shape) < 0:
            raise InvalidInput(f"{name!r} has shape {shape}, not a row for each item; {way_out}")
        self.rows, self.row = shape[0], Nest(ARRAY, dtype=self._dtype.name, shape=shape[1:])
        self._row_bytes = self._dtype.itemsize * math.prod(self.row.shape)
        self._is_by_column = is_fortran and len(shape) > 1 and math.prod(shape) > 0
        self._mapped: Array | None = None
        self._done = 0

    def read(self, rows: int) -> Array:
        start, self._done = self._done, self._done + rows
        if self._is_by_column:
            self._mapped = self._map() if self._mapped is None else self._mapped
            return np.array(self._mapped[start : self._done], order="C")
        size = rows * self._row_bytes
        data = self._stream.read(size)
        # Reading to the end is also what makes zipfile compare the checksum.
        if len(data) < size or (self._done == self.rows and self._stream.read(1)):
            raise InvalidInput(f"{self._name!r} is not as long as its header says")
        return np.frombuffer(data, self._dtype).reshape(rows, *self.row.shape)

    def _map(self) -> Array:
        """In Fortran order a row is spread over the whole array, so it is unpacked to disk."""
        spool = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(self._stream, spool)
        if spool.tell() != self.rows * self._row_bytes:
            raise InvalidInput(f"{self._name!r} is not as long as its header says")
        spool.flush()
        return np.memmap(spool, self._dtype, "r", shape=(self.rows, *self.row.shape), order="F")


class Reader:
    def __init__(
        self, path: Path, priority: str | None, skip: Collection[str], stack: contextlib.ExitStack
    ) -> None:
        archive = stack.enter_context(zipfile.ZipFile(path))
        # Archivers add folders and notes of their own, such as __MACOSX/._obs.npy.
        members = {
            member.removesuffix(".npy"): member
            for member in archive.namelist()
            if member.endswith(".npy") and not member.startswith("__MACOSX/")
        }
        if unknown := set(skip) - members.keys():
            raise InvalidInput(f"it has no array {min(unknown)!r} to skip")
        self._columns = {
            name: _Column(name, stack.enter_context(archive.open(member)), stack)
            for name, member in members.items()
            if name not in skip
        }
        manifest = self._columns.pop(MANIFEST, None)
        arrays = {name: column.row for name, column in self._columns.items()}
        if manifest is None:
            self.layout = FileLayout.from_names(arrays, priority)
        elif priority is not None:
            raise InvalidInput("it is an export, which has its priorities; leave out --priority")
        else:
            data = manifest.read(min(manifest.rows, _MAX_MANIFEST_BYTES)).tobytes()
            self.layout = FileLayout.from_manifest(data, arrays)
        first = self.layout.columns[0]
        self.items: int = self._columns[first].rows
        for name, column in self._columns.items():
            if column.rows != self.items:
                raise InvalidInput(
                    f"{name!r} has {column.rows:,} rows, but {first!r} has {self.items:,}"
                )

    def pages(self, rows: int) -> Iterator[tuple[int, dict[str, Any], Array | None]]:
        """The number of items, their data and their priorities, for each page."""
        layout = self.layout
        for start in range(0, self.items, rows):
            count = min(rows, self.items - start)
            arrays = {name: column.read(count) for name, column in self._columns.items()}
            data = layout.schema.nest.build(arrays[name] for name in layout.columns)
            yield count, data, arrays[layout.priority] if layout.priority else None


@contextlib.contextmanager
def reading(path: Path, priority: str | None, skip: Collection[str]) -> Iterator[Reader]:
    """Whatever is wrong with the file, now or as it is read, is an InvalidInput that names it."""
    try:
        with contextlib.ExitStack() as stack:
            yield Reader(path, priority, skip, stack)
    except InvalidInput as error:
        raise InvalidInput(f"cannot import {path}: {error}") from None
    except _DAMAGE as error:
        raise InvalidInput(
            f"cannot import {path}: it is damaged, or no .npz file ({error})"
        ) from None
    except ReplayError:  # the service's, though some are OSErrors too
        raise
    except OSError as error:
        raise InvalidInput(f"cannot import {path}: {error.strerror or error}") from None
