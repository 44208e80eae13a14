"""On a Local, every call sees an item as soon as it is complete."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from support import add_counting, assert_distribution, contents

# An actor, and the items that one environment has completed after so many steps of an open episode.
ACTORS = {
    "1-step": (lambda replay, **more: ar.Actor(replay, n_step=1, **more), lambda t: t),
    "3-step": (lambda replay, **more: ar.Actor(replay, n_step=3, **more), lambda t: max(t - 2, 0)),
    "steps": (ar.StepActor, lambda t: t),
    "sequences": (
        lambda replay, **more: ar.SequenceActor(replay, length=4, period=3, burn_in=1, **more),
        lambda t: (t - 1) // 3,
    ),
}


@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize("kind", ACTORS)
def test_an_item_counts_as_soon_as_it_is_complete(kind, envs):
    make, complete = ACTORS[kind]
    with Local() as replay, ar.Client(replay) as client:
        actor = make(replay, num_envs=envs, autoreset="disabled")
        for t in range(12):
            obs = np.full(envs or (), t)
            actor.add(obs, obs, 0, obs + 1, False)
            assert client.info().size == complete(t + 1) * (envs or 1)


def test_in_partial_batches_too():
    with Local() as replay, ar.Client(replay) as client:
        actor = ar.Actor(replay, n_step=1, num_envs=8, autoreset="disabled")
        for t in range(10):
            ids = np.arange(1 if t else 8)
            actor.add(ids * 0 + t, ids, 0, ids * 0 + t + 1, False, info={"env_id": ids})
            assert client.info().size == 8 + t


READS = {
    "learner": lambda replay: ar.Learner(replay, batch_size=4).sample().obs,
    "client": lambda replay: ar.Client(replay).sample(4).obs,
    "distinct": lambda replay: ar.Client(replay).sample(4, replace=False).obs,
    "window": lambda replay: ar.Client(replay).sample(4, window=ar.NStep(1, gamma=0.9)).obs,
    "mix": lambda replay: ar.Learner(replay, batch_size=4, table={"replay": 1}).sample().obs,
}


@pytest.mark.parametrize("read", READS)
def test_every_kind_of_draw_sees_the_steps_of_every_thread(read):
    with Local(sampler="uniform") as replay, ThreadPoolExecutor(1) as pool:
        here, there = ar.StepActor(replay), ar.StepActor(replay)
        add_counting(here, 1)
        here.flush()
        add_counting(here, 1, start=1)
        pool.submit(add_counting, there, 2, start=2).result()
        assert sorted(READS[read](replay)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "pace", [{"sampler": "fifo"}, {"samples_per_insert": 1, "ratio_tolerance": 4}]
)
def test_a_paced_table_takes_each_step_at_once(pace):
    with Local(**pace) as replay, ar.Client(replay) as client:
        actor = ar.Actor(replay, n_step=1)
        for t in range(10):
            add_counting(actor, 1, start=t)
            assert client.info().inserted == t + 1
            assert client.sample(1).obs[0] <= t


def test_an_insert_comes_after_the_steps_that_were_added_before_it():
    with Local() as replay, ar.Client(replay) as client, ar.Actor(replay, n_step=1) as actor:
        add_counting(actor, 1)
        row = next(client.scan()).data
        add_counting(actor, 1, start=1)
        client.insert(row)
        assert contents(replay).data["obs"].tolist() == [0, 1, 0]


@pytest.mark.parametrize("normalize", ["batch", "memory", "none"])
@pytest.mark.parametrize("has_priorities", [False, True])
def test_each_draw_has_the_probabilities_of_a_table_that_holds_every_item(
    has_priorities, normalize
):
    rng, alpha, beta = np.random.default_rng(0), 0.7, 0.5
    with Local(alpha=alpha, epsilon=0, seed=0) as replay:
        actor = ar.Actor(replay, n_step=1)
        learner = ar.Learner(replay, batch_size=4, beta=beta, normalize=normalize)
        priorities, first = [], None
        for t in range(150):
            own = rng.uniform(0.1, 3) if has_priorities and t % 3 else None
            actor.add(t, 0, 0, t + 1, False, priority=own)
            priorities.append(own or max(priorities, default=1))
            if t % 5 == 4:  # so that an update also comes straight after an add
                learner.update(first, np.array([2.0 + t / 100]))
                priorities[0] = 2.0 + t / 100
            batch = learner.sample()
            if t == 0:
                first = batch.key[:1]
            masses = np.array(priorities) ** alpha
            chances = masses / masses.sum()
            drawn = chances[batch.obs]
            least = {"batch": drawn.min(), "memory": chances.min(), "none": 1 / (t + 1)}[normalize]
            assert batch.next_obs.tolist() == (batch.obs + 1).tolist()
            assert batch.priority.tolist() == np.array(priorities)[batch.obs].tolist()
            np.testing.assert_allclose(batch.probability, drawn, rtol=1e-12)
            np.testing.assert_allclose(batch.weight, (least / drawn) ** beta, rtol=1e-6)
            errors = rng.uniform(0.1, 3, 4)
            learner.update(batch, errors)
            for item, error in zip(batch.obs, errors, strict=True):
                priorities[item] = error
        assert contents(replay).priorities.tolist() == priorities


@pytest.mark.slow
def test_the_newest_steps_are_drawn_as_often_as_their_mass_says():
    size, ages = 40, 4
    counts = np.zeros(ages + 1, int)
    with Local(capacity=size + 1200, sampler="uniform", seed=0) as replay:
        actor = ar.Actor(replay, n_step=1)
        learner = ar.Learner(replay, batch_size=8, stratified=False)
        add_counting(actor, size)
        chance = 0
        for t in range(size, size + 1200):
            add_counting(actor, 1, start=t)
            counts += np.bincount(np.minimum(t - learner.sample().obs, ages), minlength=ages + 1)
            chance += 1 / (t + 1) / 1200
    assert counts[0] > 10  # of 28 expected
    assert_distribution(counts, [chance] * ages + [1 - ages * chance])


@pytest.mark.parametrize("is_seen", [False, True])
def test_a_cut_marks_the_last_step_as_truncated_unless_a_draw_has_counted_it(is_seen):
    with Local(seed=0) as replay, ar.Actor(replay, n_step=1) as actor:
        learner = ar.Learner(replay, batch_size=1)
        add_counting(actor, 200)
        learner.sample()
        add_counting(actor, 1, start=200)
        if is_seen:
            learner.sample()
        actor.end_episode()
        assert contents(replay).data["truncated"].tolist() == [False] * 200 + [not is_seen]


@pytest.mark.parametrize("cut", ["end_episode", "jump"])
def test_a_cut_that_comes_after_a_read_changes_no_target_and_no_window(cut):
    def windows(is_seen):
        with Local() as replay, ar.Client(replay) as client:
            actor = ar.StepActor(replay)
            for t in [0, 1, 2, 10, 11]:
                actor.add(t, t, 2.0**t, t + 1, False)
                if t == 2 and is_seen:
                    client.info()
                if t == 2 and cut == "end_episode":
                    actor.end_episode()
            found = {}
            for window in ar.NStep(3, gamma=0.5), ar.Sequence(3, burn_in=1):
                batch = client.sample(64, window=window)
                rows = np.unique(batch.key, return_index=True)[1]
                found |= {(window, name): own[rows].tolist() for name, own in batch.data.items()}
        return {key: rows for key, rows in found.items() if key[1] != "truncated"}

    seen = windows(True)
    assert seen == windows(False)
    n_step = ar.NStep(3, gamma=0.5)
    assert seen[n_step, "next_obs"] == [3, 3, 3, 12, 12]
    assert seen[n_step, "reward"][:3] == [1 + 1 + 1, 2 + 2, 4]
    assert seen[n_step, "discount"][:3] == [0.125, 0.25, 0.5]


def test_an_item_whose_priority_needs_the_next_q_values_waits_for_them():
    with Local(epsilon=0) as replay, ar.Client(replay) as client:
        actor = ar.Actor(replay, n_step=1, gamma=0.5, keep_q_values=True)
        actor.add(0, 0, 1, 1, False, q_values=2.0)
        assert client.info().size == 0
        actor.add(1, 0, 1, 2, False, q_values=8.0, next_q_values=4.0)
        assert client.info().size == 2
        stored = contents(replay)
    assert stored.priorities.tolist() == [1 + 0.5 * 8 - 2, 8 - 1 - 0.5 * 4]
    assert stored.data["next_q_values"].tolist() == [8, 4]


def test_a_draw_that_would_wait_flushes_the_actors_of_every_thread_and_no_other_locals():
    def add(actor, start):
        for t in range(start, start + 5):
            actor.add(t, 0, 0, t + 1, False, q_values=0.0)

    with Local(min_size=10) as replay, Local() as other, ThreadPoolExecutor(1) as pool:
        here, there, stranger = (ar.Actor(where, n_step=1) for where in (replay, replay, other))
        add(here, 0)
        add(stranger, 0)
        pool.submit(add, there, 5).result()
        assert set(ar.Learner(replay, batch_size=10).sample().obs) == set(range(10))
        add(here, 5)
        ar.Client(replay).sample(10)
        assert (ar.Client(replay).info().size, ar.Client(other).info().size) == (14, 4)


def test_priority_fn_runs_for_a_read_on_all_new_items_and_never_for_an_update():
    sizes = []

    def priority_fn(data):
        sizes.append(len(data["obs"]))
        return data["obs"] + 1.0

    with Local(epsilon=0) as replay, ar.Learner(replay, batch_size=2) as learner:
        actor = ar.Actor(replay, n_step=1, priority_fn=priority_fn)
        add_counting(actor, 5)
        batch = learner.sample()
        add_counting(actor, 3, start=5)
        learner.update(batch, batch.priority)
        assert sizes == [5]
        learner.sample()
        assert sizes == [5, 3]
        assert contents(replay).priorities.tolist() == list(range(1, 9))


def test_a_reader_does_not_wait_for_another_threads_priority_fn():
    has_begun, may_end = threading.Event(), threading.Event()

    def priority_fn(data):
        has_begun.set()
        assert may_end.wait(30)
        return np.ones(len(data["obs"]))

    with Local() as replay, ar.Client(replay) as client, ThreadPoolExecutor(1) as pool:
        actor = ar.Actor(replay, n_step=1, priority_fn=priority_fn)
        add_counting(actor, 3)
        flushed = pool.submit(actor.flush)
        assert has_begun.wait(30)
        assert client.info().size == 0
        may_end.set()
        flushed.result()
        assert client.info().size == 3


def test_threads_that_add_draw_and_insert_at_once_get_the_right_item_for_every_key():
    steps, drawn = 500, {}
    with Local(seed=0) as replay, ThreadPoolExecutor(3) as pool:
        actor, client = ar.Actor(replay, n_step=1), ar.Client(replay)
        add_counting(actor, 50)
        row = {name: array[:1] for name, array in next(client.scan()).data.items()}
        added = 50

        def act():
            nonlocal added
            for t in range(50, steps):
                add_counting(actor, 1, start=t)
                added = t + 1
                threading.Event().wait(1e-5)

        def learn():
            learner = ar.Learner(replay, batch_size=8, beta=1, normalize="none")
            while not acting.done():
                at_least = added
                batch = learner.sample()
                assert round(1 / batch.probability[0]) >= at_least
                for key, obs in zip(batch.key.tolist(), batch.obs.tolist(), strict=True):
                    assert drawn.setdefault(key, obs) == obs

        acting = pool.submit(act)
        learners = [pool.submit(learn) for _ in range(2)]
        inserts = 0
        while not acting.done():
            inserts += len(client.insert(row))
            threading.Event().wait(0.002)
        for each in [acting, *learners]:
            each.result()
        stored = contents(replay)
    assert sorted(stored.data["obs"]) == [0] * inserts + list(range(steps))
    by_key = dict(zip(stored.keys.tolist(), stored.data["obs"].tolist(), strict=True))
    assert drawn
    assert drawn.items() <= by_key.items()


def test_reading_at_every_step_breaks_no_episode_and_warns_of_nothing(caplog):
    with Local(sampler="uniform") as replay, ar.Client(replay) as client:
        actor = ar.StepActor(replay, num_envs=2, autoreset="disabled")
        for t in range(300):
            obs = np.array([t, 1000 + t])
            actor.add(obs, obs, 0, obs + 1, False)
            client.info()
        batch = client.sample(64, window=ar.Sequence(300, whole=True))
        assert client.info().episodes == 2
    assert (np.diff(batch.obs) == 1).all()
    assert not caplog.records


def test_a_first_step_whose_obs_may_be_overwritten_is_not_shown():
    with Local() as replay, ar.Client(replay) as client, ar.Actor(replay, n_step=1) as actor:
        obs = np.ones(3)
        actor.add(obs, 0, 0, obs, False)
        assert client.info().size == 0
        obs += 1
        with pytest.raises(ar.InvalidInput, match="overwrites"):
            actor.add(obs, 0, 0, obs, False)
        assert client.info().size == 0
