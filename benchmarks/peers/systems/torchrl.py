"""TorchRL, in the learner's own process."""

from importlib.metadata import version

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedReplayBuffer,
    PrioritizedSliceSampler,
    ReplayBuffer,
    SliceSampler,
)

from ..case import (
    ALPHA,
    BATCH_SIZE,
    BETA,
    SLICE_STEPS,
    SLICES,
    Case,
    require_updates,
    resident_bytes,
    td_errors,
)
from ..packed import Packed, in_pieces
from ..steps import load, steps_of_slices

# Torch gathers by the element, so a row of wide elements is faster than the same row of bytes.
_SETTINGS = {"threads": 2, "prefetch": None, "element": "int64"}
_BY_WORKLOAD = {"tiny": {"threads": 1}}


class Learner(Case):
    """Its items are a bare tensor, not a TensorDict."""

    def prepare(self) -> None:
        settings = _SETTINGS | _BY_WORKLOAD.get(self.job.workload, {}) | self.job.options
        self.facts["settings"] = settings
        torch.set_num_threads(settings["threads"])
        self._packed, self._errors = Packed(self.job.tape_folder), td_errors()
        rows = self._packed.whole()
        empty_bytes = resident_bytes()
        self._buffer = PrioritizedReplayBuffer(
            alpha=ALPHA,
            beta=BETA,
            storage=LazyTensorStorage(self.job.items),
            batch_size=BATCH_SIZE,
            prefetch=settings["prefetch"],
        )
        for piece in in_pieces(rows, self.job.items):
            self._buffer.extend(torch.from_numpy(piece.view(settings["element"])))
        self.note_fill(len(self._buffer), resident_bytes() - empty_bytes)
        self.facts["versions"] = {name: version(name) for name in ("torchrl", "torch")}

    def step(self) -> int:
        batch, self._info = self._buffer.sample(return_info=True)
        self._data = self._packed.unpack(batch.numpy())
        self._buffer.update_priority(self._info["index"], torch.from_numpy(next(self._errors)))
        return BATCH_SIZE

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        require_updates(self._info["priority_weight"])
        return self._packed.checkable(self._data)


class Slices(Case):
    """It stores each observation once, as int64: an episode has a row more than it has steps."""

    def prepare(self) -> None:
        settings = {"threads": 2, "uniform": False} | self.job.options
        self.facts["settings"], self._is_uniform = settings, settings["uniform"]
        torch.set_num_threads(settings["threads"])
        tape, items = load(self.job.tape_folder), self.job.items
        self._frame, self._errors = tape.frames[0], td_errors(SLICES)
        step_at = np.zeros(len(tape.frames), np.int64)
        step_at[tape.at] = np.arange(len(tape.at))
        is_last = np.ones(len(tape.frames), np.bool_)
        is_last[tape.at] = False
        columns = {name: getattr(tape, name)[step_at] for name in ("terminated", "truncated")}
        columns |= {"action": step_at, "reward": tape.reward[step_at].astype(np.float32)}
        columns["obs"] = tape.frames.reshape(len(is_last), -1).view(np.int64)
        rows = TensorDict(columns | {"is_last": is_last[:, None]}, [len(is_last)])
        how = {"slice_len": SLICE_STEPS + 1, "end_key": "is_last", "cache_values": True}
        how |= {"strict_length": True, "truncated_key": None}
        empty_bytes = resident_bytes()
        self._buffer = ReplayBuffer(
            storage=LazyTensorStorage(items),
            sampler=SliceSampler(**how)
            if self._is_uniform
            else PrioritizedSliceSampler(items, ALPHA, BETA, **how),
            batch_size=SLICES * (SLICE_STEPS + 1),
        )
        self._buffer.extend(rows[-(items % len(rows)) :])
        while len(self._buffer) < items:
            self._buffer.extend(rows)
        self.note_fill(len(self._buffer), resident_bytes() - empty_bytes)
        self.facts["versions"] = {name: version(name) for name in ("torchrl", "torch")}
        self.facts["check"] = {"n_step": 1, "unchecked": ["discount"]}

    def step(self) -> int:
        self._batch, info = self._buffer.sample(return_info=True)
        if not self._is_uniform:
            starts = info["index"][0].reshape(SLICES, -1)[:, 0]
            self._buffer.update_priority(starts, torch.from_numpy(next(self._errors)))
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        data = {name: rows.numpy() for name, rows in self._batch.reshape(SLICES, -1).items()}
        obs = data.pop("obs").view(self._frame.dtype).reshape(SLICES, -1, *self._frame.shape)
        return steps_of_slices({name: rows[:, :-1] for name, rows in data.items()} | {"obs": obs})


CASES = {"learner": Learner, "slices": Slices}
