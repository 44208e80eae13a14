"""The operations that save a table to its data directory. The runners decide when they run."""

import logging
from collections.abc import Callable, Iterable

from apex_replay_server.shard.operation import Lane, OnDisk, Operation
from apex_replay_server.shard.table_disk import TableDisk
from apex_replay_server.storage.journal import Journal, Phase

log = logging.getLogger("apex_replay_server")

EVERY_S = 1.0
# Params are large, may change many times a second, and are published again by a live learner.
_PARAMS_EVERY_S = 5.0
LONGEST_REST_S = 30.0  # between two saves, however long the first one took


class RepeatedSave:
    """One kind of save of one table. Owns its last problem, so that only a new one is logged."""

    def __init__(
        self, disk: TableDisk, lane: Lane, phases: Callable[[], Iterable[Phase]], every_s: float
    ) -> None:
        """`lane` is for the phases that are not exclusive."""
        self.every_s = every_s
        self.is_stopped = False  # set it to end a run after its current phase
        self._disk = disk
        self._lane = lane
        self._phases = phases
        self._problem = ""

    def run(self) -> Operation[bool]:
        """Returns whether the save worked. Never run two of one kind at once."""
        try:
            for work, is_exclusive in self._phases():
                if self.is_stopped:
                    return False
                yield OnDisk(self._disk, Lane.LOG if is_exclusive else self._lane, work, "never")
        except OSError as error:
            if (problem := str(error.strerror)) != self._problem:
                log.error("cannot save to %s: %s", self._disk.path, problem)
            self._problem = problem
            return False
        if self._problem:
            log.warning("saving to %s again", self._disk.path)
        self._problem = ""
        return True


class TableSaves:
    """The four kinds of save of one table, which may run side by side."""

    def __init__(self, disk: TableDisk, journal: Journal) -> None:
        def params_phases() -> list[Phase]:
            return [Phase(journal.save_params(), is_exclusive=False)]

        self._params = RepeatedSave(disk, Lane.PARAMS, params_phases, _PARAMS_EVERY_S)
        self._compaction = RepeatedSave(disk, Lane.PARAMS, journal.compact_log, EVERY_S)
        self._columns = RepeatedSave(disk, Lane.PARAMS, journal.save_columns, EVERY_S)
        self._state = RepeatedSave(disk, Lane.STATE, journal.save, EVERY_S)
        # The state comes last, as its save puts the others to use.
        self.repeated = (self._params, self._compaction, self._columns, self._state)

    def stop_compacting(self) -> None:
        """A compaction of the log may take long, and a shard that stops has no use for it."""
        self._compaction.is_stopped = True

    def last_save(self) -> Operation[bool]:
        """Run it once the repeated saves have ended. Returns whether all is saved."""
        are_params_saved = yield from self._params.run()
        are_columns_saved = yield from self._columns.run()
        is_state_saved = yield from self._state.run()
        return are_params_saved and are_columns_saved and is_state_saved
