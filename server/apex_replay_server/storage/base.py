"""Writes a base for a table's log: its live items, without those that were deleted among them."""

import errno
from collections.abc import Iterator

from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.disk import files
from apex_replay_proto.disk.folder import Folder
from apex_replay_proto.disk.log import Segment
from apex_replay_proto.v1.storage_pb2 import Record
from apex_replay_server.storage.steps import Steps, on_disk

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
    ) -> None:
        """`records` are the items that were live when `next_segment` began."""
        self.file = Segment(next_segment.number, next_segment.first_record, kind=files.BASE)
        self.is_written = False
        self._folder, self._table_id = folder, table_id
        self._records, self._needed_bytes = records, needed_bytes

    def write_some(self) -> Steps[None]:
        """After an OSError, the file is gone."""
        folder, file = self._folder, self.file
        try:
            if not file.size_bytes:
                if (yield from on_disk(folder.free_bytes)) < self._needed_bytes:
                    raise OSError(errno.ENOSPC, "the disk has no room to copy the live items")
                yield from on_disk(folder.create, file.name)
            stop, is_last = file.size_bytes + _STEP_BYTES, True
            for record, blocks in self._records:
                end = yield from on_disk(self._append, record, blocks, file.size_bytes)
                file.note(record, blocks, end)
                if not (is_last := end < stop):
                    break
            yield from on_disk(folder.sync_file, file.name)
            if is_last:
                yield from on_disk(folder.sync_names)
                self.is_written = True
        except OSError:
            yield from on_disk(folder.remove, file.name)
            raise

    def _append(self, record: Record, blocks: list[Block], offset: int) -> int:
        frame = files.framed(self._table_id, files.serialized(record, blocks))
        return self._folder.write(self.file.name, offset, *frame)
