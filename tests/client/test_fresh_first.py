"""Learner(fresh_first=True). The simulation covers lost replies, restarts and dropped batches."""

import json

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from apex_replay_server.table import fresh
from support import assert_distribution, eventually, kill_shard, shard_of


def ids(start, stop):
    return {"id": np.arange(start, stop)}


def steps(start, stop):
    count = stop - start
    flags = np.zeros(count, bool)
    obs = np.arange(start, stop)
    fields = {"obs": obs, "next_obs": obs + 1, "action": obs, "reward": np.ones(count)}
    return fields | {"terminated": flags, "truncated": flags}


def fresh_of(learner, name="id", batches=1, **how):
    """The fresh rows of the next batches, which must lead them with a weight of 1."""
    found = []
    for _ in range(batches):
        batch = learner.sample(**how)
        count = batch.fresh.sum()
        assert batch.fresh[:count].all()
        assert (batch.weight[:count] == 1).all()
        values = batch.data[name][:count]
        if "mask" in batch.data:
            masks = batch.mask[:count]
            found += [row[mask].tolist() for row, mask in zip(values, masks, strict=True)]
        else:
            found += values.tolist()
    return found


@pytest.fixture
def replay():
    with Local(min_size=1, seed=0, alpha=1, epsilon=0) as local:
        yield local


def test_what_arrives_after_the_first_batch_comes_once_in_order_and_stays(replay):
    with ar.Client(replay) as client, ar.Learner(replay, batch_size=4, fresh_first=True) as learner:
        client.insert(ids(0, 5))
        assert fresh_of(learner) == []
        client.insert(ids(5, 11))
        assert fresh_of(learner) == [5, 6, 7, 8]
        client.insert(ids(11, 12))
        assert fresh_of(learner, batch_size=2) == [9, 10]
        assert fresh_of(learner, batches=3) == [11]
        assert client.info().size == 12


def test_the_other_rows_keep_their_law_and_their_weights(sharded_address):
    priorities = np.arange(1.0, 13)
    options = {"batch_size": 200, "beta": 1, "prefetch": 0, "fresh_first": True}
    with ar.Client(sharded_address) as client, ar.Learner(sharded_address, **options) as learner:
        for start in range(0, 12, 4):
            client.insert(ids(start, start + 4), priorities[start : start + 4])
        settings = client.info().options
        masses = (priorities + settings["epsilon"]) ** settings["alpha"]
        learner.sample()
        counts = np.zeros(12)
        for start in range(100, 400, 30):
            client.insert(ids(start, start + 30), np.zeros(30))
            batch = learner.sample()
            assert sorted(batch.id[batch.fresh]) == list(range(start, start + 30))
            assert (batch.probability[batch.fresh] == 1).all()
            total = masses.sum() + (start - 70) * settings["epsilon"] ** settings["alpha"]
            is_old = batch.id < 12
            assert np.allclose(batch.probability[is_old], masses[batch.id[is_old]] / total)
            drawn = batch.probability[~batch.fresh]
            assert np.allclose(batch.weight[~batch.fresh], drawn.min() / drawn)
            counts += np.bincount(batch.id[is_old], minlength=12)
        assert_distribution(counts, masses / masses.sum())


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (ar.Sequence(3), [[0, 1, 2], [10, 11, 12], [3, 4, 5], [6], [13, 14, 15]]),
        (ar.Sequence(3, whole=True), [[0, 1, 2], [10, 11, 12], [3, 4, 5], [13, 14, 15]]),
        (
            ar.Sequence(3, burn_in=1),
            [[0, 1, 2], [10, 11, 12], [2, 3, 4, 5], [5, 6], [12, 13, 14, 15]],
        ),
        (
            ar.Sequence(2, burn_in=1, whole=True),
            [[0, 1, 2], [10, 11, 12], [2, 3, 4], [4, 5, 6], [12, 13, 14]],
        ),
        (ar.Episode(), [[0, 1, 2, 3, 4, 5, 6]]),
        (ar.NStep(4, 1.0), [0, 10, 1, 2, 3, 4, 5, 6, 11, 12]),
        (ar.NStep(lambda batches: max(4 - batches, 1), 1.0), [0, 10, 1, 2, 3, 4, 5, 6, 11, 12]),
    ],
)
def test_a_window_arrives_with_the_step_that_completes_it(replay, window, expected):
    options = {"batch_size": 2, "window": window, "fresh_first": True}
    with ar.Client(replay) as client, ar.Learner(replay, **options) as learner:
        client.insert(steps(100, 105), episode="old", last=True)
        found = fresh_of(learner, "action")
        for start, stop, name in (0, 4, "a"), (10, 14, "b"), (4, 7, "a"), (14, 16, "b"):
            client.insert(steps(start, stop), episode=name, last=stop == 7)
            found += fresh_of(learner, "action")
        assert found + fresh_of(learner, "action", batches=4) == expected


@pytest.mark.parametrize("looks_between", [False, True])
def test_an_episode_that_is_ended_after_its_last_step_gives_its_tail_once(replay, looks_between):
    options = {"batch_size": 2, "window": ar.Sequence(3), "fresh_first": True}
    with ar.StepActor(replay) as actor, ar.Learner(replay, **options) as learner:

        def add(values):
            for value in values:
                actor.add(value, value, 1.0, value + 1, False, False)
            actor.flush()

        add([0])
        learner.sample()
        add([1, 2, 3, 4])
        found = fresh_of(learner, "action", batches=2 * looks_between)
        actor.end_episode()
        actor.flush()
        add([10, 11, 12])
        assert found + fresh_of(learner, "action", batches=3) == [[0, 1, 2], [3, 4], [10, 11, 12]]


def test_a_search_that_stops_early_goes_on_where_it_was(replay, monkeypatch):
    for name in "_FEWEST_STEPS_AT_ONCE", "_MOST_STEPS_AT_ONCE", "_MOST_STEPS":
        monkeypatch.setattr(fresh, name, 4)
    options = {"batch_size": 2, "where": {"task": 1}, "fresh_first": True}
    with ar.Client(replay) as client, ar.Learner(replay, **options) as learner:
        client.insert(ids(0, 1) | {"task": [1]})
        learner.sample()
        client.insert(ids(1, 41) | {"task": (np.arange(1, 41) % 13 < 2).astype(int)})
        assert fresh_of(learner, batches=20) == [1, 13, 14, 26, 27, 39, 40]


def test_items_that_leave_before_their_turn_are_passed_over():
    with (
        Local(min_size=1, capacity=6, hard_capacity=6) as replay,
        ar.Client(replay) as client,
        ar.Learner(replay, batch_size=4, fresh_first=True) as learner,
    ):
        client.insert(ids(0, 1))
        learner.sample()
        client.delete(client.insert(ids(1, 21))[-2:-1])
        assert fresh_of(learner, batches=3) == [15, 16, 17, 18, 20]
        client.clear()
        client.insert(ids(50, 52))
        assert fresh_of(learner, batches=2) == [50, 51]


@pytest.mark.parametrize(
    ("table", "how"), [({}, {"replace": False}), ({"sampler": "top"}, {}), ({"max_uses": 2}, {})]
)
@pytest.mark.parametrize("shards", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_fresh_rows_count_towards_what_a_batch_may_repeat(serve, shards, table, how):
    options = {"batch_size": 6, "prefetch": 0, "fresh_first": True, **how}
    with Local(min_size=1, **table) if shards == 1 else serve(shards=3, min_size=1, **table) as at:
        address = at if shards == 1 else at.address
        with ar.Client(address) as client, ar.Learner(address, **options) as learner:
            client.insert(ids(0, 12), np.arange(1, 13))
            learner.sample()
            for start in range(20, 24):
                client.insert(ids(start, start + 1), [1e6])
            batch = learner.sample()
    assert batch.id[batch.fresh].tolist() == [20, 21, 22, 23]
    if "max_uses" in table:
        assert batch.uses.tolist() == [1, 1, 1, 1, 2, 2]
    else:
        assert len(set(batch.id)) == 6
    if "sampler" in table:
        assert batch.id[4:].tolist() == [11, 10]


def test_each_table_of_a_mix_keeps_its_share():
    with (
        Local(tables={"online": {"min_size": 1}, "demos": {"min_size": 1}}) as replay,
        ar.Client(replay, table="online") as online,
        ar.Client(replay, table="demos") as demos,
        ar.Learner(replay, table={"online": 3, "demos": 1}, batch_size=4, fresh_first=True) as mix,
    ):
        online.insert(ids(0, 2))
        demos.insert(ids(100, 102))
        mix.sample()
        online.insert(ids(2, 7))
        assert [fresh_of(mix) for _ in range(3)] == [[2, 3, 4], [5, 6], []]


def test_a_local_s_tables_take_turns_whenever_their_items_came():
    tables = {"a": {"min_size": 1}, "b": {"min_size": 1}}
    with (
        Local(tables=tables) as replay,
        ar.Client(replay, table="a") as first,
        ar.Client(replay, table="b") as second,
        ar.Learner(replay, table=list(tables), batch_size=4, fresh_first=True) as mix,
    ):
        first.insert(ids(0, 1))
        mix.sample()
        second.insert(ids(10, 13))
        first.insert(ids(1, 4))
        assert fresh_of(mix, batches=2) == [1, 10, 2, 11, 3, 12]


def test_a_state_resumes_after_the_last_batch_that_was_handed_out(tmp_path):
    def go_on(replay, learner):
        with ar.Client(replay) as client:
            client.insert(ids(20, 23))
        return [learner.sample().id.tolist() for _ in range(4)]

    options = {"batch_size": 4, "fresh_first": True}
    with Local(min_size=1, seed=0) as replay, ar.Learner(replay, **options) as learner:
        with ar.Client(replay) as client:
            client.insert(ids(0, 4))
            learner.sample()
            client.insert(ids(4, 14))
            learner.sample()
            client.snapshot(tmp_path / "replay")
        state = json.loads(json.dumps(learner.state_dict()))
        expected = go_on(replay, learner)
    assert np.concatenate(expected)[:9].tolist() == [8, 9, 10, 11, 12, 13, 20, 21, 22]
    with Local(restore=tmp_path / "replay") as replay, ar.Learner(replay, **options) as learner:
        with pytest.raises(ar.InvalidInput, match=r"state\['fresh'\]"):
            learner.load_state_dict(state | {"fresh": [["replay", 1, 0, "x", 0, 0]]})
        learner.load_state_dict(state)
        assert go_on(replay, learner) == expected


def test_fields_may_leave_fresh_out_of_data_and_it_stays_an_attribute(replay):
    with ar.Client(replay) as client:
        client.insert(ids(0, 2) | {"other": [0, 0]})
        for fields in ["id"], ["id", "fresh"]:
            with ar.Learner(replay, batch_size=2, fields=fields, fresh_first=True) as learner:
                batch = learner.sample().apply(np.copy)
                assert list(batch.data) == fields
                assert batch.fresh.tolist() == [False, False]


@pytest.mark.parametrize(
    ("table", "name", "why"),
    [({"sampler": "fifo"}, "id", "is a queue"), ({}, "fresh", "that name")],
)
def test_what_makes_no_sense_is_refused(table, name, why):
    with Local(min_size=1, **table) as replay, ar.Client(replay) as client:
        client.insert({name: np.arange(4)})
        with (
            ar.Learner(replay, batch_size=2, fresh_first=True) as learner,
            pytest.raises(ar.InvalidInput, match=why),
        ):
            learner.sample()


@pytest.mark.slow
def test_each_window_comes_once_over_three_shards_through_a_kill(serve, tmp_path):
    server = serve(shards=3, min_size=1, data_dir=tmp_path)
    options = {"batch_size": 4, "window": ar.Sequence(5), "fresh_first": True}
    with ar.Client(server.address) as client, ar.Learner(server.address, **options) as learner:
        client.insert(steps(-3, 0), episode="old", last=True)
        learner.sample()
        found = []
        for turn in range(6):
            for stream in range(6):
                start = 100 * stream + 7 * turn
                client.insert(steps(start, start + 7), episode=stream, last=turn == 5)
            found += fresh_of(learner, "action") + fresh_of(learner, "action", batch_size=1)
            if turn == 2:
                kill_shard(server, 1)
                found += fresh_of(learner, "action")
                client.trim()  # which waits for every shard
        for _ in range(2000):
            found += fresh_of(learner, "action")
            if len(found) >= 54:
                break
        found += fresh_of(learner, "action", batches=80)
    for stream in range(6):
        own = [window for window in found if window[0] // 100 == stream]
        cut = [list(range(t, min(t + 5, 42))) for t in range(0, 42, 5)]
        assert own == [[100 * stream + step for step in window] for window in cut]


@pytest.mark.parametrize("how", ["data_dir", "snapshot", "second snapshot"])
def test_the_tails_of_late_ends_come_once_through_a_restart(tmp_path, how):
    options = {"batch_size": 1, "window": ar.Sequence(3), "fresh_first": True}
    stored = {"data_dir": tmp_path} if how == "data_dir" else {}
    with Local(**stored) as replay, ar.Learner(replay, **options) as learner:
        actors = [ar.StepActor(replay) for _ in range(3)]
        for number, actor in enumerate(actors):
            actor.add(0, number, 1.0, 1, False, False)
            actor.flush()
        learner.sample()
        for number in 2, 0, 1:
            actors[number].close()
        assert fresh_of(learner, "action") == [[2]]
        state = learner.state_dict()
        if not stored:
            ar.Client(replay).snapshot(tmp_path)
    if how == "second snapshot":
        with Local(restore=tmp_path) as replay:
            ar.Client(replay).snapshot(tmp_path, force=True)
    stored = stored or {"restore": tmp_path}
    with Local(**stored) as replay, ar.Learner(replay, **options) as learner:
        learner.load_state_dict(state)
        assert fresh_of(learner, "action", batches=4) == [[0], [1]]


def test_thousands_of_environments_that_end_late_give_every_tail(replay):
    envs = np.arange(5000)
    options = {"batch_size": 6000, "window": ar.Sequence(3), "fresh_first": True}
    with ar.Learner(replay, **options) as learner:
        with ar.StepActor(replay, num_envs=len(envs), autoreset="disabled") as actor:
            actor.add(envs, envs, envs * 0.0, envs + 1, envs < 0, envs < 0)
            actor.flush()
            learner.sample(1)
        batch = learner.sample()
        assert np.array_equal(np.sort(batch.action[batch.fresh, 0]), envs)


def fresh_after(learner, count):
    """The fresh rows until there are so many, and of some more batches."""
    found = []
    eventually(lambda: found.extend(fresh_of(learner)) or len(found) >= count)
    return found + fresh_of(learner, batches=5)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 1), (1, 2)])
def test_a_reshard_goes_on_from_the_time_that_was_reached(serve, tmp_path, before, after):
    options = {"batch_size": 2, "prefetch": 0, "fresh_first": True}
    address = serve(shards=before).address
    with ar.Client(address) as client, ar.Learner(address, **options) as learner:
        client.insert(ids(0, 10))
        learner.sample()
        for start in range(10, 16):
            client.insert(ids(start, start + 1))
        assert fresh_of(learner) == [10, 11]
        state = learner.state_dict()
        client.snapshot(tmp_path)
    address = serve(shards=after, restore=tmp_path).address
    with ar.Client(address) as client, ar.Learner(address, **options) as learner:
        client.insert(ids(16, 17))
        learner.load_state_dict(json.loads(json.dumps(state)))
        expected = [12, 13, 14, 15, 16]
        if 1 in (before, after):  # a lone shard keeps no exact times, so it starts from now
            assert fresh_of(learner) == []
            client.insert(ids(17, 18))
            expected = [17]
        assert fresh_after(learner, len(expected)) == expected


@pytest.mark.slow
def test_a_shard_that_was_down_at_the_first_batch_gives_what_came_later(peers, tmp_path):
    addresses, start = peers
    servers = [start(index, data_dir=tmp_path / str(index)) for index in range(3)]
    options = {"batch_size": 4, "prefetch": 0, "fresh_first": True}
    with ar.Learner(addresses[0], **options) as learner:
        with ar.Client(addresses[0]) as client:
            for first in range(6):
                client.insert(ids(first, first + 1))
        servers[1].close()
        assert fresh_of(learner) == []
        start(1, data_dir=tmp_path / "1")
        with ar.Client(addresses[0]) as client:
            keys = [client.insert(ids(first, first + 1))[0] for first in range(6, 12)]
        assert 1 in shard_of(np.array(keys))
        assert sorted(fresh_after(learner, 6)) == list(range(6, 12))
