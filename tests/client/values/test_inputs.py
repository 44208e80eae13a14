"""Values as frameworks and simulators give them: wider floats, odd mappings, reused memory."""

import pickle
import sys
import warnings
from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
import pytest

import apex_replay as ar
from support import assert_same, contents, key_order

pytestmark = [pytest.mark.core, pytest.mark.both]


@pytest.mark.parametrize("envs", [None, 2])
def test_a_wider_float_is_rounded_with_one_warning(address, caplog, envs):
    rows, rng = (envs,) if envs else (), np.random.default_rng(0)
    actions = [np.float32(rng.random((*rows, 3))), *rng.random((4, *rows, 3))]
    with ar.Actor(address, n_step=1, num_envs=envs, autoreset="disabled") as actor:
        for time, action in enumerate(actions):
            actor.add(time, action, 0, time + 1, False)
    data = contents(address).data
    by_time = data["obs"].argsort(kind="stable")
    assert_same(data["action"][by_time], np.float32(actions).reshape(-1, 3))
    (record,) = caplog.records
    assert "action is float64, but this actor's first step has float32" in record.message


def test_an_insert_rounds_too_and_keeps_what_was_not_finite(client, caplog):
    client.insert({"x": np.float16([1]), "z": np.complex64([1])})
    client.insert({"x": [0.5], "z": [0.5j]})
    assert not caplog.text
    x, z = [0.1, np.inf, np.nan, 1e-30], [0.1j, 0.1, 0, 0]
    filters = list(warnings.filters)
    for _ in range(2):
        got = client.get(client.insert({"x": x, "z": z}))
        assert_same(got, {"x": np.float16(x), "z": np.complex64(z)})
    assert [record.message[0] for record in caplog.records] == ["x", "z"]
    assert warnings.filters == filters


class DeviceTensor:
    """Like a PyTorch tensor on a GPU: each conversion makes a new copy."""

    def __init__(self, values):
        self.values = np.array(values, np.float32)
        self.dtype, self.detach = "torch.float32", None

    def numpy(self, force):
        return self.values.copy()

    def data_ptr(self):
        return self.values.ctypes.data

    def __setitem__(self, at, value):
        self.values[at] = value


@pytest.mark.parametrize("envs", [None, 2])
@pytest.mark.parametrize("make", [np.array, DeviceTensor, list, lambda v: np.array(v, ">f8")])
@pytest.mark.parametrize("in_dict", [False, True])
def test_an_observation_that_is_overwritten_is_refused(address, make, in_dict, envs):
    reused = make([0.0, 0.0])

    def observe(time):
        reused[:] = [time, time]
        return {"time": np.full(2, time), "reused": reused} if in_dict else reused

    with ar.Actor(address, num_envs=envs, autoreset="next_step") as actor:
        obs, next_obs = observe(0.0), observe(1.0)
        actor.add(obs, 0, 0, next_obs, False)
        with pytest.raises(ar.InvalidInput, match=r"next_obs(.reused)? are one array"):
            actor.add(next_obs, 0, 0, observe(2.0), False)


def test_a_dict_that_is_filled_anew_is_refused(address):
    reused = {"x": 1000.5}
    with ar.Actor(address) as actor:
        actor.add(reused, 0, 0, reused, False)
        reused["x"] = 1001.5
        with pytest.raises(ar.InvalidInput, match=r"obs\.x and next_obs\.x are one array"):
            actor.add(reused, 0, 0, reused, False)


@pytest.mark.parametrize("second_goal", [7, 8])
def test_one_goal_array_may_be_shared_across_a_reset_that_is_not_flagged(address, second_goal):
    goal = np.array([7])
    with ar.Actor(address, n_step=1) as actor:
        for position, goal[0] in ((0, 7), (1, 7), (10, second_goal), (11, second_goal)):
            obs, next_obs = ({"at": np.array(p), "goal": goal} for p in (position, position + 1))
            actor.add(obs, 0, 0, next_obs, False)
    data = contents(address).data
    assert data["next_obs"]["at"].tolist() == [1, 2, 11, 12]
    assert data["obs"]["goal"][:, 0].tolist() == [7, 7, second_goal, second_goal]
    assert data["truncated"].tolist() == [False, True, False, True]


class RowMapping(Mapping):
    """Like a TensorDict: `keys()` gives its names, but iteration, `len` and `bool` do not."""

    def __init__(self, **entries):
        self._entries, self.detach, self.dtype = entries, None, None

    def keys(self):
        return self._entries.keys()

    def __getitem__(self, name):
        return self._entries[name]

    def __iter__(self):
        raise RuntimeError("this iterates over rows")

    __len__ = __bool__ = __iter__


def test_a_mapping_that_iterates_over_rows_is_read_as_a_dict(client, address):
    keys = client.insert(RowMapping(b=[1], a=RowMapping(x=[2])))
    assert_same(client.get(keys), {"b": [1], "a": {"x": [2]}})
    client.clear()
    with ar.Actor(address, num_envs=1, autoreset="same_step") as actor:
        obs, last, first = (RowMapping(y=[time], x=[0]) for time in (1, 2, 0))
        actor.add(obs, RowMapping(u=[3]), 0, first, True, info=RowMapping(final_obs=last))
    assert_same(contents(address).data["next_obs"], {"y": [2], "x": [0]})
    with ar.Learner(address) as learner:
        learner.publish(RowMapping(w=RowMapping(b=[1.0], a=[2.0])))
    assert key_order(client.fetch_params().data) == key_order({"w": {"b": 0, "a": 0}})


class Broken(Mapping):
    def __getitem__(self, name):
        raise KeyError(name)

    def __iter__(self):
        return iter(["x"])

    def __len__(self):
        return 1


class Unreadable:
    def __array__(self, *_, **__):
        raise OSError("no")


def odd_values():
    loop, ring = [], {}
    loop.append(loop), ring.update(x=ring)
    yield from (None, "", "1", b"1", -1, 2**70, 10**400, np.nan, 1j, object(), len, {1}, ...)
    yield from ([], (), {}, [[]], [None], [{}], [{}, {}], ({},), {"x": None}, {None: 1}, loop, ring)
    yield from (range(2), iter([1]), np.array(None), np.ones((2, 0)), np.ones((0, 2)), np.ones(3))
    yield from (np.array(["a", "b"]), np.zeros(2, "i4,f4"), np.datetime64(1, "s"), np.ones(2, "g"))
    yield from (np.ma.array([1, 2], mask=[0, 1]), SimpleNamespace(detach=1), [1, [2]], [1e308] * 2)
    yield from (RowMapping(x=[1, 2]), RowMapping(), Broken(), Unreadable(), [Unreadable()] * 2)


def assert_only_replay_errors(call, good):
    refusals = 0
    for name in good:
        for value in odd_values():
            try:
                call(**good | {name: value})
            except ar.ReplayError:
                refusals += 1
            except Exception as error:
                pytest.fail(f"{name}={value!r:.60} raised {error!r}")
    assert refusals > 5 * len(good)


@pytest.mark.parametrize("envs", [None, 2])
@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
def test_no_step_raises_anything_but_a_replay_error(address, mode, envs):
    ones = np.ones(envs or (), int)
    good = dict.fromkeys(["obs", "action", "reward", "next_obs", "terminated", "truncated"], ones)
    good |= dict.fromkeys(["q_values", "next_q_values", "priority", "discount", "extras"], ones)
    good["info"] = {"final_obs": ones} if mode == "same_step" else {}
    with ar.Actor(address, num_envs=envs, autoreset=mode, keep_q_values=True) as actor:

        def add(**step):
            actor.end_episode()
            actor.add(**step)

        add(**good)
        assert_only_replay_errors(add, good)
        assert_only_replay_errors(actor.end_episode, {"mask": ones})
        if envs:
            entries = dict.fromkeys(["final_observation", "terminal_observation"]) | good["info"]
            entries |= {"env_id": [0, 1], "elapsed_step": [0, 1]}
            assert_only_replay_errors(lambda **info: add(**good | {"info": info}), entries)


def test_no_other_call_raises_anything_but_a_replay_error(client, address):
    keys = client.insert({"x": [1, 2]})
    options = {"beta": 1, "normalize": "batch", "stratified": True, "replace": True}
    common = {"address": address, "table": "replay", "token": None, "tls": None, "timeout": 1}
    actor = {"num_envs": 2, "autoreset": "disabled", "priority_fn": None}
    with ar.Learner(address) as learner:
        for call, good in [
            (client.insert, {"data": {"x": [1, 2]}, "priorities": None, "episode": None}),
            (lambda x: client.insert({"x": x}), {"x": [1, 2]}),
            (client.sample, {"batch_size": 2, "window": None, **options}),
            (client.update, {"keys": keys, "td_errors": [1, 2]}),
            (client.get, {"keys": keys}),
            (learner.update, {"batch_or_keys": keys, "td_errors": [1, 2]}),
            (learner.publish, {"params": None}),
            (ar.sequence_priority, {"td_errors": [1], "mask": [1], "eta": 1}),
            (ar.Linear, {"start": 0, "end": 1, "steps": 1}),
            (ar.NStep, {"n": 1, "gamma": 1}),
            (ar.Sequence, {"length": 1, "burn_in": 0, "whole": True}),
            (
                ar.Hindsight,
                {"compute_reward": abs, "strategy": "final", "share": 1, "desired": "x"},
            ),
            (ar.StepActor, {**common, **actor}),
            (ar.Client, common),
            (ar.Learner, {**common, **options, "prefetch": 1, "shared_memory": True}),
            (ar.Actor, {**common, **actor, "n_step": 1, "gamma": 1, "keep_q_values": True}),
            (ar.SequenceActor, {**common, **actor, "length": 1, "period": 1, "burn_in": 1}),
        ]:
            assert_only_replay_errors(call, good)


@pytest.mark.parametrize(("device", "waits"), [("mps", True), ("xpu", True), ("cuda", False)])
def test_only_cuda_may_read_a_batch_after_to_has_returned(monkeypatch, device, waits):
    unread = []

    def from_numpy(array):
        def to(device, non_blocking):
            unread.extend([array] * non_blocking)

        return SimpleNamespace(to=to)

    torch = SimpleNamespace(from_numpy=from_numpy, device=lambda name: SimpleNamespace(type=name))
    monkeypatch.setitem(sys.modules, "torch", torch)
    ar.Batch(*np.ones((4, 1)), {"x": np.ones(1)}).to(device, non_blocking=True)
    assert len(unread) == (0 if waits else 2)


def test_a_batch_of_another_table_is_refused(serve):
    address = serve(tables={"online": {}, "demos": {}}).address
    with (
        ar.Client(address, table="demos") as demos,
        ar.Client(address, table="online") as online,
        ar.Learner(address, table="online") as learner,
    ):
        demos.insert({"x": [1]}), online.insert({"x": [1]})
        drawn = demos.sample(1)
        for batch in (drawn, drawn.apply(np.copy), pickle.loads(pickle.dumps(drawn))):
            for call in (online.update, learner.update, lambda batch, _: online.get(batch)):
                with pytest.raises(ar.InvalidInput, match=r"from table 'demos', but.*'online'"):
                    call(batch, [5])
            assert demos.update(batch, [5]) == 1
        learner.flush()
        assert online.info().stale_updates == 0


def test_weights_stay_finite(serve, caplog):
    with ar.Client(serve(alpha=4, epsilon=0).address) as client:
        client.insert({"x": np.arange(2000)}, [10] + [0.3] * 1999)  # N * p is 0.0016 for those
        batch = client.sample(20_000, beta=16, normalize="none")
    with np.errstate(over="ignore"):
        exact = (2000 * batch.probability) ** -16.0
    assert exact.max() > 1e39
    np.testing.assert_allclose(batch.weight, np.float32(np.minimum(exact, 3.4028234e38)), rtol=1e-5)
    assert "cut to 3.4e+38" in caplog.text
