"""When a Local saves its tables. With no thread to do that, it saves at the end of a call."""

import time

from apex_replay_server.shard import saves
from apex_replay_server.shard.operation import run_at_once
from apex_replay_server.shard.saves import TableSaves

# Saves take about this fraction of the caller's time at most, unless they would be too rare.
_TIME_FRACTION = 0.05


class SaveSchedule:
    """Owns the times of one table's next saves. It is used under the ShardLock."""

    def __init__(self, table_saves: TableSaves) -> None:
        self._saves = table_saves
        self._rests_until = time.monotonic() + saves.EVERY_S
        self._due_at = dict.fromkeys(table_saves.repeated, 0.0)

    def save_if_due(self) -> None:
        started = time.monotonic()
        if started < self._rests_until:
            return
        for save, due_at in self._due_at.items():
            if due_at <= started:
                run_at_once(save.run())
                self._due_at[save] = started + save.every_s
        now = time.monotonic()
        rest_s = max(saves.EVERY_S, (now - started) / _TIME_FRACTION)
        self._rests_until = now + min(rest_s, saves.LONGEST_REST_S)

    def save_last(self) -> bool:
        """Returns whether all is saved."""
        return run_at_once(self._saves.last_save())
