"""Reads a table's export, which is how steps leave and enter a shared table."""

import contextlib
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import apex_replay as ar
from apex_replay_adapters.torchrl._layout import SPARE
from apex_replay_server import Local

NO_TRAJECTORIES = (
    "the checkpoint was saved without slice_len, so it has no trajectories; load it into a buffer "
    "without slice_len, and call extend(that[:]) on this one"
)


def too_many_steps(steps: int, capacity: int) -> ar.InvalidInput:
    return ar.InvalidInput(
        f"the checkpoint has {steps:,} steps, but the buffer's capacity is {capacity:,}; load it "
        "into a buffer that holds them all"
    )


class Export:
    """An export's file, with the few facts that are needed before it is imported."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with np.load(path) as arrays:
                self._names = arrays.files
            self.size = len(self._array("priority"))
        except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
            raise ar.InvalidInput(f"the checkpoint's steps, {path}, are damaged: {error}") from None
        self.has_spare = f"{SPARE}/lengths" in self._names

    def check_fits(self, table: ar.TableInfo, has_slices: bool) -> None:
        # A shared table may hold more than its capacity between trims, and so may its checkpoint.
        if self.size > table.options["hard_capacity"]:
            raise too_many_steps(self.size, table.capacity)
        if has_slices and not any(name.rstrip("_") == "episode_step" for name in self._names):
            raise ar.InvalidInput(NO_TRAJECTORIES)

    def fill(self, client: ar.Client, table: ar.TableInfo) -> bool:
        """Returns False, and adds nothing, if the table has steps."""
        is_trim_due = self.size > table.capacity
        return client.import_from(self.path, if_empty=True, keep_newest=is_trim_due) > 0

    def check(self) -> None:
        """Raises if the file is damaged anywhere. An import checks all before it adds any."""

        def stop_after_checking(phase: str, fraction: float, _: str) -> None:
            if phase == "checking" and fraction == 1:
                raise _Checked

        with Local(capacity=self.size) as scratch, contextlib.suppress(_Checked):
            ar.Client(scratch).import_from(self.path, progress=stop_after_checking)

    def episodes(self) -> NDArray[np.int64]:
        """For each step, the row of its episode's first. A gap, as from a deletion, starts anew."""
        names, positions = self._array("episode"), self._array("episode_step")
        order = names.argsort(kind="stable")
        is_first = np.ones(self.size, np.bool_)
        is_first[1:] = (np.diff(names[order]) != 0) | (np.diff(positions[order]) != 1)
        episodes = np.empty(self.size, np.int64)
        episodes[order] = order[is_first][is_first.cumsum() - 1]
        return episodes

    def _array(self, name: str) -> Any:
        """If a field has this name too, the export's own array has underscores after it."""
        candidates = [each for each in self._names if each.rstrip("_") == name]
        with np.load(self.path) as arrays:
            return arrays[max(candidates, key=len)]


@contextlib.contextmanager
def exported(client: ar.Client) -> Iterator[Export]:
    with tempfile.TemporaryDirectory() as folder:
        client.export_to(path := Path(folder, "table.npz"))
        yield Export(path)


class _Checked(Exception):
    pass
