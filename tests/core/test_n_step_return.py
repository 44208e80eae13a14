"""The n-step return: cases worked out on paper, and the two times at which it is computed."""

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core.nstep import n_step_returns
from apex_replay_server import Local
from apex_replay_server.table import kernels
from support import native

pytestmark = pytest.mark.core
REWARDS = np.array([1, 10, 100, np.inf])
GAMMAS = np.array([0.5, 0.25, 0.75, 0])
# The first step, the length, whether it terminated; then the reward and the discount.
WINDOWS = {
    "one step": (1, 1, False, 10, 0.25),
    "whole": (0, 3, False, 1 + 0.5 * 10 + 0.125 * 100, 0.09375),
    "truncated": (1, 2, False, 10 + 0.25 * 100, 0.1875),
    "terminated": (1, 2, True, 10 + 0.25 * 100, 0),
    "with the infinite reward": (2, 2, False, np.inf, 0),
}


@pytest.mark.parametrize("scale", [np.array(1), np.array([[1, 2, 4], [-1, -2, -4]])])
def test_windows_worked_out_on_paper(scale):
    firsts, lengths, terminated, reward, discount = map(
        np.array, zip(*WINDOWS.values(), strict=True)
    )
    found = n_step_returns(np.multiply.outer(REWARDS, scale), GAMMAS, firsts, lengths, terminated)
    assert found[0].tolist() == np.multiply.outer(reward, scale).tolist()
    assert found[1].tolist() == discount.tolist()


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_the_c_form_gives_the_same_float64_bits(shape):
    rng = np.random.default_rng(0)
    rewards = rng.normal(0, 1e6, (50 * 7, *shape))
    gammas = rng.random(50 * 7)
    lengths = rng.integers(1, 8, 50)
    terminated = rng.random(50) < 0.3
    found = np.empty((50, *shape)), np.empty(50)
    native(kernels).sum_steps(rewards, gammas, lengths, terminated, *found)
    wanted = n_step_returns(rewards, gammas, 7 * np.arange(50), lengths, terminated)
    assert [each.tobytes() for each in found] == [each.tobytes() for each in wanted]


@pytest.mark.parametrize("reward_shape", [(), (3,), (2, 2)])
@pytest.mark.parametrize("n", [1, 3, 20])
def test_an_actor_and_a_shard_give_the_same_bits(n, reward_shape):
    """The steps are in float32, as a StepActor stores them."""
    rng = np.random.default_rng(n)
    count = 300
    rewards = rng.lognormal(0, 4, (count, *reward_shape)) - 1
    discounts = np.where(rng.random(count) < 0.5, 1, rng.random(count))
    terminated, truncated = rng.random((2, count)) < 0.04
    truncated[-1] = True
    steps = zip(np.float32(rewards), np.float32(discounts), terminated, truncated, strict=True)
    with Local(sampler="uniform") as of_items, Local(sampler="uniform") as of_steps:
        with (
            ar.Actor(of_items, n_step=n, gamma=0.97, reward_shape=reward_shape) as one,
            ar.StepActor(of_steps, reward_shape=reward_shape) as other,
        ):
            episode = 0
            for time, (reward, discount, *ends) in enumerate(steps):
                for actor in one, other:
                    obs = time + 1000 * episode
                    actor.add(obs, time, reward, obs + 1, *ends, discount=discount)
                episode += any(ends)
        with ar.Client(of_items) as items, ar.Client(of_steps) as windows:
            sealed = items.sample(count, replace=False)
            cut = windows.sample(count, replace=False, window=ar.NStep(n, 0.97))
    for name in ("action", "reward", "discount"):
        in_order = [batch[name][batch.action.argsort()].tobytes() for batch in (sealed, cut)]
        assert in_order[0] == in_order[1], name
