"""What a Learner has in place of its Prefetcher on a Local."""

from collections.abc import Callable

from apex_replay._connection.waits import deadline_in
from apex_replay._flow.deadlines import Deadline
from apex_replay._local.sampler import LocalSampler
from apex_replay._sampling.reader import Spec
from apex_replay._sampling.rounds import Drawn
from apex_replay._sampling.updates import Updates


class LocalBatches:
    """Draws each batch when it is wanted, and applies each update at once. It never changes."""

    dropped_updates = 0

    def __init__(self, sampler: LocalSampler, spec: Spec) -> None:
        self._sampler, self._spec = sampler, spec
        self.reader, self.finish = sampler.reader, sampler.finish

    def take(
        self, deadline: Callable[[], Deadline], check: Callable[[], None], waits_while_paced: bool
    ) -> Drawn:
        sampler, spec = self._sampler, self._spec
        return sampler.draw_now(spec) or sampler.draw(
            spec, deadline_in(None) if waits_while_paced else deadline()
        )

    def update(self, updates: Updates, deadline: Callable[[], Deadline]) -> None:
        self._sampler.apply(updates)

    def refill(self) -> None:
        """Nothing is drawn ahead."""

    def flush(self, deadline: Deadline) -> None:
        """No update waits."""
