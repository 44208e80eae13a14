"""What is particular to a Local. The tests marked `both` show that it behaves as a service does."""

import contextlib
import gc
import itertools
import pickle
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay import _exits as exits
from apex_replay._local.writer import LocalWriter
from apex_replay_cli.loadtest.workloads import record
from apex_replay_server import Local, Server
from apex_replay_server.table import kernels
from histories import insert_steps, make_episodes
from support import add_counting, assert_same, contents, eventually, native, running


def run_script(script):
    with running([sys.executable, "-c", "if True:" + script]) as process:
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (0, "")
    return output


def train(replay, steps=400, **options):
    """Returns all that the batches held, but for their keys."""
    seen = []
    with ar.Actor(replay) as actor, ar.Learner(replay, batch_size=8, **options) as learner:
        for t in range(steps):
            add_counting(actor, 1, start=t, episode=50, q_values=lambda t: t % 7)
            if t > 20:
                learner.update(batch := learner.sample(), batch.obs % 11 * 0.3)
                seen.append((batch.data, batch.probability, batch.priority, batch.weight))
    return tuple(seen)


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize(
    "options", [{}, {"sampler": "rank"}, {"samples_per_insert": 8, "ratio_tolerance": 200}], ids=str
)
def test_a_seed_gives_the_same_batches_whatever_the_clock_does(options):
    def run(seed, speed, **learner_options):
        ticks = itertools.count(time.monotonic(), speed)
        with (
            mock.patch("time.monotonic", ticks.__next__),
            Local(seed=seed, capacity=100, trim_every=7, **options) as replay,
        ):
            return train(replay, 200, timeout=None, **learner_options)

    assert_same(first := run(0, 1e-9), run(0, 0.3, prefetch=4))
    assert [data["obs"].tolist() for data, *_ in first] != [
        data["obs"].tolist() for data, *_ in run(1, 1e-9)
    ]


DRAWN_TABLES = {
    name: {"capacity": 300, "trim_every": 9, **options}
    for name, options in {
        "plain": {},
        "uniform": {"sampler": "uniform"},
        "rank": {"sampler": "rank"},
        "biased": {"terminal_bias": 3, "priority_clip": 4, "epsilon": 0},
    }.items()
}
CUT_TABLES = {
    f"steps-{sampler}": {"capacity": 90, "trim_every": 4, "sampler": sampler}
    for sampler in ("proportional", "rank")
}


@pytest.fixture(scope="module")
def seeded_pair():
    """A service and a Local with one seed. Each test has a table of its own in both."""
    options = {"seed": 5, "tables": DRAWN_TABLES | CUT_TABLES}
    with Server(port=0, **options) as server, Local(**options) as replay:
        yield server.address, replay


@pytest.mark.core
@pytest.mark.parametrize("table", DRAWN_TABLES)
def test_with_one_seed_it_draws_just_what_a_service_draws(seeded_pair, table):
    ways = itertools.product(("batch", "memory", "none"), (True, False), {True, table != "uniform"})
    ways, results = list(ways), []
    for address in seeded_pair:
        seen = []
        with (
            ar.Client(address, table=table) as client,
            ar.Learner(address, table=table, prefetch=0) as learner,
        ):
            for turn, (normalize, stratified, replace) in enumerate(ways * 3):
                ids = np.arange(40 * turn, 40 * turn + 40)
                # Blocks of two layouts, and at first no mass at all.
                frames = (
                    ids[:, None, None] + np.arange(4)[:, None] * (turn % 2) + np.zeros(200, int)
                )
                client.insert(
                    {"id": ids, "obs": frames, "terminated": ids % 3 == 0}, ids % 5 * bool(turn)
                )
                batch = client.sample(
                    16, normalize=normalize, stratified=stratified, replace=replace
                )
                learner.update(batch, (batch.id % 13 * -0.7).astype(np.float32))
                learner.flush()
                seen.append((batch.data, batch.probability, batch.priority, batch.weight))
            info = client.info()
        results.append((*seen, np.array([info.size, info.sampled, info.stale_updates, info.mass])))
    assert_same(*results)


@pytest.mark.parametrize("table", CUT_TABLES)
def test_with_one_seed_it_cuts_just_the_windows_that_a_service_cuts(seeded_pair, table):
    results = []
    hindsight = ar.Hindsight(lambda achieved, goal, info: (achieved - goal).sum(axis=1))
    windows = [ar.NStep(3), ar.Sequence(4, 1), ar.Sequence(4, 1, whole=True), hindsight]
    for address in seeded_pair:
        with ar.Client(address, table=table) as client:
            seen = []
            for turn, way in enumerate(itertools.product(windows, ("batch", "memory", "none"))):
                (steps,) = make_episodes([15], "picture goals", first=20 * turn)
                client.update(insert_steps(client, steps, turn), np.arange(15.0) % 4)
                batch = client.sample(16, window=way[0], normalize=way[1])
                seen.append((batch.data, batch.probability, batch.priority, batch.weight))
        results.append(tuple(seen))
    assert_same(*results)


def test_c_and_numpy_give_the_same_batches():
    results = []
    for module in (native(kernels), kernels.twin):
        with (
            mock.patch.object(kernels, "active", module),
            Local(seed=1, capacity=90, priority_clip=2) as replay,
        ):
            results.append(
                train(replay, 250) + train(replay, 50, stratified=False, normalize="memory")
            )
    assert_same(*results)


@pytest.mark.core
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda keys, errors: (keys, errors * np.nan), r"td_errors\[0\] is nan"),
        (lambda keys, errors: (keys, errors * 1e61), "at most 1e"),
        (lambda keys, errors: (keys, errors[:3]), "must have 4 values"),
        (lambda keys, errors: (keys, errors.reshape(2, 2)), "must have 4 values"),
        (lambda keys, errors: (keys + 1, errors), "belongs to shard 1"),
        (lambda keys, errors: (keys.astype(np.int32), errors), "cannot hold a key"),
        (lambda keys, errors: (keys.astype(np.float64), errors), "cannot hold a key"),
    ],
)
def test_a_wrong_update_is_refused_and_changes_nothing(spoil, message):
    with Local() as replay, ar.Client(replay) as client, ar.Learner(replay) as learner:
        keys, mass = client.insert({"id": np.arange(4)}, 1), client.info().mass
        with pytest.raises(ar.InvalidInput, match=message):
            learner.update(*spoil(keys, np.full(4, 9.0)))
        assert client.info().mass == mass


def test_it_starts_no_thread_process_or_socket_and_needs_no_main_guard(tmp_path):
    assert "ok" in run_script(f"""
        import os, numpy, psutil, apex_replay as ar
        from apex_replay_server import Local
        me = psutil.Process()
        threads = me.num_threads()
        replay = Local(data_dir={str(tmp_path)!r})
        actor, learner = ar.Actor(replay), ar.Learner(replay, batch_size=4, prefetch=2)
        for t in range(300):
            actor.add(t, 0, 0, t + 1, False)
        learner.update(learner.sample(), numpy.ones(4))
        learner.publish([1.0])
        assert actor.poll_params().data == [1.0]
        del actor
        assert ar.Client(replay).info().size == 300
        assert (me.num_threads(), me.children(), me.net_connections("all")) == (threads, [], [])
        print("ok")
    """)


def test_a_wait_that_no_thread_can_end_is_an_error_at_once():
    output = run_script("""
        import apex_replay as ar
        from apex_replay_server import Local
        queue = ar.Actor(Local(sampler="fifo", capacity=4), n_step=1, timeout=None)
        for call in (
            lambda: next(ar.Learner(Local(min_size=5), timeout=None)),
            lambda: ar.Actor(Local(), timeout=None).wait_for_params(),
            lambda: [queue.add(t, 0, 0, t + 1, False) for t in range(99)],
            queue.close,
        ):
            try:
                call()
            except ar.ReplayTimeout as error:
                print(error)
    """)
    reasons = ["min_size of 5", "publish params", "queue is full", "queue is full"]
    for line, reason in zip(output.splitlines(), reasons, strict=True):
        assert reason in line
        assert "no other thread" in line


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_it_works_beside_environments_that_fork_and_a_child_cannot_use_it(tmp_path):
    output = run_script(f"""
        import os, sys, gymnasium as gym, apex_replay as ar
        from apex_replay_server import Local
        replay = Local(data_dir={str(tmp_path)!r})
        actor, learner = ar.Actor(replay), ar.Learner(replay)
        for t in range(200):
            actor.add([0.0] * 4, 0, 0, [0.0] * 4, False)
        if not os.fork():
            for call in (learner.sample, actor.flush, lambda: ar.Client(replay)):
                try:
                    call()
                except ar.InvalidInput as error:
                    print("Server" in str(error))
            replay.close()
            sys.exit()
        os.wait()
        makers = [lambda: gym.make("CartPole-v1")] * 2
        envs = gym.vector.AsyncVectorEnv(makers, context="fork", autoreset_mode="SameStep")
        many, obs = ar.Actor.for_env(replay, envs), envs.reset(seed=0)[0]
        for _ in range(50):
            next_obs, reward, terminated, truncated, info = envs.step([0, 1])
            many.add(obs, [0, 1], reward, next_obs, terminated, truncated, info=info)
            obs = next_obs
            learner.sample()
        envs.close()
    """)
    assert output.split() == ["True"] * 3
    assert len(contents(Local(data_dir=tmp_path)).keys) == 300  # the exit has closed the actors


def test_it_cannot_be_sent_to_another_process():
    with Local() as replay:
        for value in (replay, ar.Actor(replay), ar.Learner(replay)):
            with pytest.raises(ar.InvalidInput, match=r"apex_replay_server\.Server"):
                pickle.dumps(value)


@pytest.mark.parametrize(
    "options", [{"capacity": 500}, {"capacity": 500, "samples_per_insert": 4}], ids=str
)
def test_threads_may_share_it(options):
    def act(number):
        with ar.Actor(replay, n_step=1) as actor:
            add_counting(actor, 3000, start=10_000 * number, priority=lambda t: t % 9 + 1)

    def learn():
        with ar.Learner(replay, batch_size=32) as learner, contextlib.suppress(ar.InvalidInput):
            for batch in learner:
                assert (batch.next_obs == batch.obs + 1).all()
                assert (batch.priority == batch.obs % 9 + 1).all()
                learner.update(batch, batch.priority)

    with ThreadPoolExecutor(5) as pool, Local(epsilon=0, **options) as replay:
        learners = [pool.submit(learn) for _ in range(2)]
        list(pool.map(act, range(3)))
        eventually(lambda: ar.Client(replay).info().sampled)
        assert ar.Client(replay).info().inserted == 9000
    for each in learners:
        each.result()


def test_closing_it_closes_its_clients_and_frees_its_memory():
    replay = Local()
    actor, learner = ar.Actor(replay), ar.Learner(replay)
    table = weakref.ref(replay._shard._shard.table("replay").table)
    add_counting(actor, 5)
    learner.sample()
    replay.close()
    replay.close()
    assert table() is None
    for call in (actor.flush, learner.sample, lambda: ar.Client(replay)):
        with pytest.raises(ar.InvalidInput, match=r"Local is\b"):
            call()
    actor.close()


def test_it_closes_once_it_and_its_clients_are_dropped(tmp_path):
    gc.disable()  # they must be in no cycle
    try:
        actor = ar.Actor(Local(data_dir=tmp_path))
        add_counting(actor, 5)
        del actor
        assert len(contents(Local(data_dir=tmp_path)).keys) == 5
    finally:
        gc.enable()


def test_a_dropped_actor_waits_for_room_in_a_queue_and_holds_nobody_up():
    with (
        Local(sampler="fifo", capacity=4) as replay,
        ar.Learner(replay, batch_size=2, timeout=0.05) as learner,
    ):
        add_counting(ar.Actor(replay, n_step=4), 6)
        assert [t for _ in range(3) for t in learner.sample().obs] == list(range(6))
        with pytest.raises(ar.ReplayTimeout):
            learner.sample()
        assert len(replay._shard.closers) == 1  # the actor has closed


def test_its_options_are_a_tables_and_a_file_may_hold_a_services_too(tmp_path, monkeypatch):
    monkeypatch.setenv("APEX_REPLAY_CAPACITY", "7")
    config = tmp_path / "replay.toml"
    config.write_text('shards = 4\nport = 1\ntoken_file = "none"\n[tables.a]\ncapacity = "2k"\n')
    with Local(config=config, tables={"b": {"min_size": 3}}) as replay:
        a, b = (ar.Client(replay, table=name, token="any", tls=True).info() for name in "ab")
        assert (a.capacity, len(a.shards), b.capacity, b.min_size) == (2000, 1, 2_000_000, 3)
    for options, message in [
        ({"shards": 2}, "use Server"),
        ({"capcity": 1}, "mean 'capacity'"),
        ({"alpha": -1}, "alpha is -1"),
    ]:
        with pytest.raises(ar.InvalidInput, match=message):
            Local(**options)


@pytest.mark.slow
def test_atari_items_take_about_what_they_take_in_a_service(serve):
    steps, sizes = list(itertools.chain(*record("atari").episodes())), []
    for address in (serve().address, Local()):
        with ar.Client(address) as client:
            with ar.Actor(address) as actor:
                for number, step in enumerate(steps):
                    actor.add(*step)
                    if number > 3 and isinstance(address, Local):
                        client.sample(2)
            sizes.append(client.info().size_bytes)
    assert sizes[1] < 1.2 * sizes[0]


@pytest.mark.parametrize("has_disk", [False, True])
def test_a_finalizer_may_close_an_actor_in_the_middle_of_anothers_insert(tmp_path, has_disk):
    options = {"data_dir": tmp_path if has_disk else None}
    with Local(**options) as replay, ar.Client(replay) as client:
        first, second = (ar.Actor(replay, n_step=1) for _ in range(2))
        add_counting(first, 7)
        add_counting(second, 5, start=7)
        store = replay._shard._shard.table("replay").table._parts.store
        append = store.append

        def interrupted(*arguments):  # as the garbage collector could
            store.append = append
            first.close()
            with pytest.raises(ar.InvalidInput, match="finalizer"):
                client.sample(1)
            return append(*arguments)

        store.append = interrupted
        second.flush()
        assert sorted(client.sample(12).obs) == list(range(12))
    assert not has_disk or len(contents(Local(**options)).keys) == 12


def test_with_a_data_dir_closing_raises_if_steps_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(exits, "LEAVING_S", 0.05)
    replay = Local(sampler="fifo", capacity=4, data_dir=tmp_path)
    actor = ar.Actor(replay, n_step=9)
    add_counting(actor, 8)
    with pytest.raises(ar.ReplayTimeout, match="queue is full"):
        replay.close()
    Local(sampler="fifo", capacity=4, data_dir=tmp_path).close()  # the directory is free


def test_a_draw_gets_the_last_steps_of_a_thread_that_has_ended():
    assert "220" in run_script("""
        import threading, apex_replay as ar
        from apex_replay_server import Local
        replay = Local(min_size=200)
        actor, client = ar.Actor(replay, n_step=1), ar.Client(replay)
        def act():
            while client.info().waiting != "learners":
                pass
            for t in range(220):
                actor.add(t, 0, 0, t + 1, False)
        threading.Thread(target=act).start()
        next(ar.Learner(replay))
        actor.flush()
        print(client.info().size)
    """)


def test_a_draw_passes_over_an_actor_that_is_still_being_made(monkeypatch):
    with Local() as replay, ar.Learner(replay, timeout=0.01) as learner:
        make = LocalWriter.__init__

        def draw_and_make(*arguments):
            with pytest.raises(ar.ReplayTimeout):
                learner.sample()
            make(*arguments)

        monkeypatch.setattr(LocalWriter, "__init__", draw_and_make)
        ar.Actor(replay).close()


def test_a_draw_that_flushes_is_given_the_error_of_a_priority_fn():
    results = iter([np.nan, 1.0])
    with Local() as replay, ar.Learner(replay) as learner:
        actor = ar.Actor(replay, n_step=1, priority_fn=lambda _: [next(results)])
        add_counting(actor, 1)
        with pytest.raises(ar.InvalidInput, match="result of priority_fn"):
            learner.sample()
        assert set(learner.sample().obs) == {0}
