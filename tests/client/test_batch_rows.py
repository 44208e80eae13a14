"""batch[rows] and pickles keep all that a Batch has, and serve for `update` and `write`."""

import collections
import copy
import pickle

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local

Pair = collections.namedtuple("Pair", ["left", "right"])
ROWS = [slice(1, 6, 2), slice(0, 0), [5, 0, 0], [], np.array([-1, 2]), np.arange(8) % 3 == 0]


@pytest.fixture(scope="module")
def mix():
    with Local(tables={"a": {}, "b": {}}, writable=["value"], seed=0) as replay:
        for table, ids in ("a", np.arange(6)), ("b", np.arange(6, 12)):
            steps = {
                "id": ids,
                "value": np.zeros(6),
                7: ids + 7,
                "pair": Pair(ids, -ids),
                "tokens": ar.Ragged([[each] * (each % 4) for each in ids.tolist()], "int32"),
                "text": [str(each) for each in ids],
            }
            ar.Client(replay, table=table).insert(steps, 1.0 + ids, episode=0)
        yield replay


def learner_of(replay, **options):
    return ar.Learner(replay, table=["a", "b"], batch_size=8, window=ar.Sequence(2), **options)


def check_rows(part, batch, rows):
    for name in ("key", "weight", "probability", "priority", "step_key", "id", "text", "table"):
        own = getattr(part, name)
        assert own.tolist() == getattr(batch, name)[rows].tolist()
        assert own.flags.c_contiguous
        assert not np.shares_memory(own, getattr(batch, name))
    assert part[7].tolist() == batch[7][rows].tolist()
    assert (part.pair.right == -part.id).all()
    assert [row.tolist() for row in part.tokens] == [[n] * (n % 4) for n in part.id.flat]


@pytest.mark.parametrize("rows", ROWS)
def test_rows_have_every_field(mix, rows):
    batch = learner_of(mix).sample()
    check_rows(batch[rows], batch, rows)
    check_rows(pickle.loads(pickle.dumps(batch))[rows], batch, rows)


def test_several_batches_are_indexed_as_their_keys_are(mix):
    stack = learner_of(mix).sample(batches=3)
    for rows in np.s_[1:], np.s_[2, :], np.s_[:, ::2], stack.table == 1:
        check_rows(stack[rows], stack, rows)
    assert repr(stack).startswith("Batch(3 x 8 items with")
    with pytest.raises(KeyError, match=r"write batch\[2, :\]"):
        stack[2]


def test_rows_of_a_mix_are_updated_and_written_in_their_own_tables(mix):
    learner = learner_of(mix, fields="id", replace=False)
    part = pickle.loads(pickle.dumps(learner.sample()[::-1][:7]))
    assert "table" not in part.data
    assert set(part.table) == {0, 1}
    ids = part.id[:, 0]
    learner.update(part, ids + 100.0)
    learner.write(part, {"value": ids + 0.5})
    for table in "ab":
        (items,) = ar.Client(mix, table=table).scan()
        own = items.data["id"]
        assert ((items.priority > 99) == np.isin(own, ids)).all()
        assert (items.data["value"] == np.isin(own, ids) * (own + 0.5)).all()


@pytest.mark.parametrize("again", [copy.copy, copy.deepcopy, lambda batch: batch[:]])
def test_a_field_with_the_name_of_an_attribute_stays_apart(again):
    rows = np.arange(3)
    batch = again(ar.Batch(rows, rows + 10, rows, rows, {"weight": -rows, "step_key": rows + 5}))
    with pytest.raises(AttributeError, match="could mean"):
        batch.weight  # noqa: B018
    assert batch[1:].step_key.tolist() == [6, 7]
    assert batch.data.pop("weight").tolist() == [0, -1, -2]
    assert batch[1:].weight.tolist() == [11, 12]


def test_what_is_no_rows_is_refused(mix):
    batch = learner_of(mix).sample()
    for rows in [8], [0.5], np.ones(7, bool), ["id"], 1.5, (0, 1), np.array(1):
        with pytest.raises(IndexError, match="rows is"):
            batch[rows]
    with pytest.raises(KeyError, match=r"no field 0.*batch\[\[0\]\]"):
        batch[0]
    batch.data["mean"] = np.zeros(9)
    with pytest.raises(ar.InvalidInput, match="no row for each"):
        batch[:2]
