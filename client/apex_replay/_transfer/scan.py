"""Moved to apex_replay._scan."""

# mypy: ignore-errors
from apex_replay import _scan


def Scan(guard):
    return _scan.Scan(guard.backend)
