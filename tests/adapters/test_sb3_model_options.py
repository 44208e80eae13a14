"""A buffer's `n_steps` and `gamma` are its model's, however the model came to have them."""

import subprocess
import sys

import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv

import apex_replay as ar
from apex_replay_adapters.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer
from sb3_tasks import BOX, TORQUE, discounts_of, model_of, noise

pytestmark = pytest.mark.slow


class Subclass(ReplayBuffer):
    def __init__(self, *args, **keywords):
        super().__init__(*args, **keywords)


def built(keywords=None, kind=ReplayBuffer, algorithm=sb3.DQN, **options):
    env = noise(actions=None if issubclass(algorithm, sb3.DQN) else TORQUE)
    own = {"replay_buffer_class": kind, "replay_buffer_kwargs": keywords}
    return model_of(env, algorithm, **own, **options)


def discounts_after_learning(model):
    return discounts_of(model.learn(40).replay_buffer)


@pytest.mark.parametrize(
    "options",
    [
        {"n_steps": 3, "gamma": 0.9},
        {"n_steps": 3, "gamma": 0.9, "kind": Subclass},
        {"n_steps": 3, "gamma": 0.9, "algorithm": sb3.SAC},
        {"n_steps": 3, "gamma": 0.9, "algorithm": sb3.DDPG},
        {"gamma": 0.9, "keywords": {"n_steps": 3}},
        {"gamma": 0.9, "keywords": {"n_steps": 3}, "algorithm": PrioritizedDQN},
        {"n_steps": 3, "keywords": {"gamma": 0.9}},
        {"keywords": {"n_steps": 3, "gamma": 0.9}},
        {"n_steps": 3, "gamma": 0.9, "keywords": {"n_steps": 3, "gamma": 0.9}},
    ],
    ids=str,
)
def test_either_way_of_giving_them(options):
    model = built(**options)
    assert discounts_after_learning(model) == [0.729, 0.81, 0.9]
    assert (model.n_steps, model.gamma) == (3, 0.9)


def test_a_gamma_among_the_keywords_counts_for_one_step_too():
    model = built({"gamma": 0.5})
    assert (model.gamma, discounts_after_learning(model)) == (0.5, None)


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({"gamma": 0.9}, {"n_steps": 3, "gamma": 0.99}, "gamma=0.99, but the model has gamma=0.9"),
        ({"gamma": 0.99}, {"gamma": 0.9}, "gamma=0.9, but the model has gamma=0.99"),
        ({"n_steps": 3}, {"n_steps": 1}, "n_steps=1, but the model has n_steps=3"),
    ],
)
def test_a_contradiction_is_refused(options, keywords, message):
    with pytest.raises(ar.InvalidInput, match=message):
        built(keywords, **options)


def test_with_no_model_n_steps_needs_gamma():
    with pytest.raises(ar.InvalidInput, match=r"n_steps is 3, but no model .* needs gamma"):
        ReplayBuffer(100, BOX, spaces.Discrete(3), n_steps=3)


@pytest.mark.parametrize("include", [[], ["replay_buffer"]])
@pytest.mark.parametrize("saved", [{"n_steps": 3}, {"keywords": {"n_steps": 3, "gamma": 0.99}}])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"gamma": 0.9}, [0.729, 0.81, 0.9]),
        ({"custom_objects": {"gamma": 0.5, "n_steps": 2}}, [0.25, 0.5]),
        ({"replay_buffer_kwargs": {"gamma": 0.9}}, [0.729, 0.81, 0.9]),
        ({"n_steps": 1}, None),
    ],
)
def test_what_a_load_is_given_counts_from_then_on(saved, include, given, expected):
    built(**saved).save("model", include=include)
    loaded = sb3.DQN.load("model", noise(), **given)
    assert discounts_after_learning(loaded) == expected
    loaded.save("again")
    assert discounts_after_learning(sb3.DQN.load("again", noise())) == expected


def test_a_loaded_buffer_has_its_own_only_if_the_model_chose_none():
    built(n_steps=2, gamma=0.5).learn(40).save_replay_buffer("buffer")
    for model, expected in [
        (built(), [0.25, 0.5]),
        (built(gamma=0.9), [0.81, 0.9]),
        (built(n_steps=3, gamma=0.9), [0.729, 0.81, 0.9]),
        (built(kind=None, n_steps=3, gamma=0.9), [0.729, 0.81, 0.9]),
        (built({"n_steps": 1}), None),
    ]:
        model.load_replay_buffer("buffer")
        assert discounts_of(model.replay_buffer) == expected


def test_hindsight_refuses_the_models_n_steps():
    env = BitFlippingEnv(3)
    with pytest.raises(ar.InvalidInput, match="n_steps is 3, but hindsight"):
        model_of(env, replay_buffer_class=HerReplayBuffer, n_steps=3)


def test_sb3_warns_that_n_steps_is_ignored_only_where_it_is():
    script = """
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from apex_replay_adapters import sb3
DQN("MlpPolicy", "CartPole-v1", n_steps=3, replay_buffer_class=sb3.ReplayBuffer)
DQN("MlpPolicy", "CartPole-v1", n_steps=4, replay_buffer_class=buffers.ReplayBuffer)
"""
    log = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert ("`n_steps=3` is ignored" in log, "`n_steps=4` is ignored" in log) == (False, True), log
