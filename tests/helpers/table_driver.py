"""Drives one shard's table directly, with no gRPC."""

import numpy as np

from apex_replay._values.nests import flatten_rows
from apex_replay_core import keys
from apex_replay_core.codec import blocks
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.schema import Schema
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Chosen
from apex_replay_server.config.settings import TableSettings
from apex_replay_server.table import saving
from apex_replay_server.table.items import Incoming, Stored, Wanted
from apex_replay_server.table.queue import new_table
from apex_replay_server.table.store.located import Scratch
from apex_replay_server.table.table_options import ShardPosition, TableOptions

SCRATCH = Scratch()


def columns_of(ids, width):
    return {"id": ids, "obs": (ids[:, None] + np.arange(width)).astype(np.uint8)}


def stored_blocks(table):
    """Its live items, as `saving.Restoring` takes them."""
    for group in saving.stored_now(table):
        start = 0
        for block, born_s in zip(group.blocks, group.born_s.tolist(), strict=True):
            rows = slice(start, start + block.items)
            own = group.keys[rows]
            times = None if group.item_born_s is None else group.item_born_s[rows]
            number = group.first_number + start
            yield Stored(block, group.priorities[rows], own.item(0), number, born_s, own, times)
            start += block.items


class Driver:
    """A real table that takes and gives ids, and checks each item's bytes on the way out."""

    def __init__(self, width=3, max_bytes=2**40, **options):
        self.settings = pb.TableSettings(**TableSettings(**options).resolved())
        self.table = new_table(
            TableOptions(self.settings, max_bytes, Chosen(max_bytes=max_bytes)),
            ShardPosition(0, 1),
            keys.first_serial("replay", 0),
            np.random.default_rng(0),
        )
        self.width, self.scratch = width, SCRATCH
        self.schema = Schema(flatten_rows(columns_of(np.arange(1), width), (), None)[0])

    def insert(self, ids, values):
        self.table.register(self.schema)
        columns = list(columns_of(ids, self.width).values())
        new = list(Encoder(self.schema).blocks(columns, len(ids), len(ids)))
        if ids[0] % 2:  # so that the table holds two layouts
            new = [blocks.to_plain(self.schema, new, len(ids))]
        incoming = Incoming(new, np.nan_to_num(values), ~np.isnan(values))
        self.table.check_insert(incoming)
        return self.table.insert(incoming, 0) + keys.STEP * np.arange(len(ids))

    def draw(self, size, **how):
        (found,) = self.table.draw(Wanted([size], **how), 0).parts
        return found

    def count_batches(self, count):
        """As if they had been drawn."""
        self.table.draw(Wanted([0] * count), 0)

    def ids(self, found):
        if not len(found.keys):
            return []
        plain = blocks.to_plain(self.schema, found.items.blocks(self.scratch), len(found.keys))
        items = np.frombuffer(plain.records, [("id", "i8"), ("obs", "u1", (self.width,))])
        assert (items["obs"] == columns_of(items["id"], self.width)["obs"]).all()
        return items["id"].tolist()
