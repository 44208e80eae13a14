"""apex-replay's Client, given one transition at a time."""

import numpy as np

from .. import single_rows
from ..single_rows import Row
from .ours_opened import Opened


class SingleRows(Opened, single_rows.SingleRowCase):
    def open(self, row: Row) -> None:
        self.open_table()

    def insert(self, row: Row) -> None:
        self.client.insert(row)

    def draw(self) -> tuple[np.ndarray, np.ndarray, Row]:
        batch = self.client.sample(single_rows.BATCH_SIZE)
        return batch.key, batch.weight, batch.data

    def update(self, keys: np.ndarray, errors: np.ndarray) -> None:
        self.client.update(keys, errors)

    def settle(self) -> None:
        self.client.info()  # which stores the rows that a Local still holds raw


CASES = dict.fromkeys(single_rows.CASE_NAMES, SingleRows)
