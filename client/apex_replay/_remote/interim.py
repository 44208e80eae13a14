"""The old samplers behind the new seam, until their successors land."""

# mypy: ignore-errors
from apex_replay._remote.mix_cluster import MixCluster
from apex_replay._remote.sampling.on_demand import OnDemandSampler
from apex_replay._remote.sampling.prefetch import Prefetcher


class OldSampler(OnDemandSampler):
    def __init__(self, backend):
        super().__init__(backend.cluster, backend.new_reader(), backend.guard.check_open)

    def store_held(self, *_):
        pass

    discard_held = store_held


class OldFeed(Prefetcher):
    def __init__(self, backend, spec, prefetch, shared_memory):
        source = MixCluster(backend.clusters) if backend.mix else backend.cluster
        self._guard = guard = backend.guard
        super().__init__(source, backend.new_reader(), spec, prefetch, shared_memory, guard.fail)

    def take(self, spec, waits):
        if spec.window is not self._spec.window:
            self.use_window(spec.window)
        return super().take(spec.batch_size, self._guard.deadline, self._guard.check, waits)

    def try_update(self, *_):
        return False

    def update(self, updates, table):
        super().update(updates, table, self._guard.deadline)
