"""A queue: a table whose sampler is "fifo"."""

import contextlib
import itertools
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apex_replay as ar
from apex_replay import _deadlines as deadlines
from support import add_counting, contents, eventually
from tunnel import Tunnel
from waiting import assert_times_out

pytestmark = [pytest.mark.core, pytest.mark.both]


def ids(start, stop):
    return {"id": np.arange(start, stop)}


@pytest.mark.slow
def test_items_come_once_in_order_and_are_removed(serve):
    with ar.Client(serve(sampler="fifo", capacity=10).address) as client:
        keys = client.insert(ids(0, 7), np.arange(7))
        batch = client.sample(4, beta=1, normalize="none")
        assert (batch.id.tolist(), batch.key.tolist()) == ([0, 1, 2, 3], keys[:4].tolist())
        assert set(batch.weight) == set(batch.probability) == {1}
        assert (client.update(batch, np.ones(4)), client.trim(), client.info().size) == (0, 0, 3)
        assert_times_out(client, lambda: client.sample(4), "the batch_size of 4 items; it has 3")
        with pytest.raises(ar.InvalidInput, match="holds only 10"):
            client.sample(11)
        assert client.sample(3).id.tolist() == [4, 5, 6]


def test_an_insert_waits_at_the_capacity_whatever_the_sizes(serve):
    address = serve(sampler="fifo", capacity=10).address
    with ar.Client(address) as writer, ar.Client(address) as reader, ThreadPoolExecutor(1) as pool:
        keys = pool.submit(writer.insert, ids(0, 95))
        eventually(lambda: reader.info().waiting == "actors")
        assert (reader.info().size, reader.info().inserted, keys.done()) == (10, 10, False)
        batches = [reader.sample(size) for size in (10, 9, 10, 1, 10) * 2 + (10, 5)]
        assert np.concatenate([batch.id for batch in batches]).tolist() == list(range(95))
        assert (np.concatenate([batch.key for batch in batches]) == keys.result()).all()


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("prefetch", [None, 0, 5])
def test_a_learner_that_closes_gives_back_what_it_fetched_ahead(serve, prefetch):
    address, seen = serve(sampler="fifo").address, []
    with ar.Client(address) as client:
        # Blocks of two layouts, so that batches are put together from several.
        client.insert(ids(0, 50) | {"obs": np.zeros((50, 4, 200), np.uint8)})
        frames = np.random.default_rng(0).integers(256, size=(53, 200), dtype=np.uint8)
        with ar.Client(address) as other:
            other.insert(ids(50, 100) | {"obs": [frames[t : t + 4] for t in range(50)]})
        for batch_size in (3, 7, 11, 4, 9, 13):
            with ar.Learner(address, batch_size=batch_size, prefetch=prefetch) as learner:
                seen += [learner.sample(), learner.sample()]
                used = sum(map(len, seen))
                if prefetch and isinstance(address, str) and used + batch_size <= 100:
                    eventually(lambda used=used: client.info().sampled > used)
            assert (client.info().sampled, client.info().size) == (used, 100 - used)
        seen.append(client.sample(6))
    assert np.concatenate([batch.id for batch in seen]).tolist() == list(range(100))
    assert (np.concatenate([batch.obs for batch in seen])[50:, 0] == frames[:50]).all()


@pytest.mark.service_only
def test_items_given_back_are_exported_too(serve):
    address = serve(sampler="fifo").address
    with ar.Client(address) as client, ar.Learner(address, batch_size=2, prefetch=2) as learner:
        client.insert(ids(0, 20))
        learner.sample()
        eventually(lambda: client.info().sampled == 6)
    assert contents(address).data["id"].tolist() == list(range(2, 20))


@pytest.mark.slow
@pytest.mark.service_only
def test_a_batch_lost_on_the_way_is_delivered_again(serve):
    address = serve(sampler="fifo").address
    with contextlib.closing(Tunnel(address)) as tunnel, ar.Client(address) as direct:
        direct.insert(ids(0, 9))
        with ar.Client(tunnel.address) as client, ThreadPoolExecutor(1) as pool:
            assert client.sample(2).id.tolist() == [0, 1]
            tunnel.is_losing_answers = True
            client._guard.timeout_s = 1
            lost = pool.submit(client.sample, 3)
            eventually(lambda: direct.info().size == 4)
            assert isinstance(lost.exception(), ar.ReplayTimeout)
            tunnel.cut()
            client._guard.timeout_s = 20
            assert client.sample(4).id.tolist() == [2, 3, 4, 5]


@pytest.mark.slow
def test_many_actors_and_learners_share_each_item_once(serve):
    address = serve(sampler="fifo", capacity=64).address

    def act(first):
        with ar.Actor(address, n_step=1) as actor:
            add_counting(actor, 1000, start=first)

    def learn(_):
        seen = []
        for _ in range(5):
            with ar.Learner(address, batch_size=10, prefetch=1) as learner:
                seen += [batch.obs for batch in itertools.islice(learner, 30)]
        return np.concatenate(seen)

    with ThreadPoolExecutor(5) as pool:
        acting, seen = pool.map(act, [0, 1000, 2000]), pool.map(learn, range(2))
        assert sorted(np.concatenate(list(seen))) == list(range(3000))
        list(acting)


@pytest.mark.slow
def test_a_full_queue_holds_an_actor_past_its_timeout(serve):
    address = serve(sampler="fifo", capacity=8).address
    with ar.Actor(address, n_step=1, timeout=0.5) as actor, ar.Client(address) as client:
        thread = threading.Thread(target=add_counting, args=(actor, 40), kwargs={"episode": 40})
        thread.start()
        thread.join(2.5)
        assert thread.is_alive()
        actor._guard.timeout_s = 20
        assert np.concatenate([client.sample(8).obs for _ in range(5)]).tolist() == list(range(40))
        thread.join()


@pytest.mark.slow
def test_a_thread_that_fills_its_own_queue_is_warned(serve, monkeypatch, caplog):
    monkeypatch.setattr(deadlines, "_FIRST_NOTICE_S", 0.2)
    address = serve(sampler="fifo", capacity=8).address

    def fill():
        with ar.Learner(address, batch_size=8), ar.Actor(address, n_step=1) as actor:
            add_counting(actor, 40)

    with ThreadPoolExecutor(1) as pool, ar.Client(address) as client:
        filling = pool.submit(fill)
        eventually(lambda: re.search("queue is full.*can never end", caplog.text))
        assert np.concatenate([client.sample(8).obs for _ in range(5)]).tolist() == list(range(40))
        filling.result()


def test_one_thread_may_add_and_sample_in_exact_turns(serve):
    address = serve(sampler="fifo", capacity=8).address
    with ar.Actor(address, n_step=1) as actor, ar.Learner(address, batch_size=8) as learner:
        for start in range(0, 80, 8):
            add_counting(actor, 8, start=start)
            assert learner.sample().obs.tolist() == list(range(start, start + 8))


def test_a_batch_fills_even_if_it_weighs_more_than_max_bytes(serve):
    address = serve(sampler="fifo", capacity=64, max_bytes="10k").address
    noise = {"noise": np.random.default_rng(0).random((1, 250))}
    with ar.Client(address, timeout=20) as client, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [client.insert(ids(i, i + 1) | noise) for i in range(32)])
        assert client.sample(32).id.tolist() == list(range(32))
        writing.result()


@pytest.mark.slow
def test_an_actor_that_closes_waits_for_a_slow_learner(serve):
    address, is_closed = serve(sampler="fifo", capacity=16).address, threading.Event()

    def learn():
        for _ in range(24):
            is_closed.wait(0.4)
            yield client.sample(1).obs[0]

    with ar.Client(address) as client, ThreadPoolExecutor(1) as pool:
        with ar.Actor(address, n_step=8, timeout=2) as actor:
            add_counting(actor, 24)
            seen = pool.submit(list, learn())
        is_closed.set()
        assert seen.result() == list(range(24))


@pytest.mark.slow
@pytest.mark.service_only
def test_forked_copies_of_a_learner_are_readers_of_their_own(serve):
    address = serve(sampler="fifo", capacity=100).address
    with ar.Client(address) as client:
        client.insert(ids(0, 12))
    script = f"""if True:
        import os, apex_replay as ar
        learner = ar.Learner({address!r}, batch_size=2, prefetch=0, timeout=5)
        for _ in range(3):
            if not os.fork():
                with learner:
                    print(*learner.sample().id, *learner.sample().id, flush=True)
                os._exit(0)
            os.wait()
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert printed.split() == [*map(str, range(12))]
    with ar.Client(address) as client:
        assert client.info().size == 0
