"""Opens a shard's folder: restores its tables, and repairs, refuses or salvages damaged ones."""

import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping

from apex_replay_core.disk import files, manifest
from apex_replay_core.disk.copying import write_table
from apex_replay_core.disk.directory import (
    NEW_PREFIX,
    TABLE_PREFIX,
    new_service,
    table_folder,
    table_names,
)
from apex_replay_core.disk.files import UNFINISHED, Damage, Damaged
from apex_replay_core.disk.folder import Folder
from apex_replay_core.disk.log import Log
from apex_replay_core.disk.manifest import Manifest
from apex_replay_core.disk.records import features_of, features_of_params
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.features import Features
from apex_replay_server.storage.journal import Journal
from apex_replay_server.storage.log_files import LogFiles
from apex_replay_server.storage.log_writer import remove_obsolete_files
from apex_replay_server.storage.reader import Reader
from apex_replay_server.storage.restore import restore
from apex_replay_server.table import saving
from apex_replay_server.table.store import cold
from apex_replay_server.table.table import Table

log = logging.getLogger("apex_replay_server")

_DAMAGE_LOGGED = 20

MakeEmpty = Callable[[], Contents]


class Opening:
    """Owns the count of damage found while one shard's folder is opened, on one thread."""

    def __init__(
        self,
        folder: Folder,
        shard_index: int,
        boot_id: int,
        salvage: bool,
        allow_drop: bool,
        on_bytes: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._folder, self._shard_index, self._boot_id = folder, shard_index, boot_id
        self._salvage, self._allow_drop, self._on_bytes = salvage, allow_drop, on_bytes
        self._damages = 0
        self._features = Features(folder, self._read_manifest())

    def stored_tables(self) -> set[str]:
        """Those that have a folder, or should."""
        return {*self._features.manifest.tables, *table_names(self._folder)}

    def leave_alone_all_but(self, tables: Collection[str]) -> None:
        """A table that is no longer set up leaves the manifest once the user deletes its folder."""
        others, listed = set(table_names(self._folder)) - set(tables), self._features.manifest
        for name in sorted(others):
            path = self._folder.path / (TABLE_PREFIX + name)
            log.warning("%s is left alone, since no table %r is set up", path, name)
        kept = [name for name in listed.tables if name in tables or name in others]
        if kept != listed.tables:
            manifest.write(self._folder, listed._replace(tables=kept))
            self._features.manifest = listed._replace(tables=kept)

    def open(self, tables: Mapping[str, MakeEmpty]) -> dict[str, tuple[Contents, Journal]]:
        """Restores or creates these tables. Others may be in use meanwhile."""
        listed = self._features.manifest
        # All are made first, so that no folder is left behind if the system has no memory for one.
        empty = {name: make() for name, make in tables.items()}
        opened = {
            name: self._open(name, empty.pop(name), make, name in listed.tables)
            for name, make in tables.items()
        }
        features = {feature for contents, _ in opened.values() for feature in contents.features()}
        if not (features <= set(listed.features) and set(tables) <= set(listed.tables)):
            self._features.write_with(features, tables)
        return opened

    def _read_manifest(self) -> Manifest:
        folder, found = self._folder, manifest.read(self._folder)
        if not isinstance(found, Damage):
            folder.sync_names()  # a kill may have come just after it was replaced
        else:
            self._on_damage(found)
            if manifest.NAME in folder.names():
                _set_aside(folder, "damaged", manifest.NAME)
            found = Manifest("", []).with_features(self._features_in_logs())
        if not found.job:  # a peer's folder, or a salvaged one
            found = found._replace(origin=new_service())
            manifest.write(folder, found)
        return found

    def _features_in_logs(self) -> Iterator[str]:
        """Those of cleared items too, and of tables that are not set up."""
        for name in table_names(self._folder):
            folder = self._folder.child(TABLE_PREFIX + name)
            reader = Reader(
                folder,
                self._shard_index,
                self._boot_id,
                lambda _: None,
                lambda _: self._on_bytes(0),
            )
            for parsed in reader.log():
                yield from features_of(parsed.record)
            yield from features_of_params(params.nest) if (params := reader.params()) else ()

    def _open(
        self, table: str, contents: Contents, make: MakeEmpty, is_stored: bool
    ) -> tuple[Contents, Journal]:
        """`contents` is empty. A salvage needs `make` for another."""
        name = TABLE_PREFIX + table
        found = table_folder(self._folder, table)
        if found is None:
            if is_stored:
                self._on_damage(Damage(self._folder.path / name, "is missing"))
            self._write(name, contents, saving.head_of(contents.table))
        elif found != name:
            self._rename(found, name)
        folder, self._damages = self._folder.child(name), 0
        reader = Reader(folder, self._shard_index, self._boot_id, self._on_damage, self._on_bytes)
        table_files = LogFiles(folder)
        if contents.table.settings.max_disk_bytes:
            self._leave_on_disk(contents.table, table_files, reader)
        try:
            # A salvage writes what it has read, so for it to leave items out would lose them.
            cleared_key = restore(reader, contents, self._allow_drop or not self._salvage)
        except InvalidInput as error:
            raise InvalidInput(f"{folder.path}: {error}") from None
        size = contents.table.stats().size
        if self._damages:
            self._write(name, contents, _salvaged_head(contents.table, reader))
            log.warning("%s: salvaged %s items", folder.path, f"{size:,}")
            contents.discard()
            del contents
            return self._open(table, make(), make, is_stored=True)
        if size:
            log.info("%s: restored %s items", folder.path, f"{size:,}")
        table_log, head = self._repair(folder, reader, contents.table.next_key)
        head.cleared_key = cleared_key
        table_log.has_outlines = contents.table.cold is not None
        return contents, Journal(folder, contents, table_log, head, self._features, table_files)

    def _leave_on_disk(self, table: Table, table_files: LogFiles, reader: Reader) -> None:
        table.use_log(table_files.named, table_files.read_ranges)
        reader.locate_items()
        # A salvage must find all damage, and a bias needs each item's flag.
        if not (self._salvage or table.settings.terminal_bias):
            reader.skim(int(cold.KEPT_FRACTION * table.max_bytes), table.selector.consumes)

    def _repair(self, folder: Folder, reader: Reader, next_key: int) -> tuple[Log, Head]:
        """Cuts off what follows the log's last sound record, and syncs the rest."""
        head, last = Head(), reader.segments[-1]
        head.CopyFrom(reader.head)
        if reader.torn:
            log.warning("%s ends in a torn write, which is cut off", folder.path / reader.torn)
        if (lost := head.written.record - reader.next_record) > 0:
            log.warning("%s: its last %d writes went with the machine's restart", folder.path, lost)
        for number in reversed(files.numbers_in(folder, files.LOG)):
            if number > last.number:
                _set_aside(folder, "torn", files.numbered(files.LOG, number))
        for number in files.numbers_in(folder, files.BASE):
            if number > head.start.segment:
                folder.remove(files.numbered(files.BASE, number))
        folder.remove(files.PARAMS + UNFINISHED)
        folder.sync_names()
        folder.truncate(last.name, last.size_bytes)
        for segment in reader.segments:
            if segment.number >= head.synced.segment:
                folder.sync_file(segment.name)
        table_log = Log(folder, head.table_id, reader.segments, reader.next_record, reader.base)
        head.written.CopyFrom(table_log.end)
        head.synced.CopyFrom(table_log.end)
        head.boot_id, head.next_key = self._boot_id, next_key
        files.write_head(folder, head)
        folder.sync_file(files.HEAD)
        remove_obsolete_files(folder, head)
        return table_log, head

    def _write(self, name: str, contents: Contents, head: Head) -> None:
        """Puts a new folder in the table's place."""

        def records() -> Iterator[bytes]:
            for record in contents.records(head):
                self._on_bytes(0)
                yield record

        write_table(self._folder.make_folder(NEW_PREFIX + name), records())
        self._folder.sync_names()
        if name in self._folder.names():
            _set_aside(self._folder, "damaged", name)
        self._rename(NEW_PREFIX + name, name)

    def _rename(self, name: str, new_name: str) -> None:
        self._folder.rename(name, new_name)
        self._folder.sync_names()

    def _on_damage(self, damage: Damage) -> None:
        if not self._salvage:
            raise Damaged(damage)
        self._damages += 1
        if self._damages <= _DAMAGE_LOGGED:
            log.warning("salvaging: %s", damage)


def _salvaged_head(table: Table, reader: Reader) -> Head:
    """It keeps the stored options, since the user has yet to consent to what new ones cost."""
    head, stored = saving.head_of(table), reader.head
    if not reader.has_head:
        # The stored options are unknown, so it gets ones that fit its items.
        head.max_bytes = 0
        head.settings.ClearField("priority_clip")
        head.chosen.Clear()
        if table.capacity.past_hard_capacity(table.settings, len(table.index)):
            head.settings.capacity = len(table.index) * table.shard.count
            head.settings.hard_capacity = max(head.settings.hard_capacity, head.settings.capacity)
        return head
    head.settings.CopyFrom(stored.settings)
    head.max_bytes, head.allowance_bytes = stored.max_bytes, stored.allowance_bytes
    if stored.HasField("chosen"):
        head.chosen.CopyFrom(stored.chosen)
    else:
        head.ClearField("chosen")
    return head


def _set_aside(folder: Folder, why: str, name: str) -> None:
    taken = folder.names()
    aside = next(n for i in itertools.count(1) if (n := f"{why}-{i}-{name}") not in taken)
    folder.rename(name, aside)
    folder.sync_names()
    log.warning("what was %s is kept as %s, for you to delete", why, folder.path / aside)
