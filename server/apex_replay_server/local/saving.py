"""Saves a Local's tables. With no thread to do that, it is done at the end of a call."""

import logging
import time

from apex_replay_server.storage.journal import Journal, Phase
from apex_replay_server.storage.steps import run_now

log = logging.getLogger("apex_replay_server")

_EVERY_S, _PARAMS_EVERY_S = 1.0, 5.0
# Saves take about this fraction of the caller's time at most, unless they would be too rare.
_TIME_FRACTION, _LONGEST_REST_S = 0.05, 30.0


class Saver:
    """Owns the times of one table's next saves. It is used under the ShardLock."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._problem = journal, ""
        self._due_at = self._params_due_at = time.monotonic() + _EVERY_S

    def save_if_due(self) -> None:
        if (started := time.monotonic()) < self._due_at:
            return
        with_params = started >= self._params_due_at
        self.save(with_params, with_base=True)
        now = time.monotonic()
        self._due_at = now + min(max(_EVERY_S, (now - started) / _TIME_FRACTION), _LONGEST_REST_S)
        if with_params:
            self._params_due_at = now + _PARAMS_EVERY_S

    def save(self, with_params: bool = True, with_base: bool = False) -> bool:
        """Returns whether it worked. A problem is logged when it is new."""
        journal, known, self._problem = self._journal, self._problem, ""
        params = [Phase(journal.save_params(), is_exclusive=False)] if with_params else []
        for phases in (params, journal.write_base() if with_base else [], journal.save()):
            try:
                for phase in phases:
                    run_now(phase.steps)
            except OSError as error:
                self._problem = str(error.strerror)
        if self._problem and self._problem != known:
            log.error("cannot save to %s: %s", journal.folder.path, self._problem)
        return not self._problem
