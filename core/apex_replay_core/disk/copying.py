"""Makes a table's folder out of the records of `Contents.records`."""

import secrets
from collections.abc import Iterable

from apex_replay_core import names
from apex_replay_core.disk import files
from apex_replay_core.disk.folder import Folder
from apex_replay_core.disk.log import Log, Segment
from apex_replay_core.disk.records import features_of
from apex_replay_core.net import framing
from apex_replay_proto.v1.storage_pb2 import Head, Record

_STATE_NUMBER = 1
_STATE = files.numbered(files.STATE, _STATE_NUMBER)


def write_table(folder: Folder, records: Iterable[bytes]) -> set[str]:
    """Fills an empty folder, and returns the features that the shard's manifest must list."""
    writer = TableWriter(folder)
    for body in records:
        writer.add(body)
    return writer.finish()


class TableWriter:
    """Owns a new table's folder, which has a head only once it is whole. One thread uses it."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._table_id = folder, secrets.randbits(64)
        self._log, self._head = Log(folder, self._table_id, [Segment(0, 0)], 0), Head()
        self._sizes = {_STATE: 0}  # of the files beside the log
        self._features: set[str] = set()
        folder.create(self._log.segments[0].name)
        folder.create(_STATE)

    def add(self, body: bytes) -> None:
        blocks, record = framing.read(body, Record)
        kind = record.WhichOneof("kind")
        self._features.update(features_of(record))
        if kind == "head":
            self._head = record.head
            self._log.has_outlines = bool(record.head.settings.max_disk_bytes)
            self._features.update([names.DELETIONS] * bool(record.head.deleted))
        elif kind == "items":
            record.ClearField("blocks")
            self._log.append(record, blocks)
        else:
            name, frame = (
                files.PARAMS if kind == "params" else _STATE,
                files.framed(self._table_id, body),
            )
            if name not in self._sizes:
                self._folder.create(name)
            self._sizes[name] = self._folder.write(name, self._sizes.get(name, 0), *frame)

    def finish(self) -> set[str]:
        """Syncs it all. Returns the features that the shard's manifest must list."""
        folder, log, head = self._folder, self._log, self._head
        for name in [*self._sizes, *(segment.name for segment in log.segments)]:
            folder.sync_file(name)
        folder.sync_names()
        head.MergeFrom(
            Head(table_id=self._table_id, start=log.start, written=log.end, synced=log.end)
        )
        head.state_number, head.state_bytes = _STATE_NUMBER, self._sizes[_STATE]
        head.has_params = files.PARAMS in self._sizes
        files.replace(folder, files.HEAD, [files.head_sector(head)])
        return self._features
