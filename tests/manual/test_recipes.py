"""Runs the code of docs/recipes.md, and checks its numbers against the formulas."""

import contextlib
import itertools
import re
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apex_replay as ar
from pages import code
from support import ROOT, add_counting, assert_distribution, contents, eventually, run_command

PAGE = (ROOT / "docs/recipes.md").read_text()
PREAMBLE, *SECTIONS = re.split(r"^## ", PAGE, flags=re.MULTILINE)
RECIPES = {section.split("\n")[0]: section for section in SECTIONS if "```python" in section}


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(title):
        (tmp_path / "replay.toml").write_text(code(RECIPES[title], "toml"))
        made = {}
        exec(code(PREAMBLE + RECIPES[title], "python"), made)
        for value in made.values():
            if hasattr(value, "close") and not isinstance(value, type):
                stack.callback(value.close)
        return types.SimpleNamespace(**made)

    with contextlib.ExitStack() as stack:
        yield run


def test_every_recipe_has_a_test():
    source = (ROOT / "tests/manual/test_recipes.py").read_text()
    assert set(re.findall(r'= recipe\("(.*)"\)', source)) == set(RECIPES)


def assert_formulas(batch, masses, beta, normalize="batch"):
    """`masses` are those of all items, in order of their obs."""
    ids = batch.obs if batch.obs.ndim == 1 else batch.state
    probability = np.asarray(masses) / np.sum(masses)
    weights = (len(masses) * probability) ** -beta
    largest = weights.max() if normalize == "memory" else weights[ids].max()
    np.testing.assert_allclose(batch.probability, probability[ids], rtol=1e-9)
    np.testing.assert_allclose(batch.weight, weights[ids] / largest, rtol=1e-6)


def draws(learner, batches):
    return np.concatenate([batch.obs for batch in itertools.islice(learner, batches)])


@pytest.mark.slow
def test_plain_dqn_ring(recipe):
    made = recipe("Plain DQN ring")
    add_counting(made.actor, 999)
    made.actor.flush()
    assert not made.client.info().ready
    add_counting(made.actor, 1, start=999, priority=lambda _: 1e9)
    made.actor.flush()
    assert made.client.info().ready
    drawn = draws(made.learner, 1000)
    assert_distribution(np.bincount(drawn), np.full(1000, 1e-3))
    assert all(len(set(batch)) == 32 for batch in drawn.reshape(-1, 32).tolist())
    assert_formulas(made.learner.sample(), np.ones(1000), beta=0.4)
    add_counting(made.actor, 99_007, start=1000)
    made.actor.flush()
    assert contents(made.server.address).data["obs"].tolist() == list(range(7, 100_007))
    made.client.clear()
    assert (made.client.info().size, made.client.info().ready) == (0, False)


@pytest.mark.slow
def test_classic_per(recipe):
    made = recipe("Classic PER")
    add_counting(made.actor, 50)
    made.actor.flush()
    priorities, rng = np.ones(50), np.random.default_rng(0)
    for number in range(610):
        batch = made.learner.sample()
        assert_formulas(batch, priorities**0.6, min(0.4 + 0.001 * number, 1), "memory")
        wanted = 32 * priorities**0.6 / (priorities**0.6).sum()
        assert (np.abs(np.bincount(batch.obs, minlength=len(wanted)) - wanted) < 2).all()
        errors = rng.normal(0, 0.7 if number < 300 else 0.1, len(priorities))[batch.obs]
        made.learner.update(batch, errors)
        priorities[batch.obs] = np.minimum(np.abs(errors) + 1e-4, 1)
        if number % 100 == 99:
            made.learner.flush()
            add_counting(made.actor, 1, start=len(priorities))
            made.actor.flush()
            priorities = np.append(priorities, priorities.max())


def test_mushroom_per(recipe):
    made = recipe("PER as MushroomRL has it")
    add_counting(made.actor, 500, priority=lambda t: -t)
    made.actor.flush()
    assert made.client.info().max_priority == 499.01
    for number in range(20):
        masses = (np.arange(500) + 0.01) ** 0.6
        assert_formulas(made.learner.sample(), masses, 1 - 0.6 * 0.99**number)


def test_rank_based_per(recipe):
    made, ranks = recipe("Rank-based PER"), np.random.default_rng(0).permutation(200) + 1.0
    add_counting(made.actor, 200, priority=lambda t: 0.9 ** ranks[t])
    made.actor.flush()
    assert_formulas(made.learner.sample(), ranks**-0.7, beta=0.5)
    assert_distribution(np.bincount(draws(made.learner, 500)), ranks**-0.7 / (ranks**-0.7).sum())


@pytest.mark.slow
def test_ape_x(recipe):
    made, q = recipe("Ape-X"), np.random.default_rng(0).normal(size=(50_010, 2))
    add_counting(made.actor, 49_990, episode=10, q_values=q.__getitem__)
    made.actor.flush()
    assert not made.client.info().ready
    add_counting(made.actor, 10, start=49_990, episode=10, q_values=q.__getitem__)
    made.actor.flush()
    t = np.arange(50_000)
    k = np.minimum(10 - t % 10, 3)
    reward, discount = (1 - 0.99**k) / 0.01, np.where(t % 10 + k == 10, 0, 0.99**k)
    errors = reward + discount * q[t + k].max(axis=1) - q[t, t % 2]
    batch = made.learner.sample()
    assert_formulas(batch, (np.abs(errors) + 1e-6) ** 0.6, beta=0.4)
    assert (batch.q_values == q[batch.obs]).all()
    assert (batch.next_q_values == q[batch.next_obs] * ~batch.terminated[:, None]).all()

    def overfill():
        made.client.insert(
            {n: np.resize(a, (2_000_000, *a.shape[1:])) for n, a in batch.data.items()}
        )

    overfill()
    assert made.client.info().size == 2_050_000
    draws(made.learner, 100)
    assert made.client.info().size <= 2_000_000
    made.learner.close()
    made.client.insert(batch.data)
    assert 0 < made.client.trim() <= 512


def test_game_over_bias(recipe):
    made = recipe("Game-over bias")
    add_counting(made.actor, 100, episode=10)
    made.actor.flush()
    masses = np.where(np.arange(100) % 10 == 9, 5, 1)
    assert len(contents(made.server.address).keys) == 100
    assert_formulas(made.learner.sample(), masses, beta=0)
    assert_distribution(np.bincount(draws(made.learner, 500)), masses / 140)


def test_r2d2(recipe):
    made, errors = recipe("R2D2 as in the paper"), np.random.default_rng(0).normal(size=400)
    add_counting(made.actor, 400, episode=400, priority=errors.__getitem__, state=lambda t: t)
    made.actor.flush()
    parts = [np.abs(errors[s : s + 80]) for s in range(0, 400, 40)]
    masses = np.array([0.9 * part.max() + 0.1 * part.mean() + 1e-6 for part in parts]) ** 0.9
    batch = made.learner.sample()
    starts = batch.obs[:, 40]
    assert (batch.obs.shape, batch.mask.shape) == ((64, 121), (64, 120))
    assert (batch.state == np.maximum(starts - 40, 0)).all()
    batch.data["state"] = starts // 40
    assert_formulas(batch, masses, beta=0.6)
    made.learner.update(batch, ar.sequence_priority(np.full((64, 80), -2), batch.mask[:, 40:]))
    made.learner.flush()
    np.testing.assert_allclose(contents(made.server.address).priorities, 2 + 1e-6)


def test_on_policy_queue(recipe):
    made = recipe("On-policy queue (IMPALA)")
    acting = threading.Thread(target=add_counting, args=(made.actor, 20 * 400 + 1))
    acting.start()
    with ar.Client(made.server.address) as client:
        eventually(lambda: client.info().waiting == "actors")
        assert (client.info().size, acting.is_alive()) == (64, True)
    batches = list(itertools.islice(made.learner, 50))
    acting.join()
    assert np.concatenate([batch.obs[:, :-1] for batch in batches]).ravel().tolist() == list(
        range(8000)
    )
    assert all((batch.weight == 1).all() for batch in batches)


def test_bbf(recipe):
    made = recipe("BBF: a falling n")
    add_counting(made.actor, 2000)
    made.actor.flush()
    # Halfway, an exponential decay is at the geometric mean of its ends.
    halfway, start, end = (30**0.5, 1 - 0.00009**0.5), (10, 0.97), (3, 0.997)
    schedule = {0: start, 5000: halfway, 10_000: end, 39_999: end, 40_000: start, 45_000: halfway}
    for batches, wanted in schedule.items():
        assert (made.window.n(batches), made.window.gamma(batches)) == pytest.approx(wanted)
    for number, batch in enumerate(itertools.islice(made.learner, 500)):
        n = 10 if number < 427 else 9  # 10 * 0.3 ** (427 / 10_000) is the first under 9.5
        steps, gamma = np.minimum(n, 2000 - batch.obs), made.window.gamma(number)
        assert (batch.next_obs == batch.obs + steps).all()
        np.testing.assert_allclose(batch.discount, gamma**steps, rtol=1e-6)
        np.testing.assert_allclose(batch.reward, (1 - gamma**steps) / (1 - gamma), rtol=1e-6)


def test_td_mpc2(recipe):
    made = recipe("TD-MPC2")
    for start in range(0, 60, 6):
        obs = start + np.arange(6.0)
        later = np.where(obs == start, np.nan, obs)
        made.add(obs, later, -later, np.where(obs == start, np.nan, obs == start + 5))
    obs, action, reward, terminated = made.sample()
    assert (obs == obs[0] + np.arange(4)[:, None]).all()
    assert (action.shape, terminated.shape) == ((3, 256), (3, 256))
    assert (action == obs[1:]).all()
    assert (reward == -obs[1:]).all()
    assert (terminated == (obs[1:] % 6 == 5)).all()
    starts = draws(made.learner, 10)[:, 0].astype(int)
    assert_distribution(np.bincount(starts, minlength=60), (np.arange(60) % 6 < 3) / 30)


def test_dreamer(recipe):
    made, envs = recipe("Dreamer"), np.arange(2)
    latents, seen = np.zeros(1000), []  # by the step's id

    def play(steps):
        for t in steps:
            is_last = (t + envs) % 10 == 9
            flags = {"is_first": (t + envs) % 10 == 0, "is_last": is_last, "is_terminal": is_last}
            rest = {"action": envs, "reward": envs, "latent": np.zeros((2, 3))}
            made.add({"image": 500 * envs + t, **flags, **rest})

    def agent(data):
        ids = data["image"]
        assert sorted(data) == sorted(made.fields)
        assert (ids == ids[:, :1] + np.arange(65)).all()
        assert (data["is_first"] == ((ids + ids // 500) % 10 == 0) | (np.arange(65) == 0)).all()
        assert data["latent"].shape == (16, 1, 3)
        assert (data["latent"] == latents[ids[:, :1, None]]).all()
        seen.append(ids[:, 0].tolist())
        latents[ids[:, 1:]] = len(seen)
        return np.full((16, 64, 3), len(seen))

    play(range(70))
    made.train(agent)
    play(range(70, 200))
    for _ in range(5):
        made.train(agent)
    assert seen[1][:4] == [65, 565, 130, 630]  # the new windows, in order of arrival
    stored = contents(made.replay).data
    assert (stored["latent"] == latents[stored["image"], None]).all()
    assert (stored["is_first"] == ((stored["image"] + stored["image"] // 500) % 10 == 0)).all()


def test_r2d2_with_refreshed_states(recipe):
    made, states = recipe("R2D2 with refreshed states"), np.arange(300.0) + 1
    add_counting(made.actor, 300, episode=150, extras=lambda t: {"state": states[t]})
    made.actor.flush()
    priorities = np.ones(300)

    def unroll(batch, state):
        t = batch.obs[:, 40]
        assert (state == np.where(t % 150 >= 40, states[t - 40], 0)).all()
        steps, is_real = batch.obs[:, 40:-1], batch.mask[:, 40:]
        states[steps[is_real]] += 1000
        priorities[t] = t + 1e-6
        return np.where(is_real, states[steps * is_real], -1), np.repeat(t[:, None], 80, axis=1)

    for _ in range(3):
        made.train(unroll)
    stored = contents(made.replay)
    assert (stored.data["extras"]["state"] == states).all()
    np.testing.assert_allclose(stored.priorities, priorities, rtol=1e-6)


def test_muzero(recipe):
    made = recipe("MuZero")
    add_counting(made.actor, 400, episode=20, extras=lambda t: {"policy": [0.5, 0.5], "value": 0.0})
    made.actor.flush()
    made.reanalyse(lambda obs: (np.stack([obs, -obs], axis=1), obs / 2))
    batch = made.learner.sample()
    steps = batch.obs + np.arange(16)
    assert (batch.obs.shape, len(set(batch.key))) == ((256, 1), 256)
    assert (batch.mask == (steps // 20 == batch.obs // 20)).all()
    assert (batch.extras["value"] == steps * batch.mask / 2).all()
    assert (batch.extras["policy"][:, :, 1] == -(steps * batch.mask)[:, :6]).all()
    made.update(batch, steps[:, :6] + 2)
    priorities, unrolled = np.ones(400), steps[:, :6][batch.mask[:, :6]]
    priorities[unrolled] = unrolled + 2 + 1e-6
    batch = made.learner.sample()
    batch.data["obs"] = batch.obs[:, 0]
    assert_formulas(batch, priorities, beta=1)


def test_lap(recipe):
    made, errors = recipe("LAP"), np.linspace(-3, 5, 20)
    add_counting(made.actor, 20)
    made.actor.flush()
    batch = made.learner.sample()
    made.update(batch, errors[batch.obs])
    errors[np.bincount(batch.obs, minlength=20) == 0] = 1
    assert_formulas(made.learner.sample(), np.maximum(np.abs(errors), 1) ** 0.4, beta=0)


def test_action_chunks(recipe):
    made = recipe("Action chunks")
    for t in range(60):
        obs, next_obs = ({"wrist": np.full((4, 4), s), "top": np.full(2, -s)} for s in (t, t + 1))
        made.actor.add(obs, [t, t], t, next_obs, t % 15 == 14)
    made.actor.flush()
    batch = made.learner.sample()
    t = batch.action[:, 0, 0]
    assert (sorted(batch.data), (t % 15).max()) == (sorted(made.fields), 5)
    assert (batch.action[:, :, 1] == t[:, None] + np.arange(10)).all()
    assert (batch.obs["wrist"][:, :, 0, 0] == t[:, None] + [0, 10]).all()
    assert (batch.obs["top"][:, :, 0] == -t[:, None] - [0, 10]).all()
    wanted = sum(0.99**i * (t + i) for i in range(10)) + (t % 15 < 5) * 0.99**10 * 7
    np.testing.assert_allclose(made.target(batch, np.full(256, 7)), wanted)


def test_reward_relabelling(recipe):
    made = recipe("Reward relabelling")
    add_counting(made.actor, 50, episode=10)
    made.relabel(lambda obs, action: obs + action / 2)
    batch = made.learner.sample()
    steps = batch.obs[:, None] + np.arange(3)
    rewards = (steps + steps % 2 / 2) * (steps // 10 == steps[:, :1] // 10)
    np.testing.assert_allclose(batch.reward, rewards @ 0.99 ** np.arange(3), rtol=1e-6)


def test_prioritized_level_replay(recipe):
    made, scores = recipe("Prioritized level replay"), np.random.default_rng(0).random(10_001) + 1
    for seeds in np.arange(10_000).reshape(10, -1):
        made.try_new_levels(seeds, scores.__getitem__)
    best = np.argsort(-scores[:-1])[:4000]
    assert set(contents(made.replay).data["seed"]) == set(best)
    masses, batch = np.arange(1, 4001) ** (-1 / 0.3), made.client.sample(100)
    first = batch.probability[batch.seed == best[0]]
    np.testing.assert_allclose(first[0], masses[0] / masses.sum())
    played = []
    made.replay_levels(1, lambda seeds: played.extend(seeds) or [0.0])
    made.try_new_levels(np.array([10_000]), lambda _: [0.5])
    assert set(contents(made.replay).data["seed"]) == {*best, 10_000} - {*played}


@pytest.mark.slow
def test_a_reservoir(recipe):
    made = recipe("A reservoir")
    add_counting(made.actor, 50_000)
    made.actor.flush()
    kept = contents(made.replay).data["obs"]
    assert len(set(kept)) == len(kept) == 10_000
    assert_distribution(np.bincount(kept // 2500), np.full(20, 1 / 20))


def test_several_tasks_in_one_table(recipe):
    made, tasks = recipe("Several tasks in one table"), np.repeat([0, 1, 2], [90, 9, 1])
    add_counting(made.actor, 100, priority=lambda t: t + 1, extras=lambda t: {"task": tasks[t]})
    made.actor.flush()
    for task, batch in enumerate(made.batch_for_each([0, 1, 2])):
        own = np.flatnonzero(tasks == task)
        assert batch.extras["task"].tolist() == [task] * 64
        batch.data["obs"] = batch.obs - own[0]
        assert_formulas(batch, (own + 1 + 1e-6) ** 0.6, beta=0.4)


@pytest.mark.slow
def test_offline_epochs(recipe):
    made = recipe("Offline epochs")
    made.client.insert({"id": np.arange(1025)})
    ranks = [[batch.id for batch in made.batches(2, rank, 2)] for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1])
    half = len(ranks[0]) // 2
    first, second = (
        np.concatenate(ranks[0][part] + ranks[1][part]).tolist()
        for part in (slice(half), slice(half, None))
    )
    assert sorted(first) == sorted(second) == list(range(1025))
    assert (first != second, made.client.info().sampled) == (True, 0)


@pytest.mark.slow
def test_rlpd(recipe):
    made = recipe("RLPD: half-and-half batches")
    add_counting(made.actor, 1000, episode=50, priority=lambda t: t)
    made.actor.flush()
    offline = {name: array[:20] for name, array in contents(made.server.address).data.items()}
    np.savez("offline.npz", **{**offline, "obs": 1000 + np.arange(20)})
    done = run_command("import", made.server.address, "offline.npz", "--table", "offline")
    assert done.returncode == 0, done.stderr
    for batch in itertools.islice(made.learner, 10):
        assert np.bincount(batch.table).tolist() == [128, 128]
        assert (batch.table == (batch.obs >= 1000)).all()
        assert (batch.weight == 1).all()
    assert_distribution(
        np.bincount(draws(made.learner, 50)), np.repeat([0.5 / 1000, 0.5 / 20], [1000, 20])
    )


def test_dqfd(recipe):
    made = recipe("DQfD")
    add_counting(made.expert, 20, episode=20, priority=lambda _: 0)
    made.expert.flush()
    assert (made.learner.sample().table == 1).all()
    add_counting(made.actor, 40, start=20, episode=20, priority=lambda t: t / 10)
    made.actor.flush()
    errors, bonus = np.arange(60) / 10 * (np.arange(60) >= 20), np.repeat([1, 0.001], [20, 40])
    for batch in itertools.islice(made.learner, 10):
        t = batch.data["state"] = batch.obs[:, 0]
        assert (batch.table == (t < 20)).all()
        assert_formulas(batch, (errors + bonus) ** 0.4, beta=0.6)
        for n in 1, 10:
            left = 20 - t % 20
            wanted = (1 - 0.99 ** np.minimum(n, left)) / 0.01 + (n < left) * 0.99**n * (t + n)
            np.testing.assert_allclose(made.target(batch, n, lambda obs: obs), wanted, rtol=1e-6)
        errors[t] = t % 7
        made.learner.update(batch, errors[t])


def test_dqfd_trims_only_the_agents_steps(recipe):
    made = recipe("DQfD")
    for actor in made.expert, made.actor:
        add_counting(actor, 20, episode=20)
        actor.flush()
    with ar.Client(made.replay) as client, ar.Client(made.replay, table="demos") as demos:
        steps = {name: np.zeros(1_000_000, a.dtype) for name, a in client.sample(1).data.items()}
        client.insert(steps, episode=0)
        assert (client.trim(), demos.trim()) == (20, 0)
        assert (client.info().size, demos.info().size) == (1_000_000, 20)


@pytest.mark.slow
def test_a_fixed_ratio_in_one_loop(recipe):
    made = recipe("A fixed replay ratio")
    add_counting(made.actor, 1003)
    for start in range(1003, 5003, 8):
        add_counting(made.actor, 8, start=start)
        made.learner.sample()
    with ar.Client(made.server.address) as client:
        info = client.info()
    assert info.sampled >= 16_000
    assert abs(4 * (info.inserted - 1000) - info.sampled) <= 400


@pytest.mark.slow
def test_blind_cliffwalk_is_learnt_sooner_with_priorities():
    script = [sys.executable, ROOT / "examples/blind_cliffwalk.py", "--states", "7", "--seeds", "3"]
    last_line = subprocess.check_output(script, text=True, timeout=150).splitlines()[-1]
    n, transitions, uniform, proportional, rank = (
        int(x.replace(",", "")) for x in last_line.split()
    )
    assert transitions == 2 ** (n + 1) - 2
    assert max(proportional, rank) < uniform


@pytest.mark.slow
def test_bit_flipping_is_solved_only_with_hindsight():
    script = [
        sys.executable,
        ROOT / "examples/bit_flipping.py",
        "--updates",
        "2000",
        "--seeds",
        "1",
    ]
    rows = [line.split() for line in subprocess.check_output(script, text=True).splitlines()[1:]]
    last_rates = {float(row[0]): float(row[-1]) for row in rows}
    assert last_rates[0.8] > 0.9 > 0.05 > last_rates[0]


@pytest.mark.slow
def test_muzero_learns_more_with_reanalyse():
    script = [sys.executable, ROOT / "examples/muzero_reanalyse.py", "--seeds=1", "--rounds=24"]
    rows = subprocess.check_output(script, text=True, timeout=150).splitlines()[1:]
    known = {row[:18].strip(): sum(map(int, row.split()[-6:])) for row in rows}
    assert known["reanalyse"] > 1.25 * known["none"] > 0


def test_a_reward_for_each_agent(recipe):
    made = recipe("A reward for each agent")
    for t in range(3):
        made.actor.add(t, [0, 1, 0, 1], [1, 0, -1, t], t + 1, t == 2, priority=float(t == 0))
    batch = made.learner.sample()
    assert (batch.reward.shape, batch.discount.shape) == ((256, 4), (256,))
    total = 1 + 0.99 + 0.99**2
    np.testing.assert_allclose(
        batch.reward[batch.obs == 0][0], [total, 0, -total, 0.99 + 2 * 0.99**2], 1e-6
    )


@pytest.mark.slow
def test_language_model_rollouts(recipe):
    made = recipe("Asynchronous RL on a language model")

    def add(name, version, is_graded=True, size=3):
        tokens = [np.full(10 * row + 1, version) for row in range(size)]
        keys = made.add_group(name, tokens, [-own for own in tokens], version)
        if is_graded:
            made.grade(keys, np.arange(size) * 2.0)
        return keys

    for name in "éab":
        add(name, 8)
    late = add("late", 10, is_graded=False, size=2)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(made.next_batch, 10)
        eventually(lambda: made.client.info().waiting_for)
        for _ in range(4):
            add("straggler", 7)
        assert not waiting.done()
        made.grade(late, [0, 2])
        batch, advantages = waiting.result(20)
    order = np.argsort(batch.prompt[:, 0])
    assert batch.prompt[order, 0].tolist() == ["a", "b", "late", "é"]
    assert advantages[order].tolist() == [[-2, 0, 2], [-2, 0, 2], [-1, 1, 0], [-2, 0, 2]]
    assert (batch.tokens.lengths.reshape(4, 3) == batch.mask * [1, 11, 21]).all()
    assert (batch.logprobs.values == -batch.tokens.values).all()
    assert (batch.uses.tolist(), made.next_batch(10)[0].uses.tolist()) == ([1] * 4, [2] * 4)
    for name in "wxyz":
        add(name, 10)
    assert sorted(made.next_batch(10)[0].prompt[:, 0]) == [*"wxyz"]
    assert made.client.info().used_up == 11


def test_deleting_bad_items(recipe):
    made = recipe("Finding and deleting bad items")
    obs = np.arange(20.0).repeat(2).reshape(20, 2)
    obs[7, 1] = np.nan
    with ar.Actor(made.replay, n_step=1) as actor:
        for step in range(19):
            actor.add(obs[step], step, 0, obs[step + 1], False)
    assert made.delete_bad_items() == 2
    assert set(made.client.sample(170).action) == set(range(19)) - {6, 7}
