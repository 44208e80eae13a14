"""The same generated calls go to SB3's buffer and to ours, and must leave the same samples.

The two have different random generators, so each comparison is of the set of rows that can be
drawn. Other tests compare how often each row is. The calls stay clear of the differences that the
manual lists, each at a comment that starts with "Differs".
"""

import copy
import functools
import itertools
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer as TheirHerBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from apex_replay_adapters.sb3 import HerReplayBuffer, ReplayBuffer
from sb3_tasks import BOX, OBSERVATIONS, TORQUE, Noise, fields_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The last trajectory")]

ACTIONS = [spaces.Discrete(3), TORQUE, spaces.MultiDiscrete([2, 3]), spaces.Box(-9, 9, (2, 2))]
SPACES = [*(OBSERVATIONS | {"image": spaces.Box(0, 255, (3, 4, 4), np.uint8)}).values()]
GOALS = spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), BOX))


class Goals(Noise):
    def compute_reward(self, achieved, desired, infos):
        return (achieved - 2 * desired)[:, 0] + [info.get("bonus", 0) for info in infos]


def pick(random, choices):
    return choices[random.integers(len(choices))]


def rows_of(random, space, envs):
    if isinstance(space, spaces.Dict):
        return {key: rows_of(random, part, envs) for key, part in space.items()}
    space.seed(int(random.integers(2**31)))
    return np.array([space.sample() for _ in range(envs)])


def where(mask, first, second):
    if isinstance(first, dict):
        return {key: where(mask, first[key], second[key]) for key in first}
    return np.where(mask.reshape(-1, *[1] * (first.ndim - 1)), first, second)


def calls_of_add(random, buffer, jumps):
    """`jumps` is the chance that an observation does not follow the last one, with no flag."""
    envs, space = buffer.n_envs, buffer.observation_space
    obs = rows_of(random, space, envs)
    for step in itertools.count(1):
        next_obs, done = rows_of(random, space, envs), random.random(envs) < 0.3
        done |= step % 8 == 0  # SB3's hindsight needs episodes that fit its buffer
        infos = [{"bonus": int(random.integers(9))} for _ in done]
        for info, is_done in zip(infos, done, strict=True):
            if random.random() < (0.5 if is_done else 0.05):
                info["TimeLimit.truncated"] = True
        if not (buffer.handle_timeout_termination or getattr(buffer, "copy_info_dict", False)):
            infos = pick(random, [infos, {}, {"lives": np.ones(envs)}, None])
        reward = pick(random, [random.normal(0, 5, envs), random.normal(0, 5, envs).tolist(), 0.5])
        flags = done.astype(pick(random, [bool, np.float32]))
        yield obs, next_obs, rows_of(random, buffer.action_space, envs), reward, flags, infos
        obs = where(
            (flags > 0) | (random.random(envs) < jumps), rows_of(random, space, envs), next_obs
        )


def drawable(buffer, normalizer, draws):
    fields = fields_of(buffer.sample(draws, normalizer))
    forms = {name: (column.shape, column.dtype) for name, column in fields.items()}
    columns = [fields[name].reshape(draws, -1).double().numpy() for name in sorted(fields)]
    rows = {row.tobytes(): row for row in np.hstack(columns)}
    return forms, np.array(sorted(row.tolist() for row in rows.values()))


def assert_same_buffers(ours, theirs, normalizer, draws):
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    if not (theirs.ep_length.any() if isinstance(theirs, TheirHerBuffer) else theirs.size()):
        with pytest.raises(ValueError, match="nothing to draw"):
            ours.sample(4)
        return
    (our_forms, our_rows), (forms, rows) = (drawable(b, normalizer, draws) for b in (ours, theirs))
    assert our_forms == forms
    np.testing.assert_allclose(our_rows, rows, rtol=1e-6)


def normalizer_for(random, env):
    space = env.observation_space
    keys = [k for k, v in space.items() if v is BOX] if isinstance(space, spaces.Dict) else None
    has_numbers = bool(keys) or space is BOX
    normalizer = VecNormalize(env, norm_obs=has_numbers, norm_obs_keys=keys, clip_reward=1.5)
    normalizer.ret_rms.var = np.array(9.0)
    return pick(random, [None, normalizer])


def drive(random, pair, env, jumps, draws):
    np.random.seed(int(random.integers(2**31)))  # noqa: NPY002 - both buffers draw by it
    normalizer, adds = normalizer_for(random, env), calls_of_add(random, pair[1], jumps)
    for _ in range(6):
        event = pick(random, ["none", "end", "pickle", "deepcopy"])
        for _ in range(random.integers(1, 9)):
            arguments = next(adds)
            for buffer in pair:
                buffer.add(*copy.deepcopy(arguments))
            if pair[0].n_envs > 1:  # Differs: steps that are stored together leave by environment.
                pair[0].client.info()
        if event in ("pickle", "deepcopy"):
            pair = copy.deepcopy(pair) if event == "deepcopy" else pickle.loads(pickle.dumps(pair))
        for buffer in pair:
            if isinstance(buffer, TheirHerBuffer):
                if buffer.env is None:
                    buffer.set_env(env)
                if event == "end":
                    buffer.truncate_last_trajectory()
            elif event == "end":
                buffer.reset()
        assert_same_buffers(*pair, normalizer, draws)


@pytest.mark.parametrize("seed", range(32))
def test_replay_buffer(seed):
    random = np.random.default_rng(seed)
    space, actions = pick(random, SPACES), pick(random, ACTIONS)
    envs, keywords, their_kind = pick(random, [1, 1, 3]), {}, buffers.ReplayBuffer
    if isinstance(space, spaces.Dict):
        their_kind = buffers.DictReplayBuffer
    elif random.random() < 0.5:
        their_kind = buffers.NStepReplayBuffer
        keywords = {"n_steps": pick(random, [2, 4]), "gamma": pick(random, [0.5, 0.9])}
    keywords["handle_timeout_termination"] = random.random() < 0.6
    arguments = (pick(random, [5, 12, 50]) * envs, space, actions, "cpu", envs)
    pair = [kind(*arguments, **keywords) for kind in (ReplayBuffer, their_kind)]
    # Differs: an n-step return stops at a reset that no flag marks.
    jumps = 0 if "n_steps" in keywords else pick(random, [0, 0.2, 1])
    drive(random, pair, DummyVecEnv([functools.partial(Noise, space, actions)]), jumps, 2000)


@pytest.mark.parametrize("seed", range(10))
def test_hindsight_buffer(seed):
    random = np.random.default_rng(seed)
    actions, envs = pick(random, ACTIONS), pick(random, [1, 2])
    env = DummyVecEnv([functools.partial(Goals, GOALS, actions)])
    keywords = {
        "handle_timeout_termination": random.random() < 0.6,
        "n_sampled_goal": pick(random, [0.5, 1, 4]),
        "goal_selection_strategy": pick(random, ["future", "final", "episode"]),
        "copy_info_dict": random.random() < 0.5,
    }
    arguments = (pick(random, [16, 20]) * envs, GOALS, actions, env, "cpu", envs)
    pair = [kind(*arguments, **keywords) for kind in (HerReplayBuffer, TheirHerBuffer)]
    drive(random, pair, env, pick(random, [0, 0.2]), 8000)
