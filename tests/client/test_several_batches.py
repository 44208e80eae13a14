"""Learner.sample(batches=K) gives what K calls would, all at once or not at all."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._values.tensors import map_leaves
from apex_replay_server import Local
from support import eventually

pytestmark = [pytest.mark.both, pytest.mark.slow_on_a_service]
on_demand_and_ahead = pytest.mark.parametrize("prefetch", [0, None])


def insert(client, start, stop):
    ids = np.arange(start, stop)
    return client.insert({"id": ids}, 1.0 + ids % 7)


def insert_episodes(client, lengths):
    for number, length in enumerate(lengths):
        ids = 100 * number + np.arange(length)
        steps = {
            "obs": ids.astype(np.float32),
            "next_obs": ids.astype(np.float32) + 1,
            "action": ids,
            "reward": np.ones(length, np.float32),
            "terminated": np.arange(length) == length - 1,
            "truncated": np.zeros(length, bool),
            "extras": {
                "tokens": ar.Ragged([[each] * (1 + each % 3) for each in ids]),
                "text": [f"step {each}" for each in ids],
                "meta": ar.Objects([f"object {each}" for each in ids]),
            },
        }
        client.insert(steps, 1.0 + ids % 5, episode=number)


def plain(nest):
    def listed(leaf):
        return [row.tolist() for row in leaf] if isinstance(leaf, ar.Ragged) else leaf.tolist()

    return map_leaves(listed, nest)


def contents(batch):
    """Keys go by the clock, so only their differences are the same in two runs."""
    keys = getattr(batch, "step_key", batch.key)
    keys = np.where(keys < 0, keys, keys - batch.key.min())
    return plain([keys, batch.weight, batch.probability, batch.priority, batch.data])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"replace": False, "fields": ["action", "extras.tokens"]},
        {"window": ar.Sequence(3), "where": {"action": (100, None)}},
        {"window": ar.NStep(lambda count: 1 + count // 2, lambda count: 0.9 - count / 100)},
    ],
)
def test_a_seeded_local_gives_the_batches_of_single_calls(options):
    def learner(replay):
        insert_episodes(ar.Client(replay), [5, 9, 2, 7])
        return ar.Learner(replay, batch_size=4, beta=ar.Linear(0.1, 1, 8), **options)

    with Local(seed=1) as first, Local(seed=1) as second:
        one, other = learner(first), learner(second)
        for count in (3, 1, 4):
            stack = one.sample(batches=count)
            assert len(stack) == count
            assert stack.action.flags.c_contiguous
            for index in range(count):
                assert contents(stack[index, :]) == contents(other.sample())
        assert one.state_dict() == other.state_dict()


def test_a_local_stacks_the_steps_that_its_actor_still_holds():
    def run(take):
        with Local(seed=2) as replay, ar.Actor(replay, n_step=1) as actor:
            learner = ar.Learner(replay, batch_size=4)
            found = []
            for step in range(12):
                actor.add(np.float32([step]), step, 1.0, np.float32([step + 1]), False)
                found += map(contents, take(learner)) if step else []
            return found

    def stacked(learner):
        stack = learner.sample(batches=3)
        return [stack[index, :] for index in range(3)]

    assert run(stacked) == run(lambda learner: [learner.sample() for _ in range(3)])


@pytest.mark.parametrize("options", [{"sampler": "fifo"}, {"max_uses": 1}])
def test_a_close_from_another_thread_gives_back_the_first_batches(serve, options):
    address = serve(**options).address
    with ar.Client(address) as client, ThreadPoolExecutor() as pool:
        insert(client, 0, 8)
        learner = ar.Learner(address, batch_size=4)
        waiting = pool.submit(learner.sample, batches=3)
        eventually(lambda: client.info().sampled == 8)
        learner.close()
        assert isinstance(waiting.exception(), ar.ReplayError)
        assert sorted(client.sample(8).id) == list(range(8))


@on_demand_and_ahead
def test_each_batch_has_its_own_strata_and_weights(serve, prefetch):
    address = serve(shards=2, alpha=1.0).address
    with ar.Client(address) as client:
        client.insert({"id": np.arange(8)}, np.ones(8))
        with ar.Learner(address, batch_size=8, beta=1, prefetch=prefetch) as learner:
            stack = learner.sample(batches=5)
            assert (np.sort(stack.id) == np.arange(8)).all()  # one item for each stratum
            learner.update(stack, stack.id + np.arange(5)[:, None])
            learner.flush()
        with ar.Learner(address, batch_size=2, beta=1, prefetch=prefetch) as learner:
            stack = learner.sample(batches=40)
    np.testing.assert_allclose(stack.priority, stack.id + 4, rtol=1e-5)  # the last batch wins
    least = stack.priority.min(axis=1, keepdims=True)
    np.testing.assert_allclose(stack.weight, least / stack.priority, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.service_only
@on_demand_and_ahead
def test_stacks_that_share_a_rounds_memory_have_their_own_rows(client, address, prefetch):
    ids = np.arange(50)
    rows = [[each] * (each % 4) for each in ids.tolist()]
    keys = client.insert({"id": ids, "wide": ids.repeat(999).reshape(50, -1), "x": ar.Ragged(rows)})
    with ar.Learner(address, batch_size=8, prefetch=prefetch) as learner:
        stacks = [learner.sample(batches=count) for count in [6] * 30 + [None, 4, 4, 7, 2]]
    for stack in stacks:
        assert (keys[stack.id] == stack.key).all()
        assert (stack.wide == stack.id[..., None]).all()
        assert [row.tolist() for row in stack.x] == [rows[each] for each in stack.id.flat]
        stack.wide[:] = stack.id[:] = stack.x.values[:] = -1  # which must reach no other


def test_each_batch_of_a_mix_has_its_shares_and_takes_updates_and_writes(serve):
    address = serve(tables={"a": {}, "b": {}}, writable=["value"]).address
    with ar.Client(address, table="a") as a, ar.Client(address, table="b") as b:
        for client, ids in (a, np.arange(10)), (b, np.arange(10, 20)):
            client.insert({"id": ids, "value": np.zeros(10)})
        with ar.Learner(address, table={"a": 3, "b": 1}, batch_size=8, fields="id") as learner:
            stack = learner.sample(batches=6)
            assert (stack.table.sum(axis=1) == 2).all()
            assert (stack.table == (stack.id >= 10)).all()
            learner.update(stack, stack.id + 2.0)
            learner.write(stack, {"value": stack.id + 0.5})
            learner.flush()
        for items in (*a.scan(), *b.scan()):
            ids = items.data["id"]
            was_drawn = np.isin(ids, stack.id)
            np.testing.assert_allclose(items.priority, np.where(was_drawn, ids + 2, 1), rtol=1e-5)
            assert (items.data["value"] == was_drawn * (ids + 0.5)).all()


def test_episodes_are_padded_to_the_longest_of_all(client, address):
    lengths = [2, 6, 3]
    insert_episodes(client, lengths)
    with ar.Learner(address, batch_size=1, window=ar.Episode()) as learner:
        stack = learner.sample(batches=60)
    assert set(stack.mask.sum(axis=-1).flat) == set(lengths)
    whole = client.get(stack.key[:, 0], window=ar.Episode())
    assert plain(stack[:, 0].data) == plain(whole)
    assert ((stack.step_key == -1) == ~stack.mask).all()
    assert stack.obs.shape == (60, 1, 7)


@on_demand_and_ahead
@pytest.mark.parametrize("options", [{"sampler": "fifo"}, {"max_uses": 1}])
def test_a_timeout_halfway_uses_up_no_item(serve, options, prefetch):
    address = serve(**options).address
    with ar.Client(address) as client:
        insert(client, 0, 20)
        with ar.Learner(address, batch_size=4, prefetch=prefetch, timeout=0.3) as learner:
            seen = [*learner.sample(batches=2).id.flat]
            with pytest.raises(ar.ReplayTimeout):
                learner.sample(batches=4)
            assert learner.state_dict()["batches"] == 2
            seen += [*learner.sample(batches=2).id.flat]
            with pytest.raises(ar.ReplayTimeout):
                learner.sample(batches=2)
        seen += [*client.sample(4).id]
        assert client.info().size == 0
    assert (seen if "sampler" in options else sorted(seen)) == list(range(20))


def test_a_queue_gives_more_than_it_holds_while_it_is_filled(serve):
    address = serve(sampler="fifo", capacity=4).address
    with ar.Client(address) as client, ar.Learner(address, batch_size=4) as learner:
        filler = threading.Thread(target=lambda: [insert(client, i, i + 4) for i in (0, 4, 8)])
        filler.start()
        assert learner.sample(batches=3).id.tolist() == np.arange(12).reshape(3, 4).tolist()
        filler.join()


@on_demand_and_ahead
@pytest.mark.parametrize("fresh_first", [False, True])
def test_a_timeout_costs_no_part_of_the_ratio_and_no_fresh_item(serve, prefetch, fresh_first):
    address = serve(samples_per_insert=1, min_size=4, ratio_tolerance=8).address
    options = {"batch_size": 4, "prefetch": prefetch, "fresh_first": fresh_first, "timeout": 0.3}
    with ar.Client(address) as client, ar.Learner(address, **options) as learner:
        insert(client, 0, 4)
        learner.sample(batches=2)  # which is all that the tolerance allows
        insert(client, 4, 12)
        with pytest.raises(ar.ReplayTimeout, match="actors"):
            learner.sample(batches=3)
        stack = learner.sample(batches=2)
        with pytest.raises(ar.ReplayTimeout):
            learner.sample()
    if fresh_first:
        assert stack.id.tolist() == [[4, 5, 6, 7], [8, 9, 10, 11]]
        assert stack.fresh.all()


def test_delete_takes_several_batches(client, address):
    insert(client, 0, 4)
    with ar.Learner(address, batch_size=4, replace=False) as learner:
        stack = learner.sample(batches=2)
    with pytest.raises(ar.InvalidInput, match="must have one axis"):
        client.delete(stack.key)
    assert client.delete(stack[:, :1]) == len(set(stack.id[:, 0]))


def test_a_bad_count_or_beta_draws_nothing(client, address):
    insert(client, 0, 4)
    with ar.Learner(address, batch_size=2, beta=lambda count: 1 - count) as learner:
        for count in (0, 1.5, True, 2**20):
            with pytest.raises(ar.InvalidInput, match="batches is"):
                learner.sample(batches=count)
        with pytest.raises(ar.InvalidInput, match=r"beta\(2\)"):
            learner.sample(batches=3)
        assert client.info().sampled == 0
        with pytest.raises(ar.InvalidInput, match=r"\(2, 2\)"):
            learner.update(learner.sample(batches=2), np.ones(4))
