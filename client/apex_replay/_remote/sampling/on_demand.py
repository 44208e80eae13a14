"""Draws one batch at a time in the caller's own thread, for `Client.sample`."""

import threading
from collections.abc import Callable

from apex_replay._deadlines import Deadline, poll_pause_s
from apex_replay._remote.cluster import WAKE_S, Cluster
from apex_replay._remote.deadlock_check import DeadlockCheck
from apex_replay._remote.mix_cluster import Source
from apex_replay._remote.sampling.reader import POLL_S, Reader, Spec
from apex_replay._remote.sampling.round_calls import RoundCalls, by_calls, give_back
from apex_replay._remote.sampling.rounds import Drawn, Round
from apex_replay._remote.waits import pause
from apex_replay_core.errors import ReplayError, ReplayTimeout

# A request has this long even at the end of a wait, as its answer says why there is no batch.
_LAST_REQUEST_S = 1.0


class OnDemandSampler:
    """Owns a Client's Reader. Any thread may draw.

    A queue's reader must have one request in flight at a time, so there they take `_queue_turn`
    for each request. Nobody waits for it past a deadline, or holds it between requests.
    """

    def __init__(self, cluster: Source, reader: Reader, check_open: Callable[[], None]) -> None:
        self.reader = reader
        self._cluster, self._check_open = cluster, check_open
        self._deadlock_check = DeadlockCheck(cluster, "samples")
        self._queue_turn = threading.RLock()  # a signal handler may close it during a request
        self._is_finished = False

    def draw(self, spec: Spec, deadline: Deadline) -> Drawn:
        self._deadlock_check.note_use()
        has_stats = False
        while True:
            self._check_open()
            self._cluster.wait_for_live(deadline)
            ask = self._ask_queue if self._cluster.is_queue else self._ask
            drawn, must_wait = ask(spec, deadline, has_stats)
            if drawn:
                return drawn
            if must_wait:
                if self.reader.waits_for_writers(spec):
                    self._deadlock_check.send_own_items(deadline.waited_s())
                pause_s = poll_pause_s(deadline.waited_s(), POLL_S)
                pause(deadline, pause_s, lambda: self._obstacle(spec))
            has_stats = True

    def finish(self, deadline: Deadline) -> None:
        """Returns to a queue a batch whose response was lost, or is on its way."""
        cluster = self._cluster
        if not (isinstance(cluster, Cluster) and cluster.is_queue and self._deadlock_check.thread):
            return
        while not self._queue_turn.acquire(timeout=deadline.remaining_s(WAKE_S)):
            deadline.check(lambda: ReplayTimeout("waiting for another thread's draw to end"))
        try:
            self._is_finished = True
            give_back(cluster, self.reader, deadline)
        finally:
            self._queue_turn.release()

    def _ask(self, spec: Spec, deadline: Deadline, has_stats: bool) -> tuple[Drawn | None, bool]:
        """The batch; or else whether to pause before asking again."""
        reader = self.reader
        if not (links := self._cluster.live()):
            return None, True
        round_ = Round(reader, links, spec, reader.batches(links, spec, 1, has_stats), has_stats)
        timeout_s = deadline.at_least(_LAST_REQUEST_S).remaining_s()
        calls = RoundCalls(self._cluster, links, round_, by_calls(timeout_s))
        calls.read_heads()
        if drawn := calls.receive():
            return drawn[0], False
        return None, bool(round_.batches) or reader.is_held(links, spec)

    def _ask_queue(
        self, spec: Spec, deadline: Deadline, has_stats: bool
    ) -> tuple[Drawn | None, bool]:
        if not self._queue_turn.acquire(timeout=deadline.remaining_s(WAKE_S)):
            return None, True
        try:
            self._check_open()  # or `finish` may have run already
            drawn, must_wait = self._ask(spec, deadline, has_stats)
            if self._is_finished:  # which has given this batch back
                return None, False
            if drawn:
                progress = self.reader.progress
                progress.used = progress.kept = progress.used + spec.batch_size
            return drawn, must_wait
        finally:
            self._queue_turn.release()

    def _obstacle(self, spec: Spec) -> ReplayError:
        obstacle = self.reader.obstacle(spec)
        is_held = self.reader.waits_for_writers(spec)
        return self._deadlock_check.explain(obstacle) if is_held else obstacle
