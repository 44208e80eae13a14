"""Watches the config file, and has each new version of it applied."""

import logging
import re
import threading
from collections.abc import Callable
from pathlib import Path

from apex_replay_core.errors import InvalidInput, ReplayError
from apex_replay_server.config import config_file

log = logging.getLogger("apex_replay_server")

# A version counts once two looks in a row have found it, so that a writer has time to finish.
_LOOK_EVERY_S = 0.5
# What the shards refuse may work later, when they hold other items or are all there.
_RETRY_EVERY_LOOKS = 10


class Reloader:
    """Owns the thread that reads the file. Only that thread uses the rest."""

    def __init__(
        self, path: Path, text: str, apply: Callable[[str], None], report: Callable[[str], None]
    ) -> None:
        """`text` is the version in use. `report` is told why the file is not, or "" once it is."""
        self._path = path
        self._apply = apply
        self._report = report
        self._applied = text
        self._problem = ""
        self._logged = (text, "")
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="apex-replay reload", daemon=True)
        self._thread.start()

    def ask_to_stop(self) -> None:
        self._stopping.set()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        last = self._look()
        repeats = 0  # how many looks in a row have found the same as the one before
        while not self._stopping.wait(_LOOK_EVERY_S):
            found = self._look()
            repeats = repeats + 1 if found == last else 0
            last = found
            if repeats % _RETRY_EVERY_LOOKS == 1:
                self._take(*found)

    def _look(self) -> tuple[str, str]:
        """The text, or else why there is none."""
        try:
            return config_file.read_text(self._path), ""
        except InvalidInput as error:
            return "", str(error)

    def _take(self, text: str, problem: str) -> None:
        if not problem and text != self._applied:
            try:
                self._apply(text)
                self._applied = text
                log.info("%s is applied", self._path)
            except ReplayError as error:
                problem = str(error)
            except Exception as error:  # or else this thread would end, and no later version count
                problem = f"{error!r:.200}"
        if self._stopping.is_set():
            return
        # A count in the reason may change from one try to the next, which is no news.
        if problem and (text, _without_counts(problem)) != self._logged:
            log.error("%s is not applied, and nothing has changed: %s", self._path, problem)
        self._logged = (text, _without_counts(problem))
        if problem or self._problem:  # again and again, as a shard may have restarted
            self._report(problem)
        self._problem = problem


def _without_counts(problem: str) -> str:
    return re.sub(r"[0-9,]+", "", problem)
