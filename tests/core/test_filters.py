"""`where` is read in one way at both ends, and compares as Python's own numbers do."""

import itertools
import math

import numpy as np
import pytest

from apex_replay._values.nests import flatten_rows
from apex_replay_core import filters
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput

pytestmark = pytest.mark.core

INF = math.inf
ENDS = [None, -INF, -(2**63), -1.5, -1, -0.0, False, 0.5, True, 255, 256, 2**53 + 1, 2**63 - 1]
ENDS += [2.0**63, 2**63 + 1, 2**64 - 1, 1e300, INF]


def matches(values, condition):
    schema = Schema(flatten_rows({"x": values}, (), None)[0])
    where = filters.from_proto(filters.to_proto(filters.checked({"x": condition})))
    ((_, low, high),) = filters.resolved(schema, where)
    codes = filters.codes_of(values)
    return ((codes >= low) & (codes <= high)).tolist()


@pytest.mark.parametrize(
    "values",
    [
        np.array([False, True]),
        np.array([0, 1, 255], np.uint8),
        np.array([-(2**63), -2, -1, 0, 2**53, 2**53 + 1, 2**53 + 2, 2**63 - 2, 2**63 - 1]),
        np.array([0, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1], np.uint64),
        np.array([np.nan, -np.nan, -INF, -1.5, -5e-324, -0.0, 0.0, 5e-324, 0.5, 1e300, INF]),
        np.array([np.nan, -INF, -1.5, -0.0, 0.5, 255, 65504, INF], np.float16),
    ],
    ids=lambda values: values.dtype.name,
)
def test_every_range_of_every_dtype_is_exact(values):
    for low, high in itertools.product(ENDS, ENDS):
        least, most = -INF if low is None else low, INF if high is None else high
        if least <= most:
            expected = [least <= value <= most for value in values.tolist()]
            assert matches(values, (low, high)) == expected, (low, high)


def test_an_end_is_rounded_as_the_stored_values_were():
    values = np.array([0, 0.1, 0.7], np.float32)
    assert matches(values, 0.1) == matches(values, np.float32(0.1)) == [False, True, False]
    assert matches(values, (0.1, 0.7)) == matches(values, (1e-60, None)) == [False, True, True]


def test_ordinary_variations_are_one_filter():
    where = filters.checked({"extras.task": 3, "a": (1, None)})
    assert filters.checked({"a": (np.array(1), None), "extras": {"task": np.uint8(3)}}) == where
    assert filters.describe(where) == "a >= 1 and extras.task == 3"
    assert filters.checked({}) is None


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("x > 1", "must be a dict"),
        ({0: 1}, "has the key 0"),
        ({"x": [1, 3]}, r"'x'\] has \[1, 3\].*a tuple \(low, high\)"),
        ({"x": (1, 2, 3)}, r"a tuple \(low, high\)"),
        ({"x": None}, "has None"),
        ({"x": "a"}, "takes a number"),
        ({"x": np.ones(2)}, "takes a number"),
        ({"x": (math.nan, None)}, "NaN equals nothing"),
        ({"x": (2, 1)}, "no value lies"),
        ({"x": 10**5000}, "over 64 bits"),
        ({"a.b": 1, "a": {"b": 2}}, "'a.b' twice"),
        (dict.fromkeys("abcdefghi", 1), "9 fields; the limit is 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_filters_are_refused(where, message):
    with pytest.raises(InvalidInput, match=message):
        filters.checked(where)
