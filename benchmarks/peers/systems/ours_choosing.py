"""apex-replay with evictors, use limits, filters and epochs.

With the option `plain`, a case does the same work with the default options. With `times`, its table
is so many times as large.
"""

import itertools

import numpy as np

import apex_replay as ar

from ..case import BATCH_SIZE, require, td_errors
from ..choosing import ROW_BYTES, Drained, Rows
from .ours_opened import Opened

_FILLED_AT_ONCE = 4096
_VERSIONS = 1000  # that a table holds


class _Filled(Opened):
    is_rising = False

    def fill(self, **options: object) -> None:
        self.job = self.job._replace(items=self.job.items * self.job.options.get("times", 1))
        self.is_plain = bool(self.job.options.get("plain"))
        self.open_table(**({} if self.is_plain else options))
        self.rows = Rows(self.job.items)
        self._filler = np.random.default_rng(0).random((_FILLED_AT_ONCE, ROW_BYTES // 4 - 4), "f")
        self.refill()
        self.note_full()

    def refill(self) -> None:
        lacking = self.job.items - self.client.info().size
        for done in range(0, lacking, _FILLED_AT_ONCE):
            self.insert(min(lacking - done, _FILLED_AT_ONCE))

    def insert(self, count: int) -> None:
        numbers, priorities = self.rows.next(count, self.is_rising)
        data = {"number": numbers, "version": self.versions(numbers), "obs": self._filler[:count]}
        self.client.insert(data, priorities)

    def versions(self, numbers: np.ndarray) -> np.ndarray:
        """They rise with age, but one item in 16 is a straggler, up to 15 versions behind."""
        lags = np.where(numbers % 16 == 0, numbers // 16 % 16, 0)
        return numbers * _VERSIONS // self.job.items - lags


class Evicting(_Filled):
    is_rising = True

    def prepare(self) -> None:
        self.fill(evict="priority")
        while self.rows.made < 2 * self.job.items:
            self.insert(_FILLED_AT_ONCE)

    def step(self) -> int:
        self.insert(BATCH_SIZE)
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        info = self.client.info()
        require(info.inserted == self.rows.made and info.trimmed, "items lack, or none has left")
        oldest = next(self.client.scan(fields="number")).data["number"]
        require((np.diff(oldest) == 1).all() == self.is_plain, "the wrong items have left")
        return {}


class _Used(_Filled, Drained):
    def open_learner(self) -> None:
        self._learner = self.enter_context(ar.Learner(self.replay, batch_size=BATCH_SIZE))
        self.wear_in()

    def settle(self) -> None:
        self._learner.flush()


class Heap(_Used):
    def prepare(self) -> None:
        self.fill(sampler="top", max_uses=1)
        self._batches = [None, None]
        self.open_learner()

    def step(self) -> int:
        self._batches = [self._batches[1], self._learner.sample()]
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        earlier, later = self._batches
        is_in_order = earlier.priority.min() >= later.priority.max()
        require(is_in_order != self.is_plain, "the batches are not those of a heap")
        return {}


class TwoUses(_Used):
    def prepare(self) -> None:
        self.fill(max_uses=2)
        self._errors = td_errors()
        self.open_learner()

    def step(self) -> int:
        self._batch = self._learner.sample()
        self._learner.update(self._batch, next(self._errors))
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        require(self.is_plain or set(self._batch.uses) == {1, 2}, "the uses are not 1 and 2")
        return {}


class Filtered(_Filled):
    """The bound moves by one version a batch, up and down, and about half of the items match.

    With the option `scattered`, versions lie in no order. With `sparse`, a thousandth match.
    """

    def prepare(self) -> None:
        self.fill()
        self._errors = td_errors()
        self._bounds = itertools.cycle([*range(400, 600), *range(600, 400, -1)])
        prefetch = self.job.options.get("prefetch")
        self._learner = self.enter_context(
            ar.Learner(self.replay, batch_size=BATCH_SIZE, prefetch=prefetch)
        )

    def versions(self, numbers: np.ndarray) -> np.ndarray:
        if self.job.options.get("scattered"):
            return np.random.default_rng(numbers[0]).integers(_VERSIONS, size=len(numbers))
        return super().versions(numbers)

    def step(self) -> int:
        low = next(self._bounds)
        self._range = (low, low if self.job.options.get("sparse") else _VERSIONS)
        where = None if self.is_plain else {"version": self._range}
        self._batch = self._learner.sample(where=where)
        self._learner.update(self._batch, next(self._errors))
        return 1

    def settle(self) -> None:
        self._learner.flush()

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        versions = self._batch.version
        do_match = (versions == versions.clip(*self._range)).all()
        require(do_match != self.is_plain, "the batch does not follow its filter")
        return {}


class Epoch(_Filled):
    """A step is a whole epoch, or with `plain`, as many items from `Client.sample`."""

    def prepare(self) -> None:
        self.fill()

    def step(self) -> int:
        batches = self.client.epoch(BATCH_SIZE)
        if self.is_plain:
            batches = (self.client.sample(BATCH_SIZE) for _ in range(0, self.job.items, BATCH_SIZE))
        self._numbers = [batch.number.copy() for batch in batches]
        return len(self._numbers)

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        is_each_once = np.array_equal(np.sort(np.concatenate(self._numbers)), range(self.job.items))
        require(is_each_once != self.is_plain, "an epoch does not hold each item once")
        return {}


CASES = {"evict": Evicting, "heap": Heap, "uses": TwoUses, "where": Filtered, "epoch": Epoch}
