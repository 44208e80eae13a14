"""Real Atari games come out byte for byte."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv

import apex_replay as ar
from reference import Step, assert_stored, expected, sequences, transitions
from support import assert_same, rows, sealing_every
from taping import MODES, Tape, play

pytestmark = pytest.mark.both

gym.register_envs(ale_py)
SHORT = {"max_num_frames_per_episode": 200}


def play_ale(env, actor, steps, mode):
    """Returns each environment's steps, read from the rows as ale-py documents them."""
    rng, tapes = np.random.default_rng(0), [[] for _ in range(env.num_envs)]
    first, info = env.reset(seed=0)
    obs = np.zeros((env.num_envs, *first.shape[1:]), np.uint8)
    action, is_playing = np.zeros(env.num_envs, np.int64), np.zeros(env.num_envs, bool)
    obs[info["env_id"]], is_playing[info["env_id"]] = first, True
    for _ in range(steps):
        action[info["env_id"]] = rng.integers(4, size=len(first))
        next_obs, reward, terminated, truncated, info = env.step(action[info["env_id"]])
        ids, ended = info["env_id"], terminated | truncated
        step = (obs[ids], action[ids], reward, next_obs, terminated, truncated)
        actor.add(*step, extras={"env": ids}, info=info)
        for row in np.flatnonzero(is_playing[ids]):
            tapes[ids[row]].append(Step(*rows(step, row), extras={"env": ids[row]}))
            if mode == "same_step" and ended[row]:
                tapes[ids[row]][-1].next_obs = info["final_obs"][row].copy()
        obs[ids], is_playing[ids] = next_obs, ~ended | (mode == "same_step")
    assert sum(step.terminated or step.truncated for steps in tapes for step in steps) >= 3
    return tapes


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
@pytest.mark.parametrize(
    ("game", "options"),
    [
        pytest.param("ms_pacman", SHORT, marks=pytest.mark.core, id="ms_pacman"),
        pytest.param("pong", SHORT | {"batch_size": 2}, id="partial batches"),
        pytest.param("breakout", {"episodic_life": True, "grayscale": False}, id="colour, lives"),
    ],
)
def test_ale_vector_environments(client, address, game, options, mode):
    env = AtariVectorEnv(game, 3, autoreset_mode=MODES[mode], **options)
    with sealing_every(150), ar.Actor.for_env(address, env, gamma=0.9) as actor:
        tapes = play_ale(env, actor, 130, mode)
    assert_stored(address, tapes, transitions, 3, 0.9)
    frame_bytes = tapes[0][0].obs[0].nbytes
    assert client.info().size_bytes < 0.12 * frame_bytes * client.info().size


@pytest.mark.slow
def test_r2d2_sequences(address):
    env = AtariVectorEnv("ms_pacman", 2, max_num_frames_per_episode=620)
    with ar.SequenceActor.for_env(address, env, burn_in=40) as actor:
        tapes = play_ale(env, actor, 330, "next_step")
    assert_stored(address, tapes, sequences, 80, 40, 40)


def wrapped(padding, axis):
    env = gym.make("ALE/SpaceInvaders-v5", obs_type="grayscale", max_episode_steps=25)
    env = gym.wrappers.FrameStackObservation(env, 4, padding_type=padding)
    space = gym.spaces.Box(0, 255, (4, 210, 160) if axis == 0 else (210, 160, 4), np.uint8)
    return Tape(gym.wrappers.TransformObservation(env, lambda o: np.moveaxis(o, 0, axis), space))


@pytest.mark.parametrize(
    ("mode", "padding", "axis"),
    [("next_step", "reset", -1), ("same_step", "zero", -1), ("disabled", "reset", 0)],
)
@pytest.mark.slow
def test_gymnasium_frame_stacks(client, address, mode, padding, axis):
    env = gym.vector.SyncVectorEnv([lambda: wrapped(padding, axis)] * 2, autoreset_mode=MODES[mode])
    with ar.Actor.for_env(address, env, gamma=0.9) as actor:
        play(env, actor, 70, is_disabled=mode == "disabled")
    tapes = env.get_attr("steps")
    for number, steps in enumerate(tapes):
        for step in steps:
            step.extras = {"env": number}
    assert_stored(address, tapes, transitions, 3, 0.9)
    assert client.info().size_bytes < 0.05 * 210 * 160 * client.info().size


@pytest.mark.slow_on_a_service
def test_trims_that_fall_inside_blocks_leave_the_rest_whole(serve):
    address = serve(shards=2, capacity=1111, hard_capacity=1200, trim_every=3).address
    env = AtariVectorEnv("ms_pacman", 1, **SHORT)
    with ar.Actor.for_env(address, env, gamma=0.9) as actor:
        (steps,) = play_ale(env, actor, 200, "next_step")
    items = expected(steps, transitions, 3, 0.9)[0]
    with ar.Client(address) as client:
        client.clear()
    with ar.Actor(address, gamma=0.9) as actor, ar.Learner(address, batch_size=100) as learner:
        for _ in range(12):
            for number, step in enumerate(steps):
                step.extras = {"env": np.int32(0), "number": number}
                step.add_to(actor)
            actor.end_episode()
            actor.flush()
            batch = learner.sample()
            assert_same(batch.data, rows(items, batch.extras.pop("number")))
    with ar.Client(address) as client:
        assert client.info().trimmed > 1000
