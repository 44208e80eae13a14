"""Sampling from a service: the threads, the clock and the lock around a Prefetcher.

A Learner's requests are made by background threads, and a Client's by the thread that calls
`sample`. The Prefetcher decides for both.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from apex_replay._deadlines import Deadline, deadline_in
from apex_replay._guard import Guard, Urgency
from apex_replay._other_clients import DeadlockCheck
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.link import Link
from apex_replay._remote.sampling.base_driver import BaseDriver
from apex_replay._remote.sampling.demands import Request
from apex_replay._remote.sampling.draw_calls import Routes
from apex_replay._remote.sampling.prefetcher import Prefetcher
from apex_replay._remote.sampling.update_queue import DELAY_S
from apex_replay._remote.threads import start_thread
from apex_replay._remote.write_calls import BackgroundWriter
from apex_replay._sampling.place import Marks
from apex_replay._sampling.reader import Reader, Spec
from apex_replay._sampling.rounds import Drawn
from apex_replay._sampling.updates import Updates
from apex_replay._sampling.writes import Write
from apex_replay_core.errors import ReplayError, ReplayTimeout, Unavailable

_Taken = TypeVar("_Taken", Drawn, list[Drawn])

_WAKE_S = 0.05  # a waiting caller looks at its deadline this often
_FIND_S = 4.0  # for one attempt to find the service
_LIVE_S = 1.0  # for one wait for a shard to come back
_LAST_ROUND_S = 2.0
# A request has this long even at the end of a wait, as its answer says why there is no batch.
_LAST_REQUEST_S = 1.0


class RemoteBatchSource(BaseDriver):
    """Draws for `Client.sample`, in the caller's own thread. Any number of threads may call it."""

    def __init__(
        self, clusters: list[Cluster], reader: Reader, guard: Guard, deadlock_check: DeadlockCheck
    ) -> None:
        never_drawn = Spec(1, "batch", stratified=True, replace=True)
        prefetcher = Prefetcher(reader, never_drawn, prefetch=0)
        super().__init__(clusters, reader, guard, deadlock_check, prefetcher)

    def draw(self, spec: Spec, deadline: Deadline) -> Drawn:
        self._deadlock_check.note_use()
        prefetcher = self._prefetcher
        caller = threading.get_ident()
        try:
            with self._lock:
                prefetcher.stop_waiting(caller)  # in case Ctrl-C kept the last draw from doing so
            while True:
                with self._lock:
                    self._guard.check_open()
                    now = time.monotonic()
                    if drawn := prefetcher.wait_for(caller, spec, now):
                        return drawn
                    request = prefetcher.begin_request(now, maker=caller)
                if request and request.shards:
                    timeout_s = deadline.at_least(_LAST_REQUEST_S).remaining_s()
                    self._make(request, Routes(timeout_s=timeout_s))
                elif request:
                    self._wait_for_shards(deadline)
                    with self._lock:
                        prefetcher.note_batches(request, [], now)
                else:
                    self._check_deadline(spec, deadline)
                    with self._changed:
                        wait_s = prefetcher.wake_at(maker=caller) - time.monotonic()
                        self._changed.wait(deadline.remaining_s(min(wait_s, _WAKE_S)))
        finally:
            with self._lock:
                prefetcher.stop_waiting(caller)
                self._announce()

    def finish(self, deadline: Deadline) -> None:
        """Gives back a batch whose response was lost, or is on its way."""
        with self._lock:
            self._prefetcher.finish()
        if (self.reader.is_queue or self.reader.holds_uses) and self._deadlock_check.thread:
            self._give_back(deadline)

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None:
        """A Client holds no updates."""

    def discard_held(self, deadline: Deadline) -> None:
        """A Client draws nothing ahead."""


class RemoteFeed(BaseDriver):
    """Keeps a Learner's batches coming, and its updates going, on background threads.

    Each thread makes one request at a time. While one decodes its answer, the next is asking.
    """

    def __init__(
        self,
        clusters: list[Cluster],
        reader: Reader,
        guard: Guard,
        deadlock_check: DeadlockCheck,
        spec: Spec,
        prefetch: int | None,
        shared_memory: bool,
    ) -> None:
        prefetcher = Prefetcher(reader, spec, prefetch)
        super().__init__(clusters, reader, guard, deadlock_check, prefetcher)
        self._updates = prefetcher.updates
        self._shared_memory = shared_memory
        self._writer = BackgroundWriter(clusters, shared_memory)
        self._reported_drops = 0  # those that a flush has raised for
        self._threads: list[threading.Thread] = []
        self._work = threading.Condition(self._lock)  # idle threads wait on this
        self._wakes_at = math.inf  # by when an idle thread will look for work unasked
        deadlock_check.note_use()

    @property
    def dropped_updates(self) -> int:
        return self._updates.dropped

    def take(self, spec: Spec, waits_while_paced: bool) -> Drawn:
        """The next batch. With `waits_while_paced`, only the service's silence counts as time."""
        self._deadlock_check.thread = threading.get_ident()
        with self._lock:
            drawn = self._prefetcher.take(spec, time.monotonic())
        if drawn:
            return drawn
        wait_for = self._prefetcher.wait_for
        return self._wait(lambda caller, now: wait_for(caller, spec, now), spec, waits_while_paced)

    def take_several(self, specs: Sequence[Spec]) -> list[Drawn]:
        self._deadlock_check.thread = threading.get_ident()
        with self._lock:
            self._prefetcher.note_call(len(specs), time.monotonic())
        wait_for = self._prefetcher.wait_for_several
        return self._wait(lambda caller, now: wait_for(caller, specs, now), specs[0], False)

    def refill(self) -> None:
        """Call it last in `sample`, as a thread that it wakes takes the GIL at once."""
        with self._lock:
            self._wake_a_thread()

    def try_update(self, keys: Any, td_errors: Any) -> bool:
        """There is no fast path: updates that are sent later must be checked and copied now."""
        return False

    def update(self, updates: Updates, table: int) -> None:
        if not self._updates.has_room():
            self._wait_for_updates(self._updates.has_room, self._guard.deadline())
        with self._lock:
            self._updates.put(updates, table, time.monotonic())
            self._see_to_updates()

    def write(self, writes: Mapping[int, Write], deadline: Deadline) -> None:
        self._wait_for_updates(self._updates.has_room_for_write, deadline)
        recycler = self.reader.recycler
        parts = {table: write.copied(recycler).parts() for table, write in writes.items()}
        with self._lock:
            for table, own in parts.items():
                self._updates.put_write(own, table, time.monotonic())
            self._see_to_updates()

    def flush(self, deadline: Deadline) -> None:
        """Raises if any update since the last flush has been dropped."""
        why = "their shard was down for too long"
        with self._changed:
            try:
                self._wait_for_updates(self._updates.is_empty, deadline)
            except Unavailable as error:
                if not (absent := self._updates.absent_shards()):
                    raise
                for shard in absent:  # or one that is gone for good would hold up every flush
                    self._updates.give_up_on(shard)
                why = str(error)
            if count := self._updates.dropped - self._reported_drops:
                self._reported_drops += count
                raise Unavailable(f"{count:,} {self._updates.contents} were dropped: {why}")
        self._report_to_queue(deadline)

    def generator(self) -> np.random.Generator:
        return self.reader.rng

    def resume(self, generator: np.random.Generator | None, marks: Marks | None) -> None:
        if generator is not None:
            self.reader.rng = generator
        if marks is not None:
            with self._lock:
                self._prefetcher.go_to(marks)
        # The batches that are ready may be of a service that has since been restored. But a ratio
        # has counted them, and would not make up for them.
        if self.reader.is_queue or not self.reader.is_paced:
            self.discard_held(self._guard.deadline())

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None:
        is_last = urgency is Urgency.LAST
        self._wait_for_updates(self._is_settled if is_last else self._updates.is_empty, deadline)
        if urgency is Urgency.SNAPSHOT:
            self._report_to_queue(deadline)
        if urgency in (Urgency.SNAPSHOT, Urgency.LAST) and self.reader.holds_uses:
            self._give_back_uses(deadline)

    def discard_held(self, deadline: Deadline) -> None:
        with self._lock:
            self._prefetcher.discard()
            self._announce()

    def finish(self, deadline: Deadline) -> None:
        """Draws no more, applies the updates, and gives back the batches that were not used."""
        with self._lock:
            self._prefetcher.finish()
        self._wait_for_updates(self._is_settled, deadline)
        if (self.reader.is_queue or self.reader.holds_uses) and self._threads:
            self._give_back(deadline)
        # If the channel is closed under a call, grpcio may never free its connection.
        with self._changed:
            self._changed.wait_for(self._is_quiet, deadline.remaining_s(_LAST_ROUND_S))

    def _make(self, request: Request, routes: Routes) -> None:
        """Only one unanswered request has `updates`, and the queue's write calls are that one's."""
        if request.updates and not self._writer.write(
            self._updates.write_calls, self.reader.progress.id, request.sequence
        ):
            with self._lock:
                self._prefetcher.note_heads(request, request.shards, False, time.monotonic())
                self._prefetcher.note_batches(request, [], time.monotonic())
                self._announce()
        else:
            super()._make(request, routes)

    def _see_to_updates(self) -> None:
        """Call it under the lock, after adding to them."""
        if not self._threads:
            self._start_threads()
        if self._updates.due_at() < self._wakes_at:
            self._wake_a_thread()

    def _wait(
        self, wait_for: Callable[[int, float], _Taken | None], spec: Spec, waits_while_paced: bool
    ) -> _Taken:
        """Until `wait_for(caller, now)` gives batches."""
        prefetcher = self._prefetcher
        caller = threading.get_ident()
        deadline = self._guard.deadline()

        def look() -> _Taken | None:
            self._guard.check()  # raises a thread's failure, before `wait_for` would try again
            return wait_for(caller, time.monotonic())

        try:
            with self._lock:
                prefetcher.stop_waiting(caller)  # in case Ctrl-C kept the last wait from doing so
            while True:
                with self._changed:
                    if drawn := look():
                        return drawn
                    self._start_threads()
                    self._wake_a_thread()
                    self._changed.wait(deadline.remaining_s(_WAKE_S))
                    if drawn := look():
                        return drawn
                if waits_while_paced:
                    deadline.renew(prefetcher.answered_at)
                self._check_deadline(spec, deadline)
        finally:
            with self._lock:
                prefetcher.stop_waiting(caller)
                self._wake_a_thread()

    def _wait_for_updates(self, is_done: Callable[[], bool], deadline: Deadline) -> None:
        with self._changed:
            if not is_done():
                self._updates.hurry()
                self._start_threads()
                self._wake_a_thread()
            self._clusters[0].wait(self._changed, is_done, self._update_obstacle, deadline)

    def _report_to_queue(self, deadline: Deadline) -> None:
        """Until a queue has heard which batches were handed out, a snapshot would repeat them."""
        cluster = self._clusters[0]

        def obstacle() -> ReplayError:
            if not self.reader.live():
                return cluster.obstacle()
            return ReplayTimeout("waiting to tell the queue which batches have been used")

        with self._changed:
            used = self.reader.progress.used
            self._wake_a_thread()
            cluster.wait(
                self._changed, lambda: self._prefetcher.has_reported(used), obstacle, deadline
            )

    def _give_back_uses(self, deadline: Deadline) -> None:
        """A snapshot or a data directory would keep the uses of the batches that are ready."""
        with self._changed:
            self._prefetcher.stop_drawing_ahead()
            self._wake_a_thread()
            self._clusters[0].wait(
                self._changed,
                self._prefetcher.has_given_back,
                lambda: ReplayTimeout("waiting to give back the batches that were drawn ahead"),
                deadline,
            )

    def _is_settled(self) -> bool:
        """Whether the updates are applied. Those for a shard that would come back empty go."""
        for link in cast(list[Link], self._updates.absent_shards()):
            if not link.description.has_data_dir:
                self._updates.give_up_on(link)
        return self._updates.is_empty()

    def _update_obstacle(self) -> ReplayError:
        if absent := cast(list[Link], self._updates.absent_shards()):
            return Unavailable(
                f"waiting to apply {self._updates.contents} on shard {absent[0].index}, which is "
                f"down: {absent[0].problem}"
            )
        if down := next((cluster for cluster in self._clusters if not cluster.live()), None):
            return down.obstacle()
        return ReplayTimeout(f"waiting for the service to apply {self._updates.contents}")

    def _note_change(self) -> None:
        with self._lock:
            super()._note_change()
            self._work.notify_all()

    def _start_threads(self) -> None:
        while len(self._threads) < self._prefetcher.depth.threads:
            self._threads.append(start_thread("sample", self._run))

    def _wake_a_thread(self) -> None:
        """Unless one has been woken already, or will wake in time by itself."""
        if self._wakes_at > -math.inf and self._prefetcher.wake_at() < self._wakes_at:
            self._work.notify()
            self._wakes_at = -math.inf

    def _run(self) -> None:
        routes = Routes(self._shared_memory)
        while request := self._next_request():
            try:
                if request.shards:
                    self._make(request, routes)
                else:
                    self._wait_for_service(request)
            except Exception as error:
                self._fail(request, error)

    def _next_request(self) -> Request | None:
        """None once the client is closed."""
        prefetcher = self._prefetcher
        with self._lock:
            while not self._guard.is_closed:
                now = time.monotonic()
                if now < (wake_at := prefetcher.wake_at()):
                    if prefetcher.is_learner_active(now):
                        # So that `update` need not wake us: we would take the GIL in `sample`.
                        wake_at = min(wake_at, now + DELAY_S)
                    self._wakes_at = wake_at
                    self._work.wait(wake_at - now if wake_at < math.inf else None)
                    continue
                try:
                    request = prefetcher.begin_request(now)
                except Exception as error:
                    self._fail(None, error)
                    continue
                if request:
                    self._wakes_at = math.inf  # this thread may have been the one that would wake
                    self._wake_a_thread()
                    return request
        return None

    def _wait_for_service(self, request: Request) -> None:
        """Only for a while. A caller who waits keeps the time, and names the cause."""
        with contextlib.suppress(Unavailable):
            if all(cluster.try_to_find(deadline_in(_FIND_S)) for cluster in self._clusters):
                self._wait_for_shards(deadline_in(_LIVE_S))
            else:
                time.sleep(_WAKE_S)
        with self._lock:
            self._prefetcher.note_batches(request, [], time.monotonic())

    def _fail(self, request: Request | None, error: Exception) -> None:
        """Hands the error to the learner's next call, before a flush can see the updates gone."""
        with self._lock:
            has_service = all(cluster.shards for cluster in self._clusters)
            is_news = self._prefetcher.note_failure(request, has_service)
            if is_news and not self._guard.is_closed:
                self._guard.fail(error)
            self._announce()
