"""The old names of a Guard, until the actors have moved."""

# mypy: ignore-errors
from apex_replay._guard import Guard


class _Finishers:
    def append(self, finish):
        finish.__self__.finish = finish


class Core(Guard):
    finishers = _Finishers()
    close_if_done = Guard.close_if_dropped
    is_dropped = property(lambda self: self._is_dropped)
    closes_when_dropped = property(None, lambda self, x: setattr(self, "_runs_users_code", not x))
    is_left_running = property(
        None, lambda self, _: setattr(self, "adding_thread", self.holders[0]._deadlock_check.thread)
    )

    def old_cluster(self, address):
        from apex_replay._local.cluster import LocalCluster

        self.cluster = getattr(self.backend, "cluster", None) or LocalCluster(
            self, address._transport, self.backend.table
        )
        return self.cluster
