"""Gives real PyTorch and JAX tensors to every call that takes arrays. Run by test_frameworks.py."""

import gc
import pickle
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from tensordict import TensorDict

import apex_replay as ar
from apex_replay._recording.recorder import Recorder
from apex_replay_core.dtypes import DTYPES, NARROW_NAMES
from apex_replay_server import Local, Server

warnings.simplefilter("error", UserWarning)  # PyTorch warns of arrays that are not writable


def needing_grad(values, dtype):
    return torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=True) * 1


def strided(values, dtype):
    return torch.stack([torch.tensor(values, dtype=getattr(torch, dtype))] * 2, dim=-1)[..., 0]


def refusal(call, *arguments):
    try:
        call(*arguments)
    except ar.InvalidInput as error:
        return str(error)
    raise AssertionError(f"{call} took {arguments}")


def check_inputs(address, client, floats, integers, dtype):
    client.clear()
    with ar.Actor(address, n_step=1, gamma=0.5, keep_q_values=True) as actor:
        for t in range(2):
            actor.add(
                {"x": floats([t, 0.5], dtype)},
                integers(1),
                floats(2.0, dtype),
                {"x": floats([t + 1, 0.5], dtype)},
                integers(t) == 1,
                q_values=floats([8.0, 1.0 + t], dtype),
                extras=[floats(0.25, dtype), floats(0.75, dtype)],
            )
    with ar.Learner(address, batch_size=5, prefetch=0) as learner:
        batch = learner.sample()
        assert (batch.priority == 5).all()  # 2 + 8 / 2 - 1; the last item's error is 0
        assert batch.obs["x"].dtype.name == dtype
        assert batch.next_obs["x"][0].tolist() == [1, 0.5]
        assert (batch.extras[0].tolist(), batch.next_q_values[0].tolist()) == ([0.25, 0.75], [8, 2])
        learner.update(batch, floats([[-3.0]] * 5, dtype))
        learner.publish({"layers": [floats([1.5], dtype)]})
    assert client.info().mass == 3
    assert client.fetch_params().data["layers"][0].tolist() == [1.5]

    client.clear()
    with ar.Actor(address, num_envs=2, autoreset="disabled") as actor:
        obs, q_values = floats([[0.0], [1.0]], dtype), floats([[1.0, 2.0], [4.0, 8.0]], dtype)
        actor.add(obs, integers([1, 0]), 0, obs + 1, integers([1, 1]) > 0, q_values=q_values)
    keys = client.insert(client.sample(1).data, floats([16.0], dtype))
    assert client.info().mass == 2 + 4 + 16
    assert client.update(torch.from_numpy(keys), floats([32.0], dtype)) == 1
    assert ar.sequence_priority(floats([[1.0, 3.0]], dtype), integers([[1, 1]]), 0.5) == [2.5]


def check_outputs(address, client):
    client.clear()
    client.insert({"obs": np.arange(64, dtype=np.float32).repeat(8192).reshape(64, -1)})
    batches = [client.sample(32) for _ in range(3)]
    copies = [batch.obs.copy() for batch in batches]
    held = [torch.from_numpy(batches[0].obs), jax.device_put(batches[1].obs)]
    held.append(torch.from_dlpack(batches[2].obs))
    keys = batches[0].key
    del batches
    gc.collect()
    for _ in range(20):
        client.sample(32)
    assert all((np.asarray(t) == copy).all() for t, copy in zip(held, copies, strict=True))

    assert "keys are int32" in refusal(client.update, jnp.asarray(keys), np.ones(32))
    assert "keys are float32" in refusal(client.update, torch.from_numpy(keys).float(), np.ones(32))
    assert "td_errors cannot be read" in refusal(
        jax.jit(lambda e: client.update(keys, e)), jnp.ones(32)
    )
    assert "td_errors[0] is nan" in refusal(client.update, keys, torch.zeros(32) / 0)

    network = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    with ar.Learner(address) as learner:
        learner.publish(network.state_dict())
    state = client.fetch_params().to("cpu").data
    torch.testing.assert_close(state, dict(network.state_dict()), rtol=0, atol=0)


def check_moves(client):
    client.clear()
    obs = {"camera": np.arange(24, dtype=np.uint8).reshape(2, 3, 4), "arm": (np.ones(2), [5, 6])}
    client.insert({"obs": obs, "flag": [True, False]}, [1, 3])
    batch = client.sample(4)
    for device in ("cpu", "meta", torch.device("meta")):
        moved = batch.to("cpu").to(device, non_blocking=True)
        tensors = [moved.obs["camera"], *moved.obs["arm"], moved["flag"], moved.weight]
        assert {tensor.device for tensor in tensors} == {torch.device(device)}
        dtypes = [torch.uint8, torch.float64, torch.int64, torch.bool, torch.float32]
        assert [tensor.dtype for tensor in tensors] == dtypes
        assert moved.key is batch.key
        assert client.update(moved, batch.priority) == 2
    assert batch.to("cpu").obs["camera"].data_ptr() == batch.obs["camera"].ctypes.data
    with torch.device("meta"):  # the default device
        assert batch.to("cpu").to("cpu").weight.data_ptr() == batch.weight.ctypes.data

    # Pinning needs an accelerator. This shows only that PyTorch's way to it reaches every tensor.
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta")):
        pinned = torch.utils.data._utils.pin_memory.pin_memory(batch)
    assert all(tensor.is_meta for tensor in (pinned.weight, pinned["flag"], *pinned.obs["arm"]))

    moved = batch.apply(jax.device_put)
    assert isinstance(moved.obs["camera"], jax.Array)
    assert client.update(moved, jax.jit(lambda data: data["obs"]["arm"][1])(moved.data)) == 2
    assert client.info().mass == 5 + 6


def check_tensordicts(address, client, device):
    def observation(time):
        arm = TensorDict(z=torch.full((2, 3), time), batch_size=[2])
        return TensorDict(speed=torch.full((2,), time), arm=arm, batch_size=[2], device=device)

    client.clear()
    with ar.Actor(address, num_envs=2, autoreset="same_step") as actor:
        info = TensorDict(final_observation=observation(2.0), batch_size=[2])
        actor.add(observation(1.0), observation(5.0), 0, observation(0.0), True, info=info)
    batch = client.sample(2)
    assert list(batch.obs) == ["speed", "arm"]
    assert batch.next_obs["arm"]["z"].tolist() == [[2] * 3] * 2
    client.clear()
    assert client.get(client.insert(observation(3.0)))["speed"].tolist() == [3, 3]
    assert "must be a number" in refusal(client.insert, observation(3.0), observation(3.0))
    with ar.Learner(address) as learner:
        learner.publish(TensorDict.from_module(torch.nn.Linear(3, 2, device=device)))
    assert client.fetch_params().data["weight"].shape == (2, 3)


def check_overwriting(address, client, device):
    for dtype in (torch.float32, torch.bfloat16):
        client.clear()
        buffer, goal = torch.zeros((2, 2, 3), dtype=dtype, device=device)
        with ar.Actor(address, num_envs=2, autoreset="next_step") as actor:
            for time in (1, 2, 7):  # with a reset before the last
                obs, next_obs = ({"x": buffer + t, "goal": goal} for t in (time, time + 1))
                actor.add(obs, 0, 0, next_obs, False)
            actor.add(next_obs, 0, 0, {"x": buffer[:], "goal": goal}, False)
            buffer += 1
            obs, next_obs = ({"x": buffer[:], "goal": goal} for _ in range(2))
            assert "obs.x are one array" in refusal(actor.add, obs, 0, 0, next_obs, False)


def check_moves_outlast_their_batches(client):
    """While the GPU is busy, the batches are dropped and their memory is used again."""
    client.clear()
    ids = np.arange(256, dtype=np.float32)
    client.insert({"id": ids, "obs": ids[:, None].repeat(16384, axis=1)})
    for prepare in (lambda batch: batch, ar.Batch.pin_memory):
        torch.cuda._sleep(1_000_000_000)
        moved = [prepare(client.sample(64)).to("cuda", non_blocking=True) for _ in range(50)]
        assert all((batch.obs == batch.id[:, None]).all() for batch in moved)


def check_fast_path(address, client):
    """After the first step, tensors and TensorDicts on the CPU never need the Python path."""
    client.clear()
    obs = [TensorDict({"x": torch.full((2, 3), float(t))}, batch_size=[2]) for t in range(5)]
    with (
        ar.Actor(address, n_step=1, num_envs=2, autoreset="same_step") as actor,
        mock.patch.object(Recorder, "add", autospec=True, side_effect=Recorder.add) as python_path,
    ):
        for t in range(4):
            action, reward = strided([t, t], "int64"), needing_grad([1.0, 2.0], "bfloat16")
            ended, info = torch.tensor([t == 2, False]), {"final_obs": obs[t + 1] * 10}
            actor.add(obs[t], action, reward, obs[t + 1], ended, info=info)
    assert python_path.call_count == 1
    batch = client.sample(64)
    assert ((batch.action + 1) * np.where(batch.terminated, 10, 1) == batch.next_obs["x"].T).all()


def check_casts_and_rows(client, device):
    client.clear()
    ids = np.arange(64)
    wide = ids.astype(np.float64).repeat(1024).reshape(64, -1)
    ragged = ar.Ragged([[float(n)] * (n % 3) for n in ids])
    client.insert({"id": ids, "wide": wide, "x": ragged, "count": ids.astype(np.uint32)})
    batch = client.sample(64)
    moved = batch.to(device, torch.bfloat16)
    assert {moved.wide.dtype, moved.weight.dtype, moved.x.values.dtype} == {torch.bfloat16}
    assert (moved.id.dtype, moved.x.lengths.dtype) == (torch.int64, torch.int64)
    assert "dtype is torch.int32" in refusal(batch.to, device, torch.int32)
    small = batch.to(device, torch.float8_e4m3fn)[:3]
    assert pickle.loads(pickle.dumps(small)).wide.dtype == torch.float8_e4m3fn
    for whole in moved, batch.apply(jax.device_put):
        for rows in slice(60, None, -15), whole.id % 16 == 0, whole.id[:2]:
            pickled = pickle.dumps(whole[rows])
            assert len(pickled) < wide.nbytes / 16  # a view would bring all of its tensor
            part = pickle.loads(pickled)
            own = part.id.tolist()
            assert own == client.get(part)["id"].tolist() == part.count.tolist()
            assert own == part.wide[:, -1].tolist()
            assert [row.tolist() for row in part.x] == [[n] * (n % 3) for n in own]
            assert client.update(part, part.weight) == len(set(own))


def check_scan(address, client):
    client.clear()
    client.insert({"id": np.arange(32, dtype=np.float32)}, np.ones(32))

    def step(count, inputs):
        data, weight = inputs
        return count + 1, weight * data["id"] + count

    with ar.Learner(address, batch_size=32) as learner:
        batches = learner.sample(batches=5).apply(jax.device_put)
        count, errors = jax.jit(lambda *inputs: jax.lax.scan(step, 0, inputs))(
            batches.data, batches.weight
        )
        learner.update(batches, errors)
    (items,) = client.scan()
    assert count == 5
    assert (items.priority == items.data["id"] + 4).all()  # each item is in each batch


def check_ragged(client, device):
    client.clear()
    rows = [torch.ones((n, 2), device=device) * n for n in (2, 0, 1)]
    client.insert({"x": ar.Ragged(rows), "text": ["a", "", "é"]})
    batch = client.sample(9)
    moved, on_jax = batch.to(device), batch.apply(jax.device_put)
    assert moved.x.values.device.type == moved.x.lengths.device.type == device
    assert moved.text is batch.text
    for each in (moved.x, on_jax.x):
        assert each.padded(-1, 3).tolist() == batch.x.padded(-1, 3).tolist()
        assert [row.tolist() for row in each[1:]] == [row.tolist() for row in batch.x][1:]
    for dtype in ("uint16", "uint32", "uint64"):
        client.clear()
        top = np.iinfo(dtype).max
        keys = client.insert({"x": ar.Ragged([np.array([top, 2], dtype), [], [3]], dtype)})
        x = ar.Params(0, client.get(keys)).to(device).data["x"]
        assert x.padded(1).tolist() == [[top, 2], [1, 1], [3, 1]]
        assert x[x.lengths.argmax()[None]].padded().tolist() == [[top, 2]]


def check_narrow_floats(client):
    """Every pattern of bits, from either framework and back to it."""
    for name in NARROW_NAMES:
        dtype = DTYPES[name]
        bits = np.arange(256**dtype.itemsize).astype(f"i{dtype.itemsize}").reshape(2, -1)
        if hasattr(jnp, name):
            client.clear()
            got = client.get(client.insert({"x": jnp.asarray(bits.view(dtype))}))["x"]
            assert np.asarray(jax.device_put(got)).dtype == dtype
            assert got.tobytes() == bits.tobytes()
        if own := getattr(torch, name, None):
            client.publish([torch.from_numpy(bits).view(own).T])
            got = client.fetch_params().to("cpu").data[0]
            assert got.dtype == own
            assert np.array_equal(got.view(torch.from_numpy(bits).dtype), bits.T)
        else:
            assert ar.Params(0, np.ones(1, dtype)).to("cpu").data.dtype == torch.float32


def check_writes(address):
    """A write is sent later, so neither a change in place nor a donation may reach it."""
    add_one = jax.jit(lambda x: x + 1, donate_argnums=0)
    with ar.Client(address) as client, ar.Learner(address) as learner:
        keys = client.insert({"x": np.zeros((4, 4096), np.float32)})
        tensor = torch.ones(1, 4096)
        learner.write(torch.from_numpy(keys[:1]), {"x": tensor})
        tensor += 10
        array = add_one(jnp.ones((1, 4096)))
        learner.write(keys[1:2], {"x": array})
        add_one(array).block_until_ready()
        learner.write(keys[2:3], {"x": needing_grad([[3.0] * 4096], "bfloat16")})
        learner.write(keys[3:], TensorDict({"x": torch.full((1, 4096), 4.0)}, [1]))
        learner.flush()
        assert (client.get(keys)["x"].T == [1, 2, 3, 4]).all()


def check_all(address):
    with ar.Client(address) as client:
        for dtype in ("float32", "float16", "bfloat16"):
            check_inputs(address, client, needing_grad, torch.tensor, dtype)
            check_inputs(address, client, strided, torch.tensor, dtype)
            check_inputs(address, client, jnp.array, jnp.array, dtype)
        check_fast_path(address, client)
        check_narrow_floats(client)
        check_outputs(address, client)
        check_moves(client)
        check_scan(address, client)
        assert "device is 'gpu'" in refusal(client.sample(1).to, "gpu")
        for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
            check_tensordicts(address, client, device)
            check_overwriting(address, client, device)
            check_ragged(client, device)
            check_casts_and_rows(client, device)
        if torch.cuda.is_available():
            check_moves_outlast_their_batches(client)


def main():
    with Server(port=0, alpha=1, epsilon=0) as server, Local(alpha=1, epsilon=0) as replay:
        check_all(server.address)
        check_all(replay)
    with Server(port=0, writable=["x"]) as server, Local(writable=["x"]) as replay:
        check_writes(server.address)
        check_writes(replay)
    print("all checks passed")


if __name__ == "__main__":
    main()
