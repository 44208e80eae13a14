import itertools
import logging
import math
import threading
import time
import weakref

import numpy as np
import pytest

import apex_replay as ar
from apex_replay import _deadlines as deadlines
from apex_replay._remote.grpc_transport import GrpcTransport
from apex_replay._remote.sampling import prefetcher
from apex_replay._remote.sampling.draw_calls import DrawCalls
from apex_replay._sampling.columns import Recycler
from support import contents, eventually, free_port
from waiting import assert_times_out

pytestmark = [pytest.mark.core, pytest.mark.both]


def test_beta_follows_the_batches_delivered_not_those_prefetched(client, address):
    client.insert({"id": [0, 1]}, [1, 3])
    with ar.Learner(address, batch_size=4, beta=ar.Linear(0.5, 1, 2), prefetch=16) as learner:
        smallest = [batch.weight.min() for batch in itertools.islice(learner, 4)]
    np.testing.assert_allclose(smallest, 3.0 ** -np.array([0.5, 0.75, 1, 1]), rtol=1e-6)


def test_updates_are_copied_and_applied_in_order(sharded_client, sharded_address):
    keys, errors = sharded_client.insert({"id": np.arange(9)}), np.zeros((9, 1), np.float32)
    with ar.Learner(sharded_address, batch_size=4) as learner:
        for turn in range(1, 300):
            learner.sample()
            errors[:, 0] = turn + np.arange(9)
            learner.update(keys, errors)
            errors[:] = -1
        learner.flush()
        stored = contents(sharded_address)
        assert (stored.priorities == 299 + stored.data["id"]).all()
        learner.update(keys, np.ones(9))
        eventually(lambda: sharded_client.info().mass == 9)  # with no flush and no sample
        learner.update(keys, np.full(9, 2))
    assert sharded_client.info().mass == 18


@pytest.mark.slow
@pytest.mark.parametrize("pause_s", [0, 0.03, 0.7])
def test_an_update_goes_by_itself_however_long_after_its_batch(client, address, pause_s):
    keys = client.insert({"id": np.arange(4)})
    with ar.Learner(address, batch_size=4, prefetch=2) as learner:
        for priority in (2, 3, 4):
            learner.sample()
            time.sleep(pause_s)
            learner.update(keys, np.full(4, priority))
            eventually(lambda mass=4 * priority: client.info().mass == mass)


def test_with_no_prefetch_each_batch_reflects_every_update(sharded_client, sharded_address):
    keys = sharded_client.insert({"id": np.arange(6)})
    with ar.Learner(sharded_address, batch_size=6, prefetch=0) as learner:
        for turn in range(40):
            masses = 1.0 + (np.arange(6) + turn) % 6
            (learner if turn % 2 else sharded_client).update(keys, masses)
            batch = learner.sample()
            np.testing.assert_allclose(batch.probability, masses[batch.id] / 21, rtol=1e-12)
    assert sharded_client.info().sampled == 40 * 6


@pytest.mark.slow
@pytest.mark.parametrize(("prefetch", "most"), [(1, 1), (7, 7), (None, 64)])
@pytest.mark.service_only
def test_prefetch_is_bounded(client, address, prefetch, most):
    keys = client.insert({"id": np.arange(9)})
    with ar.Learner(address, batch_size=1, prefetch=prefetch) as learner:
        for _ in range(500):
            learner.sample()
        eventually(lambda: client.info().sampled > 500)
        for _ in range(3):  # each is a chance for the thread to draw more
            learner.update(keys, np.ones(9))
            learner.flush()
        assert client.info().sampled <= 500 + most


@pytest.mark.service_only
def test_requests_overlap_but_never_two_with_updates(client, address, monkeypatch):
    keys = client.insert({"id": np.arange(9)})
    begin, read_heads, unanswered, seen = DrawCalls.send, DrawCalls.read_heads, {}, set()

    def noting(calls, links, requests):
        unanswered[calls] = requests[0].HasField("updates")
        seen.add(tuple(sorted(unanswered.copy().values())))
        begin(calls, links, requests)

    def slowly(calls):
        time.sleep(0.003)
        read_heads(calls)
        del unanswered[calls]

    monkeypatch.setattr(DrawCalls, "send", noting)
    monkeypatch.setattr(DrawCalls, "read_heads", slowly)
    with ar.Learner(address, batch_size=4) as learner:
        for turn in range(1, 100_000):
            learner.sample()
            learner.update(keys, np.full(9, turn))
            if turn > 1000 and (False, True) in seen:
                break
    assert (False, True) in seen
    assert (True, True) not in seen
    assert client.info().mass == 9 * turn


@pytest.mark.service_only
def test_draws_share_a_stream(client, address, monkeypatch):
    client.insert({"id": np.arange(9)})
    open_draws, opened = GrpcTransport.open_draws, []
    monkeypatch.setattr(
        GrpcTransport, "open_draws", lambda it: opened.append(open_draws(it)) or opened[-1]
    )
    with ar.Learner(address, batch_size=9, prefetch=0) as learner:
        for _ in range(20):
            assert sorted(learner.sample().id) == [*range(9)]
    assert len(opened) in (1, 2)


def test_with_no_prefetch_an_earlier_update_in_flight_does_not_pass_for_the_last(
    sharded_client, sharded_address
):
    keys = sharded_client.insert({"id": np.arange(3)})
    with ar.Learner(sharded_address, batch_size=100, prefetch=0) as learner:
        for turn in range(20):
            learner.update(keys, [1, 1, 1])
            time.sleep(0.02 + turn * 1e-4)  # as that one leaves; this test passes for any pause
            learner.update(keys, [98, 1, 1])
            assert np.bincount(learner.sample().id).tolist() == [98, 1, 1]


@pytest.mark.service_only
def test_batches_fetched_for_a_fast_loop_are_dropped_after_a_pause(client, address, monkeypatch):
    keys = client.insert({"id": [0, 1]}, [1, 0])
    with ar.Learner(address, batch_size=1) as learner:
        state = learner._feed._prefetcher
        eventually(lambda: [learner.sample() for _ in range(50)] and len(state._ahead.ready) > 8)
        eventually(lambda: not state.requests and state.wake_at() == math.inf)
        learner.update(keys, [0, 1])
        learner.flush()
        monkeypatch.setattr(prefetcher, "_PAUSE_S", 0)
        assert [learner.sample().id[0] for _ in range(3)][-1] == 1


@pytest.mark.slow
def test_sample_times_out_but_iterating_waits_and_says_why(serve, caplog, monkeypatch):
    monkeypatch.setattr(deadlines, "_FIRST_NOTICE_S", 2.5)
    address, batches = serve(shards=2, min_size=5).address, []
    with ar.Client(address) as client, ar.Learner(address, batch_size=3, timeout=2) as learner:
        client.insert({"id": np.arange(4)})
        assert_times_out(learner, learner.sample, "s waiting for table 'replay' to reach")
        thread = threading.Thread(target=lambda: batches.append(next(learner)))
        with caplog.at_level(logging.WARNING, "apex_replay"):
            thread.start()
            eventually(lambda: "min_size of 5 items; it has 4" in caplog.text)
        client.insert({"id": [4]})
        thread.join()
    assert len(batches[0]) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("quiet_s", "notices"), [(60, 1), (0, 3)])
@pytest.mark.service_only
def test_a_client_that_waits_again_and_again_says_so_rarely(
    address, caplog, monkeypatch, quiet_s, notices
):
    monkeypatch.setattr(deadlines, "_FIRST_NOTICE_S", 0.3)
    monkeypatch.setattr(deadlines, "_QUIET_S", quiet_s)
    with ar.Learner(address, timeout=0.8) as learner:
        for _ in range(3):
            with pytest.raises(ar.ReplayTimeout):
                learner.sample()
    assert caplog.text.count("so far waiting") == notices


def test_iterating_gives_up_on_an_unreachable_service():
    with ar.Learner(f"127.0.0.1:{free_port()}", timeout=0.5) as learner:
        with pytest.raises(ar.Unavailable, match="waiting for the service"):
            next(learner)


def test_a_learner_follows_a_table_that_is_cleared_and_refilled(sharded_client, sharded_address):
    sharded_client.insert({"old": np.arange(9)})
    with ar.Learner(sharded_address, batch_size=4) as learner:
        batch = learner.sample()
        sharded_client.clear()
        sharded_client.insert({"new": np.ones((9, 2))})
        learner.update(batch, np.full(4, 50))
        assert eventually(lambda: "new" in learner.sample())
    assert sharded_client.info().mass == 9


def test_closing_wakes_a_thread_that_waits(address):
    learner, errors = ar.Learner(address, timeout=None), []

    def wait():
        with pytest.raises(ar.ReplayError, match="closed") as caught:
            learner.sample()
        errors.append(caught.value)

    thread = threading.Thread(target=wait)
    thread.start()
    eventually(lambda: learner._backend.view.shards)
    learner.close()
    thread.join()
    assert len(errors) == 1


def test_memory_is_recycled_whatever_sizes_came_before():
    recycler, size = Recycler(), 55 << 20  # never written, so it takes no memory
    earlier = [recycler.empty(1, size // 4) for _ in range(40)]
    del earlier
    arrays = [recycler.empty(1, size) for _ in range(8)]
    owners = [weakref.ref(array.base.base.obj) for array in arrays]
    del arrays
    again = [recycler.empty(1, size) for _ in range(8)]
    assert {id(array.base.base.obj) for array in again} == {id(owner()) for owner in owners}
    assert sum(map(len, recycler._spares.values())) <= 512 << 20


def test_a_function_reaches_the_data_and_the_weights_but_not_the_keys(client):
    client.insert({"obs": {"a": ([1], [[2, 3]])}, "x": [4]})
    batch = client.sample(1)
    listed = batch.apply(np.ndarray.tolist)
    assert listed.data == {"x": [4], "obs": {"a": ([1], [[2, 3]])}}
    assert (listed.weight, listed["x"]) == ([1.0], [4])
    assert listed.key is batch.key
    assert isinstance(batch.weight, np.ndarray)
