"""Moved to apex_replay._other_clients."""

# mypy: ignore-errors


def DeadlockCheck(cluster, side):
    return getattr(cluster, "clusters", [cluster])[0].guard.backend.deadlock_check(side)
