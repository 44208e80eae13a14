"""Calls on a whole table, while other clients of the process hold steps, updates or batches."""

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording.steps import Extent
from apex_replay_server import Local
from support import add_counting, contents, eventually, no_timed_sealing

pytestmark = pytest.mark.both


@pytest.fixture(autouse=True)
def actors_hold_their_steps():
    with no_timed_sealing():
        yield


def scanned(client, field="obs"):
    return [value for page in client.scan() for value in page.data[field].tolist()]


def add_one_held_step(actor, obs):
    """Its item waits for the next step's Q-values, so even a Local shows it only after a flush."""
    add_counting(actor, 1, start=obs, q_values=lambda _: [0.0, 0.0])


def test_export_snapshot_and_scan_have_the_steps_of_open_actors(address, client, tmp_path):
    with ar.Actor(address, n_step=1) as first, ar.Actor(address, n_step=1) as second:
        add_counting(first, 5)
        add_counting(second, 3, start=100)
        assert client.export_to(tmp_path / "all.npz") == 8
        add_counting(first, 2, start=5)
        client.snapshot(tmp_path / "copy")
        add_counting(second, 1, start=103)
        assert sorted(scanned(client)) == [*range(7), *range(100, 104)]
    with Local(restore=tmp_path / "copy") as copy:
        assert sorted(contents(copy).data["obs"]) == [*range(7), *range(100, 103)]


def test_a_scan_cuts_no_episode(address, client):
    with ar.Actor(address, n_step=3, gamma=1) as actor:
        for start in range(0, 10, 2):
            add_counting(actor, 2, start=start, episode=10)
            scanned(client)
    data = contents(address).data
    assert data["obs"].tolist() == list(range(10))
    assert data["reward"].tolist() == [3] * 8 + [2, 1]


def test_expire_flushes_no_actor(address, client):
    with ar.Actor(address, n_step=1) as actor:
        add_counting(actor, 3)
        actor.flush()
        add_one_held_step(actor, 3)
        assert client.expire("obs", 4) == 3
    assert scanned(client) == [3]


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize(
    "pace", [{"samples_per_insert": 1, "ratio_tolerance": 8}, {"sampler": "fifo", "capacity": 8}]
)
def test_scans_let_no_actor_pass_the_ratio_or_run_ahead_of_a_queue(serve, pace):
    address = serve(**pace).address
    with ar.Client(address) as client, ar.Actor(address, n_step=1) as actor:
        backlog, steps = actor._sender.writer.backlog, 0
        while backlog.has_room():
            add_counting(actor, 1, start=steps)
            steps += 1
            assert 0 < len(scanned(client)) <= 9
        waiting = backlog.items()
        add_counting(actor, 1, start=steps)
        assert len(scanned(client)) in (8, 9)
        assert backlog.items() == waiting
        client.clear()


@pytest.mark.parametrize(
    "make",
    [
        lambda address: ar.Actor(address, n_step=3),
        ar.StepActor,
        lambda address: ar.SequenceActor(address, length=4, period=2, burn_in=2),
    ],
)
def test_no_step_from_before_a_clear_appears_after_it(address, client, make):
    with make(address) as actor:
        add_counting(actor, 9, start=1)
        actor.flush()
        add_counting(actor, 3, start=10)
        client.clear()
        add_counting(actor, 6, start=13)
    assert set(contents(address).data["obs"].ravel()) - {0} >= set(range(13, 19))
    assert set(contents(address).data["obs"].ravel()).isdisjoint(range(1, 13))


@pytest.mark.slow_on_a_service
def test_a_clear_takes_the_steps_that_a_full_queue_keeps_out(serve):
    address = serve(sampler="fifo", capacity=8).address
    with ar.Client(address) as client, ar.Actor(address, n_step=1) as actor:
        add_counting(actor, 8)
        actor.flush()
        add_counting(actor, 2, start=8)
        assert scanned(client) == list(range(8))
        client.clear()
        add_counting(actor, 2, start=10)
        assert scanned(client) == [10, 11]


@pytest.mark.slow_on_a_service
def test_the_ratio_keeps_no_step_out_of_an_export_and_holds_again_after_it(serve, tmp_path):
    address = serve(samples_per_insert=1, ratio_tolerance=8).address
    with ar.Client(address) as client, ar.Actor(address, n_step=1) as actor:
        add_counting(actor, 12)
        assert client.export_to(tmp_path / "all.npz") == 12
        add_counting(actor, 1, start=12)
        actor._sender.seal_if_free(Extent.FLUSH)
        actor._sender.writer.start()
        eventually(lambda: actor._sender.writer.backlog.progress.is_held)
        assert client.info().size == 12


@pytest.mark.slow_on_a_service
def test_other_tables_and_services_are_left_alone_except_by_a_snapshot(serve, tmp_path):
    address, elsewhere = serve(tables={"a": {}, "b": {}}).address, serve(tables={"a": {}}).address
    with (
        ar.Client(address, table="a") as client,
        ar.Actor(address, table="b", n_step=1) as neighbour,
        ar.Actor(elsewhere, table="a", n_step=1) as stranger,
    ):
        add_counting(neighbour, 2)
        add_one_held_step(neighbour, 2)
        add_one_held_step(stranger, 0)
        client.clear()
        client.snapshot(tmp_path / "copy")
        assert ar.Client(elsewhere, table="a").info().size == 0
    with Local(tables={"a": {}, "b": {}}, restore=tmp_path / "copy") as copy:
        assert len(contents(copy, table="b").keys) == 3
    assert len(contents(elsewhere, table="a").keys) == 1


@pytest.mark.service_only
def test_the_service_may_go_by_another_name(address, client):
    with ar.Actor(address.replace("127.0.0.1", "localhost"), n_step=1) as actor:
        add_counting(actor, 3)
        assert scanned(client) == [0, 1, 2]


def test_a_scan_has_a_learner_s_updates(address, client):
    keys = client.insert({"x": [0, 1]})
    with ar.Learner(address) as learner:
        learner.update(keys, [5, 7])
        assert next(client.scan()).priority.tolist() == [5, 7]


def test_no_batch_from_before_a_clear_is_handed_out_after_it(address, client):
    with ar.Learner(address, batch_size=2, prefetch=8) as learner:
        for era in range(10):
            client.insert({"era": np.full(3, era)})
            assert [learner.sample().era.tolist() for _ in range(3)] == [[era, era]] * 3
            client.clear()


def test_a_priority_fn_may_scan(address, client):
    def priority_fn(data):
        scanned(client)
        return data["reward"]

    with ar.Actor(address, n_step=1, priority_fn=priority_fn) as actor:
        add_counting(actor, 3)
        assert scanned(client) == [0, 1, 2]


def test_no_deleted_item_is_handed_out_from_a_prefetched_batch(address, client):
    keys = client.insert({"id": np.arange(20)})
    with ar.Learner(address, batch_size=20, prefetch=8) as learner:
        for oldest in range(0, 18, 2):
            assert learner.sample().id.min() == oldest
            client.delete(keys[oldest : oldest + 1])
            assert learner.sample().id.min() == oldest + 1
            client.expire("id", oldest + 2)
