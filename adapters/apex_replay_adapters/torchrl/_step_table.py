"""The buffer's steps: adds and reads them as TensorDicts, and saves, loads and moves them."""

import contextlib
import threading
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import apex_replay as ar
from apex_replay_adapters import _snapshot_files, _table
from apex_replay_adapters._snapshot_files import Files
from apex_replay_adapters.torchrl import _importing
from apex_replay_adapters.torchrl._connection import Connection
from apex_replay_adapters.torchrl._copying import (
    Conversion,
    Moves,
    copy_steps,
    scratch_table,
)
from apex_replay_adapters.torchrl._exports import NO_TRAJECTORIES, too_many_steps
from apex_replay_adapters.torchrl._layout import LateKey, Layout, nest_of
from apex_replay_adapters.torchrl._saved import Resume, Saved, damaged_notes
from apex_replay_adapters.torchrl._tensordicts import Key, Steps, put_together
from apex_replay_adapters.torchrl._trajectories import NO_TAILS, Markers, episodes_of
from apex_replay_server import Local

Keys = NDArray[np.int64]


class StepTable:
    """Owns the connection, and what the buffer knows of the table's keys and open trajectories.

    Writes, loads and rebuilds hold `_lock`. A draw never holds it, since it may wait for a write.
    """

    def __init__(self, connection: Connection, has_slices: bool) -> None:
        self.connection, self._has_slices = connection, has_slices
        self._lock = threading.RLock()
        self._unloaded: Saved | None = None  # a copy's steps, until its first use
        self._written_before = 0  # the steps that were written beyond the table's own count
        self._next_episode = 0
        self._rebuilds = 0
        self._layout: Layout | None = None  # the table's, once it is known
        self._optional: set[Key] = set()  # the keys with a field that steps may lack
        self._late_keys: dict[Key, LateKey] = {}  # those that have been seen in the spare field
        self._moves = Moves()  # the keys that steps had before they were copied
        self._tails, self._tail_keys = NO_TAILS, np.empty(0, np.int64)

    @property
    def client(self) -> ar.Client:
        if self._unloaded or not self.connection.is_open:
            with self._lock:
                if saved := self._unloaded:
                    self.load(saved)
                return self.connection.client
        return self.connection.client

    def info(self) -> ar.TableInfo:
        with self._between_rebuilds():
            return self.client.info()

    @property
    def write_count(self) -> int:
        with self._between_rebuilds():
            return self.client.info().inserted + self._written_before

    def write(
        self, steps: Steps, priorities: Any, length: int, markers: Markers | None, optional: Key
    ) -> Keys:
        """Adds steps that came in rows of this length. They may lack the key `optional`."""
        with self._lock:
            try:
                try:
                    return self._insert(steps, priorities, length, markers, optional)
                except ar.InvalidInput:
                    self._layout = None  # another client may have cleared or filled the table
                    return self._insert(steps, priorities, length, markers, optional)
            except BaseException:
                self._end_trajectories()  # the next steps do not follow the last that were stored
                raise

    def draw(self, draws: int, beta: float, length: int | None) -> tuple[Any, Keys, Any]:
        """Returns the steps, their keys and their weights. Slices of `length` lie end to end."""
        window = None if length is None else ar.Sequence(length, whole=True)
        while True:
            with self._between_rebuilds():
                self.client  # noqa: B018 - which opens and checks the table
                rebuilds = self._rebuilds
            columns, keys, weights = self.connection.sample(draws, beta, window)
            if rebuilds == self._rebuilds:  # or it may be from a part of the table
                return self._tensordict(columns, len(keys)), keys, weights

    def get(self, keys: Keys) -> Any:
        with self._between_rebuilds():
            return self._tensordict(self.client.get(self._moves.keys_now(keys)), len(keys))

    def read(self, rows: slice) -> tuple[Any, Keys]:
        """Some of all the steps, which are counted from the oldest; and their keys."""
        with self._between_rebuilds():
            pages = list(self.client.scan())
        if not pages:
            return put_together({}, 0), np.empty(0, np.int64)
        keys = np.concatenate([page.key for page in pages])
        data = self._tensordict(_joined([page.data for page in pages]), len(keys))
        return data[rows], keys[rows]

    def update(self, keys: Keys, priorities: Any) -> None:
        with self._between_rebuilds():
            self.client  # noqa: B018 - which opens and checks the table
            self.connection.update(self._moves.keys_now(keys), priorities)

    def clear(self) -> None:
        """Keeps the count of writes."""
        with self._lock:
            written = self.write_count
            self.connection.close_learners()
            self.client.clear()
            self._written_before = written
            self._forget_contents()

    def set_write_count(self, written: int) -> None:
        """A shared table may itself have counted more, and then that applies."""
        inserted = self.connection.client.info().inserted if self.connection.has_table else 0
        self._written_before = max(written - inserted, 0)

    def share(self) -> None:
        """Moves the buffer's own table into a child process, where other processes can use it."""
        if isinstance(self.connection.address, Local):
            raise ar.InvalidInput(
                "other processes cannot use a Local; give no address, or a Server's"
            )
        with self._lock:
            if not self.connection.is_alone:
                return
            old, new = self.connection, self.connection.for_copy()
            new.start_private_service()
            try:
                if old.is_open or self._unloaded:
                    written = self.write_count
                    conversion = Conversion(True, self._has_slices)
                    self._note(self._copy(self.client, new.client, conversion))
                    self._written_before = written - new.client.info().inserted
            except BaseException:
                new.close()
                raise
            self.connection, self._layout = new, None
            old.close()

    def saved(self) -> Saved:
        """In memory. A copy that has not been used yet needs no table for this."""
        if self._unloaded:
            return self._unloaded
        with self._while_saving() as notes:
            if self.connection.address is not None:
                return Saved(_table.export_bytes(self.client), notes)
            if "resume" not in notes:
                return Saved(b"", notes)
            return Saved(
                b"", notes, _snapshot_files.take(self.client, self.client.info().size_bytes)
            )

    def save_to(self, export: Path, snapshot: Path) -> Saved:
        """As `saved`, but the steps go to whichever path suits the table."""
        if self._unloaded:
            self.client  # noqa: B018 - which loads the steps
        with self._while_saving() as notes:
            if "resume" in notes:
                self.client.snapshot(snapshot, force=True)
                return Saved(b"", notes, snapshot)
            if self.connection.address is None or not self.client.info().size:
                return Saved(b"", notes)
            self.client.export_to(export, force=True)
            return Saved(export, notes)

    def load(self, saved: Saved, alpha: float | None = None) -> None:
        """Replaces the buffer's own steps. A shared table takes them only if it is empty.

        `alpha` is the one that the buffer is about to get, if that is another.
        """
        try:
            optional = {tuple(key) for key in saved.notes.get("optional_keys", ())}
            late_keys = [LateKey.named(name) for name in saved.notes.get("late_keys", ())]
            written = int(saved.notes["write_count"])
        except (KeyError, TypeError, ValueError) as error:
            raise damaged_notes(error) from None
        with self._lock:
            if not self.connection.is_alone or saved.items:
                self._import(saved)
            elif saved.snapshot is not None:
                self._restore(saved.snapshot, Resume.in_notes(saved.notes), alpha)
            else:
                self.close()  # like the saved buffer, it takes its seed at its first use
            self._layout, self._unloaded = None, None
            self._optional |= optional
            self._late_keys |= {late.key: late for late in late_keys}
            self.set_write_count(written)

    def close(self) -> None:
        self.connection.close()
        self._unloaded, self._written_before = None, 0
        self._forget_contents()

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned process uses the same table. Any other copy has the steps."""
        if get_spawning_popen() is None:
            state = {"_unloaded": self.saved()}
            return StepTable, (self.connection.for_copy(), self._has_slices), state
        self.share()
        if self._unloaded:
            self.client  # noqa: B018 - which loads the steps
        names = ("_written_before", "_optional", "_late_keys")
        known = {name: getattr(self, name) for name in names}
        return StepTable, (self.connection.for_worker(), self._has_slices), known

    def __deepcopy__(self, memo: dict[int, Any]) -> "StepTable":
        """Copies that are made of one state, one after another, must not all draw alike."""
        saved = self.saved()
        if resume := saved.notes.get("resume"):
            saved = saved._replace(notes=saved.notes | {"resume": resume | {"needs_seed": True}})
        other = StepTable(self.connection.for_copy(), self._has_slices)
        vars(other).update(_unloaded=saved)
        return other

    @contextlib.contextmanager
    def _while_saving(self) -> Iterator[dict[str, Any]]:
        """Yields the notes, and keeps writes to an own table from making them untrue.

        It makes no table, since that would take a number from PyTorch's generator.
        """
        connection = self.connection
        with self._lock if connection.address is None else contextlib.nullcontext():
            connection.flush()
            notes = {
                "write_count": self.write_count if connection.has_table else self._written_before,
                "was_shared": connection.address is not None,
                "optional_keys": sorted(map(list, self._optional)),
                "late_keys": sorted(late.name for late in self._late_keys.values()),
            }
            if connection.address is None and connection.has_table:
                info = self.client.info()
                notes["resume"] = Resume(
                    table=connection.table,
                    size=info.size,
                    has_episodes=bool(info.episodes),
                    client=self.client.state_dict(),
                    next_episode=self._next_episode,
                    tails=self._tails,
                    tail_keys=self._tail_keys,
                ).to_plain()
            yield notes

    def _forget_contents(self) -> None:
        self._layout = None
        self._optional = set()
        self._late_keys = {}
        self._moves = Moves()
        self._end_trajectories()

    def _end_trajectories(self) -> None:
        self._tails, self._tail_keys = NO_TAILS, np.empty(0, np.int64)

    def _between_rebuilds(self) -> contextlib.AbstractContextManager[Any]:
        """Only a table that is the buffer's alone is rebuilt, and a write to that never waits."""
        return self._lock if self.connection.is_alone else contextlib.nullcontext()

    def _tensordict(self, columns: dict[str, Any], rows: int) -> Any:
        return put_together(nest_of(columns, self._late_keys), rows)

    def _take_episode_numbers(self, count: int) -> int:
        self._next_episode += count
        return self._next_episode - count

    def _insert(
        self, steps: Steps, priorities: Any, length: int, markers: Markers | None, optional: Key
    ) -> Keys:
        client, late_keys = self.client, dict(self._late_keys)
        layout, steps = self._layout_for(steps, optional)
        columns = layout.columns(steps, late_keys)
        if markers:
            first = self._take_episode_numbers(steps.rows)
            episodes, tails = episodes_of(steps, length, markers, self._tails, first)
            keys = client.insert(columns, priorities, episodes)
            self._tails, self._tail_keys = tails, keys[length - 1 :: length].copy()
        else:
            keys = client.insert(columns, priorities)
        self._late_keys |= late_keys
        self._optional |= steps.partial
        return keys

    def _layout_for(self, steps: Steps, optional: Key) -> tuple[Layout, Steps]:
        """A layout that can hold the steps, and the steps with blanks for what they may lack."""
        is_alone = self.connection.is_alone
        if self._layout is None and (fields := self.client.info().fields):
            self._layout = Layout.of_table(fields)
        if (layout := self._layout) is None:
            return Layout.for_steps(steps, not is_alone, self._has_slices), steps
        steps = layout.completed(steps, {optional, *self._optional})
        if not layout.has_spare and (unplaced := layout.without_field(steps)):
            if not is_alone:
                raise ar.InvalidInput(
                    f"the shared table has no field that can hold {unplaced[0]}, and no spare one, "
                    "since release 0.2 or another client made it; exclude that key, or stop the "
                    "other writers and call dumps(), empty() and loads(), which add a spare field"
                )
            self._rebuild(steps)
            self._optional |= {key for key in unplaced if ".".join(key) not in layout.fields}
            return self._layout_for(steps, optional)
        return layout, steps

    def _rebuild(self, steps: Steps) -> None:
        """Gives the table fields for all the keys of these steps. Its clients stay usable."""
        client, info, written = self.client, self.client.info(), self.write_count
        wider = Conversion(False, self._has_slices, steps)
        with scratch_table(info.size + steps.rows) as scratch:
            moved_out = self._copy(client, scratch, wider)
            # If the new steps are to be refused, that must happen before the table changes.
            episode = -1 if self._has_slices else None
            scratch.delete(scratch.insert(wider.columns(steps), episode=episode))

            def refill() -> Moves:
                client.clear()
                return self._copy(scratch, client, Conversion(False, self._has_slices))

            self._rebuilds += 1
            self._layout = None
            try:
                moved_back = refill()
            except KeyboardInterrupt:  # a handler that saves the buffer must find every step
                refill()
                raise
            finally:
                self.set_write_count(written)
        self._note(moved_out)
        self._note(moved_back)

    def _copy(self, source: ar.Client, target: ar.Client, conversion: Conversion) -> Moves:
        first_episode = self._take_episode_numbers(source.info().size)
        return copy_steps(source, target, conversion, first_episode)

    def _note(self, moves: Moves) -> None:
        """So that the keys that the user holds, and the open trajectories, outlast a copy."""
        self._moves = self._moves.then(moves)
        episodes = np.where(self._tails.episodes < 0, -1, moves.episodes_of(self._tail_keys))
        self._tails = self._tails._replace(episodes=episodes)
        self._tail_keys = moves.keys_now(self._tail_keys)

    def _restore(self, snapshot: Files | Path, resume: Resume, alpha: float | None) -> None:
        if resume.size > self.connection.max_size():
            raise too_many_steps(resume.size, self.connection.max_size())
        if self._has_slices and resume.size and not resume.has_episodes:
            raise ar.InvalidInput(NO_TRAJECTORIES)
        self.connection.restore(snapshot, resume, self.connection.alpha if alpha is None else alpha)
        self._forget_contents()
        self._next_episode = resume.next_episode
        self._tails, self._tail_keys = resume.tails, resume.tail_keys

    def _import(self, saved: Saved) -> None:
        connection = self.connection
        with _importing.checked_export(connection, saved, self._has_slices) as export:
            if connection.address is None:
                connection.close_learners()
                connection.client.clear()
                self._forget_contents()
            # Release 0.2 did not note where a checkpoint was from.
            _importing.fill(connection, export, saved.notes.get("was_shared", True))


def _joined(pages: list[Any]) -> Any:
    if isinstance(pages[0], dict):
        return {name: _joined([page[name] for page in pages]) for name in pages[0]}
    return np.concatenate(pages) if isinstance(pages[0], np.ndarray) else pages[0]
