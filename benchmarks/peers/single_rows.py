"""A loop that gives a buffer one transition at a time, with no actor in between."""

import itertools

import numpy as np

from .case import Case, require, require_updates, td_errors
from .steps import single_steps

BATCH_SIZE = 256
_CALLS_AT_ONCE = 50
_UPDATED_BATCHES = 64
_FIELDS = {
    "obs": np.float32,
    "action": np.int64,
    "reward": np.float32,
    "next_obs": np.float32,
    "terminated": np.bool_,
}

Row = dict[str, np.ndarray]


class SingleRowCase(Case):
    """The job's case says what is timed. A row's action is its place on the tape."""

    def open(self, row: Row) -> None:
        raise NotImplementedError

    def note_full(self) -> None:
        raise NotImplementedError

    def insert(self, row: Row) -> None:
        raise NotImplementedError

    def draw(self) -> tuple[np.ndarray, np.ndarray, Row]:
        """A batch's keys, weights and data."""
        raise NotImplementedError

    def update(self, keys: np.ndarray, errors: np.ndarray) -> None:
        raise NotImplementedError

    def prepare(self) -> None:
        self._tape = [
            {name: np.array([step[i]], dtype) for i, (name, dtype) in enumerate(_FIELDS.items())}
            for step in single_steps(self.job.tape_folder)
        ]
        self._rows = itertools.cycle(self._tape)
        self._errors = td_errors(BATCH_SIZE)
        self.facts["checks_itself"] = True
        self.open(self._tape[0])
        for _ in range(self.job.items):
            self.insert(next(self._rows))
        self.note_full()
        # A tree skips work if the same keys get the same priorities again.
        self._keys = itertools.cycle([self.draw()[0].copy() for _ in range(_UPDATED_BATCHES)])

    def step(self) -> int:
        calls = range(_CALLS_AT_ONCE)
        if self.job.case == "insert":
            for _ in calls:
                self.insert(next(self._rows))
        elif self.job.case == "update":
            for _ in calls:
                self.update(next(self._keys), next(self._errors))
        else:
            for _ in calls:
                self.insert(next(self._rows))
                self.update(self.draw()[0], next(self._errors))
        return _CALLS_AT_ONCE

    def evidence(self, items: int) -> Row:
        _, weights, data = self.draw()
        if self.job.case != "insert":
            require_updates(weights)
        places = data["action"].reshape(-1)
        for name in _FIELDS:
            expected = np.concatenate([self._tape[place][name] for place in places])
            require((data[name].reshape(expected.shape) == expected).all(), f"{name} is wrong")
        return {}


CASE_NAMES = ("insert", "update", "insert_loop")
