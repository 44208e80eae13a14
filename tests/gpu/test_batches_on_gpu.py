"""Batches arrive on the GPU with every byte as it was."""

import io
from collections import namedtuple

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core.dtypes import DTYPES
from gpu import TORCH_DTYPES, assert_moved, jax_on_gpu, needs_gpu, on_host, random_bits, torch
from support import assert_same

pytestmark = [needs_gpu, pytest.mark.both]

Arm = namedtuple("Arm", ["angle", "grip"])
MOVES = {
    "blocking": lambda batch: batch.to("cuda"),
    "non_blocking": lambda batch: batch.to("cuda:0", non_blocking=True),
    "pinned": lambda batch: batch.pin_memory().to(0),
    "pinned_non_blocking": lambda batch: batch.pin_memory().to("cuda", non_blocking=True),
    "twice": lambda batch: batch.to("cuda").to(torch.device("cuda"), non_blocking=True),
}


@pytest.fixture(params=MOVES)
def move(request):
    return MOVES[request.param]


@pytest.fixture
def nested(client):
    """A batch with a field of every kind."""
    obs = {"camera": random_bits("uint8", (3, 4, 84, 84)), 7: Arm(np.ones((3, 2)), [5, 6, 7])}
    nodes = ar.Ragged([random_bits("float32", (count, 2)) for count in (2, 0, 5)])
    others = {"text": ["a", "", "é"], "meta": ar.Objects([{"a": 1}, None, 2]), "nothing": None}
    client.insert({"obs": obs, "nodes": nodes, "empty": np.ones((3, 0)), **others}, [1, 2, 3])
    return client.sample(65)


@pytest.mark.parametrize("shape", [(), (3,), (20_001,)])
def test_every_dtype(client, move, shape):
    data = {name: random_bits(name, (9, *shape)) for name in TORCH_DTYPES}
    client.insert({"id": np.arange(9), **data})
    batch = client.sample(33)
    assert_moved(move(batch), batch)
    for name in TORCH_DTYPES:
        assert_same(batch[name], data[name][batch.id])


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("stored", ["float64", "bfloat16", "float8_e4m3fn", "float8_e3m4"])
@pytest.mark.parametrize("wanted", ["float32", "bfloat16"])
def test_floats_are_cast_on_their_way(client, stored, wanted, non_blocking):
    client.insert({"x": np.array([[0.5, -3, 12]]).astype(DTYPES[stored]), "id": [7]})
    dtype = getattr(torch, wanted)
    moved = client.sample(2).to("cuda", dtype=dtype, non_blocking=non_blocking)
    assert (moved.x.dtype, moved.weight.dtype, moved.id.dtype) == (dtype, dtype, torch.int64)
    assert moved.x.is_cuda
    assert moved.x.tolist() == [[0.5, -3, 12]] * 2


def test_nests_ragged_text_and_objects(client, nested, move):
    moved = move(nested)
    assert_moved(moved, nested)
    assert moved.obs[7]._fields == Arm._fields
    assert client.update(moved, torch.full((65,), 2.0, device="cuda")) == 3
    assert client.info().mass == 6


def test_pinning(nested):
    for batch in (nested, nested.to("cuda"), nested.pin_memory()):
        assert_moved(batch.pin_memory(), nested, lambda t: t.is_pinned() or not t.numel())


def test_the_default_device_changes_nothing(nested):
    with torch.device("cuda"):
        on_cpu, pinned, moved = nested.to("cpu"), nested.pin_memory(), nested.to("cuda")
    assert on_cpu.obs["camera"].data_ptr() == nested.obs["camera"].ctypes.data
    assert_moved(pinned, nested, lambda t: t.is_pinned() or not t.numel())
    assert_moved(moved, nested)


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_a_ragged_is_padded_and_indexed_on_the_gpu(client, dtype):
    client.insert({"x": ar.Ragged([random_bits(dtype, (n, 2), n) for n in (2, 0, 5)])})
    batch = client.sample(9)
    moved = batch.to("cuda").x
    assert_same(on_host(moved.padded(1, 6)), batch.x.padded(1, 6))
    assert_same(on_host(moved[3]), batch.x[3])
    for index in (slice(1, None), [8, 0, 0], np.arange(9) % 2 == 0):
        assert_same(on_host(moved[index].values), batch.x[index].values)
        assert moved[index].lengths.tolist() == batch.x[index].lengths.tolist()


def test_a_ragged_takes_indices_that_are_on_the_gpu(client):
    client.insert({"x": ar.Ragged([[1, 2], [], [3]])})
    batch = client.sample(9)
    moved = batch.to("cuda").x
    assert moved[moved.lengths > 1].values.tolist() == batch.x[batch.x.lengths > 1].values.tolist()
    assert moved[moved.lengths.argmax()].tolist() == [1, 2]
    assert moved[moved.lengths.argsort()].lengths.tolist() == sorted(batch.x.lengths)


def distance(achieved, goal, info):
    return (torch.as_tensor(achieved - goal, device="cuda")).abs().sum(1)


@pytest.mark.parametrize(
    "window", [ar.NStep(3), ar.Sequence(4, burn_in=2), ar.Hindsight(distance)], ids=type
)
def test_windows(address, client, move, window):
    def observe(t):
        return {"achieved_goal": np.float32([t, t]), "desired_goal": np.float32([-1, -1])}

    with ar.StepActor(address) as actor:
        for t in range(20):
            extras = ar.Ragged([np.arange(t % 3)])
            actor.add(observe(t), t, 0.5 * t, observe(t + 1), t % 7 == 6, extras=extras)
    batch = client.sample(32, window=window)
    assert_moved(move(batch), batch)


def test_arrays_that_the_user_has_replaced(client, move):
    client.insert({"x": random_bits("int32", (5, 4, 300_000))})
    batch = client.sample(3)
    batch.data |= {"small": batch.x[:, ::2, :3], "large": batch.x.transpose(2, 0, 1)}
    batch.data |= {"scalar": np.array(2.5), "number": 3}
    moved = move(batch)
    for name, array in batch.data.items():
        assert moved[name].is_cuda
        assert_same(moved[name].cpu().numpy(), array)


def test_each_tensor_stands_alone(client, move):
    """Views of one buffer would fail both autograd's check for changes and torch.save."""
    client.insert({"obs": np.float32([2]), "reward": np.float32([5]), "action": [1]})
    moved, scale = move(client.sample(4)), torch.ones((), device="cuda", requires_grad=True)
    loss = (scale * moved.obs).sum()
    moved.reward.clamp_(-1, 1)
    loss.backward()
    assert scale.grad == 8
    torch.save(moved.data, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()))["reward"].tolist() == [1] * 4


def test_gradients_pass_through_a_move(client, move):
    client.insert({"x": np.ones((1, 300_000), np.float32)})
    batch = client.sample(4).to("cpu")
    batch.x.requires_grad_()
    (3 * move(batch).x).sum().backward()
    assert (batch.x.grad == 3).all()


def test_jax(client):
    jax = jax_on_gpu()
    names = [name for name in DTYPES if hasattr(jax.numpy, name) and DTYPES[name].itemsize < 8]
    narrow = {name: random_bits(name, (3, 5)) for name in names}
    client.insert({"x": ar.Ragged([[1, 2], [], [3]], "int32"), **narrow})
    batch = client.sample(9)
    moved = batch.apply(jax.device_put)
    for name in narrow:
        assert moved[name].device.platform == "gpu"
        assert_same(np.asarray(moved[name]), batch[name])
    assert moved.x.padded(-1).tolist() == batch.x.padded(-1).tolist()
    assert moved.x[moved.x.lengths > 0].values.tolist() == batch.x.values.tolist()
