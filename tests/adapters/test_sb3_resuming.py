"""A run that is saved and loaded trains as one that never stopped, as it does on SB3's buffers."""

import copy
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

import apex_replay as ar
from apex_replay_adapters.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer
from apex_replay_server import Local
from sb3_tasks import BOX, assert_same_rows, distinct_rows, model_of, noise, weights_of

# ruff: noqa: NPY002 - SB3 draws from NumPy's global generator
pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("RESUME_SEEDS", "1")))
OURS = {"replay_buffer_class": ReplayBuffer}
HINDSIGHT = {"replay_buffer_class": HerReplayBuffer, "learning_starts": 20}
PRIORITIZED = {"algorithm": PrioritizedDQN, "beta": lambda remaining: 1 - remaining / 2}


def bits(envs):
    return DummyVecEnv([lambda: BitFlippingEnv(5, max_steps=5)] * envs)


# The first two have SB3's own buffers, which shows that the test restores all else.
CASES = {
    "their n-step": (lambda: noise(envs=2), {"n_steps": 3}),
    "their hindsight": (lambda: bits(2), HINDSIGHT | {"replay_buffer_class": sb3.HerReplayBuffer}),
    "one step": (lambda: noise("dict"), OURS),
    "n-step": (noise, OURS | {"n_steps": 3}),
    "environments": (lambda: noise("discrete", envs=3), OURS | {"train_freq": 5}),
    "n-step, environments": (lambda: noise("image", envs=2), OURS | {"n_steps": 4}),
    "hindsight": (lambda: bits(2), HINDSIGHT),
    "prioritized": (noise, PRIORITIZED | {"train_freq": 2}),
    "prioritized, n-step": (lambda: noise(envs=2), PRIORITIZED | {"n_steps": 2, "alpha": 1}),
    "prioritized, seldom": (noise, PRIORITIZED | {"learning_starts": 170, "buffer_size": 150}),
}


def resumed(model):
    """From the files, and from what a user must restore on SB3's own buffer too."""
    generators = np.random.get_state(), torch.get_rng_state()
    loaded = type(model).load("model", model.env, device="cpu", force_reset=False)
    loaded.action_space = copy.deepcopy(model.action_space)
    np.random.set_state(generators[0])
    torch.set_rng_state(generators[1])
    loaded.load_replay_buffer("buffer", truncate_last_traj=False)
    return loaded


def trained(case, legs, between):
    new_env, options = CASES[case]
    model = model_of(new_env(), **{"buffer_size": 60, "learning_starts": 10} | options)
    for steps in legs:
        model.learn(steps, reset_num_timesteps=False)
        if between != "nothing":
            model.save_replay_buffer("buffer")
        if between == "resume":
            model.save("model")
            model = resumed(model)
    return weights_of(model.learn(40, reset_num_timesteps=False))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_trains_as_one_that_never_stopped(case, seed):
    generator = random.Random(f"{case} {seed}")
    legs = [generator.randrange(1, most) for most in (12, 100, 100)]
    legs[-1] += CASES[case][1].get("learning_starts", 0)
    expected = trained(case, legs, "nothing")
    assert torch.equal(trained(case, legs, "save"), expected)
    assert torch.equal(trained(case, legs, "resume"), expected)


def filled(steps=50, **keywords):
    return model_of(noise(), replay_buffer_class=ReplayBuffer, **keywords).learn(steps)


def test_neither_saving_nor_loading_takes_a_global_random_number():
    unused, used = model_of(noise(), **OURS), filled()
    np.random.seed(1)
    for model in (unused, used):
        copy.deepcopy(model.replay_buffer)
        model.save_replay_buffer("buffer")
        model.load_replay_buffer("buffer")
    used.replay_buffer.sample(4)
    assert np.random.random() == np.random.RandomState(1).random()


def test_copies_of_one_state_draw_differently_and_follow_the_global_generator():
    """The RL Zoo's ParallelTrainCallback trains on a new copy in each round."""
    buffer, drawn = filled().replay_buffer, []
    for seed in (1, 2, 1):
        np.random.seed(seed)
        drawn.append(copy.deepcopy(buffer).sample(20).rewards.tolist())
    assert drawn[0] == drawn[2] != drawn[1]


def test_a_checkpoint_has_the_steps_that_no_draw_has_seen_whatever_the_tables_name():
    model = filled(n_steps=3, replay_buffer_kwargs={"table": "first"})
    model.save_replay_buffer("buffer")
    shared = Local(tables={"second": {"capacity": 2000}})
    for address in (None, shared):
        keywords = {"address": address, "table": "second"}
        other = model_of(noise(), n_steps=3, replay_buffer_kwargs=keywords, **OURS)
        other.load_replay_buffer("buffer")
        assert other.replay_buffer.client.info().size == 50 + 2  # `learn` takes 4 steps at a time
        assert_same_rows(distinct_rows(other.replay_buffer), distinct_rows(model.replay_buffer))


def test_a_refused_move_changes_nothing_that_is_drawn():
    ar.Client(taken := Local(capacity=2000)).insert({"x": [1]})
    moved, left = filled().replay_buffer, filled().replay_buffer
    with pytest.raises(ar.InvalidInput, match="has 1 steps of its own"):
        moved.move_to(taken)
    assert torch.equal(moved.sample(20).rewards, left.sample(20).rewards)


@pytest.mark.parametrize("fault", ["bit", "../outside", "/outside", ".."])
def test_a_damaged_checkpoint_is_refused_at_the_load_and_writes_nowhere_else(fault, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(Path("temporary").resolve()))
    model = filled()
    state = model.replay_buffer.__getstate__()
    files = state["_snapshot"]["files"]
    if fault == "bit":
        name = max(files, key=lambda name: len(files[name]))
        files[name] = files[name].copy()
        files[name][len(files[name]) // 2] ^= 1
    else:
        files[str(Path.cwd()) + fault if fault[0] == "/" else fault] = np.ones(1, np.uint8)
    with monkeypatch.context() as patch:
        patch.setattr(ReplayBuffer, "__getstate__", lambda _: state)
        Path("buffer.pkl").write_bytes(pickle.dumps(ReplayBuffer(9, BOX, spaces.Discrete(3))))
    with pytest.raises(ar.InvalidInput, match=r"cannot be loaded|has a file named"):
        model.load_replay_buffer("buffer")
    assert [*Path("temporary").iterdir(), *Path().glob("outside")] == []
    assert model.replay_buffer.client.info().size == 52
