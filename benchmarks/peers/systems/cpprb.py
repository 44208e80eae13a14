"""cpprb, in the learner's own process."""

import itertools
from importlib.metadata import version

import cpprb
import numpy as np

from ..case import (
    ALPHA,
    BATCH_SIZE,
    BETA,
    LOOP_BATCH_SIZES,
    Case,
    require_updates,
    resident_bytes,
    td_errors,
)
from ..packed import Packed, in_pieces
from ..steps import as_on_the_tape, single_steps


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


class Loop(Case):
    """With the option `packed`, a step is one row of a structured array, which it fills first."""

    def prepare(self) -> None:
        steps = single_steps(self.job.tape_folder)
        self._steps, obs = itertools.cycle(steps), steps[0][0]
        self._size = LOOP_BATCH_SIZES[self.job.workload]
        self._errors = td_errors(self._size)
        fields = {
            "obs": {"shape": obs.shape, "dtype": obs.dtype},
            "action": {"shape": 1, "dtype": np.int64},
            "reward": {"shape": 1, "dtype": np.float32},
            "next_obs": {"shape": obs.shape, "dtype": obs.dtype},
            "terminated": {"shape": 1, "dtype": np.bool_},
        }
        options, self._row = {}, None
        if self.job.options.get("packed"):
            self._row = np.zeros(1, [(n, f["dtype"], f["shape"]) for n, f in fields.items()])
            self._row_bytes = self._row.view(np.uint8)
            fields = {"item": {"shape": self._row.itemsize, "dtype": np.uint8}}
        elif obs.ndim == 3:
            del fields["next_obs"]
            options = {"next_of": "obs", "stack_compress": "obs"}
        self._needs_episodes, empty_bytes = bool(options), resident_bytes()
        self._buffer = cpprb.PrioritizedReplayBuffer(self.job.items, fields, alpha=ALPHA, **options)
        for _ in range(self.job.items):
            self._add()
        self.note_fill(self._buffer.get_stored_size(), resident_bytes() - empty_bytes)
        self.facts["versions"] = {name: version(name) for name in ("cpprb", "numpy")}
        self.facts["check"] = {"n_step": 1, "unchecked": ["discount", "truncated"]}

    def step(self) -> int:
        self._add()
        batch = self._draw()
        self._buffer.update_priorities(batch["indexes"], next(self._errors))
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        data = as_on_the_tape([self._draw() for _ in range(BATCH_SIZE // self._size)])
        require_updates(data["weights"])
        return data

    def _add(self) -> None:
        obs, action, reward, next_obs, terminated, truncated = next(self._steps)
        if self._row is not None:
            self._row[0] = obs, action, reward, next_obs, terminated
            self._buffer.add(item=self._row_bytes)
            return
        self._buffer.add(
            obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated
        )
        if self._needs_episodes and (terminated or truncated):
            self._buffer.on_episode_end()

    def _draw(self) -> dict[str, np.ndarray]:
        batch = self._buffer.sample(self._size, BETA)
        if self._row is not None:
            rows = batch.pop("item").view(self._row.dtype)[:, 0]
            batch |= {name: rows[name] for name in self._row.dtype.names}
        return batch


CASES = {"learner": Learner, "loop": Loop}
