"""The model of a learner with fresh_first: which windows it still owes, and in which order."""

from dataclasses import dataclass, field

import apex_replay as ar
from support import shard_of


@dataclass
class _Owed:
    key: int  # of the drawn step
    last_key: int  # of the step that completed the window
    may_be_passed_over: bool = False  # it failed a filter while a full batch went before it


@dataclass
class FreshReader:
    window: object
    options: dict
    state: dict | None = None  # the learner's, after its last batch
    has_started: bool = False
    owed: list = field(default_factory=list)
    unserved: set = field(default_factory=set)  # the keys of all that have arrived, and not come
    # Those that may come at any time or never: after a reshard, shards go by the time of arrival.
    loose: set = field(default_factory=set)
    goes_by_time: bool = False

    def note_steps(self, items):
        for item in sorted(items, key=lambda item: item.key):
            self._owe(self._completed_by(item), item)
            if item.is_last:
                self.note_end(item)

    def note_end(self, item):
        self._owe(self._cut_short_by(item), item)

    def note_reshard(self, new_keys, may_go_by_time):
        self.goes_by_time |= may_go_by_time and self.has_started
        self.unserved = {new_keys[key] for key in self.unserved & new_keys.keys()}
        self.loose = set(self.unserved) if self.goes_by_time else set()
        self.has_started, self.owed = False, []

    def note_clear(self):
        """A mark from before a reshard may hold again, since all items are newer than that."""
        self.goes_by_time |= bool(self.state) and not self.has_started

    def check(self, table, where, served_keys, is_full):
        """For a batch's fresh rows. `is_full` says that it has no others."""
        choices = set(table.choices(self.window, where))

        def is_due(each):
            item, last = table.items.get(each.key), table.items.get(each.last_key)
            return item in choices and last in item.steps_from_here()

        for key in served_keys:
            self.unserved.discard(key)
            if key in self.loose:
                self.loose.remove(key)
                continue
            on_shard = [each for each in self.owed if shard_of(each.key) == shard_of(key)]
            assert key in [each.key for each in on_shard], "a row is fresh twice, or is not new"
            for each in on_shard:
                self.owed.remove(each)
                if each.key == key:
                    assert is_due(each), "a fresh row should have been passed over"
                    break
                assert each.may_be_passed_over or not is_due(each), f"{each} lost its turn"
        for each in self.owed:
            each.may_be_passed_over |= not is_due(each)
        if not is_full:
            assert all(each.may_be_passed_over for each in self.owed), f"it still owes {self.owed}"
            self.owed = []
        self.has_started, self.goes_by_time = True, False

    def _owe(self, items, last):
        keys = [item.key for item in items]
        if self.has_started:
            self.owed += [_Owed(key, last.key) for key in keys]
        elif self.goes_by_time:
            self.loose.update(keys)
        if self.has_started or self.goes_by_time:
            self.unserved.update(keys)

    @property
    def _steps(self):
        """From a window's drawn step to the one that completes it."""
        return getattr(self.window, "length", getattr(self.window, "n", 1))

    def _is_drawn(self, item):
        if not isinstance(self.window, ar.Sequence):
            return True
        first = self.window.burn_in if self.window.whole else 0
        return (item.position - first) % self.window.length == 0

    def _completed_by(self, item):
        steps = [*item.steps_before(self._steps - 1), item]
        if isinstance(self.window, ar.Episode) or len(steps) < self._steps:
            return []
        return list(filter(self._is_drawn, steps[:1]))

    def _cut_short_by(self, last):
        if isinstance(self.window, ar.Episode):
            return last.episode()[:1]
        if self._steps == 1:
            return []
        return list(filter(self._is_drawn, [*last.steps_before(self._steps - 2), last]))
