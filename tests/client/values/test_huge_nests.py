"""A nest that is cheap to build and has no end when walked is refused, in little memory."""

import collections
import contextlib
import sys

import numpy as np
import psutil
import pytest

import apex_replay as ar
from apex_replay_server import Local


def shared(container, leaf=None):
    """15 levels deep and 8 wide."""
    nest = np.ones(1) if leaf is None else leaf
    for _ in range(15):
        nest = container(nest)
    return nest


NESTS = {
    "many keys": lambda: dict.fromkeys(map(str, range(100_000, 0, -1)), 1.0),
    "shared dicts": lambda: shared(lambda child: dict.fromkeys("abcdefgh", child)),
    "shared mappings": lambda: shared(lambda child: collections.OrderedDict.fromkeys("ab", child)),
    "shared tuples": lambda: shared(lambda child: (child,) * 8),
    "shared lists": lambda: shared(lambda child: [child] * 8),
    "shared megabyte": lambda: ar.Objects([[bytes(1 << 20)] * 5000]),
    "shared text": lambda: ar.Objects([{"text": ["x" * (1 << 20)] * 5000}]),
    "shared objects": lambda: ar.Objects([shared(lambda child: dict.fromkeys("abcd", child), 1)]),
}
STEP = {"obs": 0, "action": 0, "reward": 0, "next_obs": 1, "terminated": True}


@contextlib.contextmanager
def little_memory():
    """Where the system can say so, the process may grow by no more than 200 MB."""
    if sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + (200 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def refusal(call, *arguments, **keywords):
    """It keeps the arguments from pytest, which would print them."""
    try:
        with little_memory():
            call(*arguments, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "nothing was refused"


SLOW = ("shared mappings", "shared tuples")  # as "shared dicts", in other containers


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in NESTS]
)
def test_wherever_a_nest_is_taken(name):
    nest, found = NESTS[name](), []
    with Local() as replay, ar.Client(replay) as client:
        found.append(refusal(client.insert, {"x": nest}))
        with ar.SequenceActor(replay, autoreset="same_step") as actor:
            for argument in ("obs", "extras", "state"):
                found.append(refusal(actor.add, **STEP | {argument: nest}))
            actor.add(**STEP, info={"final_obs": 1, "ignored": nest})
            found.append(refusal(actor.add, **STEP | {"action": nest}))
            found.append(refusal(actor.add, **STEP, info={"final_obs": nest}))
        assert client.info().size == 1
    assert all(why.startswith("InvalidInput") and "limit" in why for why in found), found


@pytest.mark.parametrize("name", NESTS)
def test_in_the_place_of_a_number(name):
    nest, found = NESTS[name](), []
    with Local() as replay, ar.Client(replay) as client:
        with ar.Actor(replay, num_envs=1, autoreset="next_step") as actor:
            actor.add(**STEP | {"terminated": False})
            for argument in ("reward", "terminated", "q_values", "priority"):
                found.append(refusal(actor.add, **STEP | {argument: nest}))
            found.append(refusal(actor.add, **STEP, info=[nest, nest]))
        found.append(refusal(client.insert, [nest]))
        found.append(refusal(client.insert, {"x": [1]}, episode=[nest]))
        found.append(refusal(ar.Ragged, {"x": nest}))
        found.append(refusal(ar.Objects, {"x": nest}))
    assert all(why.startswith("InvalidInput") and len(why) < 400 for why in found), found


@pytest.mark.parametrize(
    "name", ["many keys", pytest.param("shared dicts", marks=pytest.mark.slow)]
)
def test_in_params(name):
    with Local() as replay, ar.Client(replay) as client:
        why = refusal(client.publish, NESTS[name]())
    assert "params has more than 100,000 parts" in why


def test_rows_that_share_one_large_value_do_not_each_pack_it():
    rows = ar.Objects([[bytes(1 << 20)]] * 5000 + [{1}])
    with Local() as replay, ar.Client(replay) as client:
        why = refusal(client.insert, {"x": rows})
    assert "value 5000 of x cannot be stored" in why
