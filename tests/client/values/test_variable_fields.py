"""Text, bytes, Ragged and Objects, and the other forms of nest, through a Client."""

import collections
import dataclasses
import pickle
import types

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core import limits
from support import assert_same, contents, unchanging

pytestmark = [pytest.mark.both, pytest.mark.slow_on_a_service, pytest.mark.core]

TEXTS = ["", "a\0\0", "ünï 字 🙂", "half \ud83d", "x" * 5000]
OBJECTS = [None, {"a": [1, 2.5, float("nan")], 7: b"\0"}, True, [-(2**63), 2**64 - 1, "\ud83d"], ""]
Point = collections.namedtuple("Point", ["x", "y"])


def columns(objects=ar.Objects):
    return {
        "id": np.arange(5),
        "text": TEXTS,
        "pair": [[text, "!"] for text in TEXTS],
        "blob": (b"", b"\0", b"\xff\0", b"a", b"a"),
        "tokens": ar.Ragged([[1, 2, 3], [], [4], [5] * 999, []], dtype="int32"),
        "graph": {"nodes": ar.Ragged([np.full((n, 2, 3), n, "f") for n in (0, 4, 1, 0, 2)])},
        "meta": objects(OBJECTS),
    }


def expected(ids):
    stored = columns(list) | {"blob": list(columns()["blob"])}
    listed = {name: [stored[name][i] for i in ids] for name in ("text", "pair", "blob", "meta")}
    nodes = stored["graph"]["nodes"][ids]
    return listed | {"id": ids, "tokens": stored["tokens"][ids], "graph": {"nodes": nodes}}


@pytest.mark.parametrize("shards", [1, 3])
def test_every_kind_comes_back_from_every_way_of_reading(serve, shards):
    address = serve(shards=shards).address
    with ar.Client(address) as client:
        keys = client.insert(columns())
        assert_same(client.get(keys[::-1]), expected(np.arange(5)[::-1]))
        assert_same((batch := client.sample(64)).data, expected(batch.id))
        for items in client.scan(page=2):
            assert_same(items.data, expected(items.data["id"]))
        assert client.info().fields == {
            "id": ("int64", ()),
            "text": (str, ()),
            "pair": (str, (2,)),
            "blob": (bytes, ()),
            "tokens": ("int32", (None,)),
            "graph.nodes": ("float32", (None, 2, 3)),
            "meta": (object, ()),
        }
    for shared_memory in (True, False):
        with ar.Learner(address, batch_size=7, shared_memory=shared_memory) as learner:
            for batch in [learner.sample() for _ in range(40)]:  # none may change later
                assert_same(batch.data, expected(batch.id))


def test_a_queue_and_a_mix_take_them(serve):
    address = serve(tables={"a": {}, "b": {}, "queue": {"sampler": "fifo"}}).address
    for table in ("a", "b", "queue"):
        with ar.Client(address, table=table) as client:
            client.insert(columns())
    with ar.Learner(address, table="queue", batch_size=2) as learner:
        assert_same(learner.sample().data, expected(np.arange(2)))
    with ar.Client(address, table="queue") as client:  # with what that learner gave back
        assert_same(client.sample(3).data, expected(np.arange(2, 5)))
    with ar.Learner(address, table={"a": 1, "b": 1}, batch_size=20) as learner:
        data = learner.sample().data
        assert data.pop("table").sum() == 10
        assert_same(data, expected(data["id"]))


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda texts: np.array(texts, object)])
def test_texts_may_come_in_any_container(client, form):
    assert client.get(client.insert({"t": form(["é", "bc"])}))["t"].tolist() == ["é", "bc"]


def test_what_comes_back_can_go_in_again(client):
    batch = client.get(client.insert(columns()))
    assert_same(client.get(client.insert(batch | {"meta": ar.Objects(batch["meta"])})), batch)


def test_storage_follows_the_real_lengths_and_a_repeated_text_is_stored_once(client):
    lengths = np.random.default_rng(0).integers(100, 16_000, 200)
    rows = [np.random.default_rng(n).integers(2**31, size=n, dtype="i4") for n in lengths]
    client.insert({"tokens": ar.Ragged(rows), "prompt": ["p" * 20_000] * 200})
    assert 4 * lengths.sum() < client.info().size_bytes < 1.02 * 4 * lengths.sum()


def test_later_rows_are_cast_and_empty_ones_fit_any_field(client):
    client.insert({"x": ar.Ragged([np.ones((1, 3), "f")])})
    for rows in ([[]], [None], [np.zeros(0, int)], [[[1, 2, 3]]]):
        got = client.get(client.insert({"x": ar.Ragged(rows)}))["x"]
        assert_same(got, ar.Ragged(rows, "float32", (3,)))


def nested(depth):
    return [nested(depth - 1)] if depth else 0


REFUSED = {
    "ar.Ragged(rows), or ar.Ragged([row])": lambda: {"x": [[1, 2], [3]]},
    "x is int64 of shape (3,), but the table has Ragged int8 of shape (n,). If its": lambda: {
        "x": [[1, 2, 3]]
    },
    "x is text, but the table has Ragged int8": lambda: {"x": ["a"]},
    "cannot hold its value 300": lambda: {"x": ar.Ragged([[300]])},
    "shape (n, 2), but": lambda: {"x": ar.Ragged([[[1, 2]]])},
    "row 0 of a Ragged is one number": lambda: {"x": ar.Ragged([1, 2])},
    "only its first axis may differ": lambda: {"x": ar.Ragged([[[1]], [[1, 2]]])},
    "must have 1 rows": lambda: {"a": [1], "x": ar.Ragged([[1], [2]])},
    "the type bytes and str": lambda: {"x": ["a", b"b"]},
    "value 1 of x cannot be stored: it holds a tuple": lambda: {"x": ar.Objects([1, [(2,)]])},
    "numpy.float64": lambda: {"x": ar.Objects([{"a": np.float64(1)}])},
    "holds a set": lambda: {"x": ar.Objects([{1}])},
    "more than 64 bits": lambda: {"x": ar.Objects([2**64])},
    "more than 32 levels": lambda: {"x": ar.Objects([nested(33)])},
    "bytes as msgpack": lambda: {"x": ar.Objects([bytes(limits.OBJECT_BYTES)])},
    "Objects([value])": lambda: {"x": ar.Objects({"a": 1})},
}


def test_what_cannot_be_stored_is_refused_by_name_and_changes_nothing(client):
    with pytest.raises(ar.InvalidInput, match="every row of x is empty"):
        client.insert({"x": ar.Ragged([[], []])})
    client.insert({"x": ar.Ragged([[]], dtype="int8")})
    before = unchanging(client.info())
    for message, data in REFUSED.items():
        with pytest.raises(ar.InvalidInput) as caught:
            client.insert(data())
        assert message in str(caught.value)
    assert unchanging(client.info()) == before
    client.clear()
    assert client.get(client.insert({"x": ar.Objects([nested(32)])}))["x"][0] == nested(32)


@pytest.mark.slow
def test_one_row_may_nearly_fill_an_item(client, address):
    row = np.arange(limits.ITEM_BYTES // 4 - 16, dtype=np.int32)
    keys = client.insert({"x": ar.Ragged([[1], row, [2]], "int32")}, [0, 1, 0])
    with pytest.raises(ar.InvalidInput, match="row 1 has 268,435,460 bytes, but the limit"):
        client.insert({"x": ar.Ragged([[1], np.zeros(limits.ITEM_BYTES // 4, "i4")], "int32")})
    with ar.Learner(address, batch_size=1, prefetch=0) as learner:
        assert np.array_equal(learner.sample().x[0], row)
    assert client.delete(keys[1]) == 1
    assert client.info().size_bytes < 100


@dataclasses.dataclass
class Pose:
    at: Point
    tool: None = None


def test_other_forms_of_nest(client, address):
    arms = types.MappingProxyType({2: [7], np.int64(-1): [8], "both": [9]})
    client.insert({"pose": Pose(Point([1], ["y"])), "arms": arms, 0: [5]})
    batch = client.sample(1)
    assert_same(
        batch.data, {"pose": {"at": ([1], ["y"]), "tool": None}, "arms": dict(arms), 0: [5]}
    )
    assert (list(batch.arms), batch[0], repr(batch)) == (
        [2, -1, "both"],
        [5],
        "Batch(1 items with pose, arms, 0)",
    )
    for copy in (batch, batch.apply(np.negative), pickle.loads(pickle.dumps(batch))):
        assert copy.pose["at"].y == ["y"]
    # The order is the first insert's. A plain tuple goes by position, and a named one by name.
    for at in (([2], ["z"]), collections.namedtuple("Other", ["y", "x"])(["w"], [3])):
        client.insert({"pose": Pose(at), "arms": arms, 0: [5]})
    assert contents(address).data["pose"]["at"][0].tolist() == [1, 2, 3]


def test_a_tuples_names_follow_a_clear(client, address):
    with ar.Learner(address, batch_size=1, prefetch=0) as learner:
        for at in (Point([1], [2]), ([1], [2]), collections.namedtuple("Other", "a b")([1], [2])):
            client.clear()
            client.insert({"at": at})
            assert getattr(learner.sample().at, "_fields", None) == getattr(at, "_fields", None)


def test_params_may_hold_text_and_named_tuples(client):
    version = client.publish({"run": "é\0", "state": [Point(np.ones(2), ""), None]})
    params = client.fetch_params()
    assert (params.version, params.data["run"], params.data["state"][0].y) == (version, "é\0", "")
    assert client.publish({"run": "later"}) > version


@pytest.mark.service_only
def test_a_ragged_as_users_read_it():
    rows = ar.Ragged([[1, 2], [], [3]])
    assert ([row.tolist() for row in rows], rows[-1].tolist(), len(rows)) == (
        [[1, 2], [], [3]],
        [3],
        3,
    )
    assert (rows.lengths.tolist(), rows.values.tolist()) == ([2, 0, 1], [1, 2, 3])
    assert rows.padded().tolist() == [[1, 2], [0, 0], [3, 0]]
    assert rows[::-2].padded(-1, 3).tolist() == [[3, -1, -1], [1, 2, -1]]
    assert rows[rows.lengths > 5].padded().shape == (0, 0)
    with pytest.raises(ar.InvalidInput, match="a row has 2 elements"):
        rows.padded(length=1)
    with pytest.raises(ar.InvalidInput, match="cannot hold its value nan"):
        rows.padded(np.nan)
    with pytest.raises(IndexError):
        rows[3]
