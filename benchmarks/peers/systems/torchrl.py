"""TorchRL, in the learner's own process. Its items are a bare tensor, not a TensorDict."""

from importlib.metadata import version

import numpy as np
import torch
from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

from ..case import ALPHA, BATCH_SIZE, BETA, Case, require_updates, resident_bytes, td_errors
from ..packed import Packed, in_pieces

# Torch gathers by the element, so a row of wide elements is faster than the same row of bytes.
_SETTINGS = {"threads": 2, "prefetch": None, "element": "int64"}
_BY_WORKLOAD = {"tiny": {"threads": 1}}


class Learner(Case):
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


CASES = {"learner": Learner}
