"""A client as a reader: what its rounds of sampling share, and when one may draw."""

import secrets
from typing import Any, NamedTuple

import numpy as np

from apex_replay._connection.cluster import Cluster
from apex_replay._connection.deadlock_check import READER, DeadlockCheck
from apex_replay._connection.link import Link
from apex_replay._flow import pacing
from apex_replay._flow.pacing import Totals
from apex_replay._inputs.convert import choice_option, flag, whole_option
from apex_replay._sampling import planning
from apex_replay._sampling.columns import Recycler
from apex_replay_proto import limits
from apex_replay_proto.errors import InvalidInput, ReplayError, ReplayTimeout
from apex_replay_proto.v1 import replay_pb2 as pb

# The longest pause between looks at a table that cannot be drawn from.
POLL_S = 0.02
MAX_BETA = 16.0


class Spec(NamedTuple):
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
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.party = DeadlockCheck(cluster, READER)
        self.recycler = Recycler()
        self.sent_item_bytes = 0  # in the last round
        self.renew()

    def renew(self) -> None:
        """Takes random numbers of its own, as each forked copy must."""
        self.rng = np.random.default_rng()
        # For a queue: the items that the user has had, and those plus the ones ready for them.
        self.progress = pb.Reader(id=secrets.randbits(64))

    def batches(self, links: list[Link], spec: Spec, wanted: int, is_fresh: bool) -> int:
        """How many of the wanted batches to ask for. None, unless what was last heard is fresh."""
        settings = self.cluster.settings
        if wanted:
            self._check(spec)
        if len(self.cluster.links) == 1 and not settings.samples_per_insert:
            return wanted  # there is nothing to split, and the shard itself knows if it has enough
        return min(wanted, self._allowed(links, spec)) if is_fresh else 0

    def is_held(self, links: list[Link], spec: Spec) -> bool:
        """Whether, as last heard, drawing has to wait for inserts."""
        return not self._allowed(links, spec)

    def needed_items(self, spec: Spec) -> int:
        is_distinct = self.cluster.is_queue or not spec.replace
        return max(self.cluster.settings.min_size, spec.batch_size * is_distinct, 1)

    def obstacle(self, spec: Spec) -> ReplayError:
        cluster, links = self.cluster, self.cluster.live()
        if not links:
            return cluster.obstacle()
        if not self.is_held(links, spec):
            return ReplayTimeout("waiting for the service to send a batch")
        totals = Totals.of(cluster.settings, [link.stats for link in links])
        needed = self.needed_items(spec)
        if totals.size >= needed:
            why = pacing.describe(cluster.settings, totals, len(links), len(cluster.links))
            return ReplayTimeout(f"waiting for actors to add to table {cluster.table!r}: {why}")
        what = "its min_size" if needed == max(cluster.settings.min_size, 1) else "the batch_size"
        down = len(cluster.links) - len(links)
        return ReplayTimeout(
            f"waiting for table {cluster.table!r} to reach {what} of {needed:,} items; it has "
            f"{totals.size:,}" + (f", not counting {down} shards that are down" if down else "")
        )

    def check_not_alone(self, spec: Spec, waiting_since: float) -> None:
        """Raises if this thread waits for inserts that only it could make."""
        links = self.cluster.live()
        if self.cluster.is_paced and links and self.is_held(links, spec):
            self.party.check_not_alone(waiting_since, lambda: self.obstacle(spec))

    def _allowed(self, links: list[Link], spec: Spec) -> int:
        settings = self.cluster.settings
        totals = Totals.of(settings, [link.stats for link in links])
        if totals.size < self.needed_items(spec):
            return 0
        if settings.samples_per_insert:
            return pacing.batches_allowed(settings, totals, spec.batch_size)
        return limits.REQUEST_ITEMS

    def _check(self, spec: Spec) -> None:
        """Refuses batches that the table's settings could leave waiting for ever."""
        settings, size = self.cluster.settings, spec.batch_size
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
