"""The order in which a stored table's calls reach its disk, and what each waits for."""

import asyncio
import errno
import os
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core import limits
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.rpc.runner import Runner
from apex_replay_server.shard import draws, inserts, removals
from apex_replay_server.storage.disk_work import at_once
from apex_replay_server.storage.log import Log
from simulated_disk import Disk
from stored_shard import SCHEMA, StoredShard, insert_request
from support import contents


def served(disk, **options):
    (shard := StoredShard(disk, **options)).table.register(SCHEMA)
    return shard, Runner()


def insert(shard, ids, writer_id):
    request = insert_request(ids, np.ones(len(ids)), writer_id, 1)
    return inserts.insert(shard.shard, inserts.Insert(request))


def test_a_queues_draw_goes_ahead_of_the_inserts_that_wait():
    async def run():
        shard, runner = served(Disk(), sampler="fifo")
        await runner.run(insert(shard, [0], 1))
        waiting = [asyncio.create_task(runner.run(insert(shard, [n], n))) for n in range(2, 50)]
        await asyncio.sleep(0)
        await runner.run(
            draws.sample(shard.shard, pb.SampleRequest(counts=[1], reader=pb.Reader(id=1)))
        )
        assert shard.table.stats().inserted <= 3
        assert all(response.first_key for response in await asyncio.gather(*waiting))

    asyncio.run(run())


def test_a_kill_after_an_insert_into_room_that_a_draw_has_just_made_loses_nothing(monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_ITEMS", 4)  # which is a queue's room beyond its capacity
    shard = StoredShard(disk := Disk(), sampler="fifo", capacity=4)
    shard.insert(insert_request([0, 1, 2], np.ones(3), 1, 1))
    shard.insert(insert_request([3, 4], np.ones(2), 1, 2))
    shard.draw(2, pb.Reader(id=1), commits=False)
    shard.insert(insert_request([5, 6, 7, 8], np.ones(4), 1, 3))
    restored = StoredShard(disk.killed(), sampler="fifo", capacity=4)
    restored.draw(0, pb.Reader(id=1))  # its reader was never answered
    assert list(restored.items()) == list(range(9))


def test_a_draw_that_trims_has_that_written_without_waiting_for_a_save():
    async def run():
        shard, runner = served(disk := Disk(), capacity=4, hard_capacity=10, trim_every=1)
        await runner.run(insert(shard, range(6), 1))
        await runner.run(draws.sample(shard.shard, pb.SampleRequest(counts=[1])))
        await runner.run(shard.served.disk.write(at_once(None)))  # which waits its turn
        assert list(StoredShard(disk.killed(), capacity=4, hard_capacity=10).items()) == [
            2,
            3,
            4,
            5,
        ]

    asyncio.run(run())


def test_a_clear_wakes_an_insert_that_waits_for_room(monkeypatch):
    monkeypatch.setattr(inserts, "_WAIT_FOR_ROOM_S", 600)

    async def run():
        shard, runner = served(Disk(), sampler="fifo", capacity=2)
        await runner.run(insert(shard, [0, 1], 1))
        waiting = asyncio.create_task(runner.run(insert(shard, [2], 2)))
        while not shard.served.stats().writers_wait:
            await asyncio.sleep(0)
        await asyncio.sleep(0.01)
        await runner.run(removals.clear(shard.shard, pb.ClearRequest()))
        assert (await asyncio.wait_for(waiting, 20)).unregistered

    asyncio.run(run())


def test_a_head_that_cannot_be_written_is_a_disk_problem_until_it_can():
    shard = StoredShard(Disk())
    with mock.patch.object(Log, "write_head", side_effect=OSError(errno.EIO, "I/O error")):
        response = shard.insert(insert_request([1], [1]))
    assert (bool(response.first_key), "I/O error" in response.stats.disk_problem) == (True, True)
    assert not shard.insert(insert_request([2], [1])).stats.disk_problem


@pytest.mark.slow
def test_a_shard_that_is_refused_memory_for_logged_items_restores_them_once(
    serve, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(f"""if True:
        import pathlib
        from apex_replay_server.table.store.store import Store
        append, marker = Store.append, pathlib.Path({str(tmp_path / "refused")!r})
        def refusing_once(*arguments):
            if marker.exists():
                return append(*arguments)
            marker.touch()
            raise OSError({errno.ENOMEM}, "Cannot allocate memory")
        Store.append = refusing_once
    """)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with serve(data_dir=tmp_path / "data") as server, ar.Client(server.address) as client:
        client.insert({"id": [1, 2]})
        client.insert({"id": [3]})
    assert (tmp_path / "refused").exists()
    assert contents(serve(data_dir=tmp_path / "data").address).data["id"].tolist() == [1, 2, 3]
