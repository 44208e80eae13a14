"""The folder that the option `restore` names: a snapshot, or a data directory that is not in use.

Nothing here writes. A start finds the folder once, and its shards then read it, each in its own
process. They check that it is still the one that was found, since a job may replace its snapshot.
"""

import contextlib
import hashlib
import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from apex_replay_core.errors import InvalidInput, ReplayError, Unavailable
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.storage import directory, loading, locking, resharding, snapshot_folder
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.directory import Damage, Damaged
from apex_replay_server.storage.folder import Folder, boot_id
from apex_replay_server.storage.new_folder import NewTableFolder
from apex_replay_server.storage.params import StoredParams, latest_of, restored
from apex_replay_server.storage.resharding import Resharded
from apex_replay_server.storage.stored_table import StoredTable
from apex_replay_server.storage.table_files import DamageReport
from apex_replay_server.storage.verifying import table_folders
from apex_replay_server.table import saving

log = logging.getLogger("apex_replay_server")

_DAMAGE_LOGGED = 20
_PROGRESS_EVERY_S = 1.0


class RestoreSource(NamedTuple):
    """What a start has found. It travels in each shard's plan."""

    path: str
    fingerprint: str
    jobs: list[str]  # whose data each of its shards has
    found_at_s: float  # Unix time

    def job_of(self, shard_index: int) -> str:
        """The job that a new shard takes on, so that the job's clients carry on."""
        return self.jobs[shard_index if shard_index < len(self.jobs) else 0]


def find(path: Path) -> RestoreSource:
    """Raises InvalidInput unless the folder is a finished snapshot or data directory."""
    with naming_errors(path):
        if problem := _lack_of_tables(path):
            raise InvalidInput(
                f"restore is {path}, which {problem}. Name the folder of a snapshot; or, for a job "
                "that has taken none yet, leave restore out."
            )
        try:
            shards = resharding.all_shards(snapshot_folder.for_reading(path))
            jobs = list(map(resharding.job_of, shards))
        except Damaged as error:
            raise InvalidInput(
                f"{error.damage}, so it cannot be restored, even with --salvage; use another copy"
            ) from None
        for shard in shards:
            with locking.locked_for_reading(shard.path):  # which refuses a directory in use
                pass
        return RestoreSource(str(path), _fingerprint(shards), jobs, time.time())


@contextlib.contextmanager
def opened(source: RestoreSource, salvage: bool = False) -> Iterator["SourceTables"]:
    """Raises Unavailable if the folder has been replaced by the end of the `with` block."""
    path = Path(source.path)
    try:
        with naming_errors(path):
            tables = SourceTables(snapshot_folder.for_reading(path), source.found_at_s, salvage)
            yield tables
    except ReplayError:
        _check_not_replaced(source)  # which would look like damage
        raise
    _check_not_replaced(source)
    warn_of_salvaged(tables.damage)


class SourceTables:
    """The tables of the folder, for any number of shards. One thread uses it."""

    def __init__(self, root: Folder, found_at_s: float, salvage: bool) -> None:
        shards = resharding.all_shards(root)
        self._shard_count = len(shards)
        self._path = root.path
        self._found_at_s = found_at_s
        self._salvage = salvage
        self._boot_id = boot_id()
        progress = ProgressLog(root.path, snapshot_folder.size_bytes(root))
        self._report = DamageReport(stops_at_damage=not salvage, on_bytes=progress.add)
        self._folders = [
            {table: found for table, found in table_folders(shard, self._report).items() if found}
            for shard in shards
        ]
        self.damage = self._report.damage  # what a salvage has passed over
        self.tables = sorted({table for folders in self._folders for table in folders})

    def load(self, table: str, contents: Contents) -> Head | None:
        """Fills an empty table with its shard's part. Returns that part's head, if there is one."""
        shard = contents.table.shard
        stored = self._stored(table)
        reader: loading.TableReader | None = stored.get(shard.index)
        resharded = None
        if shard.count != self._shard_count:
            resharded = Resharded(table, list(stored.values()), shard.count, self._found_at_s)
            reader = resharded.parts[shard.index]
        contents.params.replace(self._params(stored))
        if reader is None:
            return None
        try:
            loading.load(contents, reader)
        except InvalidInput as error:
            raise InvalidInput(f"{self._path}, table {table!r}: {error}") from None
        if self.damage:  # a file whose oldest items are damaged would pass for a trimmed one
            saving.lineage_of(contents.table).restored_from = None
        log.info("%s: restored %s items of table %r", self._path, f"{contents.table.size:,}", table)
        if resharded and shard.index == 0:
            _warn_of(resharded)
        return reader.head

    def shards_with(self, table: str, indices: Iterable[int], count: int) -> list[int]:
        """Those of these shards, of `count`, that get a part of the table."""
        is_resharded = count != self._shard_count
        return [index for index in indices if is_resharded or table in self._folders[index]]

    def copy(self, table: str, count: int, empty: dict[int, Folder]) -> None:
        """Writes the table's folder for each of these shards, of `count`."""
        stored = self._stored(table)
        params = self._params(stored)
        if count != self._shard_count:
            resharded = Resharded(table, list(stored.values()), count, self._found_at_s)
            resharded.write(empty, params)
            _warn_of(resharded)
            return
        for index, folder in empty.items():
            new = NewTableFolder(folder, stored[index])
            for each in stored[index].live_blocks():
                new.add(each)
            new.finish(params)

    def _stored(self, table: str) -> dict[int, StoredTable]:
        found = {}
        for index, folders in enumerate(self._folders):
            if table in folders:
                folder = folders[table]
                stored = StoredTable(folder, index, self._boot_id, self._report, self._salvage)
                if not stored.has_head:
                    raise InvalidInput(f"{folder.path} has no sound head, which a restore needs")
                found[index] = stored
        return found

    def _params(self, stored: dict[int, StoredTable]) -> StoredParams:
        """Every shard gets the latest of any, as a new version that running actors will take."""
        return restored(latest_of(each.params() for each in stored.values()), self._found_at_s)


class ProgressLog:
    """Counts the bytes that a restore has read, and logs that now and then."""

    def __init__(self, path: Path, total_bytes: int) -> None:
        self._path = path
        self._total_bytes = total_bytes
        self._done_bytes = 0
        self._shown_at = time.monotonic()

    def add(self, size_bytes: int) -> None:
        self._done_bytes += size_bytes
        if time.monotonic() > self._shown_at + _PROGRESS_EVERY_S:
            self._shown_at = time.monotonic()
            percent = 100 * min(self._done_bytes / max(self._total_bytes, 1), 1)
            log.info(
                "restoring %s: %.0f%% of %.0f MB", self._path, percent, self._total_bytes / 1e6
            )


def warn_of_salvaged(damage: list[Damage]) -> None:
    for each in list(dict.fromkeys(damage))[:_DAMAGE_LOGGED]:
        log.warning("salvaging: %s", each)


def _warn_of(resharded: Resharded) -> None:
    for note in resharded.notes():
        log.warning("%s", note)


def _lack_of_tables(path: Path) -> str:
    if not path.is_dir():
        return "is no folder"
    if directory.shards_in(snapshot_folder.for_reading(path)):
        return ""
    return "has no snapshot" if Folder(path).names() else "is empty"


def _fingerprint(shards: list[Folder]) -> str:
    """Each snapshot's heads have random ids, and a data directory's change with each write."""
    digest = hashlib.blake2b(digest_size=16)
    for shard in shards:
        for table in directory.table_names(shard):
            folder = shard.child(directory.TABLE_PREFIX + table)
            with contextlib.suppress(OSError), folder.open(directory.HEAD) as file:
                digest.update(file.read())
    return digest.hexdigest()


def _check_not_replaced(source: RestoreSource) -> None:
    with contextlib.suppress(ReplayError, Damaged, OSError):
        shards = resharding.all_shards(snapshot_folder.for_reading(Path(source.path)))
        if _fingerprint(shards) == source.fingerprint:
            return
    raise Unavailable(
        f"{source.path} was replaced or removed while it was being restored; start again"
    ) from None


@contextlib.contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise InvalidInput(str(error)) from None
    except ReplayError:
        raise
    except OSError as error:
        raise Unavailable(f"cannot use {error.filename or path}: {error.strerror}") from None
    except (RuntimeError, MemoryError) as error:
        raise Unavailable(f"cannot restore {path}: {error!r}") from None
