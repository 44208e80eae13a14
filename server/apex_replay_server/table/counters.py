"""A table's counts of what has happened to it, and its part in keeping the ratio.

RATIO in replay.proto explains the lead, its offset and the warm-up.
"""

from apex_replay_core import limits, pace
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.table_options import ShardPosition


class Counters:
    """A clear replaces them with new ones."""

    def __init__(self, settings: pb.TableSettings, shard: ShardPosition) -> None:
        self.sampled = 0  # items
        self.batches = 0
        self.stale_updates = 0
        self.refusals = 0
        self.deleted = 0
        self.used_up = 0  # items that have left after max_uses draws
        # For a reservoir: the items that it has chosen among, and the first key that it has not.
        self.reservoir_seen = 0
        self.reservoir_key = 0
        self.resharded_key = 0  # the first that a reshard gave
        self.total_sample_age_s = 0.0
        self.lead_offset = 0.0
        self.min_size_share: int | None = None  # set once the shard has drawn under a ratio
        self.has_deleted = False  # since the last draw under a ratio
        self._shard = shard
        self.take_settings(settings)

    def take_settings(self, settings: pb.TableSettings) -> None:
        self._settings = settings
        self._min_size_portion = self._shard.portion(settings.min_size)
        # Reading a message's field takes longer than some whole steps of a small draw.
        self.ratio: float = settings.samples_per_insert
        self._trim_every = settings.trim_every

    def count_drawn(self, items: int, total_age_us: float) -> None:
        self.sampled += items
        self.total_sample_age_s += total_age_us / 1e6

    def count_returned(self, items: int) -> None:
        """These were drawn from a queue, and have come back unused."""
        self.sampled = max(self.sampled - items, 0)

    def count_deleted(self, items: int, size: int) -> None:
        """`size` items are left. Inserts that bring that back to min_size will earn no samples."""
        self.deleted += items
        if items:
            self.has_deleted = True
        missing = min(items, max(self._min_size_portion - size, 0))
        self.lead_offset -= self.ratio * missing

    def is_trim_due(self, batches: int) -> bool:
        """Whether so many more batches would pass a multiple of trim_every."""
        every = self._trim_every
        return every > 0 and self.batches % every + batches >= every

    def allows_batch(self, inserted: int, batch_size: int) -> bool:
        """Whether the ratio allows a draw now, if this is the only shard."""
        lead = pace.lead(self._settings, inserted, self.sampled) + self.lead_offset
        return pace.batches_allowed(self._settings, lead, batch_size) > 0

    def charge(self, moved: int = 0, warm_up: int | None = None) -> None:
        """Notes a draw under a ratio, of which `moved` items are charged to other shards."""
        if not self.ratio:
            return
        self.lead_offset += moved
        self.has_deleted = False
        if self.min_size_share is None:
            self.min_size_share = self._min_size_portion
            if warm_up is not None:
                self.lead_offset += self.ratio * (self._min_size_portion - warm_up)

    @property
    def can_lengthen_warm_up(self) -> bool:
        """True before the first draw, and before the first that follows a deletion.

        At other times the ratio holds, even if one reader lacks the items that it needs. Under
        max_uses it is always true: evicted items take their uses along, and an episode gives fewer
        samples than it has steps, so readers can run dry while the ratio holds the writers.
        """
        if not self.ratio:
            return False
        return self.min_size_share is None or self.has_deleted or self._settings.max_uses > 0

    def check_warm_up(self, warm_up: int | None, lead_offset: float | None) -> None:
        if lead_offset is not None and not -limits.PRIORITY <= lead_offset <= 0:
            raise InvalidInput(f"lead_offset is {lead_offset}, but must be at most 0")
        if warm_up is not None and warm_up > self._settings.min_size:
            raise InvalidInput(
                f"warm_up: {warm_up:,} items in one request; the limit is min_size, "
                f"{self._settings.min_size:,}"
            )

    def lengthen_warm_up(self, lead_offset: float, always: bool = False) -> None:
        """`always` is for a reader with a filter, which may lack items at any time."""
        if self.can_lengthen_warm_up or (always and self.ratio):
            self.lead_offset = min(self.lead_offset, lead_offset)

    def restart_ratio(self, inserted: int) -> None:
        """Makes the lead 0. Otherwise, under a new ratio, one side would wait for the other."""
        self.min_size_share = None
        if self.batches:
            self.charge()
        self.lead_offset = 0.0
        if self.ratio and inserted:
            # The lead counts min_size once for all shards, so each takes its portion of it here.
            own = inserted + self._settings.min_size - self._min_size_portion
            self.lead_offset = -pace.lead(self._settings, own, self.sampled)
