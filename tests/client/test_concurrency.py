import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import apex_replay as ar
from apex_replay._recording.recorder import Recorder
from apex_replay._remote.grpc_transport import GrpcTransport
from apex_replay._remote.writing import writer as remote_writer
from support import add_counting, contents, eventually, shard_pids

pytestmark = pytest.mark.both


@pytest.mark.slow
@pytest.mark.service_only
def test_400_actor_streams_are_all_served_and_info_answers(serve, monkeypatch):
    server, streams, open_inserts = serve(), [], GrpcTransport.open_inserts

    def noting(transport):
        streams.append(stream := open_inserts(transport))
        return stream

    monkeypatch.setattr(GrpcTransport, "open_inserts", noting)
    with contextlib.ExitStack() as stack, ar.Client(server.address, timeout=20) as client:
        actors = [stack.enter_context(ar.Actor(server.address, n_step=1)) for _ in range(400)]
        barrier = threading.Barrier(401, timeout=120)

        def act(number):
            for time in range(20):
                actors[number].add(time, number, 0, time + 1, time == 19)
                if time == 9:
                    actors[number].flush()
                    barrier.wait()
                    barrier.wait()
            actors[number].flush()

        with ThreadPoolExecutor(400) as pool:
            done = pool.map(act, range(400))
            barrier.wait()
            is_open = [stream.is_open() for stream in streams]
            size = client.info().size
            files = psutil.Process(shard_pids(server)[0]).num_fds()
            barrier.wait()
            list(done)
        assert (sum(is_open), size) == (400, 4000)
        assert files > 400  # each stream has a connection of its own
    stored = contents(server.address).data
    assert sorted(stored["action"] * 20 + stored["obs"]) == list(range(8000))


def items(ids):
    image = (ids[:, None] // 7 + np.arange(700) // 50).astype(np.uint8)
    return {"id": ids, "obs": image, "next_obs": image + 1, "twice": 2.0 * ids}


def priorities(ids):
    return np.where(ids % 5 == 0, 0, 10.0 ** (ids % 13))


@pytest.mark.slow
@pytest.mark.service_only
def test_the_actors_of_a_process_take_turns_to_seal_in_the_background(client, address, monkeypatch):
    seal, sealing, company = Recorder.seal, set(), []

    def slow_seal(recorder, *arguments):
        if threading.current_thread() is not threading.main_thread():
            sealing.add(recorder)
            threading.Event().wait(0.05)
            company.append(len(sealing) - 1)
            sealing.remove(recorder)
        return seal(recorder, *arguments)

    monkeypatch.setattr(Recorder, "seal", slow_seal)
    monkeypatch.setattr(remote_writer, "_SLOW_TICK_S", 20.0)
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            add_counting(stack.enter_context(ar.Actor(address, n_step=1)), 5, episode=5)
        eventually(lambda: client.info().size == 100)
    assert len(company) >= 20
    assert not any(company)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_threads_that_add_flush_and_close_one_actor_lose_no_step(serve, seed):
    address, interval_s = serve(capacity="10M").address, sys.getswitchinterval()
    actor = ar.Actor(address, n_step=1)

    def add(first):
        with pytest.raises(ar.InvalidInput, match="closed"):  # noqa: PT012
            for step in itertools.count(first, 2):
                actor.add(step, step, 0.0, step, True)
        return range(first, step, 2)

    sys.setswitchinterval(1e-5 * 10**seed)
    try:
        with ThreadPoolExecutor(2) as pool, actor:
            adders = [pool.submit(add, first) for first in range(2)]
            for _ in range(10):
                threading.Event().wait(0.02)
                actor.flush()
    finally:
        sys.setswitchinterval(interval_s)
    added, stored = [adder.result() for adder in adders], contents(address).data
    assert (stored["obs"] == stored["action"]).all()
    assert sorted(stored["obs"].tolist()) == sorted(itertools.chain(*added)) != []


@pytest.mark.core
@pytest.mark.slow
def test_no_item_is_torn_under_concurrent_clients(serve):
    address = serve(shards=2, capacity=400, trim_every=2, epsilon=0, min_size=50).address
    is_writing = threading.Event()
    is_writing.set()

    def write(first):
        ids = np.arange(first, first + 6000).reshape(-1, 60)
        return [(shared.insert(items(row), priorities(row)), row) for row in ids]

    def learn():
        seen = {}
        with ar.Learner(address, batch_size=64) as learner:
            while is_writing.is_set() or not seen:
                batch = learner.sample()
                for name, column in items(batch.id).items():
                    assert (batch[name] == column).all()
                assert (batch.priority == priorities(batch.id)).all()
                assert batch.priority.all()
                learner.update(batch, priorities(batch.id))
                seen |= zip(batch.key.tolist(), batch.id.tolist(), strict=True)
                shared.trim()
        return seen

    with ar.Client(address) as shared, ThreadPoolExecutor(5) as pool:
        learners = [pool.submit(learn) for _ in range(2)]
        try:
            written = [pair for pairs in pool.map(write, [0, 6000, 12_000]) for pair in pairs]
        finally:
            is_writing.clear()
        id_of = dict(
            zip(
                *(np.concatenate(part).tolist() for part in zip(*written, strict=True)), strict=True
            )
        )
        assert len(id_of) == shared.info().inserted == 18_000
        for learner in learners:
            assert learner.result().items() <= id_of.items()
