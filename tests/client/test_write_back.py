"""`Client.write` and `Learner.write` as users call them, on a Local and on a service."""

import collections
import os
import signal
import threading

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core import limits
from apex_replay_server import Local, Server
from support import assert_same, contents, rows, shard_of

Pair = collections.namedtuple("Pair", "h c")
WRITABLE = ["value", "extras.latent", "state", "tokens", "note", "meta"]


@pytest.fixture(scope="module")
def three_shards():
    with Server(port=0, shards=3, writable=WRITABLE, alpha=1, epsilon=0) as server:
        yield server.address


@pytest.fixture(params=["local", pytest.param("grpc", marks=pytest.mark.slow)])
def replay(request):
    if request.param == "local":
        with Local(writable=WRITABLE, alpha=1, epsilon=0) as local:
            yield local
        return
    address = request.getfixturevalue("three_shards")
    with ar.Client(address) as client:
        client.clear()
    yield address


@pytest.fixture
def client(replay):
    with ar.Client(replay, timeout=20) as client:
        yield client


def items(count=6, width=3):
    ids = np.arange(count)
    return {
        "id": ids,
        "value": ids.astype(np.float32),
        "extras": {"latent": np.zeros((count, width), np.float32), "fixed": ids},
        "state": Pair(np.zeros((count, 2), np.int16), np.ones((count, 2), np.int16)),
        "tokens": ar.Ragged([[each] for each in ids], "int32"),
        "note": [f"old {each}" for each in ids],
        "meta": ar.Objects([None] * count),
    }


def filled(client, count=6, width=3):
    """The keys, which on a service are of every shard."""
    data = items(count, width)
    thirds = np.array_split(np.arange(count), 3)
    data |= {"note": np.array(data["note"], object)}
    meta = {"meta": ar.Objects([None] * (count // 3))}
    plain = {name: value for name, value in data.items() if name not in ("meta", "state")}
    return np.concatenate(
        [
            client.insert(
                rows(plain, own) | meta | {"state": Pair(*(part[own] for part in data["state"]))}
            )
            for own in thirds
        ]
    )


def test_every_kind_of_field_is_written_and_nothing_else_changes(replay, client):
    keys = filled(client)
    client.update(keys, np.arange(6.0) + 1)
    before = contents(replay)
    new = {
        "value": [10, 40],
        "extras": {"latent": np.full((2, 3), 0.5)},
        "state": collections.namedtuple("Other", "c h")(np.full((2, 2), 7), None),
        "tokens": ar.Ragged([[], [8, 9, 10]]),
        "note": ["", "né"],
        "meta": ar.Objects([{"a": [1]}, 2.5]),
    }
    assert client.write(keys[[1, 4]], new) == 2
    got = client.get(keys)
    assert_same(got["value"], np.float32([0, 10, 2, 3, 40, 5]))
    assert got["extras"]["latent"].sum(axis=1).tolist() == [0, 1.5, 0, 0, 1.5, 0]
    assert got["state"].c[:, 0].tolist() == [1, 7, 1, 1, 7, 1]
    assert not got["state"].h.any()
    assert [row.tolist() for row in got["tokens"]] == [[0], [], [2], [3], [8, 9, 10], [5]]
    assert got["note"].tolist() == ["old 0", "", "old 2", "old 3", "né", "old 5"]
    assert got["meta"].tolist() == [None, {"a": [1]}, None, None, 2.5, None]
    assert got["id"].tolist() == got["extras"]["fixed"].tolist() == list(range(6))
    after = contents(replay)
    assert_same(after.keys, before.keys)
    assert_same(after.priorities, before.priorities)
    assert client.info().inserted == 6


def test_padding_and_stale_keys_are_skipped_and_the_last_of_a_key_wins(client):
    keys = filled(client)
    client.delete(keys[3:4])
    before = client.info()
    grid = np.array([[keys[0], keys[5], -1], [keys[3], keys[5], keys[0]]])
    new = {
        "value": np.float32([[1, 2, 3], [4, 5, 6]]),
        "tokens": ar.Ragged([[each] * each for each in range(1, 7)], "int32"),
    }
    assert client.write(grid, new) == 2
    got = client.get(np.delete(keys, 3))
    assert got["value"].tolist() == [6, 1, 2, 4, 5]
    assert got["tokens"].lengths.tolist() == [6, 1, 1, 1, 5]
    after = client.info()
    assert (after.written - before.written, after.stale_writes - before.stale_writes) == (2, 1)


def test_keys_and_values_may_come_in_any_ordinary_form(client):
    keys = filled(client)
    assert client.write(int(keys[0]), {"value": 9, "note": "one"}) == 1
    assert client.write(keys[1:3].tolist(), {"extras.latent": np.eye(3, 2, dtype="f4").T}) == 2
    assert client.write(keys[::-1][:2], {"value": np.broadcast_to(np.float32(8), 2)}) == 2
    assert client.write([], {"value": []}) == client.write([-1], {"value": [1]}) == 0
    got = client.get(keys)
    assert got["value"].tolist() == [9, 1, 2, 3, 8, 8]
    assert got["note"][0] == "one"
    assert got["extras"]["latent"][1:3].tolist() == [[1, 0, 0], [0, 1, 0]]
    batch = client.sample(1)
    assert client.write(batch, {"value": [-1]}) == 1
    assert client.get(batch)["value"].tolist() == [-1]


MISFITS = [
    ({"id": np.arange(6)}, "id cannot be written.*writable"),
    ({"extras": {"fixed": np.arange(6)}}, "extras.fixed cannot be written"),
    ({"valeu": np.ones(6)}, "'valeu', but the table has only"),
    ({"extras": {"latent": np.ones((6, 4))}}, r"shape \(6, 4\), but must have \(6, 3\)"),
    ({"extras": {"latent": np.ones((5, 3))}}, r"keys have shape \(6,\)"),
    ({"extras": {"latent": None}}, "extras.latent is None"),
    ({"state": Pair(np.full((6, 2), 0.5), None)}, "cannot hold its value 0.5"),
    ({"state": (np.ones((6, 2)),)}, "state is a tuple of 1"),
    ({"tokens": np.ones(6, np.int32)}, "tokens is int32, but the table has Ragged"),
    ({"tokens": ar.Ragged([[1]] * 5)}, r"tokens has shape \(5,\)"),
    ({"note": [b""] * 6}, "note is bytes, but the table has text"),
    ({"extras.latent": np.ones((6, 3)), "extras": {"latent": np.ones((6, 3))}}, "twice"),
]


def test_a_write_that_does_not_fit_is_refused_at_once_and_changes_nothing(replay, client):
    keys = filled(client)
    with ar.Learner(replay) as learner:
        for writer in client, learner:
            for misfit, message in MISFITS:
                with pytest.raises(ar.InvalidInput, match=message):
                    writer.write(keys, {"value": np.full(6, 99)} | misfit)
            for values in np.ones(6), {}:
                with pytest.raises(ar.InvalidInput, match="values"):
                    writer.write(keys, values)
            with pytest.raises(ar.InvalidInput, match=r"keys\[1\].*cut to 32 bits"):
                writer.write([keys[0], 7], {"value": [99, 99]})
    assert client.get(keys)["value"].tolist() == list(range(6))


def test_a_writer_follows_a_table_that_is_cleared_and_filled_anew(replay, client):
    old = filled(client)
    with ar.Client(replay) as other, ar.Client(replay) as late:
        for each in other, late:
            assert each.write(old, {"value": np.ones(6)}) == 6
        client.clear()
        assert client.write(old, {"value": np.ones(6)}) == 0
        new = filled(client, width=4)
        assert late.write(old, {"value": np.ones(6)}) == 0
        assert late.write(new, {"extras": {"latent": np.ones((6, 4))}}) == 6
        assert other.write(new, {"value": np.full(6, 2)}) == 6
    got = client.get(new)
    assert (got["value"] == 2).all()
    assert got["extras"]["latent"].all()


def test_a_learner_may_reuse_its_arrays_and_its_next_draw_sees_the_write(replay, client):
    keys = filled(client)
    latent = np.empty((6, 3), np.float32)
    with ar.Learner(replay, batch_size=8, prefetch=0) as learner:
        for step in range(1, 6):
            latent[:] = step
            own_keys = keys.copy()
            learner.update(keys, np.arange(6) == step)
            learner.write(own_keys, {"extras": {"latent": latent[:]}})
            learner.write(keys[step], {"value": -step})
            latent[:] = own_keys[:] = -1
            batch = learner.sample()
            assert (batch.id == step).all()
            assert (batch.value == -step).all()
            assert (batch.extras["latent"] == step).all()
        learner.write(keys, {"note": ["last"] * 6})
    assert set(client.get(keys)["note"]) == {"last"}


def test_a_write_of_many_requests_keeps_each_item_whole(replay, client, monkeypatch):
    monkeypatch.setattr("apex_replay._sampling.writes._REQUEST_BYTES", 100)
    keys = filled(client, 30)
    order = np.random.default_rng(0).integers(0, 30, 60)
    lengths = np.arange(60) % 7 * 6  # some rows are larger than a request
    with ar.Learner(replay) as learner:
        for turn, writer in enumerate([client, learner]):
            tokens = ar.Ragged([[row + turn] * n for row, n in enumerate(lengths)], "int32")
            writer.write(keys[order], {"value": np.arange(60) + turn, "tokens": tokens})
            learner.flush()
            for item, row in dict(zip(order, range(60), strict=True)).items():
                got = client.get(keys[item])
                assert got["value"] == row + turn
                assert got["tokens"][0].tolist() == [row + turn] * lengths[row]


@pytest.mark.slow
def test_two_writers_at_once_never_show_half_of_a_write(replay, client):
    width = limits.CHUNK_BYTES // 8  # so that a shard's part goes through shared memory
    keys = filled(client, width=width)

    def keep_writing(writer, first):
        for number in range(first, first + 12):
            latent = np.full((6, width), number, np.float32)
            writer.write(keys, {"value": np.full(6, number), "extras": {"latent": latent}})

    keep_writing(client, 0)
    with ar.Learner(replay) as learner:
        threads = [
            threading.Thread(target=keep_writing, args=each)
            for each in [(client, 100), (client, 200), (learner, 300)]
        ]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            batch = client.sample(4)
            assert (batch.extras["latent"] == batch.value[:, None]).all()
    assert set(client.get(keys)["value"]) <= {111, 211, 311}


def test_updates_take_keys_of_any_shape_and_skip_padding(replay, client):
    keys = filled(client)
    grid = np.array([[keys[0], -1], [keys[2], keys[5]]])
    assert client.update(grid, [[2, np.nan], [3, 4]]) == 3
    with ar.Learner(replay) as learner:
        learner.update(np.array([-1, keys[1]]), np.array([np.nan, 5]))
        learner.update(grid[:, :, None][:1], [[6, 0]])
        learner.update(keys[3:5, None], np.array([[[7]], [[8]]]))
        with pytest.raises(ar.InvalidInput, match=r"shape \(4,\), but must have.*\(2, 2\)"):
            learner.update(grid, np.ones(4))
        with pytest.raises(ar.InvalidInput, match=r"td_errors\[2\]"):
            learner.update(grid, [[1, 1], [np.nan, 1]])
        with pytest.raises(ar.InvalidInput, match=r"keys\[1\] is -2"):
            learner.update([-1, -2], [1, 1])
    found = contents(replay)
    assert found.priorities[found.data["id"].argsort()].tolist() == [6, 5, 3, 7, 8, 4]


@pytest.mark.both
@pytest.mark.slow_on_a_service
def test_the_steps_of_a_mix_are_written_in_their_own_tables(serve):
    tables = {"online": {"writable": ["value"]}, "demos": {"writable": ["value"]}, "fixed": {}}
    address = serve(shards=2, tables=tables).address
    for index, name in enumerate(tables):
        with ar.Client(address, table=name) as client:
            for episode in range(2):
                ids = np.arange(3) + 3 * episode + 10 * (index + 1)
                client.insert({"id": ids, "value": np.zeros(3)}, episode=episode)
    options = {"window": ar.Sequence(2), "batch_size": 64}
    with ar.Learner(address, table=["online", "demos"], **options) as learner:
        batch = learner.sample()
        learner.write(batch.step_key, {"value": -batch.id})
        learner.update(batch.step_key, batch.id)
        with pytest.raises(ar.InvalidInput, match="cannot tell which of them has the key"):
            learner.write(batch.key + 2**20, {"value": np.ones(64)})
    with ar.Learner(address, table=["online", "fixed"], **options) as learner:
        with pytest.raises(ar.InvalidInput, match=r"table 'fixed'.*writable"):
            learner.write(learner.sample(), {"value": np.ones(64)})
    for name in "online", "demos":
        found = contents(address, table=name)
        assert_same(found.data["value"], -found.data["id"].astype(float))
        assert found.priorities == pytest.approx(found.data["id"], abs=0.01)


def test_a_local_writes_to_the_step_that_an_actor_has_just_added():
    with (
        Local(writable=["reward"]) as replay,
        ar.Actor(replay, n_step=1) as actor,
        ar.Learner(replay, batch_size=4) as learner,
    ):
        for step in range(8):
            actor.add(np.float32([step]), 0, 0.0, np.float32([step + 1]), False, False)
            batch = learner.sample()
            learner.write(batch, {"reward": batch.obs[:, 0] + 100})
            with ar.Client(replay) as client:
                assert_same(client.get(batch)["reward"], batch.obs[:, 0] + 100)


def test_ctrl_c_on_a_local_comes_after_the_whole_write(monkeypatch):
    with Local(writable=WRITABLE) as replay, ar.Client(replay) as client:
        keys = filled(client)
        table = replay._shard._shard.table("replay").table
        write = type(table).write

        def interrupted(*arguments):
            os.kill(os.getpid(), signal.SIGINT)
            return write(*arguments)

        monkeypatch.setattr(type(table), "write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            client.write(keys, {"value": np.ones(6), "note": ["new"] * 6})
        got = client.get(keys)
        assert set(got["value"]) == {1}
        assert set(got["note"]) == {"new"}


@pytest.mark.slow
def test_these_tests_write_to_every_shard(three_shards):
    with ar.Client(three_shards) as client:
        client.clear()
        assert set(shard_of(filled(client))) == {0, 1, 2}
