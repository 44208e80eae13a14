"""bfloat16 and float8 from the real PyTorch, and through both adapters."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import apex_replay as ar
from apex_replay_adapters.sb3 import _infos
from apex_replay_adapters.torchrl import ReplayBuffer
from apex_replay_core.dtypes import DTYPES, NARROW_NAMES
from apex_replay_server import Local
from support import assert_same

each_dtype = pytest.mark.parametrize("name", [n for n in NARROW_NAMES if hasattr(torch, n)])


def every_value(name):
    """All bit patterns in 4 rows: as an array, and as a tensor with strides."""
    dtype = DTYPES[name]
    bits = np.arange(256**dtype.itemsize).astype(f"i{dtype.itemsize}").reshape(-1, 4)
    return bits.view(dtype).T, torch.from_numpy(bits).view(getattr(torch, name)).T


def assert_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    integers = torch.int16 if got.element_size() == 2 else torch.int8
    assert torch.equal(got.view(integers), expected.view(integers))


@each_dtype
def test_tensors_come_back_as_they_were(name):
    array, tensor = every_value(name)
    with Local() as replay, ar.Client(replay) as client:
        with ar.StepActor(replay) as actor:
            for t in range(3):
                extras = ar.Ragged([tensor[t, : t + 1]])
                actor.add(tensor[t], [*tensor[t, :2]], 0.0, tensor[t + 1], False, extras=extras)
        batch = client.sample(16)
        client.publish({"w": tensor.requires_grad_()})
        assert_bits(client.fetch_params().to("cpu").data["w"], tensor.detach())
    rows = batch.extras.lengths - 1
    assert_same((batch.obs, batch.action), (array[rows], array[rows, :2]))
    moved = batch.to("cpu")
    for index, row in enumerate(rows):
        assert_bits(moved.obs[index], tensor[row].detach())
        assert_bits(moved.extras.padded(1)[index, : row + 1], tensor[row, : row + 1].detach())
        assert_bits(moved.extras[[index]].values, tensor[row, : row + 1].detach())


@each_dtype
def test_torchrl_shares_them_with_other_clients_and_its_checkpoints(name, tmp_path):
    array, tensor = every_value(name)
    with ReplayBuffer(batch_size=4) as buffer, ReplayBuffer(batch_size=4) as loaded:
        keys = buffer.extend(TensorDict({"x": tensor, "id": torch.arange(4)}, [4]))
        assert_bits(buffer[keys]["x"], tensor)
        assert_same(buffer.client.get(keys)["x"], array)
        buffer.dumps(tmp_path)
        loaded.loads(tmp_path)
        sample = loaded.sample()
    for got, row in zip(sample["x"], sample["id"], strict=True):
        assert_bits(got, tensor[row])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2"])
def test_sb3_keeps_them_in_infos(name):
    info = {"logits": every_value(name)[0]}
    assert_same(_infos.from_plain(_infos.to_plain(info)), info)
