"""A client as a reader: what its rounds of sampling share, and when one may draw. No I/O."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from apex_replay._flow import pacing
from apex_replay._flow.pacing import Totals
from apex_replay._flow.table_view import ShardView, TableView
from apex_replay._inputs.convert import choice_option, flag, whole_option
from apex_replay._inputs.warn_once import Warn
from apex_replay._sampling import planning
from apex_replay._sampling.columns import Recycler
from apex_replay_proto import limits
from apex_replay_proto.errors import InvalidInput, ReplayError, ReplayTimeout
from apex_replay_proto.v1 import replay_pb2 as pb

# The longest pause between looks at a table that cannot be drawn from.
POLL_S = 0.02
MAX_BETA = 16.0

Normalization = Literal["batch", "memory", "none"]


class Spec(NamedTuple):
    """The kind of batch that a reader wants."""

    batch_size: int
    normalize: str
    stratified: bool
    replace: bool

    @classmethod
    def checked(cls, batch_size: Any, normalize: Any, stratified: Any, replace: Any) -> "Spec":
        return cls(
            whole_option("batch_size", batch_size, 1, limits.REQUEST_ITEMS),
            choice_option("normalize", normalize, planning.NORMALIZATIONS),
            flag("stratified", stratified),
            flag("replace", replace),
        )


class Reader:
    """Owns a client's random numbers, its batch memory, and how far it has read a queue.

    Threads share the first two with no lock, as each is atomic. On a queue they take turns.
    """

    def __init__(self, view: TableView[Any], warn: Warn, seed: int | None = None) -> None:
        self.view, self.warn = view, warn
        self.recycler = Recycler()
        self.sent_item_bytes = 0  # in the last round
        self.reseed(seed)

    def reseed(self, seed: int | None = None) -> None:
        """Each forked copy of a client needs random numbers and an id of its own."""
        self.rng = np.random.default_rng(seed)
        # For a queue: the items that the user has had, and those plus the ones ready for them.
        self.progress = pb.Reader(id=int(self.rng.integers(1, 2**63)))

    def batches(self, shards: Sequence[ShardView], spec: Spec, wanted: int, is_fresh: bool) -> int:
        """How many of the wanted batches to ask for. 0, unless what was last heard is fresh."""
        settings = self.view.settings
        if wanted:
            self.check(spec)
        if len(self.view.shards) == 1 and not settings.samples_per_insert:
            return wanted  # there is nothing to split, and the shard itself knows if it has enough
        return min(wanted, self._allowed(shards, spec)) if is_fresh else 0

    def is_held(self, shards: Sequence[ShardView], spec: Spec) -> bool:
        """Whether, as last heard, drawing has to wait for inserts."""
        return not self._allowed(shards, spec)

    def needed_items(self, spec: Spec) -> int:
        is_distinct = self.view.is_queue or not spec.replace
        return max(self.view.settings.min_size, spec.batch_size * is_distinct, 1)

    def obstacle(self, spec: Spec) -> ReplayError:
        view, shards = self.view, self.view.live()
        if not shards:
            return view.obstacle()
        if not self.is_held(shards, spec):
            return ReplayTimeout("waiting for the service to send a batch")
        totals = Totals.of(view.settings, [shard.stats for shard in shards])
        needed = self.needed_items(spec)
        if totals.size >= needed:
            why = view.describe_ratio(shards)
            return ReplayTimeout(f"waiting for actors to add to table {view.table!r}: {why}")
        what = "its min_size" if needed == max(view.settings.min_size, 1) else "the batch_size"
        down = len(view.shards) - len(shards)
        return ReplayTimeout(
            f"waiting for table {view.table!r} to reach {what} of {needed:,} items; it has "
            f"{totals.size:,}" + (f", not counting {down} shards that are down" if down else "")
        )

    def waits_for_writers(self, spec: Spec) -> bool:
        """Whether it is held on a table whose writers may in turn be held by readers."""
        shards = self.view.live()
        return bool(self.view.is_paced and shards and self.is_held(shards, spec))

    def _allowed(self, shards: Sequence[ShardView], spec: Spec) -> int:
        settings = self.view.settings
        totals = Totals.of(settings, [shard.stats for shard in shards])
        if totals.size < self.needed_items(spec):
            return 0
        if settings.samples_per_insert:
            return pacing.batches_allowed(settings, totals, spec.batch_size)
        return limits.REQUEST_ITEMS

    def check(self, spec: Spec) -> None:
        """Refuses batches that the table's settings could leave waiting for ever."""
        settings, size = self.view.settings, spec.batch_size
        ratio, tolerance = settings.samples_per_insert, settings.ratio_tolerance
        if ratio and size + ratio > 2 * tolerance:
            raise InvalidInput(
                f"batch_size is {size}, but with a ratio_tolerance of {tolerance} neither a batch "
                "nor an insert might fit, and both sides could wait; raise ratio_tolerance to at "
                "least half of batch_size + samples_per_insert"
            )
        name, sure = "capacity", settings.capacity
        if ratio and (unheld := settings.min_size + int(tolerance / ratio / 2)) < sure:
            name, sure = "min_size and ratio_tolerance", unheld
        if not spec.replace and size > max(sure, 1):
            raise InvalidInput(
                f"replace=False waits for a batch_size of {size} items, but by its {name} the "
                f"table is only sure to reach {sure}"
            )
