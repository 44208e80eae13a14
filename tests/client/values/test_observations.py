"""Any ordinary observation or action, of any ordinary size."""

import types

import numpy as np
import pytest

import apex_replay as ar
import images
from apex_replay_core.dtypes import DTYPES
from reference import Step, assert_stored, transitions
from support import assert_same, contents, rows

pytestmark = pytest.mark.both


@pytest.mark.core
@pytest.mark.parametrize("shape", [(), (1,), (3, 2), (40, 9), (0,)])
def test_every_dtype_in_every_bit(address, shape):
    rng = np.random.default_rng(0)

    def observe():
        raw = {
            name: rng.bytes(dtype.itemsize * np.prod(shape, dtype=int))
            for name, dtype in DTYPES.items()
        }
        obs = {name: np.frombuffer(data, name).reshape(shape) for name, data in raw.items()}
        return obs | {"bool": rng.random(shape) < 0.5}

    obs = [observe() for _ in range(9)]
    steps = [Step(obs[t], obs[t], 0.5, obs[t + 1], False, False, extras=obs[t]) for t in range(8)]
    with ar.Actor(address, gamma=0.5) as actor:
        for step in steps:
            step.add_to(actor)
    assert_stored(address, [steps], transitions, 3, 0.5)


FORMS = {
    "list": np.ndarray.tolist,
    "strided": lambda array: np.repeat(array, 2, axis=1)[:, ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "column-major": np.asfortranarray,
    "big-endian": lambda array: array.astype(">f4"),
    "wider": lambda array: array.astype(np.float64),
    "narrower": lambda array: array.astype(np.uint8),
    "masked": np.ma.array,
    "memoryview": memoryview,
}


@pytest.mark.core
@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_the_same_values_give_the_same_items(client, address, form):
    obs = np.arange(4 * 6 * 5, dtype=np.float32).reshape(4, 6, 5)
    with ar.Actor(address, gamma=0.5) as actor:
        actor.add(obs[0], 0, 0, obs[1], 0, 0)
        actor.add(FORMS[form](obs[1]), np.int8(1), np.array([0.5]), FORMS[form](obs[2]), 0.0)
        actor.add(obs[2], np.array(2.0), np.float16(0.25), obs[3], np.array([True]), np.False_)
    data = contents(address).data
    assert_same((data["obs"], data["action"]), (obs[:3], np.arange(3)))
    assert_same(data["reward"], np.float32([0.3125, 0.625, 0.25]))
    assert_same(client.get(client.insert(data | {"obs": FORMS[form](data["obs"])})), data)


def test_fields_match_by_name(address):
    with ar.Actor(address) as actor:
        actor.add({"a": 1, "b": 2}, 0, 0, {"b": 4, "a": 3}, False)
        actor.add(types.MappingProxyType({"b": 4, "a": 3}), 0, 0, {"a": 5, "b": 6}, True)
    data = contents(address).data
    assert_same(data["next_obs"], {"a": np.array([5, 5]), "b": np.array([6, 6])})


def test_an_environment_may_reuse_its_buffers(address):
    obs, next_obs, extras = np.zeros(50), np.zeros(50), {"seen": [0]}
    with ar.Actor(address, n_step=2) as actor:
        for time in range(3):
            obs[:], next_obs[:], extras["seen"][0] = time, time + 1, time
            actor.add(obs, 0, 0, next_obs, False, extras=extras)
    data = contents(address).data
    assert (data["obs"][:, 0].tolist(), data["next_obs"][:, 0].tolist()) == ([0, 1, 2], [2, 3, 3])
    assert data["extras"]["seen"].tolist() == [[0], [1], [2]]


def test_an_obs_that_the_environment_has_overwritten_is_refused(address):
    buffer = np.zeros((2, 3))
    for options in ({}, {"num_envs": 2, "autoreset": "disabled"}):
        obs = buffer if options else buffer[0]
        with ar.Actor(address, **options) as actor:
            actor.add(obs.copy(), 0, 0, obs, False)
            obs += 1
            with pytest.raises(ar.InvalidInput, match=r"copy obs .* before calling step"):
                actor.add(obs, 0, 0, obs, False)


def test_large_integers_survive_or_are_refused(address):
    big = 2**53 + 1
    with ar.Actor(address, n_step=1) as actor:
        actor.add(big, 2**64 - 1, 0, -big, False, extras={"time": 0.5})
        with pytest.raises(ar.InvalidInput, match=f"extras.time is int64.*float64.*{big}"):
            actor.add(-big, 0, 0, 0, False, extras={"time": big})
        with pytest.raises(ar.InvalidInput, match=r"action is int64.*uint64.*-1"):
            actor.add(-big, -1, 0, 0, False, extras={"time": 1})
    data = contents(address).data
    assert [data[name].tolist() for name in ("obs", "action", "next_obs")] == [
        [big],
        [2**64 - 1],
        [-big],
    ]


def test_continuous_actions_take_the_value_of_the_one_chosen(address):
    action = np.float32([0.25, -0.5])
    with ar.Actor(address, n_step=1, gamma=0.5, keep_q_values=True) as actor:
        actor.add(0, action, 1, 1, False, q_values=np.float32([3]))
        actor.add(1, -action, 1, 2, True, q_values=np.float32([8]))
    stored = contents(address)
    assert stored.priorities.tolist() == [2, 7]
    assert_same(stored.data["action"], np.array([action, -action]))
    assert_same(stored.data["next_q_values"], np.float32([[8], [0]]))


@pytest.mark.slow
def test_a_batch_of_512_raw_camera_transitions(serve):
    address = serve().address
    frames = images.noise(np.random.default_rng(0), 41, (480, 640, 3))
    with ar.Actor(address, n_step=1) as actor:
        for time in range(40):
            actor.add(frames[time], time, 0, frames[time + 1], False)
    with ar.Learner(address, batch_size=512) as learner:
        batch = learner.sample()
    assert batch.obs.nbytes + batch.next_obs.nbytes > 900e6
    for obs, time, next_obs in zip(batch.obs, batch.action, batch.next_obs, strict=True):
        assert obs.tobytes() == frames[time].tobytes()
        assert next_obs.tobytes() == frames[time + 1].tobytes()


@pytest.mark.slow
def test_a_bulk_insert_of_a_gigabyte(serve):
    words = np.random.default_rng(0).bit_generator.random_raw((10_000, 12_500))
    data = {"id": np.arange(10_000), "words": words}
    with ar.Client(serve(shards=2).address) as client:
        keys = client.insert(data)
        assert client.info().size_bytes > 1e9
        assert_same(client.get(keys[::37]), rows(data, slice(None, None, 37)))


@pytest.mark.slow
def test_one_item_may_be_larger_than_a_response(client):
    data = {"video": images.noise(np.random.default_rng(0), 3, (9, 1000, 1000))}
    assert_same(client.get(client.insert(data)[::-1]), rows(data, [2, 1, 0]))


@pytest.mark.slow
def test_millions_of_keys_in_one_call(serve):
    with ar.Client(serve(alpha=1, epsilon=0).address) as client:
        keys = client.insert({"flag": np.ones(1_200_000, bool)})
        assert client.update(np.tile(keys, 2), np.repeat([5, 2], len(keys))) == len(keys)
        assert client.info().mass == 2 * len(keys)
        assert client.get(keys)["flag"].all()
