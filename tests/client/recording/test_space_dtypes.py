"""`for_env` takes the dtypes of obs and action from the environment's spaces."""

import itertools
import pickle
import threading
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import ml_dtypes
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

import apex_replay as ar
from apex_replay._recording import kernels
from apex_replay._recording.python_path import PythonPath
from apex_replay_core.dtypes import DTYPES
from apex_replay_server import Local
from support import assert_same, contents, eventually, free_port, map_nest, native

pytestmark = pytest.mark.core

FLOATS = Box(-1, 1, (2,), np.float32)
ENV = SimpleNamespace(observation_space=FLOATS, action_space=FLOATS)
OBS = np.random.default_rng(0).random((9, 2))


def add_doubles(actor):
    for obs, next_obs in itertools.pairwise(OBS):
        actor.add(obs, obs / 2, 1.0, next_obs, False)


@pytest.mark.parametrize("kind", [ar.Actor, ar.StepActor, ar.SequenceActor])
def test_doubles_are_rounded_with_no_warning(kind, caplog):
    with Local() as replay:
        with kind.for_env(replay, ENV) as actor:
            add_doubles(actor)
        data = contents(replay).data
    assert_same(data["obs"].reshape(-1, 2)[:8], OBS[:8].astype(np.float32))
    assert_same(data["action"].reshape(-1, 2)[:8], (OBS[:8] / 2).astype(np.float32))
    assert not caplog.records


@pytest.mark.parametrize(
    ("space", "given", "dtypes"),
    [
        (Discrete(3), np.int32(1), "int64"),
        (FLOATS, OBS[0].astype(ml_dtypes.bfloat16), "float32"),
        (MultiBinary(2), np.array([0, 1]), "int8"),
        (
            Dict(a=FLOATS, b=Tuple([Discrete(2), FLOATS])),
            {"b": (True, OBS[0]), "a": OBS[1], "own": OBS[2]},
            {"a": "float32", "b": ("int64", "float32"), "own": "float64"},
        ),
        # The caller stores something other than what the space describes.
        (Box(-1, 1, (2,), np.float64), OBS[0].astype(np.float32), "float32"),
        (Box(0, 255, (2,), np.uint8), np.zeros(2, np.float32), "float32"),
        (Box(0, 255, (2,), np.uint8), np.array([-1, 1]), "int64"),
        (FLOATS, np.zeros(2, np.uint8), "uint8"),
        (FLOATS, np.zeros(3), "float64"),
        (gym.spaces.Text(5), "hello", "object"),
    ],
)
def test_a_space_counts_where_it_describes_the_value(space, given, dtypes):
    env = SimpleNamespace(observation_space=space, action_space=space)
    with Local() as replay:
        with ar.Actor.for_env(replay, env) as actor:
            for _ in range(3):
                actor.add(given, given, 1.0, given, False)
        data = contents(replay).data
    for name in ("obs", "action", "next_obs"):
        assert map_nest(lambda column: column.dtype.name, data[name]) == dtypes


def test_cast_steps_take_the_fast_path_and_lose_nothing_on_it():
    has_fast_path = kernels.active is native(kernels)
    env = SimpleNamespace(observation_space=FLOATS, action_space=MultiBinary(1))
    with Local() as replay, ar.Actor.for_env(replay, env, n_step=1) as actor:
        actor.add(OBS[0], [0], 1.0, OBS[1], False)
        with mock.patch.object(
            PythonPath, "add", autospec=True, side_effect=PythonPath.add
        ) as slow:
            actor.add(OBS[1], [1], 1.0, OBS[2], False)
        assert slow.called != has_fast_path
        for action, next_obs in (([256], OBS[3]), ([0.5], OBS[3]), ([1], OBS[3] * 1e300)):
            with pytest.raises(ar.InvalidInput, match="cannot hold its value"):
                actor.add(OBS[2], action, 1.0, next_obs, False)
        assert_same(contents(replay).data["next_obs"], OBS[1:3].astype(np.float32))


def test_an_overwritten_obs_is_noticed_though_it_is_cast():
    shared = np.zeros(2)
    with Local() as replay, ar.Actor.for_env(replay, ENV, n_step=1) as actor:
        for _ in range(3):
            actor.add(shared, shared, 1.0, shared, False)
        shared += 1
        with pytest.raises(ar.InvalidInput, match="which the environment overwrites"):
            actor.add(shared, shared, 1.0, shared, False)


@pytest.mark.parametrize("when_full", ["wait", "drop"])
def test_a_table_of_doubles_goes_on_getting_them_whole(address, when_full):
    with ar.Actor(address) as actor:
        add_doubles(actor)
    with ar.Actor.for_env(address, ENV, when_full=when_full) as actor:
        add_doubles(actor)
    assert_same(contents(address).data["obs"], np.tile(OBS[:8], (2, 1)))


@pytest.mark.slow
def test_so_does_one_whose_service_starts_after_the_actor(serve, tmp_path):
    options = {"port": free_port(), "data_dir": tmp_path}
    server = serve(**options)
    with ar.Actor(server.address) as actor:
        add_doubles(actor)
    server.close()
    with ar.Actor.for_env(server.address, ENV) as actor:
        with mock.patch.object(actor._backend, "find", wraps=actor._backend.find) as find:
            adding = threading.Thread(target=add_doubles, args=[actor])
            adding.start()
            eventually(lambda: find.called)
            serve(**options)
            adding.join()
    assert_same(contents(server.address).data["obs"], np.tile(OBS[:8], (2, 1)))


def test_a_copy_of_the_actor_keeps_the_dtypes(address):
    with pickle.loads(pickle.dumps(ar.Actor.for_env(address, ENV))) as copy:
        add_doubles(copy)
    assert contents(address).data["obs"].dtype == np.float32


def test_a_vector_environment_may_have_only_its_batched_spaces():
    batched = Box(-1, 1, (4, 2), np.float32)
    env = SimpleNamespace(num_envs=4, observation_space=batched, action_space=batched)
    with Local() as replay:
        with ar.Actor.for_env(replay, env, autoreset="same_step", final_obs=False) as actor:
            actor.add(OBS[:4], OBS[:4], 1.0, OBS[1:5], False)
            actor.add(OBS[1:5], OBS[:4], 1.0, OBS[2:6], [1, 0, 0, 0], [0, 1, 0, 0])
        rows = [0, 1, 1, 2, 3, 3, 4]
        assert_same(contents(replay).data["obs"], OBS[rows].astype(np.float32))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_an_exception_of_a_signal_handler_is_not_swallowed_while_a_tensor_is_read(dtype):
    class Tensor:
        is_interrupted = False

        def __array__(self, *_, **__):
            if self.is_interrupted:
                self.is_interrupted = False
                raise TimeoutError("the alarm")
            return np.zeros(2, DTYPES[dtype])

    space = SimpleNamespace(shape=(2,), dtype=DTYPES["float32" if dtype == "float64" else dtype])
    action = Tensor()
    with Local() as replay:
        with ar.StepActor.for_env(replay, SimpleNamespace(action_space=space)) as actor:
            for t in range(3):
                actor.add(t, action, 0.0, t + 1, False)
            action.is_interrupted = True
            with pytest.raises(ar.InvalidInput, match="the alarm"):
                actor.add(3, action, 0.0, 4, False)
        assert ar.Client(replay).info().size == 3
