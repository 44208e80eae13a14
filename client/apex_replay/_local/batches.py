"""What a Learner has in place of its Prefetcher on a Local."""

from collections.abc import Callable
from typing import Any

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._local.cluster import LocalCluster
from apex_replay._local.sampler import LocalSampler
from apex_replay._remote.sampling.reader import Spec
from apex_replay._remote.sampling.rounds import Drawn
from apex_replay._remote.sampling.updates import Updates
from apex_replay._remote.waits import deadline_in
from apex_replay_core.windows import Window


class LocalBatches:
    """Draws each batch when it is wanted, and applies each update at once.

    It owns the kind of batch, which any thread may replace.
    """

    dropped_updates = 0

    def __init__(
        self, cluster: LocalCluster, tables: tuple[str, ...], sampler: LocalSampler, spec: Spec
    ) -> None:
        self._transport, self._tables = cluster.transport, tables
        self._sampler, self._spec = sampler, spec
        self.reader, self.finish = sampler.reader, sampler.finish

    def take(
        self,
        size: int | None,
        deadline: Callable[[], Deadline],
        check: Callable[[], None],
        waits_while_paced: bool,
    ) -> Drawn:
        sampler, spec = self._sampler, self._spec
        if size and size != spec.batch_size:
            spec = spec._replace(batch_size=size)
        return sampler.draw_now(spec) or sampler.draw(
            spec, deadline_in(None) if waits_while_paced else deadline()
        )

    def update(self, updates: Updates, table: int, deadline: Callable[[], Deadline]) -> None:
        self._transport.set_priorities(self._tables[table], *updates)

    def update_fast(self, keys: Any, td_errors: Any) -> bool:
        """Returns False, with nothing changed, if the arguments need checking and `update`."""
        are_arrays = type(keys) is np.ndarray and type(td_errors) is np.ndarray
        return are_arrays and self._transport.try_set_priorities(self._tables[0], keys, td_errors)

    def use_window(self, window: Window | None) -> None:
        self._spec = self._spec._replace(window=window)

    def refill(self) -> None:
        """Nothing is drawn ahead."""

    def flush(self, deadline: Deadline) -> None:
        """No update waits."""
