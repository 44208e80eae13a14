"""Written values reach the readers of cold items, of a queue, and of an actor's newest steps."""

import threading

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from support import assert_same, contents, eventually

WRITABLE = ["latent", "note", "reward"]
FRAMES = np.random.SFC64(0).random_raw((300, 1000)).view(np.uint8)


def written(marks, width=1000):
    return {
        "latent": (marks[:, None] + np.arange(width)).astype(np.float32),
        "note": [f"mark {mark}" for mark in marks.tolist()],
        "reward": marks.astype(np.float32),
    }


def items(ids):
    return {"id": ids, "frame": FRAMES[ids]} | written(ids)


def assert_has(data, marks):
    for name, expected in written(marks).items():
        assert np.array_equal(data[name], expected), name


@pytest.mark.both
@pytest.mark.slow
def test_cold_items_have_their_written_values_also_after_a_restart(serve, tmp_path):
    options = {"writable": WRITABLE, "max_bytes": 2_000_000, "max_disk_bytes": 10**9}
    server = serve(data_dir=tmp_path / "data", **options)
    marks = np.arange(300)
    with ar.Client(server.address) as client:
        keys = np.concatenate([client.insert(items(ids), episode=1) for ids in np.split(marks, 10)])
        marks[::2] += 1000
        assert client.write(keys[::2], written(marks[::2])) == 150
        assert client.info().cold_bytes > 1_000_000
        found = client.get(keys)
        assert_has(found, marks)
        assert_same(found["frame"], items(np.arange(300))["frame"])
        batch = client.sample(40, window=ar.Sequence(30, whole=True), fields=["id", *WRITABLE])
        rows = {name: array.reshape(1200, *array.shape[2:]) for name, array in batch.data.items()}
        assert_has(rows, marks[rows["id"]])
        client.snapshot(tmp_path / "snapshot")
    server.close()
    in_memory = {"restore": tmp_path / "snapshot", "max_bytes": None, "max_disk_bytes": None}
    for source in {"data_dir": tmp_path / "data", **options}, in_memory:
        with Local(**source) as replay:
            assert_has(contents(replay).data, marks)


@pytest.mark.slow
def test_max_bytes_must_hold_the_writable_fields_of_cold_items_too(tmp_path):
    options = {"data_dir": tmp_path, "writable": WRITABLE, "max_disk_bytes": 10**9}
    with Local(max_bytes=1_000_000, **options) as replay, ar.Client(replay) as client:
        for ids in np.split(np.arange(300), 3):
            client.insert(items(ids))
        size = client.info().size
        assert 600_000 < 4000 * size < 1_000_000
    with pytest.raises(ar.InvalidInput, match="allow_drop"):
        Local(max_bytes=500_000, **options)
    with Local(max_bytes=1_000_000, **options) as replay:
        assert_has(contents(replay).data, np.arange(300 - size, 300))


@pytest.mark.both
@pytest.mark.slow_on_a_service
def test_a_queue_gives_written_values_also_of_items_that_came_back(serve):
    address = serve(sampler="fifo", capacity=100, writable=WRITABLE).address
    marks = np.arange(24)
    with ar.Client(address) as client:
        keys = client.insert(items(marks))
        assert client.write(keys, written(marks + 100)) == 24
        with ar.Learner(address, batch_size=4, prefetch=2) as learner:
            assert_has(learner.sample().data, marks[:4] + 100)
        assert client.write(keys[:22], written(marks[:22] + 200)) == 18
        client.insert(items(marks))  # which may take the cells of those that have left
        backwards = client.get(keys[:3:-1], fields=WRITABLE)
        assert_has(backwards, np.append(marks[4:22] + 200, marks[22:] + 100)[::-1])
        epoch = client.epoch(5, where={"reward": (200, 210)})
        assert sorted(np.concatenate([each.id for each in epoch])) == list(range(4, 11))
        batch = client.sample(20, fields=WRITABLE)
        assert_has(batch.data, np.append(marks[4:22] + 200, marks[22:] + 100))


def test_an_actors_newest_steps_are_drawn_and_written_like_any_others():
    with (
        Local(writable=["extras"], capacity=20, hard_capacity=20, min_size=1, seed=0) as replay,
        ar.StepActor(replay) as actor,
        ar.Learner(replay, batch_size=8, fields=["action", "extras"]) as learner,
    ):
        states = {}
        for step in range(60):
            states[step] = np.full(40, step, np.float32)
            actor.add(np.zeros(2), step, 0.0, np.zeros(2), False, extras={"state": states[step]})
            batch = learner.sample()
            assert_same(batch.extras["state"], np.stack([states[at] for at in batch.action]))
            if step % 3 == 0:
                new = batch.extras["state"] + 0.5
                learner.write(batch.key, {"extras": {"state": new}})
                states |= dict(zip(batch.action.tolist(), new, strict=True))


def test_a_thread_that_draws_never_sees_half_of_another_threads_write():
    with Local(writable=WRITABLE, min_size=1) as replay, ar.Client(replay) as client:
        keys = client.insert(written(np.zeros(20, int), 20_000))
        writes = [written(np.full(20, mark), 20_000) for mark in (1, 2)]
        writer = threading.Thread(
            target=lambda: [client.write(keys, writes[turn % 2]) for turn in range(60)]
        )
        writer.start()
        while writer.is_alive():
            data = client.sample(20).data
            assert_same(data["latent"], written(data["reward"], 20_000)["latent"])
            assert data["note"].tolist() == [f"mark {mark:.0f}" for mark in data["reward"]]
        writer.join()


@pytest.mark.slow
def test_a_queue_gets_cold_items_together_with_those_that_came_back(serve, tmp_path):
    limits = {"data_dir": tmp_path, "max_bytes": "1M", "max_disk_bytes": "1G"}
    address = serve(sampler="fifo", capacity=300, **limits).address
    with ar.Client(address) as client:
        parts = [client.insert(items(np.arange(start, start + 20))) for start in range(0, 300, 20)]
        with ar.Learner(address, batch_size=4, prefetch=2) as learner:
            learner.sample()
            eventually(lambda: client.info().sampled > 4)
        assert client.info().cold_bytes
        ids = np.array([30, 5, 299, 4, 30])
        assert_has(client.get(np.concatenate(parts)[ids]), ids)
        got = np.concatenate([batch.id for batch in client.epoch(64, fields=["id"])])
        assert sorted(got) == list(range(4, 300))
