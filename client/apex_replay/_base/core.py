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


class _Direct:
    def __init__(self, transport):
        for name in [
            "waiters",
            "closers",
            "draw",
            "set_priorities",
            "try_set_priorities",
            "new_seed",
            "exclusively",
            "postpone",
            "is_mid_call",
            "snapshot",
        ]:
            setattr(self, name, getattr(transport, name))
        self._transport = transport

    def __getattr__(self, name):
        def call(request):
            answer = getattr(self._transport, name)(request, float("inf"))
            return answer.result() if hasattr(answer, "result") else answer

        return call


def shard_of(local):
    if not hasattr(local, "_shard"):
        local._shard = _Direct(local._transport)
    return local._shard
