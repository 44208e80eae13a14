"""Clients end cleanly however they are closed, dropped or left, and leave nothing behind."""

import contextlib
import functools
import gc
import itertools
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import apex_replay as ar
from apex_replay._recording.fast_path import Permit
from support import (
    add_counting,
    contents,
    emptied,
    eventually,
    free_port,
    no_timed_sealing,
    running,
    sealing_every,
    shard_pids,
)

pytestmark = pytest.mark.both


def our_threads():
    return {each for each in threading.enumerate() if each.name.startswith("apex-replay ")}


def connections_to(server):
    port = int(server.address.split(":")[1])
    connections = psutil.Process().net_connections()
    return sum(bool(each.raddr) and each.raddr.port == port for each in connections)


@pytest.mark.slow
@pytest.mark.service_only
def test_clients_left_open_close_before_the_server_of_their_program(serve, tmp_path):
    script = f"""if True:
        import apex_replay as ar
        from apex_replay_server import Server
        server = Server(port=0, shards=2, data_dir={str(tmp_path)!r})
        actor = ar.Actor(server.address, n_step=1)
        learner = ar.Learner(server.address, batch_size=2)
        for t in range(9):
            actor.add(t, 0, 0, t + 1, False)
            if t == 4:
                actor.flush()
                learner.update(learner.sample(), [1, 2])
    """
    with running([sys.executable, "-c", script]) as process:
        log = process.communicate(timeout=30)[1]
    assert (process.returncode, log) == (0, "")
    with ar.Client(serve(shards=2, data_dir=tmp_path).address) as client:
        assert client.info().size == 9


@pytest.mark.slow
@pytest.mark.service_only
def test_a_program_ends_while_a_daemon_thread_waits_for_room_in_a_queue(serve):
    address = serve(sampler="fifo", capacity=8).address
    script = f"""if True:
        import itertools, threading, time, apex_replay as ar
        ar._exits.PATIENCE_S = 0.2
        actor = ar.Actor({address!r}, n_step=1, timeout=None)
        def act():
            for t in itertools.count():
                actor.add(t, 0, 0, t + 1, False)
        threading.Thread(target=act, daemon=True).start()
        while ar.Client({address!r}).info().waiting != "actors":
            time.sleep(0.01)
    """
    with running([sys.executable, "-c", script]) as process:
        log = process.communicate(timeout=30)[1]
    assert (process.returncode, "Traceback" in log) == (1, False), log
    assert "the queue is full" in log


@pytest.mark.slow
@pytest.mark.service_only
def test_a_signal_handler_closes_an_actor_that_the_ratio_holds(serve):
    address = serve(samples_per_insert=1, ratio_tolerance=8).address
    script = f"""if True:
        import itertools, signal, apex_replay as ar
        actor = ar.Actor({address!r}, n_step=1, timeout=None)
        signal.signal(signal.SIGTERM, lambda *_: actor.close())
        ar._deadlines._FIRST_NOTICE_S = 0.1
        try:
            for t in itertools.count():
                actor.add(t, 0, 0, t + 1, False)
        except ar.InvalidInput as error:
            print(t, error)
    """
    with running([sys.executable, "-c", script]) as process:
        assert any("waiting for learners" in line for line in process.stderr)
        process.terminate()
        taken, error = process.communicate(timeout=30)[0].split(maxsplit=1)
    assert "closed" in error
    assert contents(address).data["obs"].tolist() == list(range(int(taken)))


@pytest.mark.slow
@pytest.mark.parametrize("extras", [None, 1])  # on the fast path, and off it
@no_timed_sealing()
def test_a_signal_handler_may_close_an_actor_at_any_moment(shared_server, extras):
    """It runs at each call in turn, which is where Python runs signal handlers."""
    for moment in itertools.count(1, 23):
        address, calls, taken = emptied(shared_server), itertools.count(), 0

        def close(frame, event, _, calls=calls, moment=moment):
            is_ours = event != "c_call" and "apex_replay" in frame.f_code.co_filename
            if is_ours and next(calls) == moment:
                actor.close()

        with sealing_every(4), ar.Actor(address, gamma=1, timeout=20) as actor:
            try:
                for taken in range(7):
                    sys.setprofile(close if taken else None)
                    actor.add(
                        np.full(9, taken), taken, 1, np.full(9, taken + 1), False, extras=extras
                    )
                break
            except ar.ReplayError as error:
                assert "closed" in str(error)  # noqa: PT017
            finally:
                sys.setprofile(None)
        data = contents(address).data
        assert data["action"].tolist() == list(range(taken))
        assert (data["obs"] == data["action"][:, None]).all()
        assert (data["action"] + data["reward"] == data["next_obs"].T).all()
    assert moment > 300


@pytest.mark.slow
@pytest.mark.parametrize("make", [ar.Client, ar.Learner])
def test_a_signal_handler_may_close_a_reader_of_a_queue_at_any_moment(serve, make):
    address, seen = serve(sampler="fifo", capacity=1000).address, []
    with ar.Client(address) as writer:
        writer.insert({"id": np.arange(1000)})
        for moment in itertools.count(0, 2):
            reader, calls = (
                make(address, **{} if make is ar.Client else {"batch_size": 1}),
                itertools.count(),
            )
            draw = functools.partial(reader.sample, *[1] * (make is ar.Client))

            def close(frame, event, _, calls=calls, moment=moment, reader=reader):
                is_ours = event != "c_call" and "/apex_replay/" in frame.f_code.co_filename
                if is_ours and next(calls) == moment:
                    reader.close()

            with reader, contextlib.suppress(ar.InvalidInput, ar.Unavailable):
                seen.extend(draw().id)
                has_prefetch = make is ar.Learner and isinstance(address, str)
                eventually(
                    lambda waits=has_prefetch: not waits or writer.info().sampled > len(seen)
                )
                sys.setprofile(close)
                try:
                    batch = draw()
                finally:
                    sys.setprofile(None)
                seen.extend(batch.id)
            if next(calls) <= moment:
                break
        seen.extend(writer.sample(writer.info().size).id)
    assert moment > 20
    assert sorted(seen) == list(range(1000))


@pytest.mark.slow
@pytest.mark.parametrize("handler", ["client.close()", "signal.default_int_handler(2, None)"])
@pytest.mark.service_only
def test_a_real_signal_inside_grpc_leaves_nothing_hanging(address, handler):
    script = f"""if True:
        import random, signal, time, apex_replay as ar
        signal.signal(signal.SIGALRM, lambda *_: {handler})
        rng, end = random.Random(0), time.monotonic() + 8
        while time.monotonic() < end:
            try:
                with ar.Client({address!r}, timeout=2) as client:
                    client.insert({{"id": [1]}})
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 3e-3))
                    stop = time.monotonic() + 0.2  # a finalizer may swallow a KeyboardInterrupt
                    while time.monotonic() < stop:
                        client.sample(1), client.info(), client.insert({{"id": [1]}})
            except (ar.ReplayError, KeyboardInterrupt, RuntimeError):  # the last is grpcio's Ctrl-C
                pass
        with ar.Client({address!r}) as client:
            print(len(client.sample(3)))
    """
    with running([sys.executable, "-c", script]) as process:
        assert process.communicate(timeout=60)[0] == "3\n"


def test_a_close_that_another_thread_gives_up_on_fails_too(serve):
    address = serve(sampler="fifo", capacity=8).address
    with ThreadPoolExecutor(2) as pool:
        actor = ar.Actor(address, n_step=8)
        add_counting(actor, 12)
        slow = pool.submit(actor.close)
        eventually(lambda: actor._guard.is_closing)
        actor._guard.timeout_s = 0.1
        with pytest.raises(ar.ReplayTimeout):
            actor.close()
        assert isinstance(slow.exception(20), ar.Unavailable)


def test_priority_fn_may_poll_params_while_the_actor_closes(address):
    def priority_fn(data):
        actor.poll_params()
        return data["reward"]

    with ar.Actor(address, priority_fn=priority_fn) as actor:
        add_counting(actor, 5)
    assert len(contents(address).keys) == 5


@pytest.mark.service_only
def test_a_dropped_actor_waits_past_its_timeout_for_a_service_that_starts_late(serve):
    port = free_port()
    add_counting(ar.Actor(f"127.0.0.1:{port}", timeout=0.05), 5)
    with ar.Client(serve(port=port).address) as client:
        eventually(lambda: client.info().size == 5)


@pytest.mark.service_only
def test_a_client_whose_call_has_failed_closes_as_soon_as_it_is_dropped():
    """An error of grpcio can keep its caller's frames in a cycle, until the collector runs."""
    gc.disable()
    try:
        client = ar.Client(f"127.0.0.1:{free_port()}", timeout=0.05)
        with contextlib.suppress(ar.Unavailable):
            client.info()
        guard = client._guard
        del client
        eventually(lambda: guard.is_closed)
    finally:
        gc.enable()


def test_other_calls_from_inside_a_call_are_refused_and_lose_nothing(address):
    def priority_fn(data):
        with pytest.raises(ar.InvalidInput, match="only close"):
            actor.flush()
        return data["reward"]

    with ar.Actor(address, priority_fn=priority_fn) as actor:
        add_counting(actor, 5, episode=5)
        actor.flush()
    assert contents(address).data["obs"].tolist() == list(range(5))


@pytest.mark.slow
@pytest.mark.parametrize("make", [ar.Client, ar.Learner])
def test_closing_ends_the_threads_that_draw_from_a_queue(serve, make):
    """Some are waiting for items at the time, and some are just about to ask."""
    address, seen = serve(sampler="fifo", capacity=1000).address, []

    def draw(client):
        while True:
            seen.extend(client.sample(1).id if make is ar.Client else client.sample().id)
            time.sleep(0.001)

    with ThreadPoolExecutor(2) as pool, ar.Client(address) as writer:
        for start in range(0, 200, 10):
            writer.insert({"id": np.arange(start, start + 10)})
            client = make(address, timeout=None, **{} if make is ar.Client else {"batch_size": 1})
            drawing = [pool.submit(draw, client) for _ in range(1 + start // 100)]
            wanted = start + (10 if start % 40 == 0 else 2)
            while len(seen) < wanted:
                time.sleep(0.0005)
            client.close()
            assert all("closed" in str(each.exception(20)) for each in drawing)
        seen.extend(writer.sample(left).id if (left := writer.info().size) else ())
    assert sorted(seen) == list(range(200))


def test_closing_an_actor_keeps_every_step_that_another_thread_had_added(address):
    taken = 0

    def act():
        nonlocal taken
        while True:
            add_counting(actor, 1, start=taken)
            taken += 1

    with ThreadPoolExecutor(1) as pool:
        with ar.Actor(address) as actor:
            acting = pool.submit(act)
            eventually(lambda: taken > 100)
        assert "closed" in str(acting.exception(20))
    assert contents(address).data["obs"].tolist() == list(range(taken))


def test_a_close_just_before_the_permit_is_granted_refuses_the_next_step(address, monkeypatch):
    """Under a debugger or a coverage tool, another thread may run between any two lines."""
    actor, grant = ar.Actor(address, n_step=1), Permit.grant
    monkeypatch.setattr(Permit, "grant", lambda *given: (actor.close(), grant(*given)))
    with no_timed_sealing():
        add_counting(actor, 2)
        with pytest.raises(ar.InvalidInput, match="closed"):
            add_counting(actor, 1, start=2)
    assert contents(address).data["obs"].tolist() == [0, 1]


def use_a_learner(address):
    with ar.Learner(address, batch_size=2) as learner:
        learner.sample()


def use_an_actor(address):
    with ar.Actor(address) as actor:
        actor.wait_for_params()
        add_counting(actor, 1, episode=1)
        actor.poll_params()


def use_a_client(address):
    with ar.Client(address) as client:
        client.get(client.sample(2))
        client.fetch_params()
        with pytest.raises(ar.InvalidInput):
            client.sample(2, fields=["no_such_field"])


@pytest.mark.slow
@pytest.mark.service_only
@pytest.mark.parametrize("use", [use_a_learner, use_an_actor, use_a_client])
def test_closed_clients_leave_no_connection_or_thread(serve, use):
    server = serve(shards=3)  # its own, so that no other test's client connects to it meanwhile
    with ar.Learner(server.address) as learner, ar.Actor(server.address) as actor:
        learner.publish([1.0])
        add_counting(actor, 9, episode=9)
    threads, connections = our_threads(), connections_to(server)
    for _ in range(15):
        use(server.address)
    eventually(lambda: connections_to(server) <= connections)
    eventually(lambda: our_threads() <= threads)


@pytest.mark.service_only
def test_dropped_clients_are_collected_and_send_what_they_hold(serve):
    server, references = serve(), []
    threads, (pid,) = our_threads(), shard_pids(server)
    gc.disable()  # they must be in no cycle
    try:
        for start in range(0, 30, 3):
            actor, learner = ar.Actor(server.address), ar.Learner(server.address, batch_size=2)
            add_counting(actor, 5, start=10 * start)
            actor.poll_params()
            learner.update(learner.sample(), [1, 2])
            learner.publish([1.0])
            references += [weakref.ref(actor), weakref.ref(learner)]
        del actor, learner
        assert not any(reference() for reference in references)
    finally:
        gc.enable()
    eventually(lambda: our_threads() <= threads and not connections_to(server))
    eventually(lambda: not any("memfd" in each.path for each in psutil.Process(pid).memory_maps()))
    assert len(contents(server.address).keys) == 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "target"), [("fork", "act"), ("forkserver", "act"), ("fork", "act_in_a_thread")]
)
@pytest.mark.service_only
def test_an_actor_left_open_in_a_child_of_multiprocessing_sends_its_steps(
    address, tmp_path, method, target
):
    (script := tmp_path / "job.py").write_text(f"""if True:
        import multiprocessing, threading, apex_replay as ar
        def act(actor, start=0, stop=1000):
            global kept
            kept = actor
            for t in range(start, stop):
                actor.add(t, 0, 0, t + 1, False)
        def act_in_a_thread(actor):
            act(actor, 0, 500)
            main = threading.main_thread()
            threading.Thread(target=lambda: (main.join(), act(actor, 500))).start()
        if __name__ == "__main__":
            actor = ar.Actor({address!r})
            child = multiprocessing.get_context({method!r}).Process(target={target}, args=[actor])
            child.start()
            child.join()
    """)
    with running([sys.executable, script]) as process:
        assert process.communicate(timeout=60) == ("", "")
    assert contents(address).data["obs"].tolist() == list(range(1000))


@pytest.mark.parametrize("shared", ["shared_server", "shared_sharded_server"])
def test_a_writer_has_one_thread_whatever_the_number_of_shards(request, shared):
    address, threads = emptied(request.getfixturevalue(shared)), our_threads()
    with ar.Actor(address) as actor:
        for start in range(6):
            add_counting(actor, 1, start=start, episode=1)
            actor.flush()
        assert [thread.name for thread in our_threads() - threads] == ["apex-replay writer"]
