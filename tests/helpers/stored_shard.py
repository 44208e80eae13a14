"""One shard with a data directory on a simulated disk, called directly rather than over gRPC."""

import numpy as np

from apex_replay._inputs.nests import flatten_rows
from apex_replay_proto import keys
from apex_replay_proto.codec import blocks
from apex_replay_proto.codec.encoder import Encoder
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config.settings import TableSettings
from apex_replay_server.memory.items import Wanted
from apex_replay_server.memory.queue import Queue
from apex_replay_server.memory.store import Scratch
from apex_replay_server.memory.table import Shard, Table
from apex_replay_server.shard.table_service import Insert, TableService
from apex_replay_server.storage import directory
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.opening import Opening, Recipe

SCRATCH = Scratch()
WIDTH = 520  # enough to be pooled


def columns_of(ids):
    return {"id": ids, "obs": (ids[:, None] + np.arange(WIDTH) // 100).astype(np.uint8)}


SCHEMA = Schema(flatten_rows(columns_of(np.arange(1)), (), None)[0])


def finish(coroutine):
    """Runs a coroutine that never really waits."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("it waited")


async def at_once(work, *arguments):
    return work(*arguments)


def insert_request(ids, priorities, writer_id=0, sequence=0):
    ids = np.asarray(ids)
    found = list(Encoder(SCHEMA).blocks(list(columns_of(ids).values()), len(ids), 3))
    if len(ids) == 1:  # so that the table holds two layouts
        found = [blocks.to_plain(SCHEMA, found, 1)]
    return pb.InsertRequest(
        writer_id=writer_id,
        sequence=sequence,
        schema_id=SCHEMA.id,
        blocks=[block.to_proto() for block in found],
        priorities=np.asarray(priorities, np.float64).tobytes(),
    )


def ids_of(found):
    """Also checks that the rest of each item belongs to its id."""
    if not len(found.keys):
        return []
    plain = blocks.to_plain(SCHEMA, found.items.blocks(SCRATCH), len(found.keys))
    items = np.frombuffer(plain.records, [("id", "i8"), ("obs", "u1", (WIDTH,))])
    assert (items["obs"] == columns_of(items["id"])["obs"]).all()
    return items["id"].tolist()


class StoredShard:
    """Its clock stands still, so that only the data directory can keep keys from being reused."""

    def __init__(self, disk, salvage=False, **options):
        settings = pb.TableSettings(**TableSettings(alpha=1, epsilon=0, **options).resolved())
        kind = Queue if settings.sampler == "fifo" else Table

        def make():
            serial = keys.first_serial("replay", 0)
            return Contents(kind(settings, Shard(0, 1), 2**40, serial, np.random.default_rng(0)))

        directory.prepare(disk.folder(), [0], 1, salvage)
        opening = Opening(disk.folder().child("shard-0-of-1"), 0, disk.boot_id, salvage)
        contents, self.journal = opening.open({"replay": Recipe(make, options)})["replay"]
        self.served, self.table = TableService("replay", contents, self.journal, 1), contents.table

    def insert(self, request):
        self.table.register(SCHEMA)
        return finish(self.served.insert(Insert(request)))

    def draw(self, count, reader=None):
        wanted = Wanted(np.array([count] if count else [], np.int64), reader=reader)
        parts = self.table.draw(wanted, 0) or []
        self.table.count_batches(1)
        self.served.commit() if reader else self.served.try_to_commit()
        return [each for part in parts for each in ids_of(part)]

    def save(self, aside=at_once):
        finish(self.journal.save_params(aside))
        finish(self.journal.save(aside))

    def items(self):
        """By id, oldest first: each one's key and priority."""
        items, from_key = {}, 0
        while len((found := self.table.scan(from_key, 1000)).keys):
            ids, from_key = ids_of(found), int(found.keys[-1]) + 1
            assert len({*ids, *items}) == len(ids) + len(items), "an item is there twice"
            rows = zip(found.keys.tolist(), found.priorities.tolist(), strict=True)
            items |= dict(zip(ids, rows, strict=True))
        return items
