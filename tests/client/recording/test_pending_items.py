"""Pending items save a Local most of its seals, and change nothing that a user can see."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._local.open_tail import _ActorTail
from apex_replay._recording import kernels
from apex_replay._recording.recorder import Recorder
from apex_replay_server import Local
from support import add_counting, assert_same, contents, native

ACTORS = {
    "1-step": lambda replay, **more: ar.Actor(replay, n_step=1, **more),
    "steps": ar.StepActor,
    "3-step": lambda replay, **more: ar.Actor(replay, n_step=3, **more),
    "windows": ar.StepActor,
    "sequences": lambda replay, **more: ar.SequenceActor(
        replay, length=4, period=3, burn_in=1, **more
    ),
}
TABLES = [
    {"hard_capacity": 150},
    {},
    {"sampler": "uniform", "hard_capacity": 150},
    {"priority_clip": 2, "hard_capacity": 155},
]
WINDOWS = [ar.NStep(3, gamma=0.9), ar.Sequence(3), ar.Sequence(2, burn_in=2)]
SEEDS = int(os.environ.get("PENDING_SEEDS", "20"))


@pytest.fixture(autouse=True)
def _needs_c():
    native(kernels)


def counting_seals():
    return mock.patch.object(Recorder, "seal", autospec=True, side_effect=Recorder.seal)


def storing_each_step():
    return mock.patch.object(_ActorTail, "make_pending", return_value=None)


class Environments:
    """Random steps with ends and breaks, of one environment or of a vector of them."""

    def __init__(self, rng, replay, kind):
        self.rng = rng
        self.envs = rng.choice([None, None, 1, 3, 5])
        self.mode = rng.choice(["disabled", "disabled", "next_step"])
        self.style = rng.choice(["plain"] * 3 + ["priority", "q" if "-step" in kind else "plain"])
        self.actor = ACTORS[kind](replay, num_envs=self.envs, autoreset=self.mode)
        self.rows = self.envs or 1
        self.obs = rng.random((self.rows, 12), np.float32)
        self.is_reset = np.zeros(self.rows, bool)

    def step(self):
        rng = self.rng
        next_obs = rng.random((self.rows, 12), np.float32)
        ends = ~self.is_reset & (rng.random(self.rows) < 0.06)
        reward = rng.random(self.rows) * ~self.is_reset
        step = [self.obs, rng.integers(1 << 30, size=self.rows), reward, next_obs, ends]
        more = {}
        if self.style != "plain" and rng.random() < 0.9:
            more["priority" if self.style == "priority" else "q_values"] = 3 * rng.random(self.rows)
        if self.envs is None:
            step = [rows[0] for rows in step]
            more = {name: rows[0] for name, rows in more.items()}
        self.actor.add(*step, **more, info={})
        self.obs = next_obs.copy()
        if self.mode == "next_step":
            self.is_reset = ends
        else:
            self.obs[ends] = rng.random(12, np.float32)

    def break_off(self):
        is_broken = ~self.is_reset & (self.rng.random(self.rows) < 0.5)
        self.obs[is_broken] = self.rng.random(12, np.float32)
        if self.rng.random() < 0.5:
            self.actor.end_episode(is_broken if self.envs else is_broken[0])


def random_run(seed):
    """Every batch of a run in which all sorts of calls come between the draws; then the table."""
    rng = np.random.default_rng(seed)
    kind = list(ACTORS)[seed % 5]
    window = WINDOWS[seed % 3] if kind == "windows" else None
    batches = []
    with Local(seed=seed, capacity=150, trim_every=37, **TABLES[seed % 4]) as replay:
        client = ar.Client(replay)
        world = Environments(rng, replay, kind)
        normalize = rng.choice(["none", "memory"])
        learner = ar.Learner(replay, batch_size=2, normalize=normalize, window=window)

        def second_actor():
            with ACTORS[kind](replay) as actor:
                actor.add(np.ones(12, np.float32), 0, 0, np.zeros(12, np.float32), True)

        def fill():
            for _ in range(rng.integers(20, 160)):
                world.step()

        def clear():
            client.clear()
            fill()

        calls = [
            *[world.break_off] * 3,
            fill,
            clear,
            second_actor,
            client.trim,
            world.actor.flush,
            lambda: client.delete(batches[-1].key),
            lambda: client.publish({"w": np.ones(1)}),
            lambda: replay.configure(alpha=rng.random()),
            lambda: replay.configure(capacity=(size := rng.integers(60, 150)), hard_capacity=size),
        ]
        fill()
        first = learner.sample().key.min()
        for _ in range(250):
            world.step()
            if not batches or rng.random() < 0.7:
                batches.append(learner.sample())
            if rng.random() < 0.6:
                learner.update(batches[-rng.integers(1, 3) % len(batches)], 3 * rng.random(2))
            if rng.random() < 0.05:
                calls[rng.integers(len(calls))]()
        world.actor.close()
        table = contents(replay)
        info = client.info()
    found = [(b.key - first, b.priority, b.probability, b.weight, b.data) for b in batches]
    counts = np.array([info.inserted, info.sampled, info.stale_updates, info.episodes, info.mass])
    return tuple(found), table.priorities, table.data, counts


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(s, marks=pytest.mark.slow) for s in range(4, SEEDS))]
)
def test_pending_items_give_the_very_batches_that_storing_each_step_gives(seed):
    found = random_run(seed)
    with storing_each_step():
        assert_same(found, random_run(seed))


@pytest.mark.parametrize(
    ("envs", "hard_capacity", "window"),
    [(1, 6000, None), (1, 4000, None), (4, 4000, None), (4, 6000, ar.NStep(3, gamma=0.9))],
)
def test_a_draw_from_a_large_table_seldom_stores_steps(envs, hard_capacity, window):
    with Local(capacity=4000, hard_capacity=hard_capacity, seed=0) as replay:
        actor = ar.StepActor(replay, num_envs=envs, autoreset="disabled")
        learner = ar.Learner(replay, batch_size=2, window=window)
        with counting_seals() as seals:
            for t in range(4000 // envs + 100):
                obs = np.full(envs, t)
                actor.add(obs, obs, 0, obs + 1, False)
                if t == 4000 // envs:
                    seals.reset_mock()
                if t >= 4000 // envs:
                    learner.update(learner.sample(), np.ones(2))
        assert seals.call_count < 15


@pytest.mark.parametrize("has_pending", [False, True])
def test_a_draw_counts_once_the_items_of_an_actor_that_was_dropped(has_pending):
    def run():
        with Local(seed=0) as replay:
            actor = ar.Actor(replay, n_step=1)
            learner = ar.Learner(replay, batch_size=8, normalize="none")
            for t in range(0, 40, 10):
                add_counting(actor, 10, start=t)
                learner.sample()
            add_counting(actor, 1, start=40)
            del actor
            return learner.sample(), ar.Client(replay).info()

    with contextlib.nullcontext() if has_pending else storing_each_step():
        batch, info = run()
    np.testing.assert_allclose(batch.probability, 1 / 41)
    assert (info.size, info.sampled) == (41, 5 * 8)


@pytest.mark.slow
@pytest.mark.parametrize("hard_capacity", [600, 900])
@pytest.mark.parametrize("envs", [1, 3])
def test_threads_that_add_draw_and_change_the_table_get_the_right_item_for_every_key(
    envs, hard_capacity
):
    steps = 700
    drawn = {}
    options = {"capacity": 600, "hard_capacity": hard_capacity, "alpha": 1, "epsilon": 0}
    with Local(**options) as replay, ThreadPoolExecutor(3) as pool:
        client = ar.Client(replay)
        actor = ar.StepActor(replay, num_envs=envs, autoreset="disabled")

        def act(times):
            for t in times:
                obs = t + 10_000 * np.arange(envs)
                actor.add(obs, obs, 0, obs + 1, False)
                if t % 97 == 96:
                    actor.end_episode()
                threading.Event().wait(1e-4)

        def learn(window):
            learner = ar.Learner(replay, batch_size=4, window=window)
            while not acting.done():
                batch = learner.sample()
                ahead = batch.next_obs - batch.obs
                assert (ahead == (-np.log2(batch.discount) if window else 1)).all()
                for key, obs in zip(batch.key.tolist(), batch.obs.tolist(), strict=True):
                    assert drawn.setdefault(key, obs) == obs
                learner.update(batch, 1.0 + batch.obs % 3)

        act(range(200))
        acting = pool.submit(act, range(200, steps))
        learners = [pool.submit(learn, window) for window in (None, ar.NStep(3, gamma=0.5))]
        calls = itertools.cycle(
            [client.trim, lambda: client.publish({"w": np.ones(1)}), replay.configure]
        )
        while not acting.done():
            next(calls)()
            threading.Event().wait(0.02)
        for each in [acting, *learners]:
            each.result()
        stored = contents(replay)
        info = client.info()
    assert (info.inserted, info.mass) == (steps * envs, stored.priorities.sum())
    by_key = dict(zip(stored.keys.tolist(), stored.data["obs"].tolist(), strict=True))
    assert len(set((drawn | by_key).values())) == len(drawn | by_key)
    assert drawn.keys() & by_key.keys()
    assert all(drawn.get(key, obs) == obs for key, obs in by_key.items())
