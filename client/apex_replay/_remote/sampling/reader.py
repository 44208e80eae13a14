"""A client as a reader: what its rounds of sampling share, and when one may draw. No I/O."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from apex_replay._remote import pacing
from apex_replay._remote.sampling import planning
from apex_replay._remote.sampling.columns import Recycler
from apex_replay._remote.table_view import ShardView, TableView
from apex_replay._values.convert import choice_option, flag, whole_option
from apex_replay._values.warn_once import Warn
from apex_replay_core import limits, windows
from apex_replay_core.errors import InvalidInput, ReplayError, ReplayTimeout
from apex_replay_proto.v1 import replay_pb2 as pb

# The longest pause between looks at a table that cannot be drawn from.
POLL_S = 0.02
MAX_BETA = 16.0
_REMEMBERED_COUNTS = 4096

Normalization = Literal["batch", "memory", "none"]


class Spec(NamedTuple):
    """The kind of batch that a reader wants."""

    batch_size: int
    normalize: str
    stratified: bool
    replace: bool
    window: windows.Window | None = None

    @classmethod
    def checked(
        cls,
        batch_size: Any,
        normalize: Any,
        stratified: Any,
        replace: Any,
        window: windows.Window | None,
    ) -> "Spec":
        return cls(
            whole_option("batch_size", batch_size, 1, limits.REQUEST_ITEMS),
            choice_option("normalize", normalize, planning.NORMALIZATIONS),
            flag("stratified", stratified),
            flag("replace", replace),
            window,
        )


class Memory(NamedTuple):
    """Shards whose items are drawn by one law."""

    shards: slice  # of a round's
    share: float  # of each batch
    min_size: int


class Reader:
    """Owns a client's random numbers, its batch memory, and how far it has read a queue.

    It also owns what the shards last said of their whole windows. Threads share all but the queue
    with no lock, as each change is atomic. On a queue they take turns.
    """

    is_mix = False

    def __init__(self, view: TableView[Any], warn: Warn, seed: int | None = None) -> None:
        self.view, self.warn = view, warn
        self.recycler = Recycler()
        self.sent_item_bytes = 0  # in the last round
        self._eligible: dict[tuple[ShardView, tuple[int, int] | None], pb.Stats] = {}
        self.reseed(seed)

    def reseed(self, seed: int | None = None) -> None:
        """Each forked copy of a client needs random numbers and an id of its own."""
        self.rng = np.random.default_rng(seed)
        # For a queue: the items that the user has had, and those plus the ones ready for them.
        self.progress = pb.Reader(id=int(self.rng.integers(1, 2**63)))

    def tables(
        self, shards: Sequence[ShardView]
    ) -> list[tuple[TableView[Any], Sequence[ShardView]]]:
        """Each table that it draws from, with its own of these shards."""
        return [(self.view, shards)]

    def memories(self, shards: Sequence[ShardView]) -> list[Memory]:
        return [Memory(slice(None), 1.0, self.view.settings.min_size)]

    def drawable(self, shard: ShardView, spec: Spec) -> pb.Stats:
        """The size and masses of the items that this shard would draw among, as last heard."""
        if shard.stats.is_read_stalled:
            return pb.Stats()
        if shape := windows.whole_shape(spec.window):
            return self._eligible.get((shard, shape)) or pb.Stats()
        return shard.stats

    def note_eligible(self, shard: ShardView, spec: Spec, stats: pb.Stats) -> None:
        if len(self._eligible) >= _REMEMBERED_COUNTS:
            self._eligible = {}
        # A copy, since a part of a message keeps all of it in memory.
        copy = pb.Stats(size=stats.size, mass=stats.mass)
        self._eligible[shard, windows.whole_shape(spec.window)] = copy

    def lacks_items(self, shards: Sequence[ShardView], spec: Spec) -> bool:
        """Whether each of these shards has answered, and they have too few for a batch."""
        shape = windows.whole_shape(spec.window)
        heard = [self._eligible.get((s, shape)) if shape else s.stats for s in shards]
        sizes = [stats.size for stats in heard if stats is not None]
        needed = 1 if spec.replace else spec.batch_size
        return 0 < len(sizes) == len(shards) and sum(sizes) < needed

    def batches(self, shards: Sequence[ShardView], spec: Spec, wanted: int, is_fresh: bool) -> int:
        """How many of the wanted batches to ask for. 0, unless what was last heard is fresh."""
        view = self.view
        if wanted:
            self.check(spec)
        if len(view.shards) == 1 and not (view.settings.samples_per_insert or self.is_mix):
            return wanted  # there is nothing to split, and the shard itself knows if it has enough
        return min(wanted, self._allowed(shards, spec)) if is_fresh else 0

    def is_held(self, shards: Sequence[ShardView], spec: Spec) -> bool:
        """Whether, as last heard, drawing has to wait for inserts."""
        return not self._allowed(shards, spec)

    def live(self) -> Sequence[ShardView]:
        return self.view.live()

    def obstacle(self, spec: Spec) -> ReplayError:
        if not (shards := self.live()):
            return self.view.obstacle()
        why = self._why_held(shards, spec)
        return ReplayTimeout(f"waiting for {why or 'the service to send a batch'}")

    def waits_for_writers(self, spec: Spec) -> bool:
        """Whether it is held on a table whose writers may in turn be held by readers."""
        shards = self.live()
        is_paced = shards and any(view.is_paced for view, _ in self.tables(shards))
        return bool(is_paced and self.is_held(shards, spec))

    def _allowed(self, shards: Sequence[ShardView], spec: Spec) -> int:
        if self._lack(self.tables(shards), spec):
            return 0
        return allowed_by_ratio(self.view, shards, spec.batch_size)

    def _why_held(self, shards: Sequence[ShardView], spec: Spec) -> str:
        lack = self._lack(self.tables(shards), spec)
        return lack or held_by_ratio(self.view, shards, spec.batch_size)

    def _lack(
        self, tables: Sequence[tuple[TableView[Any], Sequence[ShardView]]], spec: Spec
    ) -> str:
        """What these tables, as one memory, lack for a batch; or "" if they have enough."""
        views, shards = [view for view, _ in tables], [s for _, own in tables for s in own]
        in_batch = spec.batch_size if views[0].is_queue or not spec.replace else 1
        min_size = max(*(view.settings.min_size for view in views), 1)
        if (size := sum(shard.stats.size for shard in shards)) < max(min_size, in_batch):
            what = "its min_size" if min_size >= in_batch else "the batch_size"
            lack = f"reach {what} of {max(min_size, in_batch):,} items; it has {size:,}"
        elif any(view.waits_for_law() for view in views):
            lack = "have the same options on all its shards"
        elif (stalled := [shard for shard in shards if shard.stats.is_read_stalled]) and (
            sum(self.drawable(shard, spec).size for shard in shards) < in_batch
        ):
            lack = f"be readable; shard {stalled[0].index} {stalled[0].stats.disk_problem}"
        elif (shape := windows.whole_shape(spec.window)) and (
            whole := sum(self.drawable(shard, spec).size for shard in shards)
        ) < in_batch:
            lack = (
                f"hold {'a whole window' if in_batch == 1 else f'{in_batch} whole windows'} of "
                f"{sum(shape) + 1:,} steps of one episode (whole=False would pad shorter ones); "
                f"it has {whole:,} among its {size:,} steps"
            )
        else:
            return ""
        down = len(views[0].shards) - len(tables[0][1])
        absent = f", not counting {down} shards that are down" if down else ""
        return f"table {' with '.join(repr(view.table) for view in views)} to {lack}{absent}"

    def check(self, spec: Spec) -> None:
        """Refuses batches that the table's settings could leave waiting for ever."""
        check_batch(self.view.settings, spec)


def allowed_by_ratio(view: TableView[Any], shards: Sequence[ShardView], batch_size: int) -> int:
    if not view.settings.samples_per_insert:
        return limits.REQUEST_ITEMS
    return pacing.batches_allowed(view.settings, view.totals(list(shards)), batch_size)


def held_by_ratio(view: TableView[Any], shards: Sequence[ShardView], batch_size: int) -> str:
    """What a batch waits for, or "" if the ratio allows it."""
    if allowed_by_ratio(view, shards, batch_size):
        return ""
    return f"actors to add to table {view.table!r}: {view.describe_ratio(list(shards))}"


def check_batch(settings: pb.TableSettings, spec: Spec) -> None:
    size = spec.batch_size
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
