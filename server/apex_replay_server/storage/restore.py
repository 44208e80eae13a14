"""Opens a shard's folder: restores its tables, and repairs, refuses or salvages damaged ones.

`restore` only reads, unless it must salvage. So a start can still be refused after it, and the
release that wrote the folder can then open it again. `accept` makes the first changes.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from apex_replay_core.errors import InvalidInput
from apex_replay_core.file_system import NEW_PREFIX
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.storage import copying, directory, loading, locking, records
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.directory import TABLE_PREFIX, Damage, Damaged, Manifest
from apex_replay_server.storage.filling import UNSERVED
from apex_replay_server.storage.folder import UNFINISHED_SUFFIX, Folder, boot_id
from apex_replay_server.storage.journal import Journal
from apex_replay_server.storage.log import Log, LogFiles, remove_obsolete_files
from apex_replay_server.storage.restore_source import ProgressLog, naming_errors, warn_of_salvaged
from apex_replay_server.storage.stored_table import StoredTable
from apex_replay_server.storage.table_files import DamageReport
from apex_replay_server.table import saving

log = logging.getLogger("apex_replay_server")

MakeEmpty = Callable[[], Contents]
OpenTables = dict[str, tuple[Contents, Journal]]


class ShardFolder:
    """Owns a shard's manifest. One thread at a time uses it, while other tables may be in use."""

    def __init__(
        self,
        folder: Folder,
        shard_index: int,
        boot_id: int,
        salvage: bool = False,
        allow_drop: bool = False,
        on_bytes: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._folder = folder
        self._shard_index = shard_index
        self._boot_id = boot_id
        self._salvage = salvage
        self._allow_drop = allow_drop
        self._on_bytes = on_bytes
        self._was_accepted = False
        self._unrepaired: list[tuple[StoredTable, Head]] = []  # restored, and awaiting `accept`
        with naming_errors(folder.path):
            self._stored_manifest = found = directory.read_manifest(folder)
            if isinstance(found, Damage):
                self._pass_over(found)
                found = Manifest("", [])
        self._manifest = found._replace(format=directory.FORMAT)
        if not found.job:
            self._manifest = self._manifest._replace(origin=directory.new_service())

    @classmethod
    @contextlib.contextmanager
    def locked(
        cls, data_dir: Path, shard_index: int, shard_count: int, *, salvage: bool, allow_drop: bool
    ) -> Iterator["ShardFolder"]:
        """A shard's folder in a directory that `directory.prepare_path` has made ready."""
        path = data_dir / directory.shard_name(shard_index, shard_count)
        with contextlib.ExitStack() as stack:
            with naming_errors(path):
                stack.enter_context(locking.locked(path))
                progress = ProgressLog(path, directory.size_bytes(path))
            yield cls(Folder(path), shard_index, boot_id(), salvage, allow_drop, progress.add)

    @property
    def job(self) -> str:
        """Names the job whose data this is."""
        return self._manifest.job

    def stored_tables(self) -> set[str]:
        """The tables that have a folder, or should."""
        with naming_errors(self._folder.path):
            return {*self._manifest.tables, *directory.table_names(self._folder)}

    def restore(self, tables: Mapping[str, MakeEmpty]) -> OpenTables:
        """Reads these stored tables. Their journals must not write until after `accept`."""
        self._unrepaired = []
        with naming_errors(self._folder.path):
            return self._open_all(tables)

    def accept(self, configured: Collection[str], new: Mapping[str, MakeEmpty]) -> OpenTables:
        """Readies the folder for writing, and creates the `new` tables.

        `configured` names all the tables that the shard will serve.
        """
        with naming_errors(self._folder.path):
            listed = {*self._manifest.tables, *configured}
            if not self._was_accepted:
                self._folder.sync_names()  # a kill may have come just after a new manifest
                self._write_manifest()
                if UNSERVED in self._folder.names():
                    self._folder.remove(UNSERVED)
                    self._folder.sync_names()
                # A table that is not set up leaves the manifest once the user deletes its folder.
                listed &= {*configured, *self._warn_of_tables_besides(configured)}
                self._was_accepted = True
            created = self._open_all(new)
            while self._unrepaired:
                _repair(*self._unrepaired.pop())
            self._manifest = self._manifest._replace(tables=sorted(listed))
            self._write_manifest()
        return created

    def _write_manifest(self) -> None:
        """This is what migrates an earlier format, so it must precede any write of a table."""
        if self._manifest == self._stored_manifest:
            return
        if isinstance(self._stored_manifest, Damage) and directory.MANIFEST in self._folder.names():
            _set_aside(self._folder, "damaged", directory.MANIFEST)
        directory.write_manifest(self._folder, self._manifest)
        self._stored_manifest = self._manifest

    def _warn_of_tables_besides(self, configured: Collection[str]) -> list[str]:
        others = [name for name in directory.table_names(self._folder) if name not in configured]
        for name in others:
            path = self._folder.path / (TABLE_PREFIX + name)
            log.warning("%s is left alone, since no table %r is set up", path, name)
        return others

    def _open_all(self, tables: Mapping[str, MakeEmpty]) -> OpenTables:
        # All are made first, so that no folder is left behind if the system has no memory for one.
        empty = {name: make() for name, make in tables.items()}
        return {name: self._open(name, empty.pop(name), make) for name, make in tables.items()}

    def _open(self, name: str, contents: Contents, make: MakeEmpty) -> tuple[Contents, Journal]:
        """`contents` is empty. A salvage needs `make` for another."""
        table = contents.table
        folder = self._find_or_create(name, contents)
        report = DamageReport(stops_at_damage=not self._salvage, on_bytes=self._on_bytes)
        stored = StoredTable(folder, self._shard_index, self._boot_id, report, self._salvage)
        log_files = LogFiles(folder)
        if table.settings.max_disk_bytes:
            table.use_log(log_files.named, log_files.read_ranges)
        try:
            # A salvage must find all damage. It writes what it has read, and would lose the rest.
            may_leave_out = self._allow_drop or not self._salvage
            loading.load(contents, stored, not self._salvage, may_leave_out)
        except InvalidInput as error:
            raise InvalidInput(f"{folder.path}: {error}") from None
        if params := stored.params():
            contents.params.replace(params)
        size = table.stats().size
        if report.damage:
            warn_of_salvaged(report.damage)
            head = saving.salvaged_head(table, stored.head if stored.has_head else None)
            self._write_table(name, contents, head)
            log.warning("%s: salvaged %s items", folder.path, f"{size:,}")
            contents.discard()
            del contents, table, stored  # so that the items are not in memory twice
            return self._open(name, make(), make)
        if size:
            log.info("%s: restored %s items", folder.path, f"{size:,}")
        walk = stored.log
        table_log = Log(
            folder, stored.head.table_id, walk.segments, walk.next_record, walk.compacted
        )
        head = Head()
        head.CopyFrom(stored.head)
        head.written.CopyFrom(table_log.end)
        head.synced.CopyFrom(table_log.end)
        head.boot_id = self._boot_id
        head.next_key = table.next_key
        self._unrepaired.append((stored, head))
        return contents, Journal(contents, table_log, head, log_files)

    def _find_or_create(self, name: str, empty: Contents) -> Folder:
        wanted = TABLE_PREFIX + name
        found = directory.table_folder(self._folder, name)
        if found is None:
            if name in self._manifest.tables:
                self._pass_over(Damage(self._folder.path / wanted, "is missing"))
            self._write_table(name, empty, saving.head_of(empty.table))
        elif found != wanted:
            _rename(self._folder, found, wanted)
        return self._folder.child(wanted)

    def _write_table(self, name: str, contents: Contents, head: Head) -> None:
        """Puts a new folder in the table's place."""
        self._write_manifest()
        wanted = TABLE_PREFIX + name
        writer = copying.FolderWriter(self._folder.make_folder(NEW_PREFIX + wanted))
        for part in copying.table_files(copying.table_entries(contents, head)):
            writer.write(part)
            self._on_bytes(0)
        self._folder.sync_names()
        if wanted in self._folder.names():
            _set_aside(self._folder, "damaged", wanted)
        _rename(self._folder, NEW_PREFIX + wanted, wanted)

    def _pass_over(self, damage: Damage) -> None:
        """Only a salvage may go on after damage."""
        if not self._salvage:
            raise Damaged(damage)
        log.warning("salvaging: %s", damage)


def _repair(stored: StoredTable, head: Head) -> None:
    """Cuts off what follows the log's last sound record, syncs the rest, and writes this head."""
    folder = stored.folder
    walk = stored.log
    last = walk.segments[-1]
    if walk.torn:
        log.warning("%s ends in a torn write, which is cut off", folder.path / walk.torn)
    if (lost := stored.head.written.record - walk.next_record) > 0:
        log.warning("%s: its last %d writes went with the machine's restart", folder.path, lost)
    for number in reversed(directory.numbers_in(folder, directory.LOG)):
        if number > last.number:
            _set_aside(folder, "torn", directory.numbered(directory.LOG, number))
    for number in directory.numbers_in(folder, directory.COMPACTED_LOG):
        if number > head.start.segment:
            folder.remove(directory.numbered(directory.COMPACTED_LOG, number))
    for number in directory.numbers_in(folder, directory.COLUMNS):
        if number >= head.columns.first + head.columns.count:
            folder.remove(directory.numbered(directory.COLUMNS, number))
    for _, name, size_bytes in directory.column_files(head)[-1:]:
        folder.truncate(name, size_bytes or 0)
    for name in folder.names():
        if name.endswith(UNFINISHED_SUFFIX):
            folder.remove(name)
    folder.sync_names()
    folder.truncate(last.name, last.size_bytes)
    for segment in walk.segments:
        if segment.number >= stored.head.synced.segment:
            folder.sync_file(segment.name)
    folder.write(directory.HEAD, 0, records.head_sector(head))
    folder.sync_file(directory.HEAD)
    remove_obsolete_files(folder, head)
    writable = records.writable_file(head)
    for number in directory.numbers_in(folder, directory.WRITABLE):
        if writable is None or number != writable[0]:
            folder.remove(directory.numbered(directory.WRITABLE, number))


def _rename(folder: Folder, name: str, new_name: str) -> None:
    folder.rename(name, new_name)
    folder.sync_names()


def _set_aside(folder: Folder, why: str, name: str) -> None:
    taken = folder.names()
    aside = next(n for i in itertools.count(1) if (n := f"{why}-{i}-{name}") not in taken)
    _rename(folder, name, aside)
    log.warning("what was %s is kept as %s, for you to delete", why, folder.path / aside)
