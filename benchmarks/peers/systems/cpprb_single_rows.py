"""cpprb, given one transition at a time."""

from importlib.metadata import version

import cpprb
import numpy as np

from .. import single_rows
from ..case import ALPHA, BETA, resident_bytes
from ..single_rows import Row


class SingleRows(single_rows.SingleRowCase):
    def open(self, row: Row) -> None:
        fields = {name: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for name, a in row.items()}
        self._empty_bytes = resident_bytes()
        self._buffer = cpprb.PrioritizedReplayBuffer(self.job.items, fields, alpha=ALPHA)

    def note_full(self) -> None:
        self.note_fill(self._buffer.get_stored_size(), resident_bytes() - self._empty_bytes)
        self.facts["versions"] = {name: version(name) for name in ("cpprb", "numpy")}

    def insert(self, row: Row) -> None:
        self._buffer.add(**row)

    def draw(self) -> tuple[np.ndarray, np.ndarray, Row]:
        batch = self._buffer.sample(single_rows.BATCH_SIZE, BETA)
        return batch["indexes"], batch["weights"], batch

    def update(self, keys: np.ndarray, errors: np.ndarray) -> None:
        self._buffer.update_priorities(keys, errors)


CASES = dict.fromkeys(single_rows.CASE_NAMES, SingleRows)
