"""Reads the arrays of one .npz side by side, some rows at a time."""

import collections
import contextlib
import shlex
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from apex_replay_cli.npz import foreign
from apex_replay_cli.npz.column import Column
from apex_replay_cli.npz.layout import MANIFEST, FileLayout
from apex_replay_proto.arrays import Array
from apex_replay_proto.codec.schema import DTYPES
from apex_replay_proto.errors import InvalidInput, ReplayError

_MAX_MANIFEST_BYTES = 16 << 20
# How much of a file's arrays in Fortran order is in memory at a time.
_WINDOW_BYTES = 64 << 20
# A pickled object up to this size is taken for a setting, such as a seed of None.
_SMALL_PICKLE_BYTES = 1024
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, tokenize.TokenError, SyntaxError)


class Reader:
    """An open file, whose pages can be read once, by one thread.

    Attributes:
        items: how many rows its arrays have.
        without_rows: the entries that are left out for having none, by their names in the file.
    """

    def __init__(
        self,
        path: Path,
        new_names: Mapping[str, str],
        priority: str | None,
        stack: contextlib.ExitStack,
    ) -> None:
        """Only the arrays in `new_names` are read. `priority` is one of the new names."""
        archive = stack.enter_context(_open(path))
        columns = {
            name: Column(archive, entry, stack)
            for name, entry in _arrays_in(archive).items()
            if name in new_names
        }
        manifest = columns.pop(MANIFEST, None)
        counts = collections.Counter(column.rows for column in columns.values() if column.rows)
        self.items = max(counts, key=lambda rows: (counts[rows], rows), default=0)
        self.without_rows = [name for name, c in columns.items() if _has_no_rows(c, self.items)]
        kept = [column for name, column in columns.items() if name not in self.without_rows]
        if self.without_rows and not kept:
            raise InvalidInput("it has only single values, and no array with a row for each item")
        _check_columns(kept, self.items)
        self._columns: dict[str, Column] = {}
        for column in kept:
            name = new_names[column.name]
            if (other := self._columns.setdefault(name, column)) is not column:
                raise InvalidInput(f"--rename makes {name!r} of {other.name!r} and {column.name!r}")
        arrays = {name: column.row for name, column in self._columns.items()}
        if manifest is None:
            self.layout = FileLayout.from_names(arrays, priority)
        elif priority is not None:
            raise InvalidInput("it is an export, which has its priorities; leave out --priority")
        else:
            _check_columns([manifest], manifest.rows)
            data = manifest.read(min(manifest.rows, _MAX_MANIFEST_BYTES)).tobytes()
            self.layout = FileLayout.from_manifest(data, arrays)

    def pages(self, rows: int) -> Iterator[tuple[int, dict[str, Any], Array | None]]:
        """The number of items, their data and their priorities, for each page."""
        layout = self.layout
        window_pages = max(_WINDOW_BYTES // (rows * layout.schema.item_bytes), 1)
        pages = {name: column.pages(rows, window_pages) for name, column in self._columns.items()}
        for start in range(0, self.items, rows):
            arrays = {name: next(own) for name, own in pages.items()}
            priorities = arrays[layout.priority] if layout.priority else None
            yield min(rows, self.items - start), layout.nested(arrays), priorities


def _has_no_rows(column: Column, items: int) -> bool:
    if not column.is_scalar:
        return not column.rows and items > 0
    # numpy.savez pickles a dict of arrays as one value. Its size shows whether rows would fit.
    return not column.dtype.hasobject or column.size_bytes <= max(items, _SMALL_PICKLE_BYTES)


def _check_columns(columns: Collection[Column], items: int) -> None:
    """Names every array that cannot be a field, so that one more run is enough."""
    usual = next((column.name for column in columns if column.rows == items), "")
    problems = {}
    for column in columns:
        if column.dtype.hasobject:
            problems[column.name] = (
                f"has dtype {column.dtype} and needs pickle, which can run any code (save a dict "
                f"as the arrays {column.name}/KEY)"
            )
        elif column.dtype.name not in DTYPES:
            problems[column.name] = f"has dtype {column.dtype}"
        elif column.rows != items:
            problems[column.name] = f"has {column.rows:,} rows, but {usual!r} has {items:,}"
    if problems:
        causes = "; ".join(f"{name!r} {problem}" for name, problem in problems.items())
        flags = " ".join(f"--skip {shlex.quote(name)}" for name in problems)
        raise InvalidInput(
            f"{causes}. Each array must hold bools or numbers, with a row for each item. Save "
            f"them that way, or leave out what the items do not need with {flags}"
        )


def _open(path: Path) -> zipfile.ZipFile:
    if cause := foreign.other_format(path):
        raise InvalidInput(cause)
    return zipfile.ZipFile(path)


def _arrays_in(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    # Archivers add folders and notes of their own, such as __MACOSX/._obs.npy.
    entries = {e.filename: e for e in archive.infolist() if not e.filename.startswith("__MACOSX/")}
    if cause := foreign.other_archive(entries):
        raise InvalidInput(cause)
    return {name.removesuffix(".npy"): e for name, e in entries.items() if name.endswith(".npy")}


def array_names(path: Path) -> list[str]:
    with naming(path), _open(path) as archive:
        return list(_arrays_in(archive))


@contextlib.contextmanager
def reading(path: Path, new_names: Mapping[str, str], priority: str | None) -> Iterator[Reader]:
    with naming(path), contextlib.ExitStack() as stack:
        yield Reader(path, new_names, priority, stack)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Whatever is wrong with the file becomes an InvalidInput that names it."""
    try:
        yield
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
