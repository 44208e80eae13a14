"""Reads the arrays of one .npz side by side, some rows at a time."""

import collections
import contextlib
import itertools
import shlex
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from apex_replay._transfer.npz import foreign, values
from apex_replay._transfer.npz.column import Column
from apex_replay._transfer.npz.layout import MANIFEST, FileLayout
from apex_replay._transfer.npz.page import NoRoom, Page
from apex_replay._transfer.npz.selection import is_within
from apex_replay_proto import limits
from apex_replay_proto.arrays import Array, Ints
from apex_replay_proto.codec.nest import DTYPES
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
        row_bytes: what one takes in them all, not counting an export's variable values.
        without_rows: the entries that are left out for having none, by their names in the file.
        makes_next_obs: its obs has one more row than that, and each page gets a next_obs from it.
    """

    def __init__(
        self,
        path: Path,
        new_names: Mapping[str, str],
        priority: str | None,
        has_episodes: bool,
        stack: contextlib.ExitStack,
    ) -> None:
        """Only the arrays in `new_names` are read. `priority` is one of the new names."""
        archive = stack.enter_context(_open(path))
        columns = {
            name: Column(archive, entry, stack)
            for name, entry in _arrays_in(archive).items()
            if name in new_names
        }
        self.size_bytes = sum(column.size_bytes for column in columns.values())
        manifest = columns.pop(MANIFEST, None)
        exported = None if manifest is None else _exported_layout(manifest, columns, new_names)
        self._values = _take_values(exported, columns) if exported else []
        self._longer = _obs_with_extra_row(columns, new_names) if has_episodes else []
        self.makes_next_obs = bool(self._longer)
        self.items = _usual_rows([c for c in columns.values() if c not in self._longer])
        self.without_rows = [name for name, c in columns.items() if _has_no_rows(c, self.items)]
        kept = [column for name, column in columns.items() if name not in self.without_rows]
        if self.without_rows and not kept:
            raise InvalidInput("it has only single values, and no array with a row for each item")
        _check_columns(kept, self.items, self._longer)
        self._columns: dict[str, Column] = {}
        for column in kept:
            name = new_names[column.name]
            if (other := self._columns.setdefault(name, column)) is not column:
                raise InvalidInput(f"--rename makes {name!r} of {other.name!r} and {column.name!r}")
        arrays = {name: column.row for name, column in self._columns.items()}
        arrays |= {f"next_{new_names[column.name]}": column.row for column in self._longer}
        self.row_bytes = max(sum(column.row_bytes for column in kept), 1)
        if exported is None:
            self.layout = FileLayout.from_names(arrays, priority, has_episodes)
        elif priority is not None:
            raise InvalidInput("it is an export, which has its priorities; leave out --priority")
        else:
            self.layout = exported
            if (
                self._longer
                or {*self._columns, *(own.name for own in self._values)} != exported.arrays().keys()
            ):
                raise InvalidInput("it is an export, but its arrays differ in their rows")
            if has_episodes and not self.layout.schema.has_episodes:
                raise InvalidInput(
                    "it is an export of a table without episodes, so its rows need not follow "
                    "each other; leave out --episodes"
                )

    def pages(self, rows: int) -> Iterator[Page]:
        window_pages = max(_WINDOW_BYTES // (rows * self.row_bytes), 1)
        pages = {name: column.pages(rows, window_pages) for name, column in self._columns.items()}
        longer = [name for name, column in self._columns.items() if column in self._longer]
        pages |= {name: _with_next_row(pages[name]) for name in longer}
        for start in range(0, self.items, rows):
            arrays = {name: next(own) for name, own in pages.items()}
            for name in longer:
                arrays[name], arrays[f"next_{name}"] = arrays[name][:-1], arrays[name][1:]
            for part in values.in_pages(self._values, arrays, min(rows, self.items - start)):
                yield self._page({name: array[part] for name, array in arrays.items()}, part)
        for reader in self._values:
            reader.finish()

    def _page(self, arrays: dict[str, Array], rows: slice) -> Page:
        layout = self.layout
        fields: dict[str, object] = {
            name: values.as_text(name, array) if array.dtype.kind in "US" else array
            for name, array in arrays.items()
        }
        fields |= {own.name: own.read(arrays[own.lengths_name]) for own in self._values}
        return Page(
            rows.stop - rows.start,
            layout.nested(fields),
            arrays[layout.priority] if layout.priority else None,
            layout.is_exported,
            _integers(arrays, layout.episode),
            _integers(arrays, layout.position),
        )


def _exported_layout(
    manifest: Column, columns: Mapping[str, Column], new_names: Mapping[str, str]
) -> FileLayout:
    _check_columns([manifest], manifest.rows)
    data = manifest.read(min(manifest.rows, _MAX_MANIFEST_BYTES)).tobytes()
    rows = {new_names[name]: column.row for name, column in columns.items() if not column.is_scalar}
    return FileLayout.from_manifest(data, rows)


def _take_values(layout: FileLayout, columns: dict[str, Column]) -> list[values.Values]:
    """Takes those of an export's variable fields out of `columns`, as they have other rows."""
    schema, found = layout.schema, []
    for field, lengths in zip(schema.variable, layout.lengths, strict=True):
        if (column := columns.pop(layout.columns[field], None)) is None:
            raise InvalidInput(f"--rename cannot make {layout.columns[field]!r} of another array")
        found.append(values.Values(schema.fields[field], column, lengths))
    return found


def _usual_rows(columns: Collection[Column]) -> int:
    counts = collections.Counter(column.rows for column in columns if column.rows)
    return max(counts, key=lambda rows: (counts[rows], rows), default=0)


def _obs_with_extra_row(
    columns: Mapping[str, Column], new_names: Mapping[str, str]
) -> list[Column]:
    """The arrays of obs, if they end with the observation after the last step."""
    obs = [column for name, column in columns.items() if is_within(new_names[name], "obs")]
    steps = _usual_rows([column for column in columns.values() if column not in obs])
    has_next_obs = any(is_within(new_names[name], "next_obs") for name in columns)
    is_longer = steps and not has_next_obs and all(column.rows == steps + 1 for column in obs)
    return obs if is_longer else []


def _with_next_row(pages: Iterator[Array]) -> Iterator[Array]:
    """Each page, followed by the first row of the next."""
    for page, following in itertools.pairwise(itertools.chain(pages, [None])):
        assert page is not None
        yield page if following is None else np.concatenate([page, following[:1]])


def _integers(arrays: Mapping[str, Array], name: str | None) -> Ints | None:
    if name is None:
        return None
    array = arrays[name]
    if array.dtype.kind not in "iu" or array.size != len(array):
        raise InvalidInput(
            f"{name!r} says where each step belongs, so it must be one integer for each row, but "
            f"has dtype {array.dtype} and rows of shape {array.shape[1:]}; --rename it to store it"
        )
    return array.reshape(-1).astype(np.int64)


def _has_no_rows(column: Column, items: int) -> bool:
    if not column.is_scalar:
        return not column.rows and items > 0
    # numpy.savez pickles a dict of arrays as one value. Its size shows whether rows would fit.
    return not column.dtype.hasobject or column.size_bytes <= max(items, _SMALL_PICKLE_BYTES)


def _check_columns(
    columns: Collection[Column], items: int, longer: Collection[Column] = ()
) -> None:
    """Names every array that cannot be a field, so that one more run is enough."""
    usual = next((column.name for column in columns if column.rows == items), "")
    problems = {}
    for column in columns:
        if column.dtype.hasobject:
            problems[column.name] = (
                f"has dtype {column.dtype} and needs pickle, which can run any code (save a dict "
                f"as the arrays {column.name}/KEY)"
            )
        elif column.row.dtype not in DTYPES:
            problems[column.name] = f"has dtype {column.dtype}"
        elif len(column.row.shape) > limits.DIMENSIONS:
            problems[column.name] = (
                f"has rows of {len(column.row.shape)} axes, but the limit is {limits.DIMENSIONS}"
            )
        elif column.rows != items + (column in longer):
            problems[column.name] = f"has {column.rows:,} rows, but {usual!r} has {items:,}"
            if column.rows == items + 1:
                problems[column.name] += " (with --episodes, an array named obs may have one more)"
    if problems:
        causes = "; ".join(f"{name!r} {problem}" for name, problem in problems.items())
        flags = " ".join(f"--skip {shlex.quote(name)}" for name in problems)
        raise InvalidInput(
            f"{causes}. Each array must hold bools, numbers or strings, with a row for each item. "
            f"Save them that way, or leave out what the items do not need with {flags}"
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
def reading(
    path: Path, new_names: Mapping[str, str], priority: str | None, has_episodes: bool = False
) -> Iterator[Reader]:
    with naming(path), contextlib.ExitStack() as stack:
        yield Reader(path, new_names, priority, has_episodes, stack)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Whatever is wrong with the file becomes an InvalidInput that names it."""
    try:
        yield
    except NoRoom:
        raise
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
