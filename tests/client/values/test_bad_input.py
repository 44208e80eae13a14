"""Bad input gets an error that names it, changes nothing, and leaves everything usable."""

import numpy as np
import pytest

import apex_replay as ar
from support import assert_same, contents, emptied, eventually, free_port, unchanging

pytestmark = [pytest.mark.core, pytest.mark.both]
NAN, INF = float("nan"), float("inf")


def good(**changes):
    data = {
        "obs": np.ones((2, 3), np.float32),
        "action": np.array([0, 1], np.int8),
        "reward": [0.5, 1],
    }
    return {name: value for name, value in (data | changes).items() if value is not None}


def deep(levels):
    return {"a": deep(levels - 1)} if levels else [1, 2]


CALLS = [
    (lambda c, k: c.insert(good(), [1, NAN]), r"priorities\[1\] is nan"),
    (lambda c, k: c.insert(good(), [-INF, 1]), r"priorities\[0\] is -inf"),
    (lambda c, k: c.insert(good(), [1e300, 1]), "at most 1e.60"),
    (lambda c, k: c.insert(good(), [1, 2, 3]), r"priorities has shape \(3,\)"),
    (lambda c, k: c.insert(good(reward=None, rewrad=[0, 1])), "reward is missing; rewrad is not"),
    (lambda c, k: c.insert(good(obs=np.ones((2, 4), "f"))), r"obs is float32 of shape \(4,\)"),
    (lambda c, k: c.insert(good(obs={"x": np.ones((2, 3))})), "obs.x is not a field"),
    (lambda c, k: c.insert(good(obs=np.full((2, 3), 1e39))), "obs is float64.*cannot hold.*1e.39"),
    (lambda c, k: c.insert(good(obs=np.full((2, 3), 0.1j))), "obs is complex128.*cannot hold"),
    (lambda c, k: c.insert(good(obs=np.full((2, 3), 2**24 + 1))), "obs is int64.*cannot hold"),
    (lambda c, k: c.insert(good(action=[1, 1.5])), "action is float64.*int8.*1.5"),
    (lambda c, k: c.insert(good(action=[1, 300])), "action is int64.*int8.*300"),
    (lambda c, k: c.insert(good(action=np.array([1, 255], np.uint8))), "cannot hold its value 255"),
    (lambda c, k: c.insert(good(action=[1, 2, 3])), "obs has shape.*3 rows, as action has"),
    (lambda c, k: c.insert(good(action=1)), "one row for each item"),
    (lambda c, k: c.insert(good(obs=np.array([{}, None]))), "obs holds objects of the type"),
    (lambda c, k: c.insert(good(obs=["a", "b"])), "obs is text, but the table has float32"),
    (lambda c, k: c.insert(good(obs=[[1, 2], [3]])), "obs cannot be read as an array"),
    (lambda c, k: c.insert(good(obs=[2**60 + 1, 0.5])), "obs holds large integers"),
    (lambda c, k: c.insert({1.5: [1, 2]}), "keys must be text"),
    (lambda c, k: c.insert({"\ud800": [1, 2]}), "keys must be text"),
    (lambda c, k: c.insert({}), "must be a dict of arrays"),
    (lambda c, k: c.insert(np.ones(3)), "must be a dict of arrays"),
    (lambda c, k: c.insert(deep(40)), "levels deep"),
    (lambda c, k: c.insert({str(i): [1] for i in range(2000)}), "2000 arrays"),
    (lambda c, k: c.update(k, [1, 1, 1, NAN]), r"td_errors\[3\] is nan"),
    (lambda c, k: c.update(k, np.ones((4, 4))), r"td_errors has shape \(4, 4\)"),
    (lambda c, k: c.update(k, 1.0), r"td_errors has shape \(\)"),
    (lambda c, k: c.update(k, np.ones(4, complex)), "must be real"),
    (lambda c, k: c.update(k.astype(np.int32), np.ones(4)), "keys are int32.*JAX"),
    (lambda c, k: c.update(k.astype(np.int32).tolist(), np.ones(4)), "cut to 32 bits"),
    (lambda c, k: c.update(k.astype(np.float64), np.ones(4)), "keys are float64"),
    (lambda c, k: c.update(k.astype(float).astype(int), np.ones(4)), "turned into a float"),
    (lambda c, k: c.update(k + np.array([0, 0, 0, 9]), np.ones(4)), r"keys\[3\].*belongs to shard"),
    (lambda c, k: c.get(k.astype(np.uint32)), "keys are uint32"),
    (lambda c, k: c.sample(0), "batch_size is 0"),
    (lambda c, k: c.sample(2.5), "batch_size is 2.5"),
    (lambda c, k: c.sample(10**9), "batch_size is 1000000000"),
    (lambda c, k: c.sample(2, beta=-1), "beta is -1"),
    (lambda c, k: c.sample(2, beta=NAN), "beta is nan"),
    (lambda c, k: c.sample(2, normalize="max"), "normalize is 'max'.*'memory'"),
    (lambda c, k: c.sample(2, stratified="no"), "stratified is 'no'"),
]


@pytest.fixture(scope="class")
def client_and_keys(shared_sharded_server):
    with ar.Client(emptied(shared_sharded_server), timeout=20) as client:
        yield client, np.concatenate([client.insert(good(), [2, 3]) for _ in range(2)])


class TestRefusals:
    """The cases share a client and its first items, as none of them may change anything."""

    @pytest.mark.parametrize(("call", "message"), CALLS, ids=[message for _, message in CALLS])
    def test_a_client_refuses(self, client_and_keys, call, message):
        client, keys = client_and_keys
        before = unchanging(client.info())
        with pytest.raises(ar.InvalidInput, match=message):
            call(client, keys.copy())
        assert unchanging(client.info()) == before
        assert client.update(client.insert(good()), [1, 1]) == 2


def test_a_refused_first_insert_fixes_no_schema(client):
    with pytest.raises(ar.InvalidInput):
        client.insert({"x": [1]}, [NAN])
    assert len(client.insert({"y": np.zeros(0)})) == 0
    assert len(client.insert({"z": [1]})) == 1


STEPS = [
    ({"reward": NAN}, "reward is nan"),
    ({"reward": np.float32(INF)}, "reward is inf"),
    ({"reward": 3e38}, "reward is 3e.38"),
    ({"reward": 10**400}, "reward is 1000"),
    ({"reward": None}, "reward is None"),
    ({"reward": "1"}, "reward is '1'"),
    ({"reward": [1, 2]}, "reward has shape.*one number"),
    ({"priority": NAN}, "priority is nan"),
    ({"discount": 1.5}, "discount is 1.5"),
    ({"terminated": {}}, "terminated is {}"),
    ({"truncated": 0.5}, "truncated is 0.5"),
    ({"q_values": np.array([1, NAN])}, "q_values is nan"),
    ({"q_values": np.array([INF, 1])}, "q_values is inf"),
    ({"q_values": np.array([1, -INF])}, "chosen of q_values is -inf"),
    ({"q_values": np.ones((2, 2))}, r"q_values has shape \(2, 2\)"),
    ({"next_q_values": NAN}, "next_q_values is nan"),
    ({"q_values": np.ones(2), "action": 2}, "action is 2.*0 to 1"),
    ({"q_values": np.ones(2), "action": -1}, "action is -1"),
    ({"q_values": np.ones(2), "action": [0.5, 1]}, "action must be one integer"),
    ({"obs": (np.zeros(3, "f"), {"from": object()})}, r"obs\[1\].from "),
    ({"next_obs": np.zeros(4, "f")}, r"next_obs is float32 of shape \(4,\)"),
    ({"next_obs": np.full(3, -1e39)}, "next_obs is float64.*cannot hold"),
    ({"next_obs": None}, "next_obs is None"),
]
LATER_STEPS = [
    ({"action": 0.5}, "action is float64.*int64.*0.5"),
    ({"action": 2**63}, "cannot hold its value"),
    ({"extras": {"x": 1}}, "extras is given, but this actor's first step had no extras"),
]


def step(time, **changes):
    obs, next_obs = np.full(3, time, np.float32), np.full(3, time + 1, np.float32)
    return {
        "obs": obs,
        "action": 1,
        "reward": 1,
        "next_obs": next_obs,
        "terminated": False,
    } | changes


@pytest.mark.parametrize(
    ("changes", "message"), STEPS + LATER_STEPS, ids=[m for _, m in STEPS + LATER_STEPS]
)
def test_an_actor_refuses_a_step_and_goes_on(address, changes, message):
    with ar.Actor(address, n_step=3, gamma=0.5) as actor:
        for time in range(3):
            if time or (changes, message) not in LATER_STEPS:
                with pytest.raises(ar.InvalidInput, match=message):
                    actor.add(**step(time + 10, **changes))
            actor.add(**step(time))
    assert contents(address).data["reward"].tolist() == [1.75, 1.5, 1]


def test_an_actor_is_told_at_once_that_the_table_has_another_schema(client, address):
    with ar.Actor(address) as first:
        first.add(**step(0, action=np.int32(1)))
    with ar.Actor(address) as actor:
        with pytest.raises(ar.InvalidInput, match=r"obs is float32 of shape \(5,\).*clear\(\)"):
            actor.add(**step(0, obs=np.ones(5), next_obs=np.ones(5)))
        actor.add(**step(0, action=2))
    assert_same(contents(address).data["action"], np.array([1, 2], np.int32))


@pytest.mark.service_only
def test_a_refusal_in_the_background_is_raised_by_the_next_call(client, address):
    with ar.Actor(address) as actor:
        actor.add(0, 0, 0, 1, False)  # the table has no schema yet, and this makes no item
        with ar.Actor(address) as rival:
            rival.add(**step(0))
        actor.end_episode()
        eventually(lambda: actor._guard.failure)
        with pytest.raises(ar.InvalidInput, match=r"refused this actor's steps.*obs is int64"):
            actor.add(**step(5))
        actor.add(**step(5))
    assert contents(address).data["obs"][:, 0].tolist() == [0, 5]


def test_a_learner_checks_updates_at_once(client, address):
    client.insert({"x": [1, 2]}, [3, 4])
    with ar.Learner(address, batch_size=2, beta=lambda count: [0, NAN][count]) as learner:
        batch = learner.sample()
        for arguments, message in [
            ((batch, [1, INF]), r"td_errors\[1\] is inf"),
            ((batch, [1]), "must have 2 values"),
            ((batch.key.astype(np.int32), [1, 1]), "keys are int32"),
            ((batch.key + 1, [1, 1]), "belongs to shard 1"),
            ((ar.Batch(batch.key + 1, None, None, None, {}), [1, 1]), "belongs to shard 1"),
        ]:
            with pytest.raises(ar.InvalidInput, match=message):
                learner.update(*arguments)
        with pytest.raises(ar.InvalidInput, match=r"params.optimizer is <object"):
            learner.publish({"optimizer": object()})
        with pytest.raises(ar.InvalidInput, match=r"beta\(1\) is nan"):
            learner.sample()
    assert client.info().mass == 7


def test_an_unknown_table_is_named_with_those_that_exist(address):
    message = "no table 'repaly'; this (service|Local) has 'replay'"
    for kind, call in [
        (ar.Client, ar.Client.info),
        (ar.Learner, next),
        (ar.Actor, lambda actor: actor.add(**step(0))),
    ]:
        with pytest.raises(ar.InvalidInput, match=message), kind(address, table="repaly") as client:
            call(client)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ar.Client("localhost:port"), "address 'localhost:port' must be"),
        (lambda: ar.Client("localhost:70000"), "port from 1 to 65535"),
        (lambda: ar.Client("http://localhost:1"), "must be host"),
        (lambda: ar.Client("50051"), "must be host"),
        (lambda: ar.Client(""), "must be host"),
        (lambda: ar.Client(50051), "must be text"),
        (lambda: ar.Client("localhost", timeout=-1), "timeout is -1"),
        (lambda: ar.Client("localhost", table=None), "table is None"),
        (lambda: ar.Actor("localhost", n_step=0), "n_step is 0"),
        (lambda: ar.Actor("localhost", gamma=99), "gamma is 99"),
        (lambda: ar.Actor("localhost", num_envs=4), "autoreset is required"),
        (lambda: ar.Actor("localhost", autoreset="same"), "autoreset is 'same'"),
        (lambda: ar.Actor("localhost", num_envs=4, autoreset="on"), "autoreset is 'on'"),
        (lambda: ar.Actor("localhost", priority_fn=1), "priority_fn is 1"),
        (lambda: ar.SequenceActor("localhost", period=0), "period is 0"),
        (lambda: ar.Learner("localhost", prefetch=-1), "prefetch is -1"),
        (lambda: ar.Learner("localhost", beta="0.4"), "beta is '0.4'"),
        (lambda: ar.Linear(0.4, 1, 0), "steps is 0"),
    ],
)
def test_a_wrong_argument_is_refused_before_connecting(make, message):
    with pytest.raises(ar.InvalidInput, match=message):
        make()


def test_a_closed_client_says_so():
    for kind, method in ((ar.Client, "info"), (ar.Actor, "flush"), (ar.Learner, "sample")):
        client = kind(f"127.0.0.1:{free_port()}")
        client.close()
        client.close()
        with pytest.raises(ar.InvalidInput, match=f"{kind.__name__} is closed"):
            getattr(client, method)()


def test_errors_are_also_the_matching_built_ins():
    for error, built_in in {
        ar.InvalidInput: ValueError,
        ar.AccessDenied: PermissionError,
        ar.ReplayTimeout: TimeoutError,
        ar.Unavailable: ConnectionError,
    }.items():
        assert issubclass(error, ar.ReplayError)
        assert issubclass(error, built_in)
