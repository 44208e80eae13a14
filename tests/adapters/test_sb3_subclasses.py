"""Subclasses and hand-written loops, which use more of SB3's buffer than its algorithms do."""

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.envs import BitFlippingEnv

import apex_replay as ar
from apex_replay_adapters.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer
from sb3_tasks import BOX, assert_same_rows, distinct_rows, model_of, noise

pytestmark = pytest.mark.slow


def augmenting(kind):
    class Augmenting(kind):
        rows = 0

        def _get_samples(self, batch_inds, env=None):
            self.rows += len(batch_inds)
            samples = super()._get_samples(batch_inds, env)
            samples.observations.add_(100)
            return samples

    return Augmenting


def test_a_subclass_augments_samples_as_it_does_theirs():
    ours, theirs = (
        model_of(noise(), replay_buffer_class=augmenting(kind)).learn(40).replay_buffer
        for kind in (ReplayBuffer, buffers.ReplayBuffer)
    )
    assert_same_rows(distinct_rows(ours), distinct_rows(theirs))


def test_prioritized_dqn_trains_on_the_subclasss_samples():
    own = {"replay_buffer_class": augmenting(ReplayBuffer), "learning_starts": 0}
    assert model_of(noise(), PrioritizedDQN, **own).learn(8).replay_buffer.rows == 2 * 32


def test_two_views_of_a_batch_do_not_share_memory():
    class TwoViews(ReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            first = super()._get_samples(batch_inds, env).observations.add_(1)
            return first, super()._get_samples(batch_inds, env).observations

    first, second = model_of(noise(), replay_buffer_class=TwoViews).learn(8).replay_buffer.sample(4)
    assert first.equal(second + 1)


def test_positions_in_arrays_are_refused():
    class WithCosts(ReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            return np.zeros((self.buffer_size, 1))[batch_inds, 0]

    class OwnGoals(HerReplayBuffer):
        def _sample_goals(self, batch_indices, env_indices):
            return 0

    buffer = model_of(noise(), replay_buffer_class=WithCosts).learn(8).replay_buffer
    with pytest.raises(ar.InvalidInput, match="batch_inds was used as numbers"):
        buffer.sample(4)
    with pytest.raises(ar.InvalidInput, match="_get_samples was given indices"):
        ReplayBuffer._get_samples(buffer, np.arange(4))
    with pytest.raises(AttributeError, match="no attribute 'rewards'"):
        _ = buffer.rewards
    with pytest.raises(ar.InvalidInput, match="OwnGoals overrides _sample_goals"):
        model_of(BitFlippingEnv(3), sb3.DQN, replay_buffer_class=OwnGoals)


def test_mistakes_in_a_loop_are_named_and_change_nothing():
    buffer, obs = ReplayBuffer(10, BOX, spaces.Discrete(2), n_envs=2), np.zeros((2, 3))
    with pytest.raises(ar.InvalidInput, match=r"infos is \{\}.*handle_timeout_termination=False"):
        buffer.add(obs, obs, [0, 0], [0, 0], [0, 0], {})
    with pytest.raises(ar.InvalidInput, match=r"next_obs has the shape \(2, 2\)"):
        buffer.add(obs, obs[:, :2], [0, 0], [0, 0], [0, 0], [{}, {}])
    with pytest.raises(ar.InvalidInput, match="the buffer is empty"):
        buffer.sample(4)
    assert buffer.size() == 0
