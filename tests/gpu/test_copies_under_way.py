"""A batch's memory is used again once it is dropped, though the GPU may not have copied it yet."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apex_replay as ar
from gpu import jax_on_gpu, keep_busy, needs_gpu, on_stream, random_bits, torch

pytestmark = [needs_gpu, pytest.mark.both]

ROWS, BATCHES = 64, 24
streams = pytest.mark.parametrize("stream", ["default", "side"])


# CUDA copies small and large arrays in different ways. All but the first size are recycled.
@pytest.fixture(params=[16, 1024, 8192, 65_536], ids=lambda width: f"{4 * ROWS * width >> 10}KiB")
def table(request, client):
    """The `obs` of each `id`."""
    obs = random_bits("int32", (256, request.param))
    client.insert({"id": np.arange(256), "obs": obs})
    return obs


@pytest.fixture
def learner(address, table):
    with ar.Learner(address, batch_size=ROWS, stratified=False) as learner:
        yield learner


def wrong_batches(table, found):
    """`found` has each batch's ids, as noted on the host, and its data on the GPU."""
    torch.cuda.synchronize()
    assert len(found) == BATCHES
    return sum(
        data["id"].tolist() != ids or not np.array_equal(data["obs"].cpu().numpy(), table[ids])
        for ids, data in found
    )


def moved_while_busy(batches, move):
    found = []
    for batch in itertools.islice(batches, BATCHES):
        keep_busy(0.01)
        found.append((batch.id.tolist(), move(batch).data))
    return found


@streams
@pytest.mark.parametrize("pins", [False, True])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_dropped_batches_arrive_whole(table, learner, stream, pins, non_blocking):
    def move(batch):
        return (batch.pin_memory() if pins else batch).to("cuda", non_blocking=non_blocking)

    with on_stream(stream):
        assert wrong_batches(table, moved_while_busy(learner, move)) == 0


@streams
def test_these_tests_would_see_a_race(table, learner, stream):
    """One pinned buffer for every batch is the mistake that the others look for."""
    pinned = torch.empty((ROWS, table.shape[1]), dtype=torch.int32, pin_memory=True)

    def move(batch):
        pinned.numpy()[:] = batch.obs
        batch.data["obs"] = pinned
        return batch.pin_memory().apply(lambda tensor: tensor.to("cuda", non_blocking=True))

    with on_stream(stream):
        assert wrong_batches(table, moved_while_busy(learner, move)) > 0


@streams
def test_a_batch_may_be_overwritten_as_soon_as_to_returns(table, learner, stream):
    def move(batch):
        moved = batch.to("cuda", non_blocking=True)
        batch.obs[:] = batch.id[:] = -1
        return moved

    with on_stream(stream):
        assert wrong_batches(table, moved_while_busy(learner, move)) == 0


def test_the_users_own_asynchronous_copies(table, learner):
    def move(batch):
        batch.to("cuda")  # which must not leave the batch's memory page-locked
        keep_busy(0.01)
        return batch.apply(lambda array: torch.from_numpy(array).to("cuda", non_blocking=True))

    assert wrong_batches(table, moved_while_busy(learner, move)) == 0


@streams
@pytest.mark.parametrize("pins", [False, True])
def test_a_blocking_move_is_ready_for_any_stream(table, learner, stream, pins):
    reader = torch.cuda.Stream()

    def move(batch):
        moved = (batch.pin_memory() if pins else batch).to("cuda")
        assert torch.cuda.current_stream().query()
        with torch.cuda.stream(reader):
            copy = moved.apply(torch.clone)
        reader.synchronize()
        return copy

    with on_stream(stream):
        assert wrong_batches(table, moved_while_busy(learner, move)) == 0


def test_the_way_back_is_always_waited_for(table, learner):
    batch = learner.sample()
    moved = batch.to("cuda")
    keep_busy()
    assert np.array_equal(moved.to("cpu", non_blocking=True).obs.numpy(), table[batch.id])


def test_threads_with_a_stream_each(table, learner):
    def work(_):
        with on_stream("side"):
            return moved_while_busy(learner, lambda batch: batch.to("cuda", non_blocking=True))

    with ThreadPoolExecutor(3) as pool:
        assert [wrong_batches(table, found) for found in pool.map(work, range(3))] == [0] * 3


def test_a_data_loader_that_pins(table, learner):
    def move(batch):
        assert batch.obs.is_pinned()
        return batch.to("cuda", non_blocking=True)

    loader = torch.utils.data.DataLoader(learner, batch_size=None, pin_memory=True)
    assert wrong_batches(table, moved_while_busy(loader, move)) == 0


def test_jax(table, learner):
    jax = jax_on_gpu()
    work, load = jax.jit(lambda x: x @ x), jax.numpy.ones((8192, 8192))
    found = []
    for batch in itertools.islice(learner, BATCHES):
        load = work(load)
        found.append((batch.id.tolist(), batch.apply(jax.device_put).obs))
    assert [np.array_equal(obs, table[ids]) for ids, obs in found] == [True] * BATCHES
