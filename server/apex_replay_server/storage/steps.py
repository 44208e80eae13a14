"""The former names of disk_work.py, until its callers have moved."""

from apex_replay_server.storage.disk_work import (
    DiskCall,
    MustRestart,
    Result,
    at_once,
    attempt,
    on_disk,
    run_now,
)
from apex_replay_server.storage.disk_work import DiskWork as Steps

__all__ = ["DiskCall", "MustRestart", "Result", "Steps", "at_once", "attempt", "on_disk", "run_now"]
