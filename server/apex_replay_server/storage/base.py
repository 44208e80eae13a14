"""Writes a base for a table's log: its live items, without those that were deleted among them."""

import errno
from collections.abc import Iterator

from apex_replay_core.codec.blocks import Block
from apex_replay_core.disk import files
from apex_replay_core.disk.folder import Folder
from apex_replay_core.disk.log import Segment
from apex_replay_core.disk.outline import Logged
from apex_replay_core.errors import ReplayError
from apex_replay_proto.v1.storage_pb2 import Record
from apex_replay_server.storage.steps import Steps, on_disk
from apex_replay_server.table.table import Table

# One step writes and syncs about this much, so that neither a stop nor a sync has long to wait.
_STEP_BYTES = 16 << 20


class NewBase:
    """Owns the file until it `is_written`. Only the table's thread uses it, with no lock."""

    def __init__(
        self,
        folder: Folder,
        table_id: int,
        next_segment: Segment,
        records: Iterator[tuple[Record, list[Block]]],
        needed_bytes: int,
        table: Table,
    ) -> None:
        """`records` are the items that were live when `next_segment` began."""
        self.file = Segment(next_segment.number, next_segment.first_record, kind=files.BASE)
        self.is_written = False
        self._folder, self._table_id = folder, table_id
        self._records, self._needed_bytes = records, needed_bytes
        self._table, self._next_key = table, table.next_key
        self._log_index = table.cold.log if table.cold else None  # a clear makes another
        self._index = self._log_index.for_base() if self._log_index else None

    def put_to_use(self) -> None:
        """Lets cold items be read from it, and no longer from the files that it stands for."""
        if self._log_index and self._index:
            self._log_index.start_from(self._index, self._next_key)
            self._log_index.forget_before(self._table.first_key)

    def write_some(self) -> Steps[None]:
        """After an OSError, the file is gone."""
        folder, file = self._folder, self.file
        try:
            if not file.size_bytes:
                if (yield from on_disk(folder.free_bytes)) < self._needed_bytes:
                    raise OSError(errno.ENOSPC, "the disk has no room to copy the live items")
                yield from on_disk(folder.create, file.name)
            stop, is_last = file.size_bytes + _STEP_BYTES, False
            while file.size_bytes < stop and not is_last:
                record, logged = yield from on_disk(self._append_next)
                if record and logged and self._index:
                    self._index.add(record.items, logged)
                is_last = record is None
            yield from on_disk(folder.sync_file, file.name)
            if is_last:
                yield from on_disk(folder.sync_names)
                self.is_written = True
        except OSError:
            yield from on_disk(folder.remove, file.name)
            raise

    def _append_next(self) -> tuple[Record | None, Logged | None]:
        try:
            record, blocks = next(self._records, (None, []))
        except ReplayError as error:  # cold items cannot be read
            raise OSError(errno.EIO, str(error)) from None
        if record is None:
            return None, None
        has_outlines = self._index is not None
        return record, self.file.append(self._folder, self._table_id, record, blocks, has_outlines)
