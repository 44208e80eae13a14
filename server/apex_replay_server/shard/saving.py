"""Saves a table's journal in the background: every second or so, and a last time at the stop."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from apex_replay_server.storage.journal import Journal
from apex_replay_server.storage.state import Aside

log = logging.getLogger("apex_replay_server")

_EVERY_S = 1.0
# Params are large, may change many times a second, and are published again by a live learner.
_PARAMS_EVERY_S = 5.0


async def keep_saved(journal: Journal, stopped: asyncio.Event) -> bool:
    """Ends with a save that began once `stopped` was set, and says whether that worked."""
    await asyncio.gather(
        _repeat(journal, journal.save, _EVERY_S, stopped),
        _repeat(journal, journal.save_params, _PARAMS_EVERY_S, stopped),
    )
    return not any([await _attempt(journal, s, "") for s in (journal.save_params, journal.save)])


async def _repeat(
    journal: Journal,
    save: Callable[[Aside], Awaitable[None]],
    every_s: float,
    stopped: asyncio.Event,
) -> None:
    problem, took_s = "", 0.0
    while True:
        # Resting at least as long as a save took leaves a slow disk time for the log.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stopped.wait(), max(every_s, took_s))
            return
        started = time.monotonic()
        problem = await _attempt(journal, save, problem)
        took_s = time.monotonic() - started


async def _attempt(journal: Journal, save: Callable[[Aside], Awaitable[None]], known: str) -> str:
    """Returns what went wrong, which is logged unless it is `known`."""
    try:
        await save(asyncio.to_thread)
    except OSError as error:
        if (problem := str(error.strerror)) != known:
            log.error("cannot save to %s: %s", journal.folder.path, problem)
        return problem
    if known:
        log.warning("saving to %s again", journal.folder.path)
    return ""
