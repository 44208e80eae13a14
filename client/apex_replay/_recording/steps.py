"""Some environments' steps, taken out of the log in the order in which items are made. No I/O."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay._recording import kernels
from apex_replay._recording.packer import Packer
from apex_replay_core.arrays import Array, Bytes, Ints
from apex_replay_core.codec.encoder import Column, Pick, Source

# The row of the log's table of observations that stays zero.
ZERO_OBS = 0


class Window(NamedTuple):
    """An item starts every `period` steps, and covers `before` steps back and `length` ahead."""

    length: int
    period: int = 1
    before: int = 0


class Extent(enum.Enum):
    """Which of the items that end on an environment's latest step a seal takes.

    The next step may bring such an item's bootstrap value, or show that its episode was cut there.
    """

    # The values are stored, in marks.
    SETTLED = 1  # none of them
    COMPLETE = 2  # those that do not wait for the next step's Q-values
    FLUSH = 3  # all of them


class LoggedNest(NamedTuple):
    """The values of one nest, a row for each step, observation, or frame of a stack."""

    packer: Packer
    rows: Bytes


class Kept(NamedTuple):
    """The steps that later items need."""

    rows: Array
    logged_at: Ints


class Steps:
    """Steps by environment, then by time, so that each episode is a run of rows.

    It reads the log's tables, so it lasts for one seal, under the actor's lock.
    """

    def __init__(
        self,
        logged: Array,
        order: Ints,
        window: Window,
        obs: LoggedNest,
        carried: Mapping[str, LoggedNest],
    ) -> None:
        """`order` are rows of `logged`, and has all of those of an environment or none."""
        self.rows = logged.take(order)
        self._order = order
        self._window = window
        self._carried = carried
        count = len(order)
        self.remaining = np.empty(count, np.int64)  # the run's steps from this one on
        self._is_closed = np.empty(count, np.bool_)  # the run's episode is over
        # A run of T steps has T + 1 observations, so step i's are at obs_at[i] and obs_at[i] + 1.
        self.obs_at = np.empty(count, np.int64)
        obs_rows = np.empty(2 * count + 1, np.int64)
        self.zero_obs_at = kernels.active.find_runs(
            self.rows, self.remaining, self._is_closed, self.obs_at, obs_rows
        )
        obs_rows = obs_rows[: self.zero_obs_at + 1]
        obs_rows[-1] = ZERO_OBS
        self._sources = [
            Source(obs.rows, start, obs_rows, field.dtype, field.shape, is_in_episodes=True)
            for start, field in zip(obs.packer.starts, obs.packer.fields, strict=False)
        ]

    def __getitem__(self, name: str) -> Any:
        return self.rows[name]

    def finished(self, extent: Extent) -> Ints:
        """The steps at which an item starts that can be made now."""
        window = self._window
        needed: Ints | int = window.length + 1 if extent is Extent.SETTLED else window.length
        lacks_q = np.isnan(self.rows["q_best"]) if extent is Extent.COMPLETE else None
        if lacks_q is not None and np.count_nonzero(lacks_q) < len(lacks_q):
            awaits_q = ~lacks_q & np.isnan(self.rows["next_q_best"])
            last_of_run = np.arange(len(self.rows)) + self.remaining - 1
            needed = window.length + awaits_q[last_of_run]
        is_finished = (self._is_closed | (self.remaining >= needed)) & ~self.rows["is_sent"]
        if window.period > 1:
            is_finished &= self.rows["time"] % window.period == 0
        starts: Ints = is_finished.nonzero()[0]
        return starts

    def unsent(self) -> Ints:
        """The steps at which an item starts that has not been made, finished or not."""
        is_start = self.rows["time"] % self._window.period == 0
        starts: Ints = (is_start & ~self.rows["is_sent"]).nonzero()[0]
        return starts

    def counts(self, starts: Ints) -> Ints:
        """The steps that each of these items stands for: those before the next item starts."""
        return np.minimum(self.remaining.take(starts), self._window.period)

    def cut_after_sending(self) -> list[tuple[int, int]]:
        """The environment and length of each episode that was ended after its last item's seal."""
        rows = self.rows
        (cut,) = (rows["is_sent"] & rows["truncated"]).nonzero()
        return [(rows["env"].item(row), rows["time"].item(row) + 1) for row in cut.tolist()]

    def in_order_of_reads(self, starts: Ints, reads: Sequence[int]) -> Ints | None:
        """The order that these items would have if each read had sealed the log, unless it is this.

        `reads` are the rows that the log had then. No item that a read counted waits for Q-values.
        """
        if not reads:
            return None
        lasts = starts + np.minimum(self.remaining.take(starts), self._window.length) - 1
        turns = np.searchsorted(reads, self._order.take(lasts), "right")
        return turns.argsort(kind="stable")

    def observations(self, at: Ints) -> list[Column]:
        return [Pick(source, at) for source in self._sources]

    def carried(self, name: str, steps: Ints) -> list[Array]:
        """The arrays of a carried nest, each with the shape of `steps` in front of its own."""
        packer, table = self._carried[name]
        arrays = packer.arrays(table.take(self._order.take(steps.reshape(-1)), axis=0))
        if steps.ndim == 1:
            return arrays
        return [array.reshape(steps.shape + array.shape[1:]) for array in arrays]

    def kept_after(self, sent: Ints) -> Kept:
        """For when the items that start at `sent` have been made."""
        is_near_end = self.remaining <= self._window.length + self._window.before
        (keep,) = (is_near_end & ~self._is_closed).nonzero()
        rows = self.rows.take(keep)
        if len(sent):
            rows["is_sent"] |= sent.take(sent.searchsorted(keep), mode="clip") == keep
        return Kept(rows, self._order.take(keep))
