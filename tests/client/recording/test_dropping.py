"""With when_full="drop", an actor never waits, keeps its newest steps, and counts the others."""

import contextlib
import gc
import os
import signal
import sys
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording import backlog
from apex_replay._remote.threads import Condition
from apex_replay._remote.writing.writer import RemoteWriter
from apex_replay_server import Local
from support import (
    COMMAND,
    add_counting,
    contents,
    eventually,
    free_port,
    running,
    sealing_every,
    shard_pids,
)
from waiting import wait_for_all_shards

pytestmark = pytest.mark.core

KINDS = {
    "Actor": (ar.Actor, {"n_step": 2}),
    "StepActor": (ar.StepActor, {}),
    "SequenceActor": (ar.SequenceActor, {"length": 4, "period": 3}),
}
EPISODE = 7
QUEUE = {"sampler": "fifo", "capacity": 20}
RATIO = {"samples_per_insert": 1, "min_size": 1, "ratio_tolerance": 20}


@pytest.fixture
def small_spool(monkeypatch):
    """Room for about 10 blocks, of 5 steps each."""
    monkeypatch.setattr(backlog, "_MAX_BYTES", 10 * backlog._BLOCK_OVERHEAD_BYTES)
    with sealing_every(5):
        yield


def dropping_actor(address, kind="StepActor", **options):
    actor_class, own = KINDS[kind]
    return actor_class(address, when_full="drop", **own, **options)


def add_episodes(actor, first, stop):
    """An add that waited for anything would do so on a Condition."""
    this_thread = sys._getframe()
    real_wait = Condition.wait

    def wait(self, *arguments):
        frame = sys._getframe()
        while frame := frame.f_back:
            assert frame is not this_thread, "add has waited"
        return real_wait(self, *arguments)

    with mock.patch.object(Condition, "wait", wait):
        add_counting(actor, (stop - first) * EPISODE, first * EPISODE, EPISODE)


def steps_in(data):
    """The numbers of the steps that these items stand for."""
    if "mask" not in data:
        return data["obs"].tolist()
    return data["obs"][:, :3][data["mask"][:, :3]].tolist()


def assert_only_true_windows(address):
    """Each window's observations count up, and each Episode is whole."""
    with ar.Client(address, timeout=20) as client:
        found = client.get(contents(address).keys, window=ar.Sequence(2 * EPISODE))
        episodes = client.sample(256, window=ar.Episode())
    for obs, mask in zip(found["obs"], found["mask"], strict=True):
        assert obs[: mask.sum() + 1].tolist() == list(range(obs[0], obs[0] + mask.sum() + 1))
    assert episodes.mask.shape == (256, EPISODE)
    assert episodes.mask.all()
    assert not (episodes.obs[:, 0] % EPISODE).any()


@pytest.mark.parametrize(
    ("kind", "table"),
    [("Actor", QUEUE), ("SequenceActor", RATIO), ("StepActor", RATIO)],
    ids=["queue", "sequences", "steps"],
)
@pytest.mark.both
@pytest.mark.slow_on_a_service
def test_a_table_that_holds_its_writers_gets_the_newest_steps_later(serve, kind, table):
    service = serve(**table)
    address = service.address
    total = 100 * EPISODE
    with sealing_every(5), dropping_actor(address, kind) as actor, ar.Client(address) as client:
        add_episodes(actor, 0, 50)
        eventually(lambda: actor._sender.writer.backlog.progress.is_held)
        add_episodes(actor, 50, 100)
        assert actor.dropped_steps > total / 2
        if "sampler" in table:
            stored = []
            while total - 1 not in stored:
                stored += steps_in(client.sample(1).data)
    if "sampler" not in table:
        stored = steps_in(contents(address).data)
    assert stored == sorted(set(stored))
    assert (stored[0], stored[-1], len(stored) + actor.dropped_steps) == (0, total - 1, total)
    if kind == "StepActor":
        owner = address if isinstance(address, Local) else service
        owner.configure(samples_per_insert=None, ratio_tolerance=None)
        assert_only_true_windows(address)


def test_close_gives_up_quietly_on_a_full_queue():
    with Local(sampler="fifo", capacity=20) as replay:
        with dropping_actor(replay, "Actor", timeout=0.02) as actor:
            add_episodes(actor, 0, 30)
        drawn = []
        with ar.Client(replay) as client:
            while client.info().size:
                drawn += steps_in(client.sample(1).data)
    # The queue took the whole of its last block, which went past its capacity.
    assert len(drawn) > 20
    assert drawn == list(range(30 * EPISODE - actor.dropped_steps))


def test_an_actor_that_keeps_up_drops_nothing(address):
    with dropping_actor(address) as actor:
        add_episodes(actor, 0, 300)
    assert (actor.dropped_steps, steps_in(contents(address).data)) == (0, list(range(2100)))


def test_when_full_has_two_choices():
    with Local() as replay, pytest.raises(ar.InvalidInput, match="'wait', 'drop'"):
        ar.Actor(replay, when_full="block")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["StepActor", "SequenceActor"])
def test_a_service_that_starts_late_gets_the_newest_steps(serve, small_spool, kind):
    port = free_port()
    with dropping_actor(f"127.0.0.1:{port}", kind) as actor:
        add_episodes(actor, 0, 99)
        add_counting(actor, 6, 99 * EPISODE)  # an episode that is open when the service comes
        state = actor.state_dict()
        address = serve(port=port, shards=2).address
        eventually(lambda: ar.Client(address).info().size)  # with no call of the actor's
        add_counting(actor, 1, 699, EPISODE)
    stored = sorted(steps_in(contents(address).data))
    assert stored == list(range(actor.dropped_steps, 700))
    assert 20 < len(stored) < 100
    if kind == "StepActor":
        assert_only_true_windows(address)
        assert 693 in ar.Client(address).sample(512, window=ar.Episode()).obs[:, 0]
    with dropping_actor(address, kind) as resumed:
        resumed.load_state_dict(state)
    assert len(steps_in(contents(address).data)) == len(stored)


@pytest.mark.slow
def test_a_late_table_of_other_dtypes_costs_only_the_steps_so_far(serve, tmp_path):
    options = {"port": free_port(), "data_dir": tmp_path}
    server = serve(**options)
    address = server.address
    with ar.StepActor(address) as first:
        first.add(np.int32(-2), 0, 1.0, -1, True)
    server.close()
    with dropping_actor(address) as actor:
        add_episodes(actor, 0, 3)
        serve(**options)
        actor.flush()
        add_episodes(actor, 3, 4)
    obs = contents(address).data["obs"]
    assert (actor.dropped_steps, obs.dtype, obs.tolist()) == (21, np.int32, [-2, *range(21, 28)])


@contextlib.contextmanager
def frozen(pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_a_frozen_service_costs_bounded_memory_and_only_the_counted_steps(
    serve, monkeypatch, shards
):
    monkeypatch.setattr(backlog, "_MAX_BYTES", 1 << 20)
    server = serve(shards=shards)
    noise = np.random.default_rng(0).integers(0, 256, 1 << 16, np.uint8)

    def add(actor, first, stop):
        for t in range(first, stop):
            extras = np.roll(noise, t)[:20_000]
            actor.add(t, 0, 1.0, t + 1, t % EPISODE == EPISODE - 1, extras=extras)

    with sealing_every(5), dropping_actor(server.address) as actor:
        add(actor, 0, 21)
        actor.flush()
        with frozen(shard_pids(server)):
            tracemalloc.start()
            add(actor, 21, 700)  # 14 MB
            gc.collect()
            held_bytes = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
    stored = sorted(steps_in(contents(server.address).data))
    assert held_bytes < 4 << 20
    assert stored[:21] + stored[-30:] == [*range(21), *range(670, 700)]
    assert len(set(stored)) == len(stored) == 700 - actor.dropped_steps < 200
    assert_only_true_windows(server.address)


@pytest.mark.slow
def test_old_steps_are_sealed_while_the_service_is_still_looked_for():
    """Or else the log would fill, and one `add` would take long to seal all of it."""
    is_over = threading.Event()
    with dropping_actor(f"127.0.0.1:{free_port()}", timeout=0.1) as actor:
        with mock.patch.object(RemoteWriter, "_find", side_effect=is_over.wait):
            add_episodes(actor, 0, 3)
            eventually(lambda: actor._sender.writer.backlog.items())
            is_over.set()
    assert actor.dropped_steps == 21


@pytest.mark.slow
def test_an_actor_outlives_a_killed_service_and_recovers_by_itself(small_spool, tmp_path):
    port = free_port()
    address = f"127.0.0.1:{port}"
    command = [*COMMAND, "serve", "--port", port, "--data-dir", tmp_path]

    def start(stack):
        service = stack.enter_context(running(command, start_new_session=True))
        assert service.stdout.readline().startswith("listening on")
        return service

    with contextlib.ExitStack() as stack:
        service = start(stack)
        actor = dropping_actor(address)
        add_counting(actor, 24, 0, EPISODE)  # the gap begins within an episode
        actor.flush()
        os.killpg(service.pid, signal.SIGKILL)
        service.communicate()
        add_counting(actor, 4, 24, EPISODE)
        add_episodes(actor, 4, 100)
        start(stack)
        with ar.Client(address) as client:
            wait_for_all_shards(client)
        eventually(lambda: actor._sender.writer.backlog.is_empty())
        add_episodes(actor, 100, 102)
        actor.close()
        stored = steps_in(contents(address).data)
        assert stored[:24] + stored[-40:] == [*range(24), *range(674, 714)]
        assert len(set(stored)) == len(stored) == 714 - actor.dropped_steps < 200
        assert_only_true_windows(address)


@pytest.mark.slow
@pytest.mark.parametrize("service", ["absent", "frozen"])
def test_a_program_ends_well_without_its_service(serve, service):
    script = """
import sys, apex_replay as ar
closed, left_open = (ar.StepActor(sys.argv[1], when_full="drop", timeout=0.2) for _ in range(2))
for t in range(1000):
    for actor in (closed, left_open):
        actor.add(t, 0, 1.0, t + 1, False)
closed.close()
print(closed.dropped_steps)
"""
    server = serve() if service == "frozen" else None
    address = server.address if server else f"127.0.0.1:{free_port()}"
    with frozen(shard_pids(server) if server else []):
        with running([sys.executable, "-c", script, address]) as program:
            printed, logged = program.communicate(timeout=60)
    assert (program.returncode, printed, logged) == (0, "1000\n", "")
