"""The files of one import, read as one run of items with the same fields, dtypes and key order."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from apex_replay._transfer.npz.episodes import EpisodeFinder
from apex_replay._transfer.npz.layout import FileLayout
from apex_replay._transfer.npz.page import NoRoom, Page, page_items
from apex_replay._transfer.npz.reader import array_names, naming, reading
from apex_replay._transfer.npz.selection import select
from apex_replay_proto.codec.nest import Nest, path_name
from apex_replay_proto.codec.nest import Path as FieldPath
from apex_replay_proto.codec.schema import Schema, difference
from apex_replay_proto.errors import InvalidInput


class Dataset:
    """Making one checks the files' headers. One thread reads them, a file at a time.

    Attributes:
        skipped, without_rows: the entries that are left out, by their names in the files.
        priorities: the arrays that hold them, and None if a file has none.
        episodes, breaks: as an EpisodeFinder's, for all the files of the last `read`.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        priority: str | None,
        skip: Collection[str],
        rename: Iterable[tuple[str, str]],
        has_episodes: bool,
        autoreset: str | None,
    ) -> None:
        if autoreset and not has_episodes:
            raise InvalidInput("--autoreset is for steps; add --episodes")
        self.files = _files(paths)
        names = dict.fromkeys(name for file in self.files for name in array_names(file))
        self._new_names = select(names, skip, rename)
        self._priority = priority and self._new_names.get(priority, priority)
        self.skipped = [name for name in names if name not in self._new_names]
        self.skipped_by_prefix = not set(skip).issuperset(self.skipped)
        self.without_rows: dict[str, None] = {}
        self.priorities: dict[str | None, None] = {}
        self.items = self.size_bytes = self.episodes = self.breaks = 0
        self._has_episodes, self._autoreset = has_episodes, autoreset
        self._first: tuple[Path, FileLayout] | None = None
        self._dtypes: dict[FieldPath, np.dtype[Any]] = {}
        for file in self.files:
            with reading(file, self._new_names, self._priority, has_episodes) as reader:
                self.without_rows |= dict.fromkeys(reader.without_rows)
                self.items += reader.items
                self.size_bytes += reader.size_bytes
                if reader.items:
                    self._add(file, reader.layout)

    def _add(self, file: Path, layout: FileLayout) -> None:
        self._first = first_file, first = self._first or (file, layout)
        if layout.schema.has_episodes != first.schema.has_episodes:
            raise InvalidInput(
                f"of it and {first_file}, only one has episodes; add --episodes if both hold "
                "steps, or import them into two tables"
            )
        if _without_dtypes(layout.schema) != _without_dtypes(first.schema):
            dtypes = {field.path: field.dtype for field in first.schema.fields}
            fields = [f._replace(dtype=dtypes.get(f.path, f.dtype)) for f in layout.schema.fields]
            cause = difference(first.schema.fields, fields, str(first_file))
            raise InvalidInput(f"{cause}. The files of one import must have the same fields.")
        # An episode whose rewards were all 0 may have been saved with integers.
        for path, dtype, *_ in layout.schema.fields:
            self._dtypes[path] = np.promote_types(self._dtypes.get(path, dtype), dtype)
        self.priorities[layout.priority] = None

    def read(self, consume: Callable[[Page], None]) -> None:
        """Passes on every page. An InvalidInput of `consume` is given the file and the row."""
        if self._first is None:
            return
        _, first = self._first
        template, self.episodes, self.breaks = first.nested(dict.fromkeys(first.columns)), 0, 0
        flags = [old for old, new in self._new_names.items() if new == "terminated"]
        for file in self.files:
            with reading(file, self._new_names, self._priority, self._has_episodes) as reader:
                schema, row = reader.layout.schema, 0
                own_flags = set(flags).intersection(array_names(file))
                finder = EpisodeFinder(reader.makes_next_obs, self._autoreset, own_flags)
                for page in reader.pages(page_items(reader.row_bytes)):
                    try:
                        page = page._replace(data=self._like(template, page.data))
                        if (kept := finder.named(page) if schema.has_episodes else page).items:
                            consume(kept)
                    except NoRoom:
                        raise
                    except InvalidInput as error:
                        where = f"counting from row {row:,}, " if row else ""
                        raise InvalidInput(f"{where}{error}") from None
                    row += page.items
                finder.finish()
                self.episodes += finder.episodes
                self.breaks += finder.breaks

    def _like(self, template: Any, data: Any, path: FieldPath = ()) -> Any:
        """`data` with its keys in the order of `template`'s, and in the files' common dtypes."""
        if isinstance(template, dict):
            return {key: self._like(template[key], data[key], (*path, key)) for key in template}
        if isinstance(template, tuple):
            parts = (self._like(part, data[i], (*path, i)) for i, part in enumerate(template))
            return getattr(template, "_make", tuple)(parts)
        if not isinstance(data, np.ndarray):  # None, or a variable field
            return data
        dtype = self._dtypes[path]
        if data.dtype.kind in "iu" and dtype.kind in "fc" and data.size:
            largest = max(int(data.max()), -int(data.min()))
            if largest > 2 ** (np.finfo(dtype).nmant + 1):
                raise InvalidInput(
                    f"{path_name(path)} has integers too large for {dtype}, which the other files "
                    "make it; save it with one dtype in all of them"
                )
        return data.astype(dtype, copy=False)


def _without_dtypes(schema: Schema) -> Nest:
    return schema.nest.bare().map(lambda _, array: array._replace(dtype=""))


def _files(paths: Sequence[Path]) -> list[Path]:
    files: dict[str, Path] = {}
    if not paths:
        raise InvalidInput("there is no file to import")
    for path in paths:
        with naming(path):
            found = _in_folder(path) if path.is_dir() else [path]
        for file in found:
            if (real_path := os.path.realpath(file)) in files:
                raise InvalidInput(f"{file} is given twice, which would double its items")
            files[real_path] = file
    return list(files.values())


def _in_folder(folder: Path) -> list[Path]:
    # Hidden files are left out, since macOS puts a ._NAME.npz beside each file on some disks.
    files = [f for f in folder.iterdir() if f.suffix.lower() == ".npz" and f.name[0] != "."]
    if not files:
        raise InvalidInput("the folder has no .npz files, and folders within it are not searched")
    return sorted(files, key=_natural_order)


def _natural_order(file: Path) -> tuple[list[str | int], str]:
    """Puts episode_2 before episode_10."""
    parts = re.split(r"([0-9]+)", file.stem.lower())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], file.name
