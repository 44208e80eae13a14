"""Saves a table in the background: every second or so, and a last time at the stop."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable

from apex_replay_server.rpc.async_table import TableDisk

log = logging.getLogger("apex_replay_server")

_EVERY_S = 1.0
# Params are large, may change many times a second, and are published again by a live learner.
_PARAMS_EVERY_S = 5.0
_LONGEST_REST_S = 30.0

Save = Callable[[TableDisk], Awaitable[None]]


async def keep_saved(disk: TableDisk, stopped: asyncio.Event) -> bool:
    """Ends with a save that began once `stopped` was set, and returns whether that worked."""
    await asyncio.gather(
        _repeat(disk, _save_table, _EVERY_S, stopped),
        _repeat(disk, functools.partial(_write_base, stopped), _EVERY_S, stopped),
        _repeat(disk, _save_params, _PARAMS_EVERY_S, stopped),
    )
    return not any([await _attempt(disk, save, "") for save in (_save_params, _save_table)])


async def _save_table(disk: TableDisk) -> None:
    for phase in disk.journal.save():
        await (disk.log if phase.is_exclusive else disk.state).run(phase.steps, "never")


async def _write_base(stopped: asyncio.Event, disk: TableDisk) -> None:
    for phase in disk.journal.write_base():
        if stopped.is_set():
            return
        await (disk.log if phase.is_exclusive else disk.params).run(phase.steps, "never")


async def _save_params(disk: TableDisk) -> None:
    await disk.params.run(disk.journal.save_params(), "never")


async def _repeat(disk: TableDisk, save: Save, every_s: float, stopped: asyncio.Event) -> None:
    problem, took_s = "", 0.0
    while True:
        # Resting at least as long as a save took leaves a slow disk time for the log. A save that
        # waited out a stall may have taken hours, which says nothing of the disk's speed now.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stopped.wait(), min(max(every_s, took_s), _LONGEST_REST_S))
            return
        started = time.monotonic()
        problem = await _attempt(disk, save, problem)
        took_s = time.monotonic() - started


async def _attempt(disk: TableDisk, save: Save, known: str) -> str:
    """Returns what went wrong, which is logged unless it is `known`."""
    try:
        await save(disk)
    except OSError as error:
        if (problem := str(error.strerror)) != known:
            log.error("cannot save to %s: %s", disk.journal.folder.path, problem)
        return problem
    if known:
        log.warning("saving to %s again", disk.journal.folder.path)
    return ""
