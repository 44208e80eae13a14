"""Which arrays of a write must be copied, since the user could still change them."""

import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from apex_replay._values.nests import flatten_items
from apex_replay._values.new_values import NewValues
from apex_replay._values.warn_once import never_warn
from apex_replay_core.codec.schema import Schema

SCHEMA = Schema(flatten_items({"x": np.ones((1, 2), np.float32)})[0])


def fresh(dtype=np.float32):
    return np.ones((3, 4, 2), dtype)


def kept(held, value, result=None):
    held.append(value)
    return value if result is None else result


def read_only(array):
    array.flags.writeable = False
    return array


def weakly_kept(held):
    array = fresh()
    return kept(held, weakref.ref(array), array)


class Wrapper:
    def __init__(self):
        self.array = fresh()

    def __array__(self, dtype=None, copy=None):
        return self.array


class JaxArray(Wrapper):
    """A stand-in. As JAX's does, it keeps the array that NumPy gets from it."""

    def __init__(self, platform, array):
        self.array = array
        self.devices = lambda: [SimpleNamespace(platform=platform)]


# Each makes the dict of a write, and puts in `held` whatever its user keeps.
CASES = {
    "a temporary": (False, lambda held: {"x": fresh()}),
    "a view of a temporary": (False, lambda held: {"x": fresh().reshape(3, 4, 2)}),
    "a list": (False, lambda held: {"x": kept(held, fresh().tolist())}),
    "one that is cast": (False, lambda held: {"x": kept(held, fresh(np.float64))}),
    "a variable": (True, lambda held: {"x": kept(held, fresh())}),
    "a temporary in a kept dict": (True, lambda held: kept(held, {"x": fresh()})),
    "a view of a variable": (True, lambda held: {"x": kept(held, fresh())[:]}),
    "one with a kept view": (True, lambda held: {"x": kept(held, fresh()[:]).base}),
    "a read-only variable": (True, lambda held: {"x": read_only(kept(held, fresh()))}),
    "one with a weak reference": (True, lambda held: {"x": weakly_kept(held)}),
    "one whose base has a weak reference": (True, lambda held: {"x": weakly_kept(held)[:]}),
    "one with a kept memoryview": (True, lambda held: {"x": kept(held, fresh().data).obj}),
    "one with a kept iterator": (True, lambda held: {"x": kept(held, fresh().flat).base}),
    "a kept subclass": (True, lambda held: {"x": kept(held, np.ma.array(fresh()))}),
    "one that came through DLPack": (True, lambda held: {"x": np.from_dlpack(kept(held, fresh()))}),
    "one that a kept object gives": (True, lambda held: {"x": kept(held, Wrapper())}),
    "a JAX array on the CPU": (True, lambda held: {"x": JaxArray("cpu", kept(held, fresh()))}),
    "a JAX array on a GPU": (False, lambda held: {"x": JaxArray("gpu", kept(held, fresh()))}),
    "a kept buffer": (
        True,
        lambda held: {"x": np.ndarray((3, 4, 2), np.float32, kept(held, bytearray(96)))},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_array_is_borrowed_if_the_user_can_reach_its_memory(case, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(Array=JaxArray))
    is_borrowed, make = CASES[case]
    held = []
    columns, borrowed = NewValues(make(held)).fit(SCHEMA, (3, 4), never_warn)
    assert columns[0].shape == (12, 2)
    assert borrowed == ({0} if is_borrowed else set())
