"""Makes a table's folder out of the records of `Contents.records`."""

import secrets
from collections.abc import Iterable

from apex_replay_proto import names
from apex_replay_proto.disk import files
from apex_replay_proto.disk.folder import Folder
from apex_replay_proto.disk.log import Log, Segment
from apex_replay_proto.disk.records import features_of
from apex_replay_proto.net import framing
from apex_replay_proto.v1.storage_pb2 import Head, Record

_STATE_NUMBER = 1


def write_table(folder: Folder, records: Iterable[bytes]) -> set[str]:
    """Fills an empty folder, and syncs it. It has a head only once it is whole.

    Returns the features that the shard's manifest must list.
    """
    features: set[str] = set()
    table_id = secrets.randbits(64)
    log, head = Log(folder, table_id, [Segment(0, 0)], 0), Head()
    state = files.numbered(files.STATE, _STATE_NUMBER)
    sizes = {state: 0}
    folder.create(log.segments[0].name)
    folder.create(state)
    for body in records:
        blocks, record = framing.read(body, Record)
        kind = record.WhichOneof("kind")
        features.update(features_of(record))
        if kind == "head":
            head = record.head
            features.update([names.DELETIONS] * bool(head.deleted))
        elif kind == "items":
            record.ClearField("blocks")
            log.append(record, blocks)
        else:
            name = files.PARAMS if kind == "params" else state
            if name not in sizes:
                folder.create(name)
            sizes[name] = folder.write(name, sizes.get(name, 0), *files.framed(table_id, body))
    for name in [*sizes, *(segment.name for segment in log.segments)]:
        folder.sync_file(name)
    folder.sync_names()
    head.MergeFrom(Head(table_id=table_id, start=log.start, written=log.end, synced=log.end))
    head.state_number, head.state_bytes = _STATE_NUMBER, sizes[state]
    head.has_params = files.PARAMS in sizes
    files.replace(folder, files.HEAD, [files.head_sector(head)])
    return features
