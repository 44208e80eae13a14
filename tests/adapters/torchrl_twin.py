"""TorchRL's own buffers as an oracle, and a way to compare what two buffers give."""

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_non_tensor
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers.samplers import prioritized


class SumTree:
    """Stands in for TorchRL's C++ tree, which loads only beside the torch that it was built for."""

    empty, reduce = 0.0, staticmethod(np.sum)

    def __init__(self, size):
        self.values = np.full(size, self.empty)

    def __getitem__(self, index):
        return self.values[np.asarray(index)].astype(np.float32)

    def __setitem__(self, index, values):
        self.values[np.asarray(index)] = np.asarray(values)

    def query(self, start, stop):
        return float(self.reduce(self.values[start:stop]))

    def scan_lower_bound(self, masses):
        return self.values.cumsum().searchsorted(masses)


class MinTree(SumTree):
    empty, reduce = np.inf, staticmethod(np.min)


if prioritized.SumSegmentTreeFp32 is None:
    prioritized.SumSegmentTreeFp32 = prioritized.SumSegmentTreeFp64 = SumTree
    prioritized.MinSegmentTreeFp32 = prioritized.MinSegmentTreeFp64 = MinTree


def their_buffer(capacity=400, alpha=0.6, beta=0.4, slice_len=None, ndim=1, **keywords):
    """The buffer that ours stands for, given the same arguments."""
    if alpha and slice_len:
        sampler = PrioritizedSliceSampler(capacity, alpha, beta, slice_len=slice_len)
    elif alpha:
        sampler = PrioritizedSampler(capacity, alpha, beta)
    else:
        sampler = SliceSampler(slice_len=slice_len) if slice_len else None
    storage = LazyTensorStorage(capacity, ndim=ndim)
    return TensorDictReplayBuffer(storage=storage, sampler=sampler, **keywords)


def numbered(steps, start=0):
    return TensorDict({"observation": torch.arange(start, start + steps)[:, None]}, [steps])


def filled(buffer, batches):
    for batch in batches:
        buffer.extend(batch.clone())
    return buffer


def priorities(buffer):
    return next(buffer.client.scan()).priority.tolist()


def plain(data):
    """Nested lists and dicts that are equal only if keys, shapes, dtypes and values all are."""
    if isinstance(data, torch.Tensor):
        return str(data.dtype), data.shape, data.double().nan_to_num(-7.25).tolist()
    if is_non_tensor(data):
        return data.tolist()
    if isinstance(data, LazyStackedTensorDict):  # along whichever axis it is stacked
        return [plain_entries(row) for row in data.unbind(0)]
    return {"batch_size": data.shape} | {key: plain(value) for key, value in data.items()}


def plain_entries(data):
    return [plain_entries(row) for row in data.unbind(0)] if data.ndim else plain(data)


def first_of_each(ids):
    """The rows at which each distinct id, or row of ids, first comes, in the ids' order."""
    return torch.from_numpy(np.unique(ids.numpy(), axis=0, return_index=True)[1])
