"""The files of one import, read as one run of items with the same fields, dtypes and key order."""

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Generator, Iterable, Iterator
from pathlib import Path

from apex_replay._transfer.dataset.export_reader import ExportReader
from apex_replay._transfer.dataset.fields import CommonFields
from apex_replay._transfer.dataset.user_file_reader import UserFileReader
from apex_replay._transfer.export_layout import MANIFEST
from apex_replay._transfer.files import formats, paths
from apex_replay._transfer.files.column import Column, Memo, Part
from apex_replay._transfer.import_options import ImportRequest, Progress
from apex_replay._transfer.page import Page
from apex_replay._transfer.steps.alignment import Sign
from apex_replay._transfer.steps.checks import Endings
from apex_replay._transfer.steps.field_names import is_within
from apex_replay_core import limits
from apex_replay_core.codec.schema import listed
from apex_replay_core.errors import InvalidInput

_MAX_ARRAYS = 4 * limits.FIELDS


class Dataset:
    """The files of an import. Making it checks their headers, and one thread then reads them.

    Attributes:
        rows, size_bytes: of all the files' arrays.
        fields: None if the files have no rows.
        priorities: the names of the arrays that hold them, and None if a file has none.
        skipped, without_rows, left_out: the entries that are left out: by --skip, for having no
            rows, and for being no part of a step. Like `renamed`, they go by the files' names.
        counts: as a UserFileReader's, for all the files of the last `pages`.
    """

    def __init__(self, request: ImportRequest, progress: Progress) -> None:
        self._request = request
        self.files = paths.files_in(request.paths)
        self._memos: dict[Path, Memo] = {file: {} for file in self.files}
        self._new_names = self._select()
        self._priority = request.priority and self._new_names.get(
            request.priority, request.priority
        )
        self._pinned = [old.rstrip("/") for old, new in request.rename if old == new]
        self.videos = paths.videos_in(request.paths)
        self.without_rows: dict[str, None] = {}
        self.left_out: dict[str, None] = {}
        self.renamed: dict[str, str] = {}
        self.priorities: dict[str | None, None] = {}
        self.counts = collections.Counter[str]()
        self.rows = self.size_bytes = 0
        self.fields: CommonFields | None = None
        self._signs = Sign(0)
        for done, file in enumerate(self.files):
            progress("opening", done / len(self.files), f"{done:,} files")
            with self._opened(file) as parts:
                for part in parts:
                    with _naming(part):
                        self._add(file, part)

    def pages(self) -> Generator[tuple[Page, str], None, None]:
        """Yields each page, with a prefix for errors that names its file and its first row."""
        self.counts.clear()
        if self.fields is None:
            return
        endings = Endings()
        for file in self.files:
            with self._opened(file) as parts:
                for part in parts:
                    with _naming(part):
                        yield from self._pages_of(file, part, self.fields, endings)
        with formats.naming(self._name()):
            endings.check()

    def _name(self) -> str:
        """How an error about all the files names them."""
        return (
            str(self.files[0]) if len(self.files) == 1 else f"the set of {len(self.files):,} files"
        )

    def _select(self) -> dict[str, str]:
        names: dict[str, None] = {}
        for file in self.files:
            with self._opened(file) as parts:
                for part in parts:
                    names |= dict.fromkeys(part.columns)
        new_names = _new_names(names, self._request.skip, self._request.rename)
        self.skipped = [name for name in names if name not in new_names]
        self.skipped_by_prefix = not set(self._request.skip).issuperset(self.skipped)
        return new_names

    @contextlib.contextmanager
    def _opened(self, file: Path) -> Iterator[Iterator[Part]]:
        memo = self._memos[file]
        with formats.naming(file):
            memo["format"] = memo.get("format") or formats.format_of(file)
        with formats.opened(file, memo["format"], memo) as parts:
            yield iter(parts)

    def _reader(self, file: Path, part: Part) -> UserFileReader | ExportReader:
        columns: dict[str, Column] = {}
        for old, open_column in part.columns.items():
            if (name := self._new_names.get(old)) is None:
                continue
            if name in columns:
                raise InvalidInput(f"--rename makes {name!r} of {columns[name].name!r} and {old!r}")
            if len(columns) > _MAX_ARRAYS:
                raise InvalidInput(f"it has over {_MAX_ARRAYS:,} arrays, far too many for an item")
            columns[name] = dataclasses.replace(open_column(), name=old)
        if MANIFEST in columns:
            return ExportReader(columns, self._request)
        memo = self._memos[file]
        is_npz = memo["format"] is formats.NPZ
        options = (self._request, self._priority, self._pinned)
        return UserFileReader(columns, *options, bool(part.name), is_npz, memo)

    def _add(self, file: Path, part: Part) -> None:
        reader = self._reader(file, part)
        self.left_out |= dict.fromkeys(part.left_out)
        if isinstance(reader, UserFileReader):
            self.without_rows |= dict.fromkeys(reader.without_rows)
            self._signs |= reader.signs()
            if reader.plan:
                self.left_out |= dict.fromkeys(reader.plan.left_out)
                self.renamed |= reader.plan.renamed
        if not reader.items:
            return
        self.rows += reader.items
        self.size_bytes += reader.size_bytes
        self.priorities[reader.priority] = None
        owner = f"{part.name} of {file}" if part.name else str(file)
        self.fields = self.fields or CommonFields(reader.schema, owner, reader.template)
        self.fields.add(reader.schema, reader.lists if isinstance(reader, UserFileReader) else ())
        if isinstance(reader, UserFileReader) and reader.plan and reader.plan.is_complete:
            self.fields.pair_observations()

    def _pages_of(
        self, file: Path, part: Part, fields: CommonFields, endings: Endings
    ) -> Iterator[tuple[Page, str]]:
        reader = self._reader(file, part)
        if isinstance(reader, ExportReader):
            pages = reader.pages()
        else:
            pages = reader.pages(self._signs, endings)
        for page in pages:
            where = f"in {part.name}, " if part.name else ""
            where += f"counting from row {page.first_row:,}, " if page.first_row else ""
            yield page._replace(data=fields.fitted(page.data)), f"cannot import {file}: {where}"
        if isinstance(reader, UserFileReader):
            self.counts += reader.counts


@contextlib.contextmanager
def _naming(part: Part) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"in {part.name}, {error}" if part.name else str(error)) from None


def _new_names(
    names: Collection[str], skip: Iterable[str], rename: Iterable[tuple[str, str]]
) -> dict[str, str]:
    """The new name of each array that is kept. --skip and --rename go by the files' own names."""
    skipped = {name for prefix in skip for name in _skipped(names, prefix)}
    kept = [name for name in names if name not in skipped]
    renames = _renames(kept, rename)
    return {name: _renamed(name, renames) for name in kept}


def _skipped(names: Collection[str], prefix: str) -> list[str]:
    """A whole name means that array alone, so that skipping obs leaves obs_next."""
    if prefix in names:
        return [prefix]
    found = [name for name in names if name.startswith(prefix) and name != MANIFEST]
    if not prefix or not found:
        raise InvalidInput(f"there is no array {prefix!r} to skip, only {listed(names)}")
    return found


def _renames(names: Collection[str], pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for pair in pairs:
        old, new = (part.removesuffix("/") for part in pair)
        if not old or not all(new.split("/")) or MANIFEST in (old, new):
            given = "=".join(filter(None, pair))
            raise InvalidInput(f"--rename is {given!r}, but must be OLD=NEW, as in rew=reward")
        if not any(is_within(name, old) for name in names):
            raise InvalidInput(f"there is no array {old!r} to rename, only {listed(names)}")
        if renames.setdefault(old, new) != new:
            raise InvalidInput(f"--rename gives {old!r} two names, {renames[old]!r} and {new!r}")
    return renames


def _renamed(name: str, renames: dict[str, str]) -> str:
    old = max((old for old in renames if is_within(name, old)), key=len, default=None)
    return name if old is None else renames[old] + name.removeprefix(old)
