"""The disk calls that change a table's log and head. Each blocks, and none uses the table."""

import errno
import os
from collections.abc import Collection, Sequence

from apex_replay_core.codec.blocks import Block
from apex_replay_core.disk import files
from apex_replay_core.disk.folder import Folder
from apex_replay_core.disk.log import Log
from apex_replay_core.disk.outline import Logged
from apex_replay_proto.v1.storage_pb2 import Deleted, Head, Items, Loans, Record

# A queue must log its draws even when others have filled the disk, so it holds this much back.
RESERVE_BYTES = 1 << 19


class LogWriter:
    """Owns the log, the head file and a queue's reserve.

    It has no lock: the journal makes one call at a time, on whichever thread runs disk calls.
    During a call, the table's thread reads only single attributes: `free_bytes`, `head`,
    `head_is_behind`, `head_error` and the log's size.
    """

    def __init__(self, folder: Folder, log: Log, keeps_reserve: bool) -> None:
        self.log = log
        self.head = Head()  # as last written
        self.head_is_behind = True  # whether the log ends elsewhere than the head says
        self.head_error: OSError | None = None
        self.free_bytes = 0  # on the disk, before the last insert
        self._folder, self._keeps_reserve, self._has_reserve = folder, keeps_reserve, False

    def append_items(
        self, items: Items, blocks: Sequence[Block], needed_bytes: int, head: Head
    ) -> Logged | None:
        """Raises OSError, with the log as it was, unless the disk has `needed_bytes` free."""
        self.free_bytes = self._folder.free_bytes()
        if self.free_bytes < needed_bytes:
            raise OSError(errno.ENOSPC, "the disk is full")
        if self._keeps_reserve and not self._has_reserve:
            self._folder.create(files.RESERVE)
            self._folder.write(files.RESERVE, 0, os.urandom(RESERVE_BYTES))
            self._has_reserve = True
        logged = self.log.append(Record(items=items), blocks)
        self._try_to_write_head(head)
        return logged

    def append_deletion(self, deleted: Deleted, head: Head) -> None:
        self.log.append(Record(deleted=deleted))
        self._try_to_write_head(head)

    def append_leases(self, leases: Loans, head: Head) -> None:
        try:
            self.log.append(Record(loans=leases))
        except OSError:
            self._has_reserve = False
            self._folder.remove(files.RESERVE)
            self.log.append(Record(loans=leases))
        self._try_to_write_head(head)

    def begin_segment(self) -> None:
        self.log.begin_segment()
        self.head_is_behind = True

    def with_log_positions(self, head: Head) -> Head:
        head.start.CopyFrom(self.log.start)
        head.written.CopyFrom(self.log.end)
        head.base_bytes = self.log.base.size_bytes if self.log.base else 0
        return head

    def write_head(self, head: Head) -> None:
        files.write_head(self._folder, self.with_log_positions(head))
        self.head, self.head_is_behind, self.head_error = head, False, None

    def _try_to_write_head(self, head: Head) -> None:
        """The record is in the log, where a restart finds it even if the head is behind."""
        try:
            self.write_head(head)
        except OSError as error:
            self.head_is_behind, self.head_error = True, OSError(error.errno, error.strerror)


def remove_obsolete_files(
    folder: Folder, head: Head, new_base: int | None = None, in_use: Collection[str] = ()
) -> set[str]:
    """Removes the files from before those that the head names. A `new_base` is being written.

    Returns those that it left because they are `in_use`.
    """
    start, obsolete = head.start.segment, list[str]()
    first_base = start + (not head.base_bytes and new_base != start)
    for kind, first in {
        files.LOG: start,
        files.STATE: head.state_number,
        files.BASE: first_base,
    }.items():
        obsolete += [files.numbered(kind, n) for n in files.numbers_in(folder, kind) if n < first]
    for name in obsolete:
        if name not in in_use:
            folder.remove(name)
    return set(obsolete).intersection(in_use)
