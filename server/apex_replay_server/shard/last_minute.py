"""What has happened to a table in the last minute.

The shard keeps this itself, so that a `status` which has only just started knows it too.
"""

from collections import Counter, deque

from apex_replay_core.health.history import RECENT_S
from apex_replay_proto.v1 import monitor_pb2

MARK_INTERVAL_S = 5.0
_MARKS = int(RECENT_S / MARK_INTERVAL_S) + 1


class LastMinute:
    """Owns a table's counts at intervals over the last minute. Only the table's thread uses it.

    Its methods take an Observation with its `stats`, `totals`, `age_bins` and `dropped_for_bytes`.
    """

    def __init__(self) -> None:
        self._marks = deque[monitor_pb2.Observation](maxlen=_MARKS)

    def mark(self, seen: monitor_pb2.Observation) -> None:
        """Call it when the table opens, and then every MARK_INTERVAL_S."""
        self._marks.append(seen)

    def until(self, seen: monitor_pb2.Observation) -> monitor_pb2.Recent:
        first = self._marks[0]
        is_a_minute_old = len(self._marks) == _MARKS
        return monitor_pb2.Recent(
            stale_updates=seen.totals.stale_updates - first.totals.stale_updates,
            refusals=seen.totals.refusals - first.totals.refusals,
            # A clear sets this count to 0.
            dropped_for_bytes=max(seen.dropped_for_bytes - first.dropped_for_bytes, 0),
            age_bins=Counter(dict(seen.age_bins)) - Counter(dict(first.age_bins)),
            params_version=first.stats.params_version if is_a_minute_old else 0,
        )
