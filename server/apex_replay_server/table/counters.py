"""A table's counts of what has happened to it, and what the ratio needs of them."""

from apex_replay_core import pace
from apex_replay_proto.v1 import replay_pb2 as pb


class Counters:
    """Owns those that start again at a clear. It has no lock."""

    def __init__(self, settings: pb.TableSettings, min_size_portion: int) -> None:
        self.sampled = self.batches = self.stale_updates = self.refusals = self.deleted = 0
        self.total_sample_age_s = self.lead_offset = 0.0
        self.min_size_share: int | None = None  # once the shard has drawn under a ratio
        self._has_deleted = False  # since the last draw under a ratio
        self.take_settings(settings, min_size_portion)

    def take_settings(self, settings: pb.TableSettings, min_size_portion: int) -> None:
        self._settings, self._min_size_portion = settings, min_size_portion
        self._trim_every = settings.trim_every

    def count_drawn(self, items: int, total_age_us: float) -> None:
        self.sampled += items
        self.total_sample_age_s += total_age_us / 1e6

    def charge(self, moved: int, warm_up: int | None) -> None:
        """Notes a draw under a ratio, of which `moved` items are charged to other shards.

        See RATIO in replay.proto.
        """
        if ratio := self._settings.samples_per_insert:
            self.lead_offset, self._has_deleted = self.lead_offset + moved, False
            if self.min_size_share is None:
                self.min_size_share = portion = self._min_size_portion
                self.lead_offset += 0 if warm_up is None else ratio * (portion - warm_up)

    def count_deleted(self, items: int, size: int) -> None:
        """`size` are left. The inserts that bring that back to min_size will earn no samples."""
        self.deleted += items
        self._has_deleted |= items > 0
        missing = min(items, max(self._min_size_portion - size, 0))
        self.lead_offset -= self._settings.samples_per_insert * missing

    @property
    def can_lengthen_warm_up(self) -> bool:
        """Before the first draw, and the first after a deletion.

        At other times, the ratio holds whatever one reader lacks.
        """
        is_warming_up = self.min_size_share is None or self._has_deleted
        return bool(self._settings.samples_per_insert) and is_warming_up

    def lengthen_warm_up(self, lead_offset: float) -> None:
        if self.can_lengthen_warm_up:
            self.lead_offset = min(self.lead_offset, lead_offset)

    def lead(self, inserted: int) -> float:
        """How many samples the inserts are ahead, if this is the only shard."""
        return pace.lead(self._settings, inserted, self.sampled) + self.lead_offset

    def is_trim_due(self, batches: int) -> bool:
        """Whether so many more batches would pass a multiple of trim_every."""
        return 0 < self._trim_every <= self.batches % (self._trim_every or 1) + batches
