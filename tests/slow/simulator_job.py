"""Checks actors against MuJoCo, Brax and MJX. Its argument is the Python of the manual's page."""

import copy
import itertools
import logging
import sys

import brax.envs
import gymnasium as gym
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector
from mujoco import mjx

import apex_replay as ar
from apex_replay_server import Local

ENVS = 3
CART = """<mujoco><worldbody><body><joint name="x" type="slide" axis="1 0 0"/>
<geom size=".1" contype="0"/></body></worldbody>
<actuator><motor joint="x" gear="4000"/></actuator></mujoco>"""


def stored_steps(replay):
    """Each item as the bytes of its obs, action, next_obs and reward, with its flags."""
    with ar.Client(replay) as client:
        pages = [items.data for items in client.scan()]
    names = ("obs", "action", "next_obs", "reward", "terminated", "truncated")
    return sorted(
        as_bytes(*row) for page in pages for row in zip(*map(page.get, names), strict=True)
    )


def as_bytes(obs, action, next_obs, reward, terminated, truncated):
    arrays = (np.float32(value).tobytes() for value in (obs, action, next_obs, reward))
    return (*arrays, bool(terminated), bool(truncated))


def with_last_cut(steps):
    if steps and not steps[-1][4]:
        steps[-1][5] = True


class Tape(gym.Wrapper):
    """Notes an environment's true steps, below any autoreset."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **options):
        self._obs, info = self.env.reset(**options)
        return self._obs, info

    def step(self, action):
        next_obs, reward, terminated, truncated, info = self.env.step(action)
        step = [self._obs, action, next_obs, reward, terminated, truncated]
        self.steps.append(copy.deepcopy(step))
        self._obs = next_obs
        return next_obs, reward, terminated, truncated, info


def hoppers(mode):
    makers = [lambda: Tape(gym.make("Hopper-v5", max_episode_steps=20))] * ENVS
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)


def as_in_cleanrl(mode):
    """Its observations stay float64."""
    envs = hoppers(mode)
    envs.single_observation_space.dtype = np.float32
    return envs


def check_mujoco(envs, in_rollouts):
    """The actions are float64, as NumPy's noise makes them."""
    rng = np.random.default_rng(0)
    obs = envs.reset(seed=0)[0]
    with Local() as replay:
        with ar.Actor.for_env(replay, envs, n_step=1) as actor:
            for _ in range(4):
                steps = []
                for _ in range(25):
                    action = rng.uniform(-1, 1, (ENVS, 3))
                    next_obs, reward, terminated, truncated, info = envs.step(action)
                    steps.append((obs, action, reward, next_obs, terminated, truncated, info))
                    obs = next_obs
                if in_rollouts:
                    *columns, infos = zip(*steps, strict=True)
                    actor.extend(*map(np.stack, columns), info=list(infos))
                    continue
                for *step, info in steps:
                    actor.add(*step, info=info)
        tapes = envs.unwrapped.get_attr("steps")
        for tape in tapes:
            with_last_cut(tape)
        true_steps = [as_bytes(*step) for step in itertools.chain(*tapes)]
        assert any(step[4] for step in true_steps)
        assert stored_steps(replay) == sorted(true_steps)
        batch = ar.Client(replay).sample(8)
        assert batch.obs.dtype == batch.action.dtype == batch.next_obs.dtype == np.float32


def check_mujoco_as_cleanrl_sets_it_up():
    for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP):
        for in_rollouts in (False, True):
            check_mujoco(as_in_cleanrl(mode), in_rollouts)


def check_vector_wrappers():
    envs = vector.RecordEpisodeStatistics(hoppers(AutoresetMode.NEXT_STEP))
    envs = vector.DtypeObservation(vector.FlattenObservation(envs), np.float32)
    check_mujoco(envs, in_rollouts=False)
    check_mujoco(vector.DictInfoToList(as_in_cleanrl(AutoresetMode.SAME_STEP)), in_rollouts=True)


def true_steps_of(rollout, is_stored):
    """A plain reconstruction, from arrays of (T, envs, ...) in the order of `as_bytes`."""
    found = []
    for env in range(is_stored.shape[1]):
        tape = []
        for time in range(len(is_stored)):
            if is_stored[time, env]:
                tape.append([column[time, env] for column in rollout])
            else:
                with_last_cut(tape)
        with_last_cut(tape)
        found += [as_bytes(*step) for step in tape]
    return sorted(found)


class Cart(brax.envs.Env):
    """A mass on a rail, in MJX. Its episode terminates once it is over 0.05 from the middle."""

    observation_size = 2
    action_size = 1
    backend = "mjx"

    def __init__(self, **_):
        self._model = mjx.put_model(mujoco.MjModel.from_xml_string(CART))

    def reset(self, rng):
        zero = jnp.zeros(())
        return brax.envs.State(mjx.make_data(self._model), jnp.zeros(2), zero, zero)

    def step(self, state, action):
        data = mjx.step(self._model, state.pipeline_state.replace(ctrl=action))
        obs = jnp.concatenate([data.qpos, data.qvel])
        done = (abs(obs[0]) > 0.05).astype(jnp.float32)
        return state.replace(pipeline_state=data, obs=obs, reward=obs[0], done=done)


def check_brax(page):
    """Runs the manual's example, and plays on with a diverging environment.

    Brax's own pendulum takes a minute to compile, so its wrappers get the cart instead.
    """
    brax.envs.register_environment("inverted_pendulum", Cart)
    names = {}
    exec(page, names)
    size = ar.Client(names["replay"]).info().size
    assert 2 * 32 * 16 * 19 / 20 <= size < 2 * 32 * 16

    rollout = names["play"](names["state"], jax.random.key(2))[1]
    obs, action, reward, next_obs, terminated, truncated = rollout
    reward = reward.at[5:9, 3].set(np.nan)
    valid = jnp.isfinite(reward)
    assert terminated.any()
    assert truncated.any()
    with Local() as replay:
        with ar.StepActor(replay, num_envs=16, autoreset="same_step", final_obs=False) as actor:
            actor.extend(obs, action, reward, next_obs, terminated, truncated, valid=valid)
        columns = [np.asarray(a) for a in (obs, action, next_obs, reward, terminated, truncated)]
        assert stored_steps(replay) == true_steps_of(columns, np.asarray(valid & ~truncated))
        batch = ar.Client(replay).sample(512, window=ar.NStep(3))
    # Only a reset gives an observation of zeros, and no target may count its value.
    leads_to_reset = ~batch.next_obs.any(axis=1)
    assert leads_to_reset.any()
    assert not batch.discount[leads_to_reset].any()


def check_mjx_with_own_resets():
    cart = Cart()
    start = cart.reset(None)

    def step(state, action):
        after = cart.step(state, action)
        reset = jax.tree.map(lambda new, old: jnp.where(after.done, new, old), start, after)
        return reset, (state.obs, action, after.obs, after.reward, after.done, reset.obs)

    actions = np.random.default_rng(0).uniform(-1, 1, (40, ENVS, 1)).astype(np.float32)
    play = jax.vmap(lambda own: jax.lax.scan(step, start, own)[1], in_axes=1, out_axes=1)
    obs, action, last_obs, reward, terminated, next_obs = jax.jit(play)(actions)
    assert terminated.any()
    with Local() as replay:
        with ar.StepActor(replay, num_envs=ENVS, autoreset="same_step") as actor:
            actor.extend(obs, action, reward, next_obs, terminated, info={"final_obs": last_obs})
        everywhere = np.ones((40, ENVS), bool)
        columns = [*map(np.asarray, (obs, action, last_obs, reward, terminated)), ~everywhere]
        assert stored_steps(replay) == true_steps_of(columns, everywhere)


class NoWarnings(logging.Handler):
    def emit(self, record):
        raise AssertionError(record.getMessage())


if __name__ == "__main__":
    logging.getLogger("apex_replay").addHandler(NoWarnings(logging.WARNING))
    check_mujoco_as_cleanrl_sets_it_up()
    check_vector_wrappers()
    check_brax(sys.argv[1])
    check_mjx_with_own_resets()
    print("all checks passed")
