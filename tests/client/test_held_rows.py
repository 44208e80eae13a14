"""A Local holds a Client's small inserts raw. Nothing that a user can see may depend on that."""

import collections
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording import held_rows
from apex_replay_server import Local

SEEDS = range(int(os.environ.get("HELD_ROWS_SEEDS", "1")))
Pair = collections.namedtuple("Pair", ["left", "right"])


def holding_nothing(client):
    client._backend.hold_rows = lambda schema, holder: None
    return client


def held_count(replay):
    holder = replay._shard._in_memory["replay"].table.pending_items.holder
    return holder._count if holder else 0


def rows_at(times):
    times = np.asarray(times, np.int64)
    image = np.zeros((len(times), 24, 24), np.uint8)
    image[np.arange(len(times)), times % 24] = times[:, None] % 251
    return {
        "time": times,
        "obs": image,
        "next_obs": image + 1,
        "reward": times.astype(np.float32),
        "latent": np.repeat(times.astype(np.float32)[:, None], 40, axis=1),
        "action": times % 3,
        "terminated": times % 37 == 36,
        "truncated": np.zeros(len(times), np.bool_),
    }


def history(seed, options, windows, is_holding):
    """All that a run of random calls sees, with keys counted from the first. And the rows held."""
    rng = np.random.default_rng(seed)
    seen = []
    most_held = 0
    with Local(seed=seed, **options) as replay:
        clients = [ar.Client(replay), ar.Client(replay)]
        if not is_holding:
            clients = [holding_nothing(client) for client in clients]
        has_episodes = windows != [None]
        first = clients[0].insert(rows_at(range(20)), episode=9 if has_episodes else None)[0]
        keys = first + np.zeros(1, np.int64)
        time = 20
        has_priorities = False
        for _ in range(45):
            for _ in range(rng.integers(0, 7)):
                count = int(rng.choice([1, 1, 3]))
                episode = [int(rng.integers(3)), rng.permutation(3)[:count]][rng.integers(2)]
                has_priorities ^= rng.random() < 0.1
                keys = clients[rng.random() < 0.05].insert(
                    rows_at(range(time, time + count)),
                    3 * rng.random(count) if has_priorities else None,
                    episode if has_episodes else None,
                    last=has_episodes and rng.random() < 0.1,
                )
                time += count
                seen.append(keys - first)
                most_held = max(most_held, held_count(replay))
            client = clients[1]
            turn = rng.random()
            if turn < 0.55:
                window = windows[rng.integers(len(windows)) * (time > 60)]
                batch = client.sample(4, window=window)
                seen += [batch.key - first, batch.priority, batch.probability, batch.weight]
                seen += list(batch.data.values())
                keys = batch.key
                if rng.random() < 0.7:
                    seen.append(client.update(keys, 3 * rng.random(4)))
            elif turn < 0.75:
                seen.append(client.update(keys, 4 * rng.random(len(keys))))
            elif turn < 0.85 and "writable" in options:
                seen.append(client.write(keys, {"latent": rng.random((len(keys), 40), np.float32)}))
            elif turn < 0.88:
                seen.append(client.delete(keys[:1]))
            elif turn < 0.95:
                info = client.info()
                seen += [info.size, info.inserted, info.sampled]
        for items in clients[1].scan():
            seen += [items.key - first, items.priority, items.episode, *items.data.values()]
    return seen, most_held


STEPS = [ar.Sequence(3), None, ar.NStep(2), ar.Sequence(2, whole=True), ar.Episode()]
TABLES = {
    "growing": ({"capacity": 1000}, [None]),
    "ring": ({"capacity": 30, "hard_capacity": 30, "writable": ["latent"]}, [None]),
    "trimmed": ({"capacity": 30, "hard_capacity": 45, "sampler": "uniform"}, [None]),
    "biased": ({"capacity": 60, "terminal_bias": 2.0}, [None]),
    "steps": ({"capacity": 120, "writable": ["latent", "reward"]}, STEPS),
    "ring of steps": ({"capacity": 70, "hard_capacity": 70}, STEPS[:3]),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "table",
    [name if name == "ring" else pytest.param(name, marks=pytest.mark.slow) for name in TABLES],
)
def test_a_seeded_run_is_the_same_to_the_last_bit(table, seed):
    with_holding, most_held = history(seed, *TABLES[table], is_holding=True)
    without, none_held = history(seed, *TABLES[table], is_holding=False)
    assert most_held > 5
    assert none_held == 0
    np.testing.assert_equal(with_holding, without)


@pytest.fixture
def replay():
    with Local(capacity=1000, writable=["latent"]) as replay:
        yield replay


def test_interleaved_streams_fill_several_rooms_and_keep_their_episodes(replay, monkeypatch):
    monkeypatch.setattr(held_rows, "_MOST_ROWS", 32)
    client = ar.Client(replay)
    starts = np.arange(4) * 37
    keys = []
    for time in range(37):
        rows = rows_at(starts + time)
        keys.append(client.insert(rows, episode=["a", "b", "c", "d"]))
        for array in rows.values():
            array[...] = 0  # the caller may reuse its arrays
    episodes = client.get(keys[-1], window=ar.Episode())
    times = starts[:, None] + np.arange(37)
    np.testing.assert_array_equal(episodes["time"], times)
    np.testing.assert_array_equal(episodes["latent"][..., -1], times)
    np.testing.assert_equal(client.get(np.concatenate(keys)), rows_at(times.T.reshape(-1)))


def nested(**changes):
    data = {
        "pair": Pair(np.ones((1, 2), np.float32), None),
        "agents": {1: np.ones(1, np.int32)},
        "terminated": np.zeros(1, np.float32),
    }
    return data | changes


ACCEPTED = [
    nested(),
    nested(pair=(np.full((1, 2), 0.5), None)),
    nested(agents={1: [7]}),
    nested(pair=Pair(np.arange(4, dtype=">f4")[None, ::2], None)),
    collections.OrderedDict(nested(terminated=[np.nan])),
]


@pytest.mark.parametrize("data", ACCEPTED)
def test_lists_casts_and_other_containers_are_held_too(data):
    with Local() as replay, ar.Client(replay) as client:
        client.insert(nested(), episode=0)
        held = client.insert(data, episode=np.int64(0))
        assert held_count(replay) == 1
        general = holding_nothing(ar.Client(replay)).insert(data, episode=0)
        np.testing.assert_equal(client.get(held), client.get(general))


REFUSED = [
    (nested(more=np.ones(1)), {}),
    (nested(agents={True: np.ones(1, np.int32)}), {}),
    (nested(agents={1: np.ones(2, np.int32)}), {}),
    (nested(agents={1: [0.5]}), {}),
    (nested(agents={1: ["text"]}), {}),
    (nested(agents={1: 1}), {}),
    (nested(pair=Pair(np.ones((1, 1), np.float32), None)), {}),
    (nested(pair=Pair(np.ones((1, 2), np.float32), np.ones(1))), {}),
    (nested(terminated=np.full(1, 2, np.float32)), {}),
    (nested(), {"priorities": np.nan}),
    (nested(), {"priorities": [1.0, 2.0]}),
    (nested(), {"episode": None}),
    (nested(), {"episode": [True]}),
    (nested(), {"episode": np.zeros(1)}),
    (nested(), {"episode": [0, 1]}),
    (nested(), {"last": 2}),
]


def test_the_call_at_fault_raises_the_usual_error_and_changes_nothing():
    with Local() as replay, ar.Client(replay) as client:
        general = holding_nothing(ar.Client(replay))
        keys = [client.insert(nested(), episode=0)]
        for data, arguments in REFUSED:
            keys.append(client.insert(nested(), episode=0))
            assert held_count(replay)
            errors = []
            for each in (client, general):
                with pytest.raises(ar.InvalidInput) as error:
                    each.insert(data, **({"episode": 0} | arguments))
                errors.append(str(error.value))
            assert errors[0] == errors[1]
        keys.append(client.insert(nested(), episode=0, last=True))
        assert client.info().size == len(keys)
        assert client.sample(1, window=ar.Episode()).step_key.tolist() == [np.ravel(keys).tolist()]


def test_a_cleared_table_with_another_schema_refuses_the_next_row(replay):
    client = ar.Client(replay)
    client.insert(rows_at([0]))
    client.insert(rows_at([1]))
    other = ar.Client(replay)
    other.clear()
    other.insert({"latent": np.zeros((1, 3))})
    with pytest.raises(ar.InvalidInput):
        client.insert(rows_at([2]))
    assert other.info().size == 1


def test_rows_outlive_their_client_and_come_before_a_later_actors_steps():
    def row(reward):
        zero = np.zeros((1, 2), np.float32)
        flags = {"terminated": [False], "truncated": [False], "discount": np.ones(1, np.float32)}
        return {"obs": zero, "next_obs": zero, "action": [0], "reward": reward, **flags}

    with Local() as replay:
        with ar.Client(replay) as client:
            for reward in range(3):
                client.insert(row(np.float32([reward])))
        assert held_count(replay) == 2
        client = ar.Client(replay)
        with ar.Actor(replay, n_step=1) as actor:
            for reward in (3, 5):
                actor.add(np.float32([reward, 0]), 0, reward, np.float32([reward + 2, 0]), False)
                client.sample(2)
                client.insert(row(np.float32([reward + 1])))
        (items,) = client.scan()
        assert items.data["reward"].tolist() == list(range(7))


def test_a_snapshot_and_a_state_have_the_held_rows(replay, tmp_path):
    client = ar.Client(replay)
    for time in range(5):
        client.insert(rows_at([time]), episode="a")
    state = client.state_dict()
    client.insert(rows_at([50]), episode="b")
    assert held_count(replay) == 1
    ar.Client(replay).snapshot(tmp_path / "snapshot")
    with Local(restore=tmp_path / "snapshot") as restored, ar.Client(restored) as client:
        client.load_state_dict(state)
        client.insert(rows_at([5]), episode="a", last=True)
        assert client.info().size == 7
        assert client.sample(1, window=ar.Episode()).time.tolist() == [list(range(6))]


@pytest.mark.parametrize(
    "options",
    [
        {"data_dir": True},
        {"sampler": "fifo"},
        {"sampler": "rank"},
        {"max_bytes": "100MB"},
        {"evict": "reservoir"},
        {"max_uses": 2},
    ],
)
def test_a_table_that_could_tell_the_difference_stores_each_insert_at_once(options, tmp_path):
    if "data_dir" in options:
        options = {"data_dir": tmp_path}
    with Local(**options) as replay, ar.Client(replay) as client:
        for time in range(3):
            client.insert({"time": np.array([time])})
        assert replay._shard._shard.table("replay").table.size == 3


def test_the_ratio_holds_the_same_insert_back():
    def inserted_at_each_wait(is_holding):
        options = {"samples_per_insert": 1.5, "min_size": 10, "ratio_tolerance": 20}
        counts = []
        most_held = 0
        with Local(**options) as replay, ar.Client(replay, timeout=0.01) as client:
            if not is_holding:
                holding_nothing(client)
            for time in range(45):
                try:
                    client.insert({"time": np.array([time])})
                except ar.ReplayTimeout:
                    counts.append(client.info().inserted)
                    client.sample(12)
                most_held = max(most_held, held_count(replay))
        assert bool(most_held) == is_holding
        return counts

    # The lead is 1.5 * (inserted - 10) - sampled, and may reach 20.
    assert inserted_at_each_wait(True) == inserted_at_each_wait(False) == [23, 31, 39]


def test_a_rows_age_counts_from_its_insert(replay, monkeypatch):
    client = ar.Client(replay)
    client.delete(client.insert(rows_at([0])))
    key = client.insert(rows_at([1]))
    holder = client._inserter._held
    holder._first_at -= 100
    holder._last_at -= 100
    client.insert(rows_at([2]))
    assert held_count(replay) == 1  # the older row was stored by itself
    table = replay._shard._shard.table("replay").table
    born_us = table._parts.store.locate(table._parts.index.numbers_of(key)).born_us
    assert 100 <= held_rows.time.time() - born_us.item() / 1e6 < 160


def test_rows_keep_their_keys_if_the_system_refuses_memory_for_them(replay, monkeypatch):
    client = ar.Client(replay)
    keys = np.concatenate([client.insert(rows_at([time]), episode=0) for time in range(4)])

    def refuse(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr("apex_replay_server.table.store.frame_heap.FrameHeap.reserve", refuse)
        with pytest.raises(MemoryError):
            client.info()
    assert client.get(keys[:1], window=ar.Sequence(4))["time"].tolist() == [[0, 1, 2, 3]]


def dreamers_batches(seed, is_holding):
    rng = np.random.default_rng(seed)
    seen = []
    with Local(capacity=400, hard_capacity=450, writable=["latent"], seed=seed) as replay:
        client = ar.Client(replay) if is_holding else holding_nothing(ar.Client(replay))
        window = ar.Sequence(5, whole=True)
        learner = ar.Learner(replay, batch_size=6, window=window, fresh_first=True)
        times = np.arange(4) * 1000
        for _ in range(25):
            for _ in range(rng.choice([1, 2, 30]) if seen else 20):
                client.insert(rows_at(times), episode=[0, 1, 2, 3])
                times += 1
            batch = learner.sample()
            seen.append([batch.probability, *batch.data.values()])
            learner.write(batch.step_key, {"latent": batch.latent + 1})
            if rng.random() < 0.3:
                seen.append(client.delete(batch.key[:2], episodes=bool(rng.random() < 0.5)))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_dreamers_loop_is_the_same_to_the_last_bit(seed):
    np.testing.assert_equal(dreamers_batches(seed, True), dreamers_batches(seed, False))


@pytest.mark.slow
def test_threads_that_share_a_client_get_their_own_keys_while_another_draws(replay):
    client = ar.Client(replay)
    client.insert(rows_at([0]), episode="first")

    def insert(start):
        rows = [rows_at([time]) | {"terminated": [False]} for time in range(start, start + 300)]
        return np.concatenate([client.insert(row, episode=start) for row in rows])

    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            keys = {start: pool.submit(insert, start) for start in (1000, 2000, 3000)}
            while not all(each.done() for each in keys.values()):
                batch = client.sample(16)
                np.testing.assert_array_equal(batch.obs, rows_at(batch.time)["obs"])
                client.update(batch, np.ones(16))
    finally:
        sys.setswitchinterval(interval_s)
    for start, own in keys.items():
        times = list(range(start, start + 300))
        assert client.get(own.result())["time"].tolist() == times
        assert client.get(own.result()[:1], window=ar.Sequence(300))["time"].tolist() == [times]


@pytest.mark.parametrize("is_room_open", [True, False])
def test_ctrl_c_at_any_call_leaves_no_row_so_that_a_repeat_is_right(replay, is_room_open):
    client = ar.Client(replay)
    keys = [client.insert(rows_at([0]), episode=0)]
    calls_left = 0

    def interrupt(frame, event, _):
        nonlocal calls_left
        if event in ("call", "c_return") and "apex_replay" in frame.f_code.co_filename:
            calls_left -= 1
            if calls_left < 0:
                raise KeyboardInterrupt

    for calls in itertools.count():
        client.info()
        if is_room_open:
            keys.append(client.insert(rows_at([len(keys)]) | {"terminated": [False]}, episode=0))
        row = rows_at([len(keys)]) | {"terminated": np.array([False])}
        calls_left = calls
        try:
            sys.setprofile(interrupt)
            keys.append(client.insert(row, episode=0))
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
    assert calls > 10
    assert client.info().size == len(keys)
    steps = client.get(keys[0], window=ar.Sequence(len(keys)))
    assert steps["time"].tolist() == [list(range(len(keys)))]


@pytest.mark.parametrize("time", [np.array([1]), [1]])
def test_an_exception_of_a_signal_handler_is_never_swallowed(replay, time):
    class Preempted(Exception):
        pass

    def interrupt(frame, event, _):
        nonlocal calls_left
        if event in ("call", "c_return") and "apex_replay" in frame.f_code.co_filename:
            calls_left -= 1
            if calls_left < 0:
                raise Preempted

    client = ar.Client(replay)
    row = rows_at([1]) | {"time": time}
    client.insert(row)
    for calls in itertools.count():
        client.info()
        client.insert(row)
        calls_left = calls
        try:
            sys.setprofile(interrupt)
            client.insert(row)
            break
        except (Preempted, ar.InvalidInput) as error:
            raised = error.__cause__ or error
        finally:
            sys.setprofile(None)
        assert isinstance(raised, Preempted)
    assert calls_left == 0
    assert client.info().size == calls + 3


def test_the_first_pass_of_an_import_of_small_files_stores_nothing(tmp_path):
    paths = [tmp_path / f"{time}.npz" for time in range(1, 5)]
    for time, path in enumerate(paths, 1):
        np.savez(path, time=[time])
    with Local() as replay, ar.Client(replay) as client:
        client.insert({"time": [0]})
        assert client.import_from(paths) == 4
        (items,) = client.scan()
        assert items.data["time"].tolist() == [0, 1, 2, 3, 4]
