"""evict, max_uses and a queue on several shards, as users meet them."""

import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local, Server, reshard
from apex_replay_server.config.settings import TableSettings
from support import assert_distribution, kill_shard, shard_of

PLAIN = {"alpha": 1, "epsilon": 0}

SHARDS = [pytest.param(count, marks=pytest.mark.slow) for count in (1, 3)]


@pytest.fixture(scope="module", params=["local", *SHARDS])
def running(request):
    with Local() if request.param == "local" else Server(port=0, shards=request.param) as replay:
        yield replay


@pytest.fixture
def table_with(running):
    """Gives the address of an empty table with these options, on a Local and on 1 and 3 shards."""
    address = running if isinstance(running, Local) else running.address

    def configure(**options):
        with ar.Client(address) as client:
            client.clear()
        running.configure(**dict.fromkeys(TableSettings.model_fields) | options)
        return address

    return configure


def insert(client, ids, priorities=None, **keywords):
    return client.insert({"id": np.asarray(ids)}, priorities, **keywords)


def ids_in(client):
    return sorted(i for page in client.scan() for i in page.data["id"].tolist())


def drain(address):
    """Draws until no use is left, and counts how often each id came."""
    seen = Counter()
    with ar.Client(address, timeout=20) as client:
        while size := client.info().size:
            seen.update(client.sample(size, replace=False).id.tolist())
    return seen


def test_each_shard_keeps_its_highest_priorities(table_with):
    address = table_with(evict="priority", capacity=90, hard_capacity=10**4, **PLAIN)
    priorities = np.random.default_rng(0).integers(1, 20, 600).astype(float)
    with ar.Client(address) as client:
        keys = insert(client, np.arange(600), priorities)
        priorities[:10] = 50
        client.update(keys[:10], priorities[:10])
        assert client.trim() == 510
        shards = len(client.info().shards)
        wanted = []
        for shard in range(shards):
            own = np.flatnonzero(shard_of(keys) == shard)
            wanted += own[priorities[own].argsort(kind="stable")][-90 // shards :].tolist()
        assert ids_in(client) == sorted(wanted)


@pytest.mark.slow
def test_a_reservoir_stays_fair_through_a_kill_a_snapshot_and_a_reshard(serve, tmp_path):
    def insert_from(address, start):
        with ar.Client(address, timeout=20) as client:
            for first in range(start, start + 6000, 600):
                insert(client, np.arange(first, first + 600))

    server = serve(shards=3, evict="reservoir", capacity=1500, data_dir=tmp_path / "data", seed=0)
    insert_from(server.address, 0)
    with ar.Client(server.address, timeout=20) as client:
        before = ids_in(client)
        kill_shard(server, 1)
        assert ids_in(client) == before
        insert_from(server.address, 6000)
        client.snapshot(tmp_path / "snapshot")
    with Local(restore=tmp_path / "snapshot", data_dir=tmp_path / "local", seed=1) as replay:
        insert_from(replay, 12_000)
    reshard(tmp_path / "local", tmp_path / "two", 2)
    server = serve(shards=2, data_dir=tmp_path / "two", seed=2)
    insert_from(server.address, 18_000)
    with ar.Client(server.address) as client:
        ids = np.array(ids_in(client))
    assert len(ids) == 1500
    assert_distribution(np.bincount(ids // 3000), np.full(8, 1 / 8))


@pytest.mark.parametrize("evict", ["priority", "reservoir"])
def test_steps_take_only_the_oldest_rule(evict):
    with Local(evict=evict) as replay, ar.Client(replay) as client:
        with pytest.raises(ar.InvalidInput, match="steps take only 'oldest'"):
            insert(client, range(5), episode=0)
        replay.configure(evict=None)
        insert(client, range(5), episode=0)
        with pytest.raises(ar.InvalidInput, match="steps take only 'oldest'"):
            replay.configure(evict=evict)


def test_configure_turns_eviction_by_priority_on_for_stored_items():
    with Local(capacity=10) as replay, ar.Client(replay) as client:
        insert(client, range(6), [5, 1, 4, 2, 6, 3])
        replay.configure(evict="priority", capacity=3)
        assert ids_in(client) == [0, 2, 4]


@pytest.mark.parametrize("sampler", ["proportional", "top"])
def test_every_item_is_drawn_exactly_max_uses_times(table_with, sampler):
    address = table_with(max_uses=3, sampler=sampler, **PLAIN)
    with ar.Client(address) as client:
        insert(client, np.arange(24), 3.0 ** np.arange(24))
        uses = {i: [] for i in range(24)}
        for _ in range(9):
            batch = client.sample(8)
            for i, use in zip(batch.id.tolist(), batch.uses.tolist(), strict=True):
                uses[i].append(use)
        assert all(sorted(own) == [1, 2, 3] for own in uses.values())
        info = client.info()
        assert (info.size, info.used_up, info.trimmed, info.sampled) == (0, 24, 0, 72)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["proportional", "top"])
def test_learners_that_fetch_ahead_give_back_what_they_never_handed_out(table_with, sampler):
    address = table_with(max_uses=2, sampler=sampler)
    with ar.Client(address) as client:
        insert(client, np.arange(150), np.random.default_rng(0).random(150))
    batches = []

    def learn(keywords):
        with ar.Learner(address, batch_size=10, prefetch=3, timeout=20) as learner:
            for _ in range(6):
                batches.append(learner.sample(**keywords).id.tolist())

    ways = [{}, {}, {"where": {"id": (20, None)}}]
    threads = [threading.Thread(target=learn, args=[keywords]) for keywords in ways]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(batches) == 18
    seen = drain(address) + Counter(np.concatenate(batches).tolist())
    assert seen == dict.fromkeys(range(150), 2)


def test_a_mix_counts_the_uses_of_its_limited_table(running, table_with):
    address = table_with(max_uses=2)
    running.configure(table="demos")
    with ar.Client(address) as client, ar.Client(address, table="demos") as demos:
        insert(client, np.arange(20))
        insert(demos, [-1])
    with ar.Learner(address, batch_size=8, table={"replay": 0.5, "demos": 0.5}) as learner:
        seen = Counter(i for _ in range(6) for i in learner.sample().id.tolist())
    assert seen + drain(address) == dict.fromkeys(range(20), 2) | {-1: 24}


KILLED_LEARNER = """
import os, sys, apex_replay as ar
learner = ar.Learner(sys.argv[1], batch_size=10, prefetch=2)
print(*learner.sample().id, *learner.sample().id, flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_no_kill_lets_an_item_be_drawn_too_often(serve, tmp_path):
    server = serve(shards=3, max_uses=2, data_dir=tmp_path)
    with ar.Client(server.address) as client:
        insert(client, np.arange(300))
    command = [sys.executable, "-c", KILLED_LEARNER, server.address]
    seen = Counter(map(int, subprocess.run(command, capture_output=True).stdout.split()))
    assert seen.total() == 20
    with ar.Learner(server.address, batch_size=8, prefetch=2, timeout=20) as learner:
        for step in range(15):
            seen.update(learner.sample().id.tolist())
            if step == 7:
                kill_shard(server, 1)
    with ar.Client(server.address, timeout=20) as client:
        ids_in(client)  # which waits for every shard
    seen += drain(server.address)
    assert max(seen.values()) == 2
    assert seen.total() > 600 - 2 * 60  # each kill may take the batches that were under way


def test_uses_last_through_a_restart_and_a_snapshot_and_a_lower_limit_needs_consent(tmp_path):
    with Local(max_uses=3, data_dir=tmp_path / "data") as replay, ar.Client(replay) as client:
        insert(client, np.arange(10))
        seen = Counter(client.sample(14).id.tolist())
        client.snapshot(tmp_path / "snapshot")
    with Local(restore=tmp_path / "snapshot") as replay:
        assert seen + drain(replay) == dict.fromkeys(range(10), 3)
    twice = list(seen.values()).count(2)
    with pytest.raises(ar.InvalidInput, match=f"would drop {twice} of its .* --max-uses 3 would"):
        Local(data_dir=tmp_path / "data", max_uses=2)
    with Local(data_dir=tmp_path / "data", max_uses=2, allow_drop=True) as replay:
        assert drain(replay) == {i: 2 - seen[i] for i in range(10) if seen[i] < 2}


@pytest.mark.parametrize(
    "options", [{"evict": "reservoir", "hard_capacity": 90}, {"evict": "priority", "max_uses": 2}]
)
def test_a_resumed_run_draws_what_one_that_never_stopped_does(tmp_path, options):
    def run(replay, steps):
        drawn = []
        with ar.Client(replay) as client:
            for step in steps:
                insert(client, np.arange(20) + 20 * step, np.cos(np.arange(20) + step))
                batch = client.sample(12)
                client.update(batch.key, np.sin(batch.id))
                drawn.append((batch.id.tolist(), batch.weight.tolist()))
        return drawn

    with Local(capacity=50, seed=0, **options) as replay:
        run(replay, range(11))
        with ar.Client(replay) as client:
            client.snapshot(tmp_path)
        wanted = run(replay, range(11, 25))
    with Local(restore=tmp_path) as replay:
        assert run(replay, range(11, 25)) == wanted


def test_an_actors_newest_steps_are_counted_too():
    with Local(max_uses=1) as replay, ar.Actor(replay, n_step=1) as actor:
        with ar.Learner(replay, batch_size=2) as learner:
            drawn = []
            for step in range(40):
                actor.add(step, 0, 0.0, step + 1, True)
                if step > 8 and step % 2:
                    drawn += learner.sample().obs.tolist()
        assert len(set(drawn)) == len(drawn) == 32


@pytest.mark.parametrize("evict", ["priority", "reservoir"])
def test_a_limit_on_the_disk_takes_no_rule_but_the_oldest(tmp_path, evict):
    refusal = f"evict is '{evict}', but max_disk_bytes can only free the oldest"
    with pytest.raises(ar.InvalidInput, match=refusal):
        Local(data_dir=tmp_path, evict=evict, max_disk_bytes="1G")
    with Local(data_dir=tmp_path, max_disk_bytes="1G") as replay:
        with pytest.raises(ar.InvalidInput, match=refusal):
            replay.configure(evict=evict)
        assert ar.Client(replay).info().options["evict"] == "oldest"


@pytest.mark.slow
def test_cold_items_count_their_uses(tmp_path):
    options = {"max_bytes": "200k", "max_disk_bytes": "1G", "capacity": 400, "max_uses": 2}
    rng, seen = np.random.default_rng(0), Counter()
    for start in (0, 1500):
        with Local(data_dir=tmp_path, **options) as replay:
            client = ar.Client(replay)
            for first in range(start, start + 1500, 100):
                ids = np.arange(first, first + 100)
                noise = rng.integers(256, size=(100, 2000), dtype=np.uint8)
                noise[:, 0] = ids
                client.insert({"id": ids, "noise": noise}, rng.random(100))
                batch = client.sample(50)
                assert (batch.noise[:, 0] == batch.id % 256).all()
                seen.update(batch.id.tolist())
            assert client.info().cold_bytes
    with Local(data_dir=tmp_path) as replay:
        last = drain(replay)
    assert len(last) > 300
    assert all(seen[i] + last[i] == 2 for i in last)
    assert max(seen.values()) == 2


def test_configure_starts_and_ends_the_counting():
    with Local() as replay, ar.Client(replay) as client:
        insert(client, np.arange(4))
        client.sample(20)
        replay.configure(max_uses=1)
        gone = client.sample(3).id.tolist()
        replay.configure(max_uses=None)
        assert set(client.sample(20).id.tolist()) == set(range(4)) - set(gone)
        replay.configure(max_uses=2)
        client.clear()
        insert(client, np.arange(4))
        assert drain(replay) == dict.fromkeys(range(4), 2)


def test_on_steps_it_counts_episodes(table_with):
    address = table_with(max_uses=2)
    with ar.Client(address) as client:
        for episode in range(6):
            insert(client, [episode] * (2 + episode), episode=episode, last=True)
        for window in (None, ar.Sequence(2)):
            with pytest.raises(ar.InvalidInput, match="needs window=Episode"):
                client.sample(1, window=window)
        with ar.Learner(address, batch_size=2, window=ar.Episode()) as learner:
            seen = Counter(i for _ in range(2) for i in learner.sample().id[:, 0].tolist())
        for _ in range(4):
            seen.update(client.sample(2, window=ar.Episode()).id[:, 0].tolist())
        assert seen == dict.fromkeys(range(6), 2)
        assert (client.info().size, client.info().used_up) == (0, 27)


def test_a_ratio_equal_to_max_uses_never_leaves_both_sides_waiting(running, table_with):
    options = {"max_uses": 2, "samples_per_insert": 2, "ratio_tolerance": 64, "min_size": 20}
    address = table_with(capacity=24, hard_capacity=24, **options)

    def write():
        with ar.Actor(address, n_step=1, timeout=20) as actor:
            for step in range(10**6):
                actor.add(step, 0, 0.0, step + 1, False)
                if is_done.is_set():
                    return

    is_done = threading.Event()
    thread = threading.Thread(target=write)
    thread.start()
    with ar.Learner(address, batch_size=8, timeout=20) as learner:
        seen = Counter(i for _ in range(40) for i in learner.sample().obs.tolist())
        is_done.set()
    running.configure(samples_per_insert=None, ratio_tolerance=None)  # for the actor's last steps
    thread.join()
    assert max(seen.values()) == 2


def test_writable_is_named_before_the_first_insert(tmp_path):
    with Local(data_dir=tmp_path) as replay, ar.Client(replay) as client:
        replay.configure(writable="id")
        insert(client, range(3))
        replay.configure(writable=["id", "id"])
        with pytest.raises(ar.InvalidInput, match="fixed from the first insert on"):
            replay.configure(writable=None)
    with pytest.raises(ar.InvalidInput, match="fixed from the first insert on"):
        Local(data_dir=tmp_path, writable=None)
    with Local(data_dir=tmp_path) as replay, ar.Client(replay) as client:
        assert client.info().options["writable"] == ["id"]
        client.clear()
        replay.configure(writable=None)


@pytest.mark.slow
def test_a_queue_lives_on_shard_0_beside_a_table_on_all(serve, tmp_path):
    tables = {"replay": {}, "queue": {"sampler": "fifo", "capacity": 100, "writable": "id"}}
    server = serve(shards=3, tables=tables, data_dir=tmp_path / "data")
    with ar.Client(server.address) as client:
        assert set(shard_of(insert(client, np.arange(300)))) == {0, 1, 2}
    with ar.Client(server.address, table="queue", timeout=20) as client:
        keys = insert(client, np.arange(60))
        with ar.Learner(server.address, table="queue", batch_size=10) as learner:
            assert learner.sample().id.tolist() == [*range(10)]
        assert client.write(keys[9:11], {"id": np.array([-9, -10])}) == 1
        assert client.sample(2).id.tolist() == [-10, 11]
        kill_shard(server, 0)
        keys = np.append(keys, insert(client, np.arange(60, 112)))  # up to the whole capacity
        assert set(shard_of(keys)) == {0}
        client.snapshot(tmp_path / "snapshot")
        assert client.sample(100).id.tolist() == [*range(12, 112)]
    with ar.Client(serve(shards=2, restore=tmp_path / "snapshot").address, table="queue") as client:
        assert client.sample(100).id.tolist() == [*range(12, 112)]
