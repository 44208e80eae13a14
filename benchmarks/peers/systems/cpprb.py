"""cpprb, in the learner's own process."""

from importlib.metadata import version

import cpprb
import numpy as np

from ..case import ALPHA, BATCH_SIZE, BETA, Case, require_updates, resident_bytes, td_errors
from ..packed import Packed, in_pieces


class Learner(Case):
    def prepare(self) -> None:
        self._packed, self._errors = Packed(self.job.tape_folder), td_errors()
        rows = self._packed.whole()
        empty_bytes = resident_bytes()
        column = {"item": {"shape": rows.shape[1], "dtype": np.uint8}}
        self._buffer = cpprb.PrioritizedReplayBuffer(
            self.job.items, column, alpha=ALPHA, **self.job.options
        )
        for piece in in_pieces(rows, self.job.items):
            self._buffer.add(item=piece)
        self.note_fill(self._buffer.get_stored_size(), resident_bytes() - empty_bytes)
        self.facts["versions"] = {name: version(name) for name in ("cpprb", "numpy")}

    def step(self) -> int:
        batch = self._buffer.sample(BATCH_SIZE, BETA)
        self._data, self._weights = self._packed.unpack(batch["item"]), batch["weights"]
        self._buffer.update_priorities(batch["indexes"], next(self._errors))
        return BATCH_SIZE

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        require_updates(self._weights)
        return self._packed.checkable(self._data)


CASES = {"learner": Learner}
