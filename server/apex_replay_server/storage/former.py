# type: ignore
"""Joins storage to the former Table and shard, until those have their new interfaces."""

import importlib.util
import sys
import types

import numpy as np


def _adapt_table():
    from apex_replay_core.codec import blocks
    from apex_replay_server.storage import changes
    from apex_replay_server.table import capacity, saving
    from apex_replay_server.table.budget import TOLERANCE
    from apex_replay_server.table.items import Found
    from apex_replay_server.table.samplers.law import clip_of
    from apex_replay_server.table.store.located import Located
    from apex_replay_server.table.table import Table

    class IsQueue(type):
        def __instancecheck__(cls, table):
            return table.selector.consumes

    for name, names in {
        "queue": {"Queue": IsQueue("Queue", (), {})},
        "table_options": {"ShardPosition": capacity.Shard, "INDEX_BYTES": 24},
    }.items():
        sys.modules[f"apex_replay_server.table.{name}"] = module = types.ModuleType(name)
        module.__dict__.update(names)

    def priorities(table, numbers):
        slots = table.index.slots_of(numbers)
        keys = table.index.items_at(slots)[1]
        return types.SimpleNamespace(keys=keys, priorities=table.selector.tree.priorities(slots))

    def restore_leases(table, record, items):
        found = None
        if items:
            keys = np.concatenate([each.keys for each in items])
            located = Located.in_blocks(
                [(d.block, blocks.layout_of(table.schema, d.block.splits), d.born_s) for d in items]
            )
            values = np.concatenate([each.priorities for each in items])
            found = Found(keys, values, np.ones(len(keys)), located).rows(keys.argsort())
        table.selector.leases.restore(record, found)

    Table.size = property(lambda t: len(t.index))
    Table.has_log = property(lambda t: t.cold is not None)
    Table.log_index = property(lambda t: t.cold.log if t.cold else None)
    Table.lease_version = property(lambda t: t.selector.leases.version)
    Table.lease_snapshot = lambda t: t.selector.leases.snapshot()
    Table.priorities_from = lambda t, key, count: priorities(t, t.index.live_from(key, count))
    Table.priorities_of = lambda t, keys: priorities(t, t.index.numbers_of(t.live_keys(keys)))
    Table.restore_leases = restore_leases

    class Restoring:
        def __init__(self, table, head):
            changes.check_kind(table, head)
            self.table = table
            self.has_fewer = changes.has_fewer_bytes(table, head, table.options)
            table.laws[0].clip = clip_of(head.settings)

        def add(self, schema, stored):
            self.table.register(schema)
            saving.restore(self.table, schema, stored, 0)

        def set_priorities(self, keys, values):
            saving.restore_priorities(self.table, keys, values)

        def keep_within_max_bytes(self):
            t = self.table
            has_limit = self.has_fewer and t.options.chosen.max_bytes and not t.cold
            if has_limit and t.counted_bytes() > TOLERANCE * t.max_bytes:
                t.keep_within_bytes()

        def finish(self, head, next_key):
            t = self.table
            if not self.has_fewer and t.options.chosen.max_bytes:
                has_chosen = head.HasField("chosen")
                room = head.max_bytes + head.allowance_bytes if has_chosen else t.counted_bytes()
                t.allowance_bytes = max(room - t.size_limit, 0)
            saving.resume(t, head, next_key)

    def salvaged_head(table, stored):
        head = saving.head_of(table)
        if stored is None:
            head.max_bytes = 0
            head.settings.ClearField("priority_clip")
            head.chosen.Clear()
            if table.capacity.past_hard_capacity(table.settings, len(table.index)):
                head.settings.capacity = most = len(table.index) * table.shard.count
                head.settings.hard_capacity = max(head.settings.hard_capacity, most)
            return head
        head.settings.CopyFrom(stored.settings)
        head.max_bytes, head.allowance_bytes = stored.max_bytes, stored.allowance_bytes
        head.ClearField("chosen")
        if stored.HasField("chosen"):
            head.chosen.CopyFrom(stored.chosen)
        return head

    saving.Restoring, saving.salvaged_head = Restoring, salvaged_head
    from apex_replay_server.storage.contents import Contents

    own = Contents.other_bytes.fget
    Contents.other_bytes = property(
        lambda c: (
            own(c) + (c.table.selector.leases.copied_bytes() if c.table.selector.consumes else 0)
        )
    )


if importlib.util.find_spec("apex_replay_server.table.queue") is None:
    _adapt_table()
