"""A learner's background threads: they keep batches coming, and take updates along.

They take turns to ask, and while one decodes its answer, the next is asking. For a loop that is
faster than the service, several requests may be unanswered, so that the shards never wait for us.
Only one of those has updates, so each shard applies them in the order given.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from apex_replay._deadlines import Deadline, poll_pause_s
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.deadlock_check import DeadlockCheck
from apex_replay._remote.draw_streams import DrawStreams
from apex_replay._remote.link import Link
from apex_replay._remote.mix_cluster import Source
from apex_replay._remote.pacing import Urgency
from apex_replay._remote.sampling import update_waits
from apex_replay._remote.sampling.queue_lease import QueueLease
from apex_replay._remote.sampling.reader import POLL_S, Reader, Spec
from apex_replay._remote.sampling.round_calls import RoundCalls, give_back
from apex_replay._remote.sampling.rounds import Drawn, Round
from apex_replay._remote.sampling.updates import DELAY_S, UpdateQueue, Updates
from apex_replay._remote.shared_buffers import SharedBuffers
from apex_replay._remote.waits import Condition, deadline_in, start_thread
from apex_replay_core import limits, windows
from apex_replay_core.errors import ReplayError, Unavailable

MAX_PREFETCH = 1024
# One thread asks while another decodes. Where requests overlap, two decode at once.
_THREADS, _OVERLAP_THREADS = 2, 3
# Left to itself, prefetch covers this much of the learner's own time, within these bounds.
_AHEAD_S = 0.01
_MIN_AHEAD, _MAX_AHEAD = 2, 64
_OVERLAP_AHEAD = 6  # from here on, requests overlap
_AHEAD_BYTES = 256 << 20
_ROUND_BYTES = 26 << 20  # as sent: within a shared buffer, with some to spare
# Masses that were heard longer ago than this are heard again before a batch is split by them.
_FRESH_S = 0.25
_WAKE_S = 0.05
_FIND_S = 4.0  # for one attempt
_PAUSE_S = 0.5
_LAST_ROUND_S = 2.0


class Prefetcher:
    """Owns a learner's ready batches, its waiting updates, and the threads that move them.

    Those threads and the learner's callers share all of it under `_changed`, which is released
    for every call and wait. Only those threads take `_turn`, to ask one at a time.
    """

    def __init__(
        self,
        cluster: Source,
        reader: Reader,
        spec: Spec,
        prefetch: int | None,
        shared_memory: bool,
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.updates = UpdateQueue(len(cluster.tables))
        self._cluster, self._spec, self._prefetch = cluster, spec, prefetch
        self._shared_memory, self._on_failure = shared_memory, on_failure
        self.reader = reader
        self._deadlock_check = DeadlockCheck(cluster, "samples")
        self._deadlock_check.note_use()
        self._changed = Condition()
        self._turn = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._ready: deque[Drawn] = deque()
        self._lease = QueueLease()
        self._stale_rounds: set[int] = set()  # threads whose batches were drawn before a removal
        self._in_round: set[int] = set()  # those of its threads that have calls under way
        self._unanswered = 0  # requests
        self._coming = 0  # batches asked for and not yet ready
        self._waiters: dict[int, int] = {}  # the threads that wait for a batch, and its size
        self._other_coming = 0  # the size of a batch that is asked for, if not the learner's own
        self._is_sampling = self._is_finished = self._has_failed = False
        self._held_since = math.inf
        self._wakes_at = math.inf  # when the thread whose turn it is will look for work unasked
        self._wanted_since = self._taken_at = self._answered_at = self._next_poll_at = 0.0
        self._training_s = _AHEAD_S  # a running mean of the learner's time between batches
        self._depth = self._per_round = 1
        # Of the last request that was answered. Like _wanted_since it is read from perf_counter,
        # since their order matters, and on Windows the monotonic clock may tick only every 16 ms.
        self._asked_at = 0.0
        self._failed_at = 0.0  # also from perf_counter
        cluster.listeners.append(self._note_change)

    @property
    def dropped_updates(self) -> int:
        return self.updates.dropped

    def take(
        self,
        size: int | None,
        deadline: Callable[[], Deadline],
        check: Callable[[], None],
        waits_while_paced: bool,
    ) -> Drawn:
        """The next batch. With `waits_while_paced`, only the service's silence counts as time."""
        now, size = time.monotonic(), size or self._spec.batch_size
        self._deadlock_check.thread = threading.get_ident()
        if self._taken_at:
            self._training_s += (min(now - self._taken_at, _AHEAD_S) - self._training_s) / 4
            if now > self._taken_at + _PAUSE_S:
                self._drop_surplus()
        drawn = self._take_ready(size, 0) or self._wait_for_batch(
            size, deadline(), check, waits_while_paced
        )
        self._taken_at = time.monotonic()
        return drawn

    def use_window(self, window: windows.Window | None) -> None:
        """Batches of any other window are dropped."""
        with self._changed:
            if window != self._spec.window:
                self._spec = self._spec._replace(window=window)
                self._ready.clear()

    def refill(self) -> None:
        """Wakes the threads if batches are due. Call it last, as they then take the GIL at once."""
        with self._changed:
            if self._batches_due()[1] or self._cluster.is_queue:  # which hears of each batch
                self._changed.notify_all()

    def update(self, updates: Updates, table: int, deadline: Callable[[], Deadline]) -> None:
        with self._changed:
            if not self.updates.has_room():
                self._wait_for_updates(self.updates.has_room, deadline())
            self.updates.put(updates, table)
            if self.updates.due_at < self._wakes_at:
                self._wake()

    def flush(self, deadline: Deadline) -> None:
        with self._changed:
            update_waits.flush(self.updates, self._wait_for_updates, deadline)

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None:
        with self._changed:
            if urgency is Urgency.LAST:
                update_waits.apply_last(self.updates, self._wait_for_updates, deadline)
            else:
                self._wait_for_updates(self.updates.is_empty, deadline)

    def discard_held(self, deadline: Deadline) -> None:
        with self._changed:
            self._drop_ready()
            self._stale_rounds = self._in_round.copy()
            self._changed.notify_all()

    def finish(self, deadline: Deadline) -> None:
        """Draws no more, applies the updates, and gives a queue its unused batches back."""
        with self._changed:
            self._is_sampling, self._is_finished = False, True
            update_waits.apply_last(self.updates, self._wait_for_updates, deadline)
        if isinstance(self._cluster, Cluster) and self._cluster.is_queue and self._threads:
            self._cluster.wait(
                self._changed,
                lambda: not self._coming,
                lambda: self._obstacle(self._spec),
                deadline,
            )
            with self._changed:
                self._ready.clear()
            give_back(self._cluster, self.reader, deadline)
        # If the channel is closed under a call, grpcio may never free its connection.
        with self._changed:
            self._changed.wait_for(lambda: not self._in_round, deadline.remaining_s(_LAST_ROUND_S))

    def _note_change(self) -> None:
        with self._changed:
            if self._cluster.is_closed:
                self._ready.clear()
            self.updates.resume()
            self._changed.notify_all()

    def _drop_ready(self) -> None:
        """A queue gets them back with the next request."""
        self._ready.clear()
        self.reader.progress.kept = self.reader.progress.used

    def _drop_surplus(self) -> None:
        """Batches that were fetched for a fast loop are stale once it has paused."""
        if self._prefetch is None and not self._cluster.is_paced:
            with self._changed:
                while len(self._ready) > _MIN_AHEAD:
                    self._ready.popleft()
                self._training_s = _AHEAD_S
                self._resize()

    def _has_ready(self, size: int) -> bool:
        """Batches of other sizes than the learner's own are put in front."""
        return bool(self._ready and self._ready[0].key.size == size)

    def _has_lapsed(self) -> bool:
        """Whether a queue may have given the ready batches to another reader."""
        return self._lease.lapses_at < time.monotonic()

    def _take_ready(self, size: int, wait_s: float) -> Drawn | None:
        with self._changed:
            if wait_s and (not self._has_ready(size) or self._has_lapsed()):
                self._changed.wait(wait_s)
            if self._has_lapsed():
                return None
            # With no call among these, a signal handler's close() can neither take this batch
            # away after the check, nor give it back too.
            if not self._ready or self._ready[0].key.size != size:
                return None
            drawn = self._ready[0]
            del self._ready[0]
            self.reader.progress.used += size
            if wait_s:
                self._waiters.pop(threading.get_ident(), None)
            return drawn

    def _wait_for_batch(
        self, size: int, deadline: Deadline, check: Callable[[], None], waits_while_paced: bool
    ) -> Drawn:
        spec = self._spec._replace(batch_size=size)
        try:
            with self._changed:
                check()
                self._waiters[threading.get_ident()], self._wanted_since = size, time.perf_counter()
                self._is_sampling |= size == self._spec.batch_size
                self._has_failed = False
                self._wake()
            while True:
                if self.reader.waits_for_writers(spec):
                    self._deadlock_check.send_own_items(deadline.waited_s())
                if drawn := self._take_ready(size, deadline.remaining_s(_WAKE_S) or 1e-6):
                    return drawn
                check()
                if waits_while_paced:
                    deadline.renew(self._answered_at)
                deadline.check(lambda: self._obstacle(spec))
        finally:
            with self._changed:
                self._waiters.pop(threading.get_ident(), None)
                if size != self._spec.batch_size:
                    self._drop_unwanted()

    def _drop_unwanted(self) -> None:
        """Drops a batch of another size that nobody waits for. A queue gets it back."""
        wanted = {self._spec.batch_size, *self._waiters.values()}
        if self._ready and (size := self._ready[0].key.size) not in wanted:  # no call, as above
            del self._ready[0]
            self.reader.progress.kept -= size
        self._changed.notify_all()

    def _obstacle(self, spec: Spec) -> ReplayError:
        obstacle = self.reader.obstacle(spec)
        is_held = self.reader.waits_for_writers(spec)
        return self._deadlock_check.explain(obstacle) if is_held else obstacle

    def _wake(self) -> None:
        while len(self._threads) < self._thread_count():
            self._threads.append(start_thread("sample", self._run))
        self._changed.notify_all()

    def _wait_for_updates(self, is_done: Callable[[], bool], deadline: Deadline) -> None:
        updates, cluster = self.updates, self._cluster

        def check() -> bool:
            if updates.resume():
                self._wake()
            return is_done()

        if not check():
            updates.make_due()
            self._wake()
        cluster.wait(
            self._changed, check, lambda: update_waits.obstacle(updates, cluster), deadline
        )

    def _batches_due(self) -> tuple[int, int]:
        """The size and the number of batches to ask for. It pays to wait for room for a round."""
        own = self._spec.batch_size
        if self._is_finished or self._other_coming or (self._ready and not self._has_ready(own)):
            return own, 0
        if self._waiters and (other := next((s for s in self._waiters.values() if s != own), 0)):
            return other, int(not self._has_failed)
        room = max(self._depth, len(self._waiters)) - len(self._ready) - self._coming
        is_due = self._is_sampling and room >= min(self._per_round, self._depth or 1)
        return own, min(room, self._per_round) * is_due

    def _resize(self) -> None:
        schema, size = self._cluster.schema, self._spec.batch_size
        batch_bytes = size * schema.item_bytes if schema else _AHEAD_BYTES
        if schema and schema.variable:
            batch_bytes = size * self.reader.sent_item_bytes or _AHEAD_BYTES
        most_items = limits.REQUEST_ITEMS
        if window := self._spec.window:
            most_items = min(most_items, windows.most_draws(schema, window)) if schema else size
            batch_bytes *= windows.steps_read(window) if isinstance(window, windows.Sequence) else 1
        if self._prefetch is None:
            depth = min(_AHEAD_S / max(self._training_s, 1e-6), _AHEAD_BYTES / batch_bytes)
            self._depth = int(min(max(depth, _MIN_AHEAD), _MAX_AHEAD))
        else:
            self._depth = self._prefetch
        sent_bytes = size * self.reader.sent_item_bytes or batch_bytes
        most = min(
            self._depth // self._thread_count(), _ROUND_BYTES // sent_bytes, most_items // size
        )
        # A queue gives all that is asked for or nothing.
        self._per_round = 1 if self._cluster.is_queue else max(most, 1)

    def _thread_count(self) -> int:
        """Each has one round under way at a time."""
        return _OVERLAP_THREADS if self._overlaps() else _THREADS

    def _overlaps(self) -> bool:
        """A ratio or a queue must have each answer before it can plan the next request."""
        is_fast = self._prefetch is None and self._depth >= _OVERLAP_AHEAD
        return is_fast and not self._cluster.is_paced

    def _may_ask(self) -> bool:
        if not self._unanswered:
            return True
        size, due = self._batches_due()
        return bool(due) and size == self._spec.batch_size and self._overlaps()

    def _run(self) -> None:
        streams, buffers = DrawStreams(), SharedBuffers(self._shared_memory)
        while not self._cluster.is_closed:
            self._take_turn(streams, buffers)

    def _take_turn(self, streams: DrawStreams, buffers: SharedBuffers) -> None:
        with contextlib.ExitStack() as turn:
            turn.enter_context(self._turn)
            asked = self._ask_when_due(streams, buffers, turn.close)
            if self._cluster.is_queue:  # its batches must come in order, and all be counted
                self._deliver(*asked)
                return
        self._deliver(*asked)

    def _ask_when_due(
        self, streams: DrawStreams, buffers: SharedBuffers, end_turn: Callable[[], None]
    ) -> tuple[int, int, RoundCalls | None]:
        """The size and number of the batches asked for, and the round, unless it has failed."""
        size, batches, unanswered = 0, 0, list[Link]()
        is_asking, updates, asked_at = False, None, math.inf
        try:
            if not (links := self._wait_for_work()):
                return 0, 0, None
            with self._changed:
                if not self._may_ask():
                    return 0, 0, None
                asked_at = time.perf_counter()
                self._resize()
                if self._has_lapsed():
                    self._drop_ready()
                # With no prefetch, a batch follows the masses as they are once it is wanted.
                is_recent = time.monotonic() < self._answered_at + _FRESH_S
                size, due = self._batches_due()
                is_own, spec = size == self._spec.batch_size, self._spec._replace(batch_size=size)
                is_ahead = self._depth and is_own
                is_fresh = is_recent if is_ahead else self._asked_at > self._wanted_since
                if not is_own and self._cluster.is_queue:  # its oldest items are in these
                    self._drop_ready()
                batches = self.reader.batches(links, spec, due, is_fresh)
                if self._is_finished and self.updates.is_empty():
                    return 0, 0, None
                if self._cluster.is_queue:
                    self._lease.begin_request(self.reader.progress, time.monotonic())
                self._coming += batches
                self._other_coming += size * batches * (not is_own)
                self._in_round.add(threading.get_ident())
                self._unanswered, is_asking = self._unanswered + 1, True
                updates = self.updates.take_for_request(self._cluster.shards, links)
            # Updates alone must get through, even if the shards refuse the window.
            spec = spec if due else spec._replace(window=None)
            round_ = Round(self.reader, links, spec, batches, bool(self._waiters))
            current = RoundCalls(self._cluster, links, round_, streams.ask, updates, buffers)
            if batches and self._held_since == math.inf and self._overlaps():
                end_turn()
            current.read_heads()
            unanswered = current.unanswered
            if len(unanswered) < len(links):
                self._asked_at, self._answered_at = asked_at, time.monotonic()
            is_held = not current.was_kept if batches else self.reader.is_held(links, spec)
            self._plan_next_poll(is_held)
            return size, batches, current
        except Exception as error:
            with self._changed:
                if asked_at < self._failed_at:  # another thread's request has failed meanwhile
                    unanswered = links  # one error is enough, and the updates go again
                else:
                    self._recover(error)  # before a flush can see that the updates have gone
            return size, batches, None
        finally:
            with self._changed:
                self._unanswered -= is_asking
                if updates:
                    self.updates.end_request(unanswered)
                self._changed.notify_all()

    def _wait_for_work(self) -> list[Link]:
        """Returns the live shards, if there are any, once something is to be sent."""
        with self._changed:
            while not self._cluster.is_closed:
                poll_at = self._next_poll_at if self._batches_due()[1] else math.inf
                self._wakes_at = min(self.updates.due_at, poll_at)
                if not self._is_finished:
                    self._wakes_at = min(self._wakes_at, self._lease.due_at(self.reader.progress))
                if not self._may_ask():
                    self._wakes_at = math.inf
                if self._wakes_at <= (now := time.monotonic()):
                    break
                if now < self._taken_at + _PAUSE_S:
                    # So that `update` need not wake us: we would take the GIL in the next `sample`.
                    self._wakes_at = min(self._wakes_at, now + DELAY_S)
                self._changed.wait(self._wakes_at - now if self._wakes_at < math.inf else None)
        try:
            if self._cluster.try_to_find(deadline_in(_FIND_S)):
                return self._cluster.live() or self._cluster.wait_for_live(deadline_in(1.0))
            time.sleep(_WAKE_S)
        except Unavailable:
            pass
        return []  # whoever waits for these threads keeps the time, and names the cause

    def _plan_next_poll(self, is_held: bool) -> None:
        now = time.monotonic()
        self._held_since = min(self._held_since, now) if is_held else math.inf
        self._next_poll_at = now + poll_pause_s(now - self._held_since, POLL_S) if is_held else 0.0

    def _deliver(self, size: int, asked: int, current: RoundCalls | None) -> None:
        drawn = []
        try:
            drawn = current.receive() if current else []
        except Exception as error:
            with self._changed:
                # Another thread's round may have failed alike.
                if not (self._has_failed or self._is_finished):
                    self._recover(error)
        with self._changed:
            thread = threading.get_ident()
            self._in_round.discard(thread)
            if thread in self._stale_rounds:
                self._stale_rounds.discard(thread)
                drawn = []
            if current and not current.unanswered and self._cluster.is_queue:
                self._lease.note_answer(time.monotonic())
            self._coming -= asked
            is_own, is_wanted = size == self._spec.batch_size, size in self._waiters.values()
            self._other_coming -= size * asked * (not is_own)
            if (
                drawn
                and drawn[0].window == self._spec.window
                and (is_wanted or (is_own and self._depth))
            ):
                (self._ready.extend if is_own else self._ready.extendleft)(drawn)
                self.reader.progress.kept += len(drawn) * size
            if asked or self._is_finished:
                self._changed.notify_all()

    def _recover(self, error: Exception) -> None:
        """Hands an error to the learner, and draws no more until it asks again."""
        with self._changed:
            if not self._cluster.is_closed:
                self._on_failure(error)
            if not self._cluster.shards:  # the service was found to be the wrong one
                self.updates.clear()
            self._is_sampling, self._has_failed = False, True
            self._failed_at = time.perf_counter()
            self._changed.notify_all()
