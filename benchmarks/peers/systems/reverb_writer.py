"""Plays ready-made rows into Reverb. Every item gets the priority 1."""

import itertools

import reverb
from reverb import structured_writer as patterns

from ..packed import Packed
from .reverb_server import TABLE

_ROWS_AT_ONCE = 500


class Writer:
    """Settings:

    layout   "whole" or "shared": see Packed.
    chunk    The rows in a chunk. None takes StructuredWriter, which chooses for itself.
    history  The most rows in a chunk that StructuredWriter may choose, if more than an item's.
    backlog  The most items left unacknowledged after a `write`. None is no limit.
    """

    def __init__(self, client: reverb.Client, packed: Packed, settings: dict) -> None:
        self._is_shared, self._chunk = settings["layout"] == "shared", settings["chunk"]
        self._backlog = settings["backlog"]
        if self._is_shared:
            runs, self._window, self._item = (
                packed.shared(),
                packed.window,
                slice(-packed.window, None),
            )
        else:
            rows, self._window, self._item = packed.whole(), 1, -1
            runs = [rows[i : i + _ROWS_AT_ONCE] for i in range(0, len(rows), _ROWS_AT_ONCE)]
        self.item_shape = (self._window,) * self._is_shared + runs[0].shape[1:]
        self._runs = itertools.cycle([list(run) for run in runs])
        if self._chunk:
            kept = self._window + self._chunk
            self._writer = client.trajectory_writer(kept, validate_items=False)
            self._writer.configure((0,), num_keep_alive_refs=kept, max_chunk_length=self._chunk)
        else:
            self._writer = client.structured_writer(self._configs(settings["history"]))

    def write(self, most: int | None = None) -> int:
        """Writes an episode, or some hundreds of whole items. Returns the number of items."""
        rows, append = next(self._runs), self._writer.append
        if most is not None:
            rows = rows[: most + self._window - 1]
        if self._chunk:
            for count, row in enumerate(rows, 1):
                append([row])
                if count >= self._window:
                    self._writer.create_item(TABLE, 1.0, self._writer.history[0][self._item])
        else:
            for row in rows:
                append(row)
        if self._is_shared:
            self._writer.end_episode()
        elif self._backlog is not None:
            self._writer.flush(self._backlog)
        return len(rows) - self._window + 1

    def flush(self) -> None:
        self._writer.flush()

    def _configs(self, history: int | None) -> list:
        step = patterns.create_reference_step(None)
        configs = [patterns.create_config(step[self._item], TABLE)]
        if history:
            # Chunks are no longer than the longest pattern, even one that never applies.
            never = patterns.Condition.step_index() < 0
            configs.append(patterns.create_config(step[-history:], TABLE, [never]))
        return configs
