"""A table's capacity is for all of its shards, however unevenly they fill."""

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.capacity import Capacity
from apex_replay_server.table.table_options import ShardPosition
from support import contents, kill_shard
from waiting import wait_for_all_shards


def test_trims_take_from_the_fullest_shards_until_the_table_is_at_its_capacity():
    rng = np.random.default_rng(0)
    for _ in range(300):
        sizes, total = rng.integers(0, 30, rng.integers(1, 6)).tolist(), int(rng.integers(5, 80))
        wanted = list(sizes)
        while sum(wanted) > total:
            wanted[max(range(len(wanted)), key=lambda i: (wanted[i], i))] -= 1
        for index, size in enumerate(sizes):
            capacity = Capacity(ShardPosition(index, len(sizes)))
            capacity.note_sizes(sizes)
            excess = capacity.past_capacity(pb.TableSettings(capacity=total), size)
            assert size - excess == wanted[index], (sizes, total)


@pytest.mark.slow
def test_one_long_episode_may_use_the_room_of_every_shard(serve, tmp_path):
    server = serve(shards=3, capacity=1000, trim_every=1, data_dir=tmp_path)
    with ar.Client(server.address) as client:
        for start in range(0, 900, 100):
            client.insert({"id": np.arange(start, start + 100)}, episode="long")
            client.sample(4)
        kill_shard(server, [shard.size for shard in client.info().shards].index(900))
        wait_for_all_shards(client)
        assert (client.trim(), client.info().size, client.info().episodes) == (0, 900, 1)
        client.insert({"id": np.arange(900, 1100)}, episode="short")
        assert client.trim() == 100
    assert sorted(contents(server.address).data["id"]) == list(range(100, 1100))
