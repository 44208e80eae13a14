"""Drives a client's Delivery to a Local, in the thread that submits or waits."""

import random
from collections.abc import Callable
from typing import Any

from apex_replay._deadlines import Deadline
from apex_replay._local.cluster import LocalCluster
from apex_replay._remote.writing.call_runner import CallRunner
from apex_replay._remote.writing.calls import Call
from apex_replay._remote.writing.delivery import Delivery
from apex_replay._remote.writing.writer import Writer

# Longer than any of Delivery's pauses, so each turn tries all that is waiting, whatever the clock.
_TURN_S = 10.0


class LocalWriter(Writer):
    """Owns a Delivery and the calls that it has asked for. Any thread uses them, `exclusively`."""

    def __init__(self, cluster: LocalCluster, *others: Any) -> None:
        super().__init__(cluster, *others)
        self._transport = cluster.transport
        self._delivery = Delivery(cluster, self._timeout_s, random.Random(), False)
        self._runner = CallRunner(cluster, self._inbox.put)
        self._calls: list[Call] = []
        self._now = 0.0

    def start(self) -> None:
        """Stores all that the table takes now."""
        if not self.backlog.is_empty():
            self._transport.exclusively(self._deliver)

    def wake(self) -> None:
        """There is no thread, and the next turn sees what has changed."""

    def wait(
        self, is_done: Callable[[], object], deadline: Deadline, waits_while_paced: bool = False
    ) -> None:
        def deliver_and_check() -> object:
            self.start()
            return is_done()

        if not deliver_and_check():
            super().wait(deliver_and_check, deadline, waits_while_paced)

    def _deliver(self) -> None:
        if self._cluster.is_closed:  # by a signal handler, which has stored these same steps
            return
        self._now += _TURN_S
        self._take_events(self._delivery, 0)
        self._calls += self._settle(self._delivery, self._now).calls
        is_full = False
        # Delivery asks a full queue again at once, so that call is left to the next turn.
        while self._calls and not is_full:
            calls, self._calls = self._calls, []
            for call in calls:
                self._runner.start(call)
            self._take_events(self._delivery, 0)
            self._calls = self._settle(self._delivery, self._now).calls
            is_full = any(getattr(call.response, "full", False) for call in calls)
