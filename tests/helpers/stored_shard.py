"""One shard with a data directory on a simulated disk, called directly rather than over gRPC."""

import contextlib
import functools
import itertools
import time

import numpy as np

from apex_replay._values.nests import flatten_rows
from apex_replay_core.codec import blocks
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.schema import Schema
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config.plan import ShardPlan, TablePlan
from apex_replay_server.config.settings import TableSettings
from apex_replay_server.shard import draws, inserts, reconfiguring, removals
from apex_replay_server.shard.operation import Clock, run_at_once
from apex_replay_server.storage import directory
from apex_replay_server.storage.disk_work import attempt, run_now
from apex_replay_server.storage.params import StoredParams
from apex_replay_server.storage.restore import ShardFolder
from apex_replay_server.table.store.located import Scratch

SCRATCH = Scratch()
WIDTH = 520  # enough to be pooled


def columns_of(ids):
    return {"id": ids, "obs": (ids[:, None] + np.arange(WIDTH) // 100).astype(np.uint8)}


SCHEMA = Schema(flatten_rows(columns_of(np.arange(1)), (), None)[0])
STEP_SCHEMA = Schema(SCHEMA.nest, has_episodes=True)


def interleaved(steps, before_disk_call):
    """Runs the steps, with something else done on the table's thread before each disk call."""
    result, error = None, None
    while True:
        try:
            call = steps.throw(error) if error else steps.send(result)
        except StopIteration as stop:
            return stop.value
        before_disk_call()
        result, error = attempt(call)


def runs_of(labels):
    """From each step's episode name, position, and whether it is the last."""
    runs = []
    for name, position, ends in labels:
        if runs and (runs[-1][0], runs[-1][1] + runs[-1][2]) == (name, position):
            runs[-1][2:] = runs[-1][2] + 1, ends
        else:
            runs.append([name, position, 1, ends])
    return np.array(runs, np.int64).tobytes()


def insert_request(ids, priorities, writer_id=0, sequence=0, labels=None):
    """With `labels`, as `runs_of` takes them, the items are steps."""
    ids = np.asarray(ids)
    found = list(Encoder(SCHEMA).blocks(list(columns_of(ids).values()), len(ids), 3))
    if len(ids) == 1:  # so that the table holds two layouts
        found = [blocks.to_plain(SCHEMA, found, 1)]
    if labels:
        left = iter(labels)
        found = [b._replace(runs=runs_of(itertools.islice(left, b.items))) for b in found]
    return pb.InsertRequest(
        writer_id=writer_id,
        sequence=sequence,
        schema_id=(STEP_SCHEMA if labels else SCHEMA).id,
        blocks=[block.to_proto() for block in found],
        priorities=np.asarray(priorities, np.float64).tobytes(),
    )


def ids_of(found):
    """Also checks that the rest of each item belongs to its id."""
    if not len(found.keys):
        return []
    plain = blocks.to_plain(SCHEMA, found.items.read().blocks(SCRATCH), len(found.keys))
    items = np.frombuffer(plain.records, [("id", "i8"), ("obs", "u1", (WIDTH,))])
    assert (items["obs"] == columns_of(items["id"])["obs"]).all()
    return items["id"].tolist()


class StoredShard:
    """Its clock stands still, so that only the data directory can keep keys from being reused."""

    def __init__(self, disk, salvage=False, max_bytes=2**40, allow_drop=False, **options):
        settings = pb.TableSettings(**TableSettings(alpha=1, epsilon=0, **options).resolved())
        table = TablePlan(settings, max_bytes, tuple(options), max_bytes)
        directory.prepare(disk.folder(), [0], 1, salvage)
        self.shard = reconfiguring.start(
            ShardPlan({"replay": table}, seed=0),
            contextlib.ExitStack(),
            Clock(time.monotonic, wall=lambda: 0.0),
            ask=None if allow_drop else reconfiguring.refuse_losses,
            folder=ShardFolder(
                disk.folder().child("shard-0-of-1"), 0, disk.boot_id, salvage, allow_drop
            ),
        )
        self.served = self.shard.table("replay")
        self.table, self.journal = self.served.table, self.served.disk.journal

    def insert(self, request, during_write=lambda: None):
        self.table.register(STEP_SCHEMA if request.schema_id == STEP_SCHEMA.id else SCHEMA)
        return interleaved(inserts.answer(self.served, inserts.Insert(request)), during_write)

    def draw(self, count, reader=None, commits=True):
        request = pb.SampleRequest(counts=[count] if count else [], reader=reader)
        if commits:
            drawn = self.sample(request)
        else:
            drawn = run_now(draws.draw_and_load(self.served, request))
        return [each for part in drawn.parts for each in ids_of(part)]

    def sample(self, request):
        return run_at_once(draws.sample(self.shard, request))

    def publish(self):
        """Returns the version."""
        params = self.served.contents.params
        nest = pb.Node(dtype="uint8", shape=[4])
        params.replace(StoredParams(params.next_version(0), nest, memoryview(b"abcd")))
        return params.version

    def trim(self):
        return run_at_once(removals.trim(self.shard, pb.TrimRequest()))

    def delete(self, item_keys):
        request = pb.DeleteRequest(keys=np.array(item_keys, np.int64).tobytes())
        return run_at_once(removals.delete(self.shard, request)).deleted

    def clear(self):
        return run_at_once(removals.clear(self.shard, pb.ClearRequest()))

    def save(self, before_disk_call=lambda is_exclusive: None):
        interleaved(self.journal.save_params(), lambda: before_disk_call(False))
        with contextlib.suppress(OSError):  # a full disk has no room for a compacted log
            self._run(self.journal.compact_log(), before_disk_call)
        with contextlib.suppress(OSError):
            self._run(self.journal.save_columns(), before_disk_call)
        self._run(self.journal.save(), before_disk_call)

    def _run(self, phases, before_disk_call):
        for steps, is_exclusive in phases:
            interleaved(steps, functools.partial(before_disk_call, is_exclusive))

    def items(self):
        """By id, oldest first: each one's key and priority."""
        items, from_key = {}, 0
        while len((found := self.table.scan(from_key, 1000)).keys):
            ids, from_key = ids_of(found), int(found.keys[-1]) + 1
            assert len({*ids, *items}) == len(ids) + len(items), "an item is there twice"
            rows = zip(found.keys.tolist(), found.priorities.tolist(), strict=True)
            items |= dict(zip(ids, rows, strict=True))
        return items

    def neighbours(self):
        """By each step's id: those of the steps before and after it in a window, or None."""
        index = self.table._parts.index
        ids = dict(zip(index.live_among(index.span).tolist(), self.items(), strict=True))
        found = self.table._parts.store.episodes.follow(
            np.array(list(ids), np.int64), -1, 3
        ).tolist()
        return {ids[own]: (ids.get(before), ids.get(after)) for before, own, after in found}
