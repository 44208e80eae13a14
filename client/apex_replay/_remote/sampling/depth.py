"""How many batches a learner draws ahead, and how many it asks for at a time. No I/O."""

from typing import NamedTuple

from apex_replay._sampling.reader import Reader, Spec
from apex_replay_core import limits, windows

# One thread asks while another decodes. Where requests overlap, two decode at once.
_THREADS, _OVERLAP_THREADS = 2, 3
# Left to itself, prefetch covers this much of the learner's own time, within these bounds.
AHEAD_S = 0.01
MIN_AHEAD, _MAX_AHEAD = 2, 64
_OVERLAP_AHEAD = 6  # from here on, requests overlap
_AHEAD_BYTES = 256 << 20
_ROUND_BYTES = 26 << 20  # as sent: within a shared buffer, with some to spare


class Depth(NamedTuple):
    """How far ahead to draw."""

    batches: int = 1  # ready or asked for
    per_round: int = 1
    overlaps: bool = False  # several requests may be unanswered, so that shards never wait for us

    @property
    def threads(self) -> int:
        return _OVERLAP_THREADS if self.overlaps else _THREADS

    @classmethod
    def of(
        cls, reader: Reader, spec: Spec, prefetch: int | None, training_s: float, at_once: int = 1
    ) -> "Depth":
        """The learner takes `at_once` batches at a time, and trains for `training_s` on each."""
        if prefetch is None:
            wanted = max(min(AHEAD_S / max(training_s, 1e-6), _MAX_AHEAD), at_once)
            batches = max(int(min(wanted, _AHEAD_BYTES / _batch_bytes(reader, spec))), MIN_AHEAD)
        else:
            batches = prefetch
        is_fast = prefetch is None and batches >= _OVERLAP_AHEAD
        overlaps = is_fast and not (reader.is_paced or reader.keeps_order(spec))
        threads = _OVERLAP_THREADS if overlaps else _THREADS
        per_round = min(
            max(batches // threads, min(at_once, batches)), most_per_round(reader, spec)
        )
        return cls(batches, max(per_round, 1), overlaps)


def most_per_round(reader: Reader, spec: Spec) -> int:
    if reader.is_queue:  # which gives all that is asked for, or nothing
        return 1
    schema = reader.schema
    size = spec.batch_size
    most_items = limits.REQUEST_ITEMS
    if window := spec.window:
        most_items = min(most_items, windows.most_draws(schema, window)) if schema else size
    sent_bytes = size * reader.sent_item_bytes or _batch_bytes(reader, spec)
    return max(min(_ROUND_BYTES // sent_bytes, most_items // size), 1)


def _batch_bytes(reader: Reader, spec: Spec) -> int:
    schema = reader.schema
    size = spec.batch_size
    batch_bytes = size * schema.item_bytes if schema else _AHEAD_BYTES
    if (schema and schema.variable) or isinstance(spec.window, windows.Episode):
        batch_bytes = size * reader.sent_item_bytes or _AHEAD_BYTES
    if isinstance(spec.window, windows.Sequence):
        batch_bytes *= windows.steps_read(spec.window)
    return batch_bytes
