"""Runs the code of docs/recipes.md, and checks its numbers against the formulas."""

import contextlib
import itertools
import re
import subprocess
import sys
import threading
import types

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
    made, errors = recipe("R2D2"), np.random.default_rng(0).normal(size=400)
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
    made = recipe("TD-MPC2: short whole windows")
    add_counting(made.actor, 50, episode=5)
    made.actor.flush()
    batch, obs = made.learner.sample(), draws(made.learner, 10)
    assert (batch.action.shape, batch.mask.all()) == ((256, 3), True)
    assert (obs == obs[:, :1] + np.arange(4)).all()
    assert_distribution(np.bincount(obs[:, 0], minlength=50), (np.arange(50) % 5 < 3) / 30)


def test_dreamer(recipe):
    made, envs = recipe("Dreamer: endless streams"), np.arange(2)
    for t in range(80):
        is_first, is_last = (t + envs) % 10 == 0, (t + envs) % 10 == 9
        flags = {"is_first": is_first, "is_last": is_last, "is_terminal": is_last}
        made.add({"obs": 80 * envs + t, **flags})
    batch, obs = made.learner.sample(), draws(made.learner, 30)
    assert batch.is_first.shape == (16, 64)
    assert (batch.is_first == ((batch.obs + batch.obs // 80) % 10 == 0)).all()
    assert (obs == obs[:, :1] + np.arange(64)).all()
    assert_distribution(np.bincount(obs[:, 0], minlength=160), (np.arange(160) % 80 <= 16) / 34)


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
    for version in range(6):
        tokens = [np.full(10 * row + 1, version + 1) for row in range(8)]
        made.add_rollouts(f"é{version}", tokens, [-own for own in tokens], np.arange(8.0), version)
    prompts, tokens, logprobs, mask, advantage = made.next_batch(version=6)
    assert sorted(prompts) == ["é4"] * 8 + ["é5"] * 8
    assert (tokens == mask * [[int(prompt[1]) + 1] for prompt in prompts]).all()
    assert (logprobs == -tokens).all()
    assert (mask.sum(axis=1) == 10 * (advantage + 3.5) + 1).all()


def test_deleting_bad_items(recipe):
    made = recipe("Finding and deleting bad items")
    obs = np.arange(20.0).repeat(2).reshape(20, 2)
    obs[7, 1] = np.nan
    with ar.Actor(made.replay, n_step=1) as actor:
        for step in range(19):
            actor.add(obs[step], step, 0, obs[step + 1], False)
    assert made.delete_bad_items() == 2
    assert set(made.client.sample(170).action) == set(range(19)) - {6, 7}
