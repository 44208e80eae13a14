"""Rows inserted one at a time take at most 1.3 times the bytes of the same rows together."""

import numpy as np
import pytest

import apex_replay as ar
import images
from apex_replay._values.nests import flatten_rows
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.schema import Schema
from apex_replay_server import Local
from apex_replay_server.table.store.store import Store
from support import assert_same, contents, no_timed_sealing, rows

MOST = 1.3
SLOT_BYTES = 24  # in the index and the tree


def observations(kind, count, seed):
    rng = np.random.default_rng(seed)
    if kind in ("tiny", "vectors"):
        return rng.random((count, 1 if kind == "tiny" else 40), np.float32)
    frames = images.game(rng, count + 3, (32, 32))
    frames[:, 20:24] = images.noise(rng, count + 3, (4, 32))  # as much change as Atari has
    return images.stacks(frames, 4, lambda stack: np.stack(stack, 0 if kind == "stacks" else -1))


def played(kind, steps, streams, are_steps):
    """The rows of some environments that step in turn, and the environment of each row."""
    obs = np.stack([observations(kind, steps + 1, seed) for seed in range(streams)], axis=1)
    obs = obs.reshape(-1, *obs.shape[2:])
    data = {"obs": obs[:-streams], "reward": np.arange(steps * streams, dtype=np.float32)}
    if not are_steps:
        data["next_obs"] = obs[streams:]
    return data, np.tile(np.arange(streams), steps)


def stores(data, names, parts, are_steps, capacity=10**9):
    """Yields a store after each of these parts of the rows has come."""
    nest, arrays = flatten_rows(data, (), None)
    schema, store = Schema(nest, are_steps), Store(len(names), 0)
    encoder, streams = Encoder(schema), names.max() + 1
    for part in parts:
        position = part[0] // streams
        for block in encoder.blocks([array[part] for array in arrays], len(part), len(part)):
            runs = np.array([names[part[0]], position, block.items, 0], np.int64).tobytes()
            store.append(schema, block._replace(runs=runs if are_steps else b""), 0)
            position += block.items
        store.remove(store.index.oldest(max(len(store.index) - capacity, 0)))
        yield store


def held_bytes(data, names, parts, are_steps):
    """All that a store holds for these rows, if they come in these parts: not only the blocks."""
    *_, store = stores(data, names, parts, are_steps)
    return store.memory().blocks + store.memory().lists + SLOT_BYTES * len(names)


@pytest.mark.parametrize(
    ("kind", "streams", "are_steps"),
    [
        ("tiny", 1, False),
        ("tiny", 4, True),
        ("vectors", 3, False),
        ("stacks", 1, True),
        ("stacks", 4, False),
        pytest.param("stacks", 12, True, marks=pytest.mark.slow),
        pytest.param("channels last", 12, False, marks=pytest.mark.slow),
    ],
)
def test_a_store_holds_little_more_for_single_rows(kind, streams, are_steps):
    data, names = played(kind, max(600 // streams, 150), streams, are_steps)
    by_stream = [np.flatnonzero(names == name) for name in range(streams)]
    together = held_bytes(data, names, by_stream, are_steps)
    assert held_bytes(data, names, np.arange(len(names))[:, None], are_steps) < MOST * together


@pytest.mark.slow
@pytest.mark.parametrize("are_steps", [False, True])
def test_a_small_full_table_of_many_streams_holds_little_more_on_average(are_steps):
    streams, capacity = 32, 512
    data, names = played("stacks", 50, streams, are_steps)
    by_stream = [np.flatnonzero(names[:capacity] == name) for name in range(streams)]
    *_, together = stores(data, names, by_stream, are_steps)
    sizes = []
    for store in stores(data, names, np.arange(len(names))[:, None], are_steps, capacity):
        sizes.append(store.size_bytes)
        if len(sizes) % 100 == 0:
            numbers = store.index.live_among(store.index.span)
            found = store.locate(numbers).column(store._used_tail.merger.schema, int(not are_steps))
            assert np.array_equal(found, data["obs"][numbers])
    assert np.mean(sizes[capacity:]) < MOST * together.size_bytes


@pytest.mark.both
@pytest.mark.slow
@pytest.mark.parametrize("are_steps", [False, True])
def test_single_inserts_stay_small_and_exact_through_a_restart(serve, tmp_path, are_steps):
    data, names = played("stacks", 200, 2, are_steps)
    episodes = names if are_steps else None
    with ar.Client(serve().address) as client:
        client.insert(data, episode=episodes)
        most_bytes = MOST * client.info().size_bytes
    service = serve(data_dir=tmp_path)
    with ar.Client(service.address) as client:
        keys = [
            client.insert(rows(data, [row]), [row + 1.0], episodes[[row]] if are_steps else None)
            for row in range(len(names))
        ]
        assert client.info().size_bytes < most_bytes
    before = contents(service.address)
    assert_same(before.data, data)
    assert before.keys.tolist() == np.concatenate(keys).tolist()
    service.close()
    service = serve(data_dir=tmp_path)
    assert_same(tuple(contents(service.address)), tuple(before))
    with ar.Client(service.address) as client:
        assert client.info().size_bytes < most_bytes


@pytest.mark.both
@pytest.mark.slow
@pytest.mark.parametrize("actor_class", [ar.Actor, ar.StepActor])
def test_an_actor_that_flushes_at_every_step_takes_little_more(serve, actor_class):
    streams, sizes = 4, []
    data, _ = played("stacks", 300, streams, are_steps=False)
    zeros, never = np.zeros(streams), np.zeros(streams, bool)
    for flushes in (False, True):
        address = serve().address
        with (
            no_timed_sealing(),
            actor_class(address, num_envs=streams, autoreset="disabled") as actor,
        ):
            for start in range(0, len(data["obs"]), streams):
                step = rows(data, slice(start, start + streams))
                actor.add(step["obs"], zeros, zeros, step["next_obs"], never, never)
                if flushes:
                    actor.flush()
        with ar.Client(address) as client:
            sizes.append(client.info().size_bytes)
    assert sizes[1] < MOST * sizes[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*max_bytes")
@pytest.mark.parametrize(("streams", "are_steps"), [(6, False), (6, True)])
def test_a_table_that_single_rows_have_filled_loses_none_at_a_restart(tmp_path, streams, are_steps):
    """A restore merges other blocks together than the running table did."""
    data, names = played("stacks", 2400 // streams, streams, are_steps)
    before = None
    for some in np.array_split(np.arange(len(names)), 6):
        with Local(data_dir=tmp_path, max_bytes=200_000) as replay, ar.Client(replay) as client:
            if before:
                assert_same(tuple(contents(replay)), tuple(before))
            for row in some:
                client.insert(rows(data, [row]), episode=names[[row]] if are_steps else None)
            before = contents(replay)
    assert 200 < len(before.keys) < 1000
