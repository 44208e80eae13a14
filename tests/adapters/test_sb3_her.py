"""Hindsight goals have the distribution of Stable-Baselines3's own."""

import collections

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import apex_replay as ar
from apex_replay_adapters.sb3 import HerReplayBuffer
from apex_replay_server import Local
from sb3_tasks import fields_of, model_of

pytestmark = pytest.mark.slow


class Walk(gym.Env):
    """Each step reaches a new place. The reward tells the place, the goal and the info apart."""

    action_space = spaces.Discrete(2)

    def __init__(self, start=0, goal=None):
        self._place, self._goal = start, goal or spaces.Box(0, 999, (1,), np.float32)
        names = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict(dict.fromkeys(names, self._goal))

    def reset(self, *, seed=None, options=None):
        self._place += 1
        return self._observe(), {}

    def step(self, action):
        self._place += 1
        info = {"bonus": np.array([self._place / 4], np.float32), "name": ("walk", np.int8(1))}
        return self._observe(), -1.0, self._place % 11 == 5, self._place % 11 == 0, info

    def compute_reward(self, achieved, desired, infos):
        assert all(info == {} or info["name"] == ("walk", 1) for info in infos)
        return (achieved - 8 * desired)[:, 0] + [info.get("bonus", [0])[0] for info in infos]

    def _observe(self):
        place, goal = (np.full(self._goal.shape, x, self._goal.dtype) for x in (self._place, 999))
        return {"observation": place, "achieved_goal": place, "desired_goal": goal}


def trained(kind, steps=24, normalizes=False, goal=None, **keywords):
    env = DummyVecEnv([lambda: Walk(0, goal), lambda: Walk(110, goal)])
    env = VecNormalize(env) if normalizes else env
    own = {"replay_buffer_class": kind, "replay_buffer_kwargs": keywords, "train_freq": 1}
    return model_of(env, **own).learn(steps)


def counts_of(model):
    fields = fields_of(model.replay_buffer.sample(20_000, model.get_vec_normalize_env()))
    rows = np.hstack([fields[name].numpy().astype(float) for name in sorted(fields)])
    forms = {name: (column.shape, column.dtype) for name, column in fields.items()}
    return collections.Counter(map(tuple, rows.round(4))), forms


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"goal_selection_strategy": "FINAL", "n_sampled_goal": 1, "normalizes": True},
        {"goal_selection_strategy": sb3.her.GoalSelectionStrategy.EPISODE, "copy_info_dict": True},
        {"goal": spaces.Discrete(1000), "handle_timeout_termination": False},
    ],
    ids=str,
)
def test_samples_have_the_distribution_of_theirs(keywords):
    (ours, our_forms), (theirs, their_forms) = (
        counts_of(trained(kind, **keywords)) for kind in (HerReplayBuffer, sb3.HerReplayBuffer)
    )
    assert our_forms == their_forms
    assert ours.keys() == theirs.keys()
    assert len(theirs) > 30
    assert stats.chi2_contingency([[ours[row], theirs[row]] for row in theirs]).pvalue > 1e-4


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("truncates", [True, False])
def test_a_load_ends_the_running_episodes_as_theirs_does(truncates):
    found = []
    for kind in (HerReplayBuffer, sb3.HerReplayBuffer):
        model = trained(kind, copy_info_dict=True)
        model.save_replay_buffer("buffer")
        model.save("model")
        model = sb3.DQN.load("model", model.env)
        model.load_replay_buffer("buffer", truncate_last_traj=truncates)
        found.append(counts_of(model)[0].keys())
    assert found[0] == found[1]


def test_it_trains_through_a_service(serve):
    own = {"replay_buffer_kwargs": {"address": serve(shards=2, capacity=2000).address}}
    env = BitFlippingEnv(4, continuous=True, max_steps=4)
    model = model_of(env, sb3.SAC, replay_buffer_class=HerReplayBuffer, learning_starts=20, **own)
    info = model.learn(60).replay_buffer.client.info()
    assert info.size > 55
    assert info.sampled >= 40 * 256


def test_mistakes_are_named():
    with pytest.raises(ar.InvalidInput, match="no episode has ended yet"):
        trained(HerReplayBuffer, steps=4).replay_buffer.sample(4)
    with pytest.raises(ar.InvalidInput, match="strategy is 'past'"):
        trained(HerReplayBuffer, goal_selection_strategy="past")
    with pytest.raises(ar.InvalidInput, match="n_steps is 3, but hindsight"):
        trained(HerReplayBuffer, n_steps=3)
    buffer = trained(HerReplayBuffer, copy_info_dict=True).replay_buffer
    obs = buffer.env.reset()
    with pytest.raises(ar.InvalidInput, match=r"info\['seen'\] holds a set"):
        buffer.add(obs, obs, [0, 0], [0, 0], [False, False], [{}, {"seen": {1}}])


@pytest.mark.parametrize("size", [1, 7, 32])
def test_the_same_rows_of_a_batch_get_new_goals(size):
    ours, theirs = (
        trained(kind).replay_buffer.sample(size + 1).observations["desired_goal"] != 999
        for kind in (HerReplayBuffer, sb3.HerReplayBuffer)
    )
    assert ours.tolist() == theirs.tolist()


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_a_shared_tables_checkpoint_has_the_running_episodes_and_never_doubles_them():
    model = trained(HerReplayBuffer, address=Local(capacity=2000))
    finished = model.replay_buffer.client.info().size
    model.save_replay_buffer("buffer")
    private = trained(HerReplayBuffer)
    private.load_replay_buffer("buffer")
    model.load_replay_buffer("buffer")
    assert private.replay_buffer.client.info().size == 24 > finished
    assert model.replay_buffer.client.info().size == finished
