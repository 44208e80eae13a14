"""An actor that has the wrong idea of its environment's resets raises, and stores nothing false."""

import copy
import itertools
from unittest import mock

import ale_py
import gymnasium as gym
import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording import kernels, recorder
from apex_replay._recording.kernels import twin
from apex_replay._recording.step_sender import StepSender
from apex_replay_server import Local
from reference import Step, assert_stored, sequences, transitions
from support import contents, eventually, sealing_every
from taping import Tape, assert_as_taped, play

ACTORS = {
    "Actor": lambda address, **options: ar.Actor(address, gamma=0.9, **options),
    "StepActor": ar.StepActor,
    "SequenceActor": lambda address, **options: ar.SequenceActor(
        address, length=4, period=2, **options
    ),
}
KINDS = ["Actor", *(pytest.param(kind, marks=pytest.mark.slow) for kind in list(ACTORS)[1:])]


PATHS = ["C", pytest.param("Python", marks=pytest.mark.slow)]
# Reads leave the actor's log nearly empty, so the check has fewer steps to go by.
also_read_at_every_step = pytest.mark.parametrize("replay", [*PATHS, "read"], indirect=True)


@pytest.fixture(params=PATHS)
def replay(request, monkeypatch):
    """A table for an actor whose steps take that path, or one that is read after every step."""
    if request.param == "Python":
        monkeypatch.setattr(kernels.active, "adder", twin.adder)
    with Local() as replay:
        if request.param == "read":
            add, client = StepSender.add, ar.Client(replay)
            monkeypatch.setattr(StepSender, "add", lambda *step: (add(*step), client.info()))
        yield replay


class Ring(gym.Env):
    """Cells in a ring, with reward 0. Each step moves one on, and episodes end by time."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, cells, steps, starts=1, form=int):
        self._cells, self._steps, self._starts, self._form = cells, steps, starts, form
        self.observation_space = gym.spaces.Discrete(cells)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cell, self._time = self.np_random.integers(self._starts), 0
        return self._form(self._cell), {}

    def step(self, action):
        self._cell, self._time = (self._cell + 1) % self._cells, self._time + 1
        return self._form(self._cell), 0.0, False, self._time == self._steps, {}


class Counted(Ring):
    """No observation comes twice: each episode starts at the next hundred."""

    def __init__(self, form):
        super().__init__(10**6, 5, form=form)
        self._episodes = itertools.count()

    def reset(self, **options):
        self._cell, self._time = 100 * next(self._episodes), 0
        return self._form(self._cell), {}


class SameStep(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs, info = self.env.reset()[0], {"final_obs": obs}
        return obs, reward, terminated, truncated, info


def cartpole(has_rewards=True):
    env = gym.make("CartPole-v1", max_episode_steps=5)
    return env if has_rewards else gym.wrappers.TransformReward(env, lambda _: 0.0)


def frozen_lake():
    return gym.make("FrozenLake-v1", max_episode_steps=6)


def as_array(cell):
    return np.array([cell], np.float32)


def as_stack(cell):
    return np.full((4, 1024), cell, np.uint8)


def play_one(env, actor, steps, by_hand=False, with_info=True, copies=False, seed=0):
    env.action_space.seed(seed)
    obs = env.reset(seed=seed)[0]
    for _ in range(steps):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, info = env.step(action)
        info = info if with_info else None
        actor.add(obs, action, reward, next_obs, terminated, truncated, info=info)
        obs = copy.deepcopy(next_obs) if copies else next_obs
        if by_hand and (terminated or truncated):
            obs = env.reset()[0]


def stored_moves(replay, kind):
    """Each stored observation with one that is said to follow it."""
    with ar.Client(replay) as client:
        if not client.info().size:
            return []
    data = contents(replay).data
    if kind != "SequenceActor":
        return list(zip(data["obs"].tolist(), data["next_obs"].tolist(), strict=True))
    rows, times = data["mask"].nonzero()
    pairs = (data["obs"][rows, times].tolist(), data["obs"][rows, times + 1].tolist())
    return list(zip(*pairs, strict=True))


def assert_nothing_false(replay, kind, tapes):
    true = set()
    for steps in tapes:
        for start, first in enumerate(steps):
            for last in steps[start : start + (3 if kind == "Actor" else 1)]:
                true.add(str((np.array(first.obs).tolist(), np.array(last.next_obs).tolist())))
                if last.terminated or last.truncated:
                    break
    moves = stored_moves(replay, kind)
    assert moves
    assert set(map(str, moves)) <= true


UNDECLARED = {  # an environment, its wrapper, and how the loop differs
    "next step": (cartpole, gym.wrappers.Autoreset, {}),
    "next step, copied": (cartpole, gym.wrappers.Autoreset, {"copies": True, "with_info": False}),
    "next step, integers": (frozen_lake, gym.wrappers.Autoreset, {}),
    "next step, stacks": (lambda: Ring(9, 5, form=as_stack), gym.wrappers.Autoreset, {}),
    "next step, counted": (lambda: Counted(as_array), gym.wrappers.Autoreset, {"copies": True}),
    "same step, counted": (lambda: Counted(int), SameStep, {"with_info": False}),
    "same step": (cartpole, SameStep, {"copies": True}),
    "same step, integers": (lambda: Ring(9, 5), SameStep, {}),
    "same step, no info": (cartpole, SameStep, {"with_info": False}),
    "same step, one start": (lambda: Ring(9, 5, form=as_array), SameStep, {"with_info": False}),
    "same step, copied, no info": (cartpole, SameStep, {"copies": True, "with_info": False}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", UNDECLARED)
@also_read_at_every_step
def test_a_single_environment_that_resets_itself_is_refused(replay, case, kind):
    make, wrapper, loop = UNDECLARED[case]
    env = wrapper(tape := Tape(make()))
    with sealing_every(3), ACTORS[kind](replay) as actor:
        with pytest.raises(ar.InvalidInput, match=r"resets itself.*autoreset="):
            play_one(env, actor, 60, **loop)
    assert_nothing_false(replay, kind, [tape.steps])


@pytest.mark.parametrize("steps", [20, 23])
@pytest.mark.parametrize("method", ["flush", "close"])
def test_a_few_episodes_are_enough_at_a_flush(replay, method, steps):
    env = gym.wrappers.Autoreset(Tape(cartpole()))
    with ar.StepActor(replay) as actor:
        play_one(env, actor, steps, copies=True)
        with pytest.raises(ar.InvalidInput, match="resets itself"):
            getattr(actor, method)()
    assert len(stored_moves(replay, "StepActor")) == (4 if method == "flush" else 0)


def test_a_caller_that_ignores_the_error_stores_nothing_false(replay):
    env = SameStep(tape := Tape(cartpole()))
    obs, errors = env.reset(seed=0)[0], 0
    with ar.StepActor(replay) as actor:
        for _ in range(60):
            next_obs, *results, _ = env.step(0)
            try:
                actor.add(obs, 0, results[0], next_obs, *results[1:])
            except ar.InvalidInput:
                errors += 1
            obs = next_obs
    assert errors >= 15
    assert_nothing_false(replay, "StepActor", [tape.steps])


RESET_BY_HAND = {
    "times out on its start cell": lambda: Ring(4, 4),
    "the same, in arrays": lambda: Ring(4, 4, form=as_array),
    "the same, in arrays that are kept": lambda: Ring(4, 4, form=list(np.eye(4)).__getitem__),
    "constant observations": lambda: Ring(1, 3, form=as_array),
    "constant, in episodes of one step": lambda: Ring(1, 1, form=as_array),
    "two contexts, in episodes of one step": lambda: Ring(2, 1, starts=2),
    "frozen lake": frozen_lake,
    "cartpole": cartpole,
}


@pytest.mark.parametrize("with_info", [True, False])
@pytest.mark.parametrize("case", RESET_BY_HAND)
def test_right_steps_that_look_like_that_are_stored(replay, case, with_info):
    tape = Tape(RESET_BY_HAND[case]())
    with sealing_every(3), ar.Actor(replay, gamma=0.9) as actor:
        play_one(tape, actor, 90, by_hand=True, with_info=with_info)
    assert_stored(replay, [tape.steps], transitions, 3, 0.9)


@also_read_at_every_step
def test_a_reset_may_land_on_the_last_observation_by_chance(replay):
    steps, coincidences = [], 0
    for seed in range(25):
        tape = Tape(Ring(3, 2, starts=3))
        with ACTORS["SequenceActor"](replay) as actor:
            play_one(tape, actor, 12, by_hand=True, seed=seed)
        steps += tape.steps
        coincidences += tape.steps[1].next_obs == tape.steps[2].obs
    assert coincidences > 3
    assert_stored(replay, [steps], sequences, 4, 2, 0)


@pytest.mark.parametrize("form", [int, as_array])
@also_read_at_every_step
def test_a_stream_may_be_cut_into_episodes_with_no_reset(replay, form):
    with ar.Actor(replay, gamma=0.9) as actor:
        observations, steps = list(map(form, range(201))), []
        for time, (obs, next_obs) in enumerate(itertools.pairwise(observations)):
            actor.add(obs, 0, 1.0, next_obs, False, time % 5 == 4)
            steps.append(Step(obs, 0, 1.0, next_obs, False, time % 5 == 4))
    assert_stored(replay, [steps], transitions, 3, 0.9)


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("name", ["Pendulum-v1", "MountainCar-v0"])
@also_read_at_every_step
def test_a_caller_may_truncate_a_world_that_goes_on(replay, name, flushes):
    env, steps = gym.make(name, max_episode_steps=10**6), []
    env.action_space.seed(0)
    obs = env.reset(seed=0)[0]
    with ar.StepActor(replay) as actor:
        for time in range(300):
            action, is_cut = env.action_space.sample(), time % 10 == 9
            next_obs, reward, *_ = env.step(action)
            actor.add(obs, action, reward, next_obs, False, is_cut)
            steps.append((obs.tolist(), next_obs.tolist()))
            obs = next_obs
            if is_cut and flushes:
                actor.flush()
    assert stored_moves(replay, "StepActor") == steps


@pytest.mark.slow
@pytest.mark.parametrize(("game", "steps"), [("Breakout", 300), ("Frostbite", 600)])
def test_a_lost_life_may_end_an_episode(game, steps):
    gym.register_envs(ale_py)
    env = gym.make(f"ALE/{game}-v5", obs_type="grayscale")
    env.action_space.seed(1)
    obs, info = env.reset(seed=1)
    with Local() as replay, ar.Actor(replay) as actor:
        for _ in range(steps):
            action = env.action_space.sample()
            next_obs, reward, is_over, _, next_info = env.step(action)
            is_end = is_over or next_info["lives"] < info["lives"]
            actor.add(obs, action, reward, next_obs, is_end)
            obs, info = env.reset() if is_over else (next_obs, next_info)
            if is_end:
                actor.flush()
        actor.close()
        found = contents(replay).data
    assert len(found["obs"]) == steps
    assert (found["discount"] == 0).sum() >= 3 * 3


@pytest.mark.parametrize("case", ["next step", "next step, copied", "same step, one start"])
def test_a_refusal_after_flushes_says_so_and_stores_nothing_more(replay, case):
    make, wrapper, loop = UNDECLARED[case]
    env = wrapper(make())
    with ar.StepActor(replay) as actor:
        plain_add = actor.add

        def add_and_flush(*step, **named):
            plain_add(*step, **named)
            if any(step[4:]):
                actor.flush()

        with pytest.raises(ar.InvalidInput, match=r"Earlier steps were stored.*clear the table"):
            play_one(env, mock.Mock(add=add_and_flush), 60, **loop)
        stored = ar.Client(replay).info().size
    assert 0 < stored == len(stored_moves(replay, "StepActor"))


def test_end_episode_says_that_the_caller_resets(replay):
    frames = list(np.eye(9))
    with ar.StepActor(replay) as actor:
        for obs, next_obs in itertools.pairwise(frames):
            actor.add(obs, 0, 0, next_obs, True)
            actor.end_episode()
    assert len(contents(replay).keys) == 8


def test_a_caller_may_put_the_last_observation_in_place_itself(replay):
    env = SameStep(tape := Tape(cartpole()))
    obs = env.reset(seed=0)[0]
    with ar.Actor(replay, gamma=0.9) as actor:
        for _ in range(20):
            next_obs, reward, *ends, info = env.step(0)
            actor.add(obs, 0, reward, info.get("final_obs", next_obs), *ends, info=info)
            obs = next_obs
    assert_stored(replay, [tape.steps], transitions, 3, 0.9)


def test_resetting_a_same_step_environment_again_does_not_hide_it(replay):
    with ar.Actor(replay) as actor:
        actor.add(0, 0, 0, 0, True, info={"final_obs": 0})
        actor.add(1, 0, 0, 2, False)
        with pytest.raises(ar.InvalidInput, match="Pass autoreset='same_step'"):
            actor.add(2, 0, 0, 0, True, info={"final_obs": 3})


WITHOUT_INFO = {
    "cartpole": cartpole,
    "cartpole with reward 0": lambda: cartpole(has_rewards=False),
    "frozen lake": frozen_lake,
    "counted": lambda: Counted(int),
    "long ring": lambda: Ring(10_000, 5, starts=10_000),
}


def vector(make, mode):
    env = gym.vector.SyncVectorEnv([lambda: Tape(make())] * 2, autoreset_mode=mode)
    env.action_space.seed(0)
    return env


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["next_step", "disabled"])
@pytest.mark.parametrize("case", WITHOUT_INFO)
@also_read_at_every_step
def test_a_same_step_vector_in_another_mode_is_refused_without_info(replay, case, mode, kind):
    env = vector(WITHOUT_INFO[case], "SameStep")
    with sealing_every(3), ACTORS[kind](replay, num_envs=2, autoreset=mode) as actor:
        with pytest.raises(ar.InvalidInput, match="The mode is 'same_step' if"):
            play(env, actor, 60, with_info=False)
    assert_nothing_false(replay, kind, env.get_attr("steps"))


@pytest.mark.parametrize(
    "make", [*WITHOUT_INFO.values(), lambda: Ring(4, 4), lambda: Ring(1, 3), lambda: Ring(5, 1)]
)
def test_a_next_step_vector_needs_no_info(replay, make):
    env = vector(make, "NextStep")
    with sealing_every(3), ar.Actor(replay, gamma=0.9, num_envs=2, autoreset="next_step") as actor:
        play(env, actor, 60, with_info=False)
    assert_as_taped(replay, env)


@pytest.mark.parametrize("mode", ["next_step", "disabled"])
def test_for_env_refuses_another_mode_for_a_same_step_environment(replay, mode):
    with pytest.raises(ar.InvalidInput, match=f"'{mode}', but the environment declares 'same_st"):
        ar.StepActor.for_env(replay, vector(cartpole, "SameStep"), autoreset=mode)


def test_for_env_with_no_mode_given_takes_the_declared_one(replay):
    env = gym.wrappers.Autoreset(tape := Tape(cartpole()))
    with ar.Actor.for_env(replay, env, gamma=0.9, autoreset=None) as actor:
        play_one(env, actor, 30)
    assert_stored(replay, [tape.steps], transitions, 3, 0.9)


@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize("kind", KINDS)
@also_read_at_every_step
def test_obs_that_never_follows_next_obs_is_refused(replay, kind, envs):
    options = {"num_envs": envs, "autoreset": "next_step"} if envs else {}

    def add_steps():
        for time in range(60):
            obs = np.full(envs or (), float(time))
            actor.add(obs / 255, 0, 1, obs + 1, False)  # only one of them is scaled

    with sealing_every(3), ACTORS[kind](replay, **options) as actor:
        with pytest.raises(ar.InvalidInput, match="obs differs from the previous next_obs"):
            add_steps()
    assert len(stored_moves(replay, kind)) <= (envs or 1)


@pytest.mark.parametrize("way", ["flag", "end_episode", "n_step=1", "longer episodes"])
def test_steps_that_follow_nothing_may_be_right(replay, way):
    with ar.Actor(replay, n_step=1 if way == "n_step=1" else 3) as actor:
        for time in range(100):
            obs = 10 * (time // 2) + time % 2 if way == "longer episodes" else 10 * time
            actor.add(obs, 0, 1, obs + 1, False, way == "flag")
            if way == "end_episode":
                actor.end_episode()
    assert len(contents(replay).keys) == 100


@pytest.mark.parametrize("envs", [None, 2])
@also_read_at_every_step
def test_a_first_step_whose_obs_was_overwritten_is_not_stored(replay, envs):
    buffer = np.zeros((envs, 3) if envs else 3)
    with ar.StepActor(replay, num_envs=envs, autoreset="disabled") as actor:
        actor.add(buffer, 0, 0, np.add(buffer, 1, out=buffer), False)
        with pytest.raises(ar.InvalidInput, match="obs and next_obs are one array"):
            actor.add(buffer, 0, 0, np.add(buffer, 1, out=buffer), False)
        actor.add(buffer.copy(), 0, 0, np.add(buffer, 1, out=buffer), False)
    assert stored_moves(replay, "StepActor") == [([2] * 3, [3] * 3)] * (envs or 1)


def test_an_end_that_no_step_follows_reaches_a_service_after_a_while(address, client, monkeypatch):
    with ar.StepActor(address) as actor:
        actor.add(0, 0, 0, 1, True)
        assert not actor._sender._recorder.is_due(0.2)
        monkeypatch.setattr(recorder, "_NEXT_STEP_WAIT_S", 0)
        eventually(lambda: client.info().size == 1)
