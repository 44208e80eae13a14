"""A floor: writing one decoded batch's bytes, on one thread, to memory that is already mapped."""

import numpy as np

from ..case import BATCH_SIZE, Case
from ..packed import Packed


class Learner(Case):
    def prepare(self) -> None:
        packed = Packed(self.job.tape_folder)
        item_bytes = sum(column.nbytes for column in packed.unpack(packed.whole()[:1]).values())
        self._batch = np.ones(BATCH_SIZE * item_bytes, np.uint8)
        self.facts |= {"items_a_step": BATCH_SIZE, "work": f"{self._batch.nbytes:,} B written"}

    def step(self) -> int:
        self._batch.fill(7)
        return BATCH_SIZE


CASES = {"learner": Learner}
