"""Disk calls run off the event loop, and work that has begun runs to its end."""

import asyncio
import threading

import pytest

from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.rpc.disk_queue import DiskQueue
from apex_replay_server.rpc.runner import Runner
from apex_replay_server.shard import draws, inserts, publishing, removals
from apex_replay_server.shard.operation import Stalled
from apex_replay_server.shard.saves import TableSaves
from apex_replay_server.storage import log
from apex_replay_server.storage.disk_work import on_disk
from simulated_disk import Disk, SimulatedFolder
from stored_shard import SCHEMA, StoredShard, insert_request


def work(name, done, call=lambda: None):
    yield from on_disk(call)
    done.append(name)
    return name


def test_a_caller_that_goes_withdraws_only_work_that_has_not_begun():
    async def run():
        queue, done, disk_returns = DiskQueue("test", 60, lambda _: None), [], threading.Event()
        begun = queue.run(work("begun", done, disk_returns.wait), "always")
        waiting = queue.run(work("waiting", done), "always")
        last = queue.run(work("last", done), "always")
        begun.cancel(), waiting.cancel()
        disk_returns.set()
        assert await last == "last"
        assert done == ["begun", "last"]

    asyncio.run(run())


def test_work_that_gave_up_on_a_stall_never_runs_unless_it_had_begun():
    async def run():
        changes, done, disk_returns = [], [], threading.Event()
        queue = DiskQueue("test", 0.01, changes.append)
        begun = queue.run(work("begun", done, disk_returns.wait), "always")
        waiting = queue.run(work("waiting", done), "before it begins")
        patient = queue.run(work("patient", done), "never")
        for outcome in (begun, waiting):
            with pytest.raises(Stalled):
                await outcome
        with pytest.raises(Stalled):
            await queue.run(work("late", done), "always")
        disk_returns.set()
        await patient
        assert (done, changes[:2]) == (["begun", "patient"], [True, False])

    asyncio.run(run())


@pytest.mark.parametrize("sampler", ["proportional", "fifo"])
def test_no_disk_call_runs_on_the_event_loop(sampler, monkeypatch):
    monkeypatch.setattr(log, "MIN_SEGMENT_BYTES", 1200)
    shard, calls = StoredShard(Disk(), sampler=sampler, capacity=20, trim_every=1), set()

    def recording(name, method):
        def record(*arguments):
            calls.add((name, threading.current_thread() is threading.main_thread()))
            return method(*arguments)

        return record

    for name, method in vars(SimulatedFolder).copy().items():
        if not name.startswith("_"):
            monkeypatch.setattr(SimulatedFolder, name, recording(name, method))

    async def run():
        runner, stopped = Runner(), asyncio.Event()
        shard.table.register(SCHEMA)
        for start in range(1, 60, 3):
            ids = range(start, start + 3)
            insert = inserts.Insert(insert_request(ids, ids, 1, start))
            assert (await runner.run(inserts.insert(shard.shard, insert))).first_key
            reader = pb.Reader(id=1, used=start - 1, kept=start - 1)
            request = pb.SampleRequest(counts=[3], reader=reader)
            assert (await runner.run(draws.sample(shard.shard, request))).parts
        nest = pb.Node(dtype="uint8", shape=[2])
        await runner.run(publishing.publish_params(shard.shard, "", nest, memoryview(b"ab")))
        await runner.run(removals.trim(shard.shard, pb.TrimRequest()))
        await runner.run(removals.clear(shard.shard, pb.ClearRequest()))
        stopped.set()
        assert await runner.keep_saved(TableSaves(shard.served.disk, shard.journal), stopped)

    asyncio.run(run())
    assert {name for name, _ in calls} >= {"free_bytes", "create", "write", "sync_file", "remove"}
    assert not [name for name, is_on_loop in calls if is_on_loop]
