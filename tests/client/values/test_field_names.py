"""A name never gives other values than were stored under it: in a named tuple, or in a batch."""

import collections
import copy
import pickle
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording import inserter
from apex_replay_server import Local
from support import contents, no_timed_sealing

pytestmark = [pytest.mark.both, pytest.mark.slow_on_a_service]
XY, YX = collections.namedtuple("XY", "x y"), collections.namedtuple("YX", "y x")
AB = collections.namedtuple("AB", "a b")


def assert_x_below_y(*points):
    for point in points:
        assert (np.asarray(point.x) + 100 == point.y).all()


def point(kind, x):
    return kind(x=x, y=x + 100)


def test_inserts_of_any_client_are_matched_by_name(client, address):
    def row(outer, inner, x):
        return {"at": outer(x=point(inner, np.array([x])), y=np.full((1, 3), x, np.float32))}

    client.insert(row(XY, XY, 0))
    client.insert(row(XY, YX, 1))
    with ar.Client(address) as other:
        other.insert(row(YX, YX, 2))
        other.insert({"at": (([3], [103]), np.full((1, 3), 3.0))})
    at = client.get(contents(address).keys)["at"]
    assert (at._fields, at.x._fields) == (("x", "y"), ("x", "y"))
    assert at.x.x.tolist() == at.y[:, 0].tolist() == [0, 1, 2, 3]
    assert_x_below_y(at.x)


def test_other_names_are_refused(client, address):
    client.insert({"obs": XY([1], [2])})
    message = r"obs is a named tuple with the fields \('a', 'b'\), but the table has \('x', 'y'\)"
    with pytest.raises(ar.InvalidInput, match=message):
        client.insert({"obs": AB([1], [2])})
    client.clear()
    with ar.StepActor(address) as actor:
        actor.add(XY(0, 1), 0, 0, XY(1, 2), False)
        with pytest.raises(ar.InvalidInput, match="next_obs is a named tuple"):
            actor.add(XY(1, 2), 0, 0, AB(2, 3), False)


def test_an_insert_follows_the_names_that_another_client_brought_after_a_clear(client, address):
    client.insert({"at": point(XY, np.array([0]))})
    with ar.Client(address) as other:
        other.clear()
        other.insert({"at": point(YX, np.array([1]))})
    assert_x_below_y(client.get(client.insert({"at": point(XY, np.array([2]))}))["at"])


@pytest.mark.parametrize("envs", [None, 2])
@pytest.mark.parametrize("kind", [ar.Actor, ar.StepActor, ar.SequenceActor])
def test_an_actors_steps_are_matched_by_name(client, address, kind, envs):
    options = {"num_envs": envs, "autoreset": "same_step"}
    for kinds in ([XY, XY, YX], [YX, XY, YX]):  # the second actor finds a table with a schema
        with kind(address, **options) as actor:
            for time in range(9):
                now, then = kinds[time % 3], kinds[(time + 1) % 3]
                x = np.full(envs or (), time)
                state = {"state": point(now, x)} if kind is ar.SequenceActor else {}
                step = (point(now, x), point(then, x), 1.0, point(now, x + 1), time == 8)
                info = {"final_obs": point(YX, x + 1)}
                actor.add(*step, extras={"at": point(now, x)}, info=info, **state)
    batch = client.sample(64)
    if kind is ar.SequenceActor:
        assert (batch.mask.sum(axis=1) == 9).all()
        assert_x_below_y(batch.state, XY(*(part[:, :10] for part in batch.obs)))
        assert_x_below_y(XY(*(part[:, :9] for part in batch.action)))
    else:
        assert not batch.truncated.any()
        assert_x_below_y(batch.obs, batch.action, batch.next_obs, batch.extras["at"])


def test_two_places_may_have_the_same_names_in_different_orders(client, address):
    with ar.StepActor(address) as actor:
        for time, (one, other) in enumerate([(XY, YX), (XY, YX), (YX, XY), (XY, XY)]):
            actor.add(point(one, time), point(other, time), 0, point(one, time + 1), False)
    batch = client.sample(32)
    assert (batch.obs._fields, batch.action._fields) == (XY._fields, YX._fields)
    assert_x_below_y(batch.obs, batch.action, batch.next_obs)


def test_a_last_observation_with_variable_fields_is_matched_by_name(client, address):
    def observe(time):
        return XY(ar.Ragged([[time]]), ar.Ragged([[time + 100]]))

    with ar.StepActor(address, autoreset="same_step") as actor:
        actor.add(observe(0), 0, 0, observe(7), True, info={"final_obs": YX(y=[101], x=[1])})
    next_obs = client.sample(1).next_obs
    assert (next_obs.x[0].tolist(), next_obs.y[0].tolist()) == ([1], [101])


def test_a_sequence_ends_with_a_next_obs_that_was_in_another_order(client):
    x, flags = np.arange(3), np.zeros(3, bool)
    steps = {"obs": point(XY, x), "next_obs": point(YX, x + 1), "action": x, "reward": x}
    client.insert(steps | {"terminated": flags, "truncated": flags}, episode=0)
    assert_x_below_y(client.sample(1, window=ar.Sequence(3, whole=True)).obs)


def test_actors_that_both_begin_on_an_empty_table_swap_nothing(client, address):
    def add(actor, kind, time):
        actor.add(point(kind, time), 0, 0, point(kind, time + 1), False)

    with no_timed_sealing(), ar.StepActor(address) as first, ar.StepActor(address) as second:
        add(first, XY, 0)
        add(second, YX, 10)
        first.flush()
        with pytest.raises(ar.InvalidInput, match=r"\('y', 'x'\), but the table has \('x', 'y'\)"):
            second.flush()
        add(second, YX, 20)  # it starts afresh, in the table's order
    obs = client.get(contents(address).keys)["obs"]
    assert (obs.x.tolist(), obs.y.tolist()) == ([0, 20], [100, 120])


def test_a_mix_refuses_tables_whose_tuples_differ_in_order(serve):
    address = serve(tables={"a": {}, "b": {}}).address
    for table, kind in ("a", XY), ("b", YX):
        with ar.Client(address, table=table) as client:
            client.insert({"at": point(kind, np.array([0]))})
    with pytest.raises(ar.InvalidInput, match=r"but table 'a' has \('x', 'y'\)"):
        with ar.Learner(address, table=["a", "b"]) as learner:
            learner.sample()


def attributes_of_a_batch():
    names = {name for name in dir(ar.Batch) if not name.startswith("_")}
    return sorted(names - {"step_key"})  # which gives way to a field of its name


@pytest.mark.parametrize("name", attributes_of_a_batch())
def test_a_first_insert_refuses_a_field_that_a_batch_would_hide(client, name):
    with pytest.raises(ar.InvalidInput, match=f"a field '{name}'.*such as 'item_{name}'"):
        client.insert({"obs": [1], name: [2]})
    assert client.info().size == 0
    client.insert({"extras": {name: [2]}})
    assert client.sample(1).extras[name] == [2]


@pytest.mark.parametrize("name", ["key", "weight", "probability", "priority"])
def test_a_stored_table_with_such_a_field_goes_on(serve, tmp_path, name):
    with Local(data_dir=tmp_path / "data") as old, ar.Client(old) as client:
        with mock.patch.object(inserter, "check_not_hidden"):  # as release 0.2 did
            client.insert({name: [7]})
    address = serve(data_dir=tmp_path / "data").address
    with ar.Client(address) as client, ar.Learner(address, batch_size=2) as learner:
        client.insert({name: [7]})
        drawn = learner.sample()
        learner.update(drawn, [1, 2])
        copies = [copy.deepcopy(drawn), pickle.loads(pickle.dumps(drawn)), drawn.apply(np.abs)]
        for batch in [*copies, drawn]:
            for read in (getattr, ar.Batch.__getitem__):
                with pytest.raises(AttributeError, match=rf"batch.data.pop\('{name}'\)"):
                    read(batch, name)
            assert (len(batch), batch.data.pop(name).tolist()) == (2, [7, 7])
            assert 7 not in batch[name]
        client.export_to(tmp_path / "old.npz")
        client.clear()
        assert client.import_from(tmp_path / "old.npz") == 2
        assert next(client.scan()).data[name].tolist() == [7, 7]
