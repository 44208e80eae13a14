"""Arrays on the GPU go in as NumPy's do, even while the GPU is still computing them."""

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core.dtypes import DTYPES, NARROW_NAMES
from gpu import (
    TORCH_DTYPES,
    as_tensor,
    jax_on_gpu,
    keep_busy,
    needed,
    needs_gpu,
    on_host,
    on_stream,
    random_bits,
    torch,
)
from support import assert_same, contents, map_nest, no_timed_sealing

pytestmark = [needs_gpu, pytest.mark.both]


def late(array):
    """A tensor that holds zeros until the GPU has done some other work."""
    values = as_tensor(array).to("cuda")
    tensor = torch.zeros_like(values)
    keep_busy(0.001)
    return tensor.copy_(values)


def strided_with_grad(array):
    tensor = torch.tensor(np.stack([array, array], -1), device="cuda")
    return tensor.requires_grad_(tensor.is_floating_point())[..., 0]


@pytest.fixture(params=["late", "side_stream", "strided_with_grad", "bfloat16", "jax"])
def put(request):
    """A function that puts an array on the GPU."""
    if request.param == "jax":
        yield jax_on_gpu().device_put
    elif request.param == "bfloat16":
        yield lambda array: late(array).bfloat16() if array.dtype == np.float32 else late(array)
    else:
        with on_stream("side" if request.param == "side_stream" else "default"):
            yield strided_with_grad if request.param == "strided_with_grad" else late


@pytest.fixture
def kept(request):
    """A function that gives an array as a table keeps it, if that came through `put`."""
    if request.node.callspec.params["put"] == "bfloat16":
        return lambda array: array.astype(DTYPES["bfloat16"]) if array.dtype == "f4" else array
    return np.asarray


def floats(rng, *shape):
    """Values that a bfloat16 holds exactly."""
    return np.asarray(rng.integers(-100, 100, shape) / 4, np.float32)


def steps(kind, envs, autoreset):
    """The keywords of `add` for some episodes."""
    rng, rows = np.random.default_rng(0), () if envs is None else (envs,)

    def observe():
        image = rng.integers(256, size=(*rows, 20, 20), dtype=np.uint8)
        return {"image": image, "arm": (floats(rng, *rows, 3), floats(rng, *rows))}

    obs, was_end = observe(), np.zeros(rows, bool)
    for _ in range(12):
        next_obs, ended = observe(), np.asarray((rng.random(rows) < 0.3) & ~was_end)
        step = {"obs": obs, "next_obs": next_obs, "terminated": ended, "extras": floats(rng, *rows)}
        step |= {"action": np.asarray(rng.integers(4, size=rows), np.int32)}
        step |= {"reward": np.asarray(floats(rng, *rows) * ~was_end)}
        if kind is ar.Actor:
            step |= {"q_values": floats(rng, *rows, 4)}
        else:
            step |= {"priority": floats(rng, *rows)}
        if kind is ar.SequenceActor:
            step |= {"state": (floats(rng, *rows, 8), floats(rng, *rows, 8))}
        if autoreset == "same_step":
            step |= {"info": {"final_obs": observe()}}
        yield step
        obs = observe() if autoreset in (None, "disabled") and ended.any() else next_obs
        was_end = ended if autoreset == "next_step" else was_end


@pytest.mark.parametrize(
    ("envs", "autoreset"), [(None, None), (3, "next_step"), (3, "same_step"), (3, "disabled")]
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ar.Actor, {"keep_q_values": True}),
        (ar.StepActor, {}),
        (ar.SequenceActor, {"length": 3, "period": 2, "burn_in": 1}),
    ],
    ids=["Actor", "StepActor", "SequenceActor"],
)
def test_actors_store_what_they_would_of_numpy(
    address, client, put, kept, kind, options, envs, autoreset
):
    stored = []
    for convert in (kept, put):
        client.clear()
        with no_timed_sealing(), kind(address, num_envs=envs, autoreset=autoreset, **options) as a:
            for step in steps(kind, envs, autoreset):
                a.add(**map_nest(convert, step))
        table = contents(address)
        stored.append((table.priorities, table.data))
    assert len(stored[0][0]) >= 6
    assert_same(stored[1], stored[0])


def test_a_simulator_that_overwrites_its_tensor(address):
    buffer = torch.zeros((2, 3), device="cuda")
    with ar.StepActor(address, num_envs=2, autoreset="next_step") as actor:
        for t in range(5):
            obs = buffer.clone()
            keep_busy(0.01)
            actor.add(obs, t, 0, buffer.add_(1), False)
        with pytest.raises(ar.InvalidInput, match="are one array"):
            actor.add(buffer[:], 5, 0, buffer.add_(1), False)
    data = contents(address).data
    assert sorted(data["action"]) == sorted([*range(5)] * 2)
    assert (data["action"] == data["obs"].T).all()
    assert (data["next_obs"] == data["obs"] + 1).all()


def test_an_insert_of_every_dtype(client):
    data = {name: random_bits(name, (5, 3)) for name in TORCH_DTYPES}
    assert_same(client.get(late(client.insert(map_nest(late, data)))), data)


@pytest.mark.parametrize("dtype", [name for name in NARROW_NAMES if name in TORCH_DTYPES])
def test_narrow_floats_keep_every_bit(address, client, dtype):
    values = random_bits(dtype, (4, 300_000))
    tensor = late(values.T).T
    with ar.StepActor(address) as actor:
        for t in range(3):
            actor.add(tensor[t], tensor[t, 0], 0.0, tensor[t + 1], False)
    assert_same(contents(address).data["obs"], values[:3])
    client.publish([tensor])
    assert_same(on_host(client.fetch_params().to("cuda").data[0]), values)


def test_an_insert_of_lists_ragged_rows_priorities_and_episodes(address, client, put, kept):
    rng = np.random.default_rng(0)
    x, rows = floats(rng, 3, 2), [floats(rng, count, 2) for count in (2, 0, 1)]
    data = {"x": put(x), "listed": [*map(put, x)], "ragged": ar.Ragged(map(put, rows))}
    client.insert(data, put(np.float32([1, -2, 4])), episode=put(np.int32([7, 7, 8])))
    table = contents(address)
    assert_same(table.data, {"x": kept(x), "listed": kept(x), "ragged": ar.Ragged(map(kept, rows))})
    assert table.priorities.tolist() == [1, 2, 4]
    assert table.episodes[0, 0] == table.episodes[1, 0] != table.episodes[2, 0]


def test_a_moved_batch_can_be_inserted(client):
    client.insert({"x": ar.Ragged([[1, 2], [], [3]]), "y": [4, 5, 6], "text": ["a", "b", ""]})
    batch = client.sample(9)
    assert_same(client.get(client.insert(batch.to("cuda").data)), batch.data)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_td_errors(address, client, put, shape):
    keys = client.insert({"id": np.arange(8)}, 100)
    with ar.Learner(address) as learner:
        learner.update(keys, put(-np.arange(1, 9, dtype=np.float32).reshape(shape)))
        with pytest.raises(ar.InvalidInput, match=r"td_errors\[0\] is nan"):
            learner.update(keys, put(np.full(8, np.nan, np.float32)))
    assert contents(address).priorities.tolist() == [*range(1, 9)]


def test_td_errors_and_params_are_copied_at_once(address, client):
    keys, tensor = client.insert({"id": np.arange(8)}, 100), late(np.full(8, 3, np.float32))
    with ar.Learner(address) as learner:
        learner.update(keys, tensor)
        learner.publish({"w": tensor})
        tensor.zero_()
    assert client.info().mass == 24
    assert client.fetch_params().data["w"].tolist() == [3] * 8


def test_params(address, client, put, kept):
    rng = np.random.default_rng(0)
    params = {"w": floats(rng, 1500, 1500), "scale": floats(rng), "pair": (floats(rng, 2),)}
    client.publish(map_nest(put, params))
    assert_same(client.fetch_params().data, map_nest(kept, params))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_networks_state_makes_the_round_trip(address, dtype):
    def new_network():
        network = torch.nn.Sequential(torch.nn.Conv2d(256, 512, 3), torch.nn.BatchNorm2d(512))
        return network.to("cuda", getattr(torch, dtype), memory_format=torch.channels_last)

    source, target = new_network(), new_network()
    with ar.Learner(address) as learner, ar.Actor(address) as actor:
        learner.publish(source.state_dict())
        state = actor.wait_for_params().to("cuda").data
    assert all(tensor.is_cuda for tensor in state.values())
    assert state["0.weight"].dtype == getattr(torch, dtype)
    target.load_state_dict(state)
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_cupy_array_is_refused_with_the_way_out(client):
    array = needed("cupy").arange(3)
    with pytest.raises(ar.InvalidInput, match=r"x cannot be read as an array.*\.get\(\)"):
        client.insert({"x": array})
    assert client.get(client.insert({"x": array.get()}))["x"].tolist() == [0, 1, 2]
