"""A learner's background threads: they keep batches coming, and take updates along.

They take turns to ask, so that one request is unanswered at a time and each shard applies updates
in the order given. While one decodes its answer, the next is asking.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

from apex_replay._cluster import Cluster
from apex_replay._link import Link
from apex_replay._rounds import POLL_S, Drawn, Round, Sampler, Spec
from apex_replay._updates import Updates
from apex_replay._waiting import Deadline, log, start_thread
from apex_replay_proto import limits
from apex_replay_proto.errors import ReplayError, ReplayTimeout, Unavailable

MAX_PREFETCH = 1024
_THREADS = 2
# Left to itself, prefetch covers this much of the learner's own time, within these bounds.
_AHEAD_S = 0.01
_MIN_AHEAD, _MAX_AHEAD = 2, 64
_AHEAD_BYTES = 128 << 20
_ROUND_BYTES = 64 << 20
# Updates wait this long for a request for batches to take them, and then go alone.
_UPDATE_DELAY_S = 0.02
_QUEUED_UPDATES = 1 << 18
# Masses that were heard longer ago than this are heard again before a batch is split by them.
_FRESH_S = 0.25


class Fetcher:
    def __init__(
        self,
        cluster: Cluster,
        spec: Spec,
        prefetch: int | None,
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.dropped_updates = 0
        self._cluster, self._spec, self._prefetch = cluster, spec, prefetch
        self._on_failure = on_failure
        self._sampler = Sampler(cluster)
        self._changed = threading.Condition()
        self._turn = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._ready: deque[Drawn] = deque()
        self._coming = 0  # batches asked for and not yet ready
        self._takers = 0
        self._is_sampling = False
        self._wanted_since = self._taken_at = self._answered_at = self._next_look_at = 0.0
        self._training_s = _AHEAD_S  # a running mean of the learner's time between batches
        self._depth = self._per_round = 1
        self._updates: deque[Updates] = deque()
        self._riding: dict[Link, Updates] = {}  # in the unanswered request
        self._queued_keys = 0
        self._updates_due_at = math.inf

    def take(self, deadline: Deadline, check: Callable[[], None], is_patient: bool) -> Drawn:
        """The next batch. A patient caller's deadline only runs while the service is silent."""

        def is_done() -> bool:
            check()
            if is_patient:
                deadline.renew(self._answered_at)
            return bool(self._ready)

        with self._changed:
            now = time.monotonic()
            if self._taken_at:
                self._training_s += (min(now - self._taken_at, _AHEAD_S) - self._training_s) / 4
            if not self._ready:
                self._takers += 1
                self._is_sampling, self._wanted_since = True, now
                self._wake()
                try:
                    self._cluster.wait(self._changed, is_done, self._sampler.obstacle, deadline)
                finally:
                    self._takers -= 1
            drawn = self._ready.popleft()
            if self._batches_due():
                self._changed.notify_all()
            self._taken_at = time.monotonic()
            return drawn

    def update(self, updates: Updates, deadline: Callable[[], Deadline]) -> None:
        with self._changed:
            if self._queued_keys >= _QUEUED_UPDATES:
                self._hurry(lambda: self._queued_keys < _QUEUED_UPDATES, deadline())
            self._queue(updates.in_requests())

    def flush(self, deadline: Deadline) -> None:
        with self._changed:
            self._hurry(lambda: not self._updates and not self._riding, deadline)

    def stop_sampling(self) -> None:
        with self._changed:
            self._is_sampling = False

    def stop(self) -> None:
        with self._changed:
            self._ready.clear()
            self._changed.notify_all()

    def _wake(self) -> None:
        self._threads = self._threads or [
            start_thread("sample", self._run) for _ in range(_THREADS)
        ]
        self._changed.notify_all()

    def _queue(self, parts: list[Updates]) -> None:
        self._updates += parts
        self._queued_keys += sum(len(part.keys) for part in parts)
        if self._updates_due_at == math.inf:
            self._updates_due_at = time.monotonic() + _UPDATE_DELAY_S
            self._wake()

    def _hurry(self, is_done: Callable[[], bool], deadline: Deadline) -> None:
        def obstacle() -> ReplayError:
            if self._cluster.live():
                return ReplayTimeout("waiting for the service to apply priority updates")
            return self._cluster.obstacle()

        if self._updates:
            self._updates_due_at = 0.0
            self._wake()
        self._cluster.wait(self._changed, is_done, obstacle, deadline)

    def _batches_due(self) -> int:
        """How many batches to ask for now. It pays to wait until a whole round has room."""
        if not self._is_sampling:
            return 0
        room = max(self._depth, self._takers) - len(self._ready) - self._coming
        return min(room, self._per_round) if room >= min(self._per_round, self._depth or 1) else 0

    def _resize(self) -> None:
        schema, size = self._cluster.schema, self._spec.batch_size
        batch_bytes = size * schema.item_bytes if schema else _AHEAD_BYTES
        if self._prefetch is None:
            depth = min(_AHEAD_S / max(self._training_s, 1e-6), _AHEAD_BYTES / batch_bytes)
            self._depth = int(min(max(depth, _MIN_AHEAD), _MAX_AHEAD))
        else:
            self._depth = self._prefetch
        most = min(self._depth // 2, _ROUND_BYTES // batch_bytes, limits.REQUEST_ITEMS // size)
        self._per_round = max(most, 1)

    def _run(self) -> None:
        while not self._cluster.is_closed:
            asked, current, drawn = 0, None, []
            try:
                with self._turn:
                    if links := self._wait_for_work():
                        asked = self._reserve(links)
                        current = self._ask(links, asked)
                drawn = current.receive() if current else []
            except Exception as error:
                self._recover(error)
            self._deliver(asked, drawn)

    def _wait_for_work(self) -> list[Link]:
        """Returns the live shards, if there are any, once something is to be sent."""
        with self._changed:
            self._resize()
            while not self._cluster.is_closed:
                look_at = self._next_look_at if self._batches_due() else math.inf
                if (wait_s := min(self._updates_due_at, look_at) - time.monotonic()) <= 0:
                    break
                self._changed.wait(wait_s if wait_s < math.inf else None)
        try:
            return self._cluster.live() or self._cluster.wait_for_live(Deadline(1.0))
        except Unavailable:
            return []  # whoever waits for these threads keeps the time, and names the cause

    def _reserve(self, links: list[Link]) -> int:
        """The number of batches to ask for."""
        with self._changed:
            # Unless prefetch was asked for, a batch follows the masses as they are when it is.
            since = time.monotonic() - _FRESH_S if self._depth else self._wanted_since
            batches = self._batches_due() if self._sampler.can_plan(links, since) else 0
            self._coming += batches
            return batches

    def _ask(self, links: list[Link], batches: int) -> Round | None:
        again: list[Updates] = []
        try:
            with self._changed:
                self._board(links)
            updates = {link: part.to_proto() for link, part in self._riding.items()}
            current = Round(self._sampler, links, self._spec, batches, updates, Deadline(None))
            current.hear()
            # They are sent again if their shard is back in time, or while no shard is up.
            again = [self._riding[link] for link in current.unheard if link in self._riding]
        except Exception as error:
            self._recover(error)  # before a flush can see that the updates have gone
            return None
        finally:
            self._land(again)
        if len(current.unheard) < len(links):
            self._answered_at = time.monotonic()
        if not (current.was_kept() if batches else self._sampler.is_ready(links)):
            self._next_look_at = time.monotonic() + POLL_S
        return current

    def _board(self, links: list[Link]) -> None:
        """Takes as many queued updates as one request holds."""
        parts, keys = [], 0
        while self._updates and keys + len(self._updates[0].keys) <= limits.REQUEST_ITEMS:
            parts.append(self._updates.popleft())
            keys += len(parts[-1].keys)
        self._queued_keys -= keys
        self._updates_due_at = 0.0 if self._updates else math.inf
        for link, part in (
            Updates.joined(parts).by_shard(self._cluster.links) if parts else {}
        ).items():
            if link in links:
                self._riding[link] = part
            else:
                if not self.dropped_updates:
                    log.warning(
                        "dropping priority updates for shard %d while it is down", link.index
                    )
                self.dropped_updates += len(part.keys)

    def _land(self, again: list[Updates]) -> None:
        with self._changed:
            if again:
                self._updates.extendleft(again)
                self._queued_keys += sum(len(part.keys) for part in again)
                self._updates_due_at = 0.0
            self._riding = {}
            self._changed.notify_all()

    def _deliver(self, asked: int, drawn: list[Drawn]) -> None:
        if asked:
            with self._changed:
                self._coming -= asked
                if self._depth or self._takers:
                    self._ready += drawn
                self._changed.notify_all()

    def _recover(self, error: Exception) -> None:
        """Hands an error to the learner, and draws no more until it asks again."""
        with self._changed:
            if not self._cluster.is_closed:
                self._on_failure(error)
            if not self._cluster.links:  # the service was found to be the wrong one
                self._updates.clear()
                self._queued_keys, self._updates_due_at = 0, math.inf
            self._is_sampling = False
            self._changed.notify_all()
