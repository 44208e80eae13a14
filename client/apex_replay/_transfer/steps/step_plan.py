"""Decides from its names and shapes how one file is read as steps."""

import functools
import re
from collections.abc import Collection, Mapping

import numpy as np

from apex_replay._transfer.files.column import Column, computed, selected, usual_rows
from apex_replay._transfer.files.npz import PICKLED
from apex_replay._transfer.steps import field_names, marks
from apex_replay._transfer.steps.field_names import FLAGS, Names, is_within
from apex_replay._transfer.steps.marks import Mark
from apex_replay_core.arrays import Ints
from apex_replay_core.errors import InvalidInput

# A window adds fields of these names, so it could not be cut from steps that had them.
_OF_WINDOWS = ("discount", "mask")


class Survey:
    """What the names and the lengths of a file's arrays say of it, before any is read.

    Args:
        is_episode: the arrays are those of a group that holds one episode.
        is_foreign: something other than their names shows that they are another program's.

    Attributes:
        rows: the number of steps, if the rows are steps.
        offsets: the name of the array that divides the rows, if there is one.
        is_foreign: the file has observations and actions, laid out as offline datasets have them.
        has_episodes: it also has something that shows where episodes end.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        pinned: Collection[str],
        is_episode: bool,
        is_foreign: bool,
    ) -> None:
        if "meta/episode_ends" in columns:  # Diffusion Policy's
            columns = {re.sub("^(data|meta)/", "", name): c for name, c in columns.items()}
        self.columns = columns
        self.pinned = pinned
        self.is_episode = is_episode
        self.names = found = Names(columns, pinned)
        actions = [name for own in found.candidates("action").values() for name in own]
        obs = [name for own in found.candidates("obs").values() for name in own]
        # Observations may have more rows than there are steps, and some arrays have fewer.
        short = found.like(field_names.OF_EPISODES)
        others = [name for name in columns if name not in obs and name not in short]
        counts = [usual_rows(columns[n] for n in own) for own in (actions, others, obs, short)]
        self.rows = next(filter(None, counts), 0)
        self.ids = self._for_each_step(field_names.EPISODE_IDS)
        self.starts = self._for_each_step(field_names.STARTS)
        self.lasts = self._for_each_step(field_names.LASTS)
        offsets = self._for_each_episode(field_names.OFFSETS)
        if not (offsets or self.ids or self.starts or self.lasts):
            offsets = self._for_each_episode(field_names.LENGTHS)
        self.offsets = offsets[0] if offsets else None
        # Our own `episode` may as well number environments.
        given = {own for name in self.ids for own in (name, columns[name].name)} - {"episode"}
        self.has_foreign_ids = has_ids = any(
            field_names.matches(field_names.EPISODE_IDS, n) for n in given
        )
        self.is_delimited = bool(is_episode or offsets or has_ids or self.starts or self.lasts)
        is_plural = found.like("observations(/.*)?") or len(found.like("actions|rewards")) == 2
        has_fields = (obs or found.is_dreamers) and (actions or found.like("prev_action"))
        self.is_foreign = bool(has_fields and (is_foreign or is_plural or self.is_delimited))
        ends = [found.candidates(role) for role in (*FLAGS, "next_obs")]
        has_positions = bool(found.like(field_names.POSITIONS))
        has_extra_obs = any(columns[name].rows == self.rows + 1 for name in obs)
        has_ends = self.is_delimited or self.ids or has_positions or has_extra_obs or any(ends)
        self.has_episodes = bool(self.is_foreign and has_ends) or is_episode

    def _for_each_step(self, pattern: str) -> list[str]:
        """With those of other lengths that cannot be offsets, which are refused later."""
        return [
            name
            for name in self.names.like(pattern)
            if self.columns[name].rows == self.rows
            or not field_names.matches(field_names.OFFSETS, name)
        ]

    def _for_each_episode(self, pattern: str) -> list[str]:
        return [name for name in self.names.like(pattern) if self.columns[name].rows != self.rows]


class StepPlan:
    """The fields and the marks of a file's steps.

    Attributes:
        fields: by the names that they are stored under. They have not been checked.
        marks: all but those that come from `ids`.
        ids: the columns that say whose step each row is.
        namesakes: fields that are named like a flag, each with the flag that it must agree with.
        late: the fields that were named prev_action or prev_reward.
        is_complete: the steps get all the fields that NStep needs.
        makes_next_obs: next_obs is the obs of the next row.
        has_extra_obs: one last observation has given next_obs, so the file is one episode.
        done_may_linger: `done` ends no episode in a row that another such row follows.
        is_done_truncated: --rename has made `done` the flag `truncated`.
        doubtful_flag: the file's name for a lone flag that may also mark time limits, or "".
        renamed, left_out: for the user, by the names in the file.
    """

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.rows = survey.rows
        self.fields = dict(survey.columns)
        self.marks: dict[Mark, Column] = {}
        self.ids: list[Column] = []
        self.namesakes: dict[str, str] = {}
        self.renamed: dict[str, str] = {}
        self.left_out: list[str] = []
        self.done_may_linger = self.is_done_truncated = False
        self.doubtful_flag = ""
        stops = self._take_markers()
        self._name_flags(stops)
        for role in ("obs", "next_obs", "action", "reward"):
            self._rename(survey.names.of_role(role))
        self.has_extra_obs = self._split_obs(stops) and not survey.is_delimited
        self.late: tuple[str, ...] = ()
        self.is_complete = self.makes_next_obs = False
        if survey.is_foreign:
            self._adapt_foreign()
        self._leave_out(stops)

    def of(self, role: str) -> list[str]:
        """The fields that make up obs, say."""
        return [n for n, c in self.fields.items() if is_within(n, role) and not c.is_scalar]

    @functools.cached_property
    def compared(self) -> list[str]:
        """The fields of obs, if next_obs has the same ones. Use it after the checks."""
        obs, next_obs = (
            {name.removeprefix(role): self.fields[name].row._replace(dtype="") for name in own}
            for role, own in (("obs", self.of("obs")), ("next_obs", self.of("next_obs")))
        )
        return self.of("obs") if obs == next_obs else []

    @property
    def made_flags(self) -> list[str]:
        """The flags that are stored as the finder works them out, rather than as they are given."""
        is_beside_done = Mark.DONE in self.marks and self.of("terminated")
        if self.is_complete or is_beside_done or self.is_done_truncated:
            return ["terminated", "truncated"]
        return ["terminated"] if Mark.DONE in self.marks else []

    @property
    def has_doubtful_ids(self) -> bool:
        """Whether only another program's ids say which rows follow each other."""
        can_be_told = self.compared or self.marks.keys() & {Mark.POSITION, Mark.STARTS}
        are_foreign = self.survey.ids and "episode" not in self.survey.ids
        return bool(are_foreign and len(self.ids) == len(self.survey.ids) and not can_be_told)

    def _take(self, name: str, may_be_text: bool = False) -> Column:
        column = self.fields.pop(name)
        marks.check_one_value(column, self.rows, may_be_text)
        return column

    def _take_markers(self) -> Ints | None:
        """Returns the row after each episode's last, if offsets give those."""
        survey = self.survey
        found = self.survey.names
        stops = None
        self.ids = [self._take(name, may_be_text=True) for name in survey.ids]
        for name in found.like(field_names.POSITIONS)[:1]:
            marks.check_one_value(self.fields[name], self.rows)
            self.marks[Mark.POSITION] = self.fields.pop(name) if self.ids else self.fields[name]
        # An environment's id stays a field, since it may also say which task a step is from.
        for name in found.like(field_names.ENV_IDS):
            marks.check_one_value(self.fields[name], self.rows, may_be_text=True)
            self.ids.append(self.fields[name])
        if survey.starts:
            self.marks[Mark.STARTS] = marks.any_of([*map(self._take, survey.starts)], self.rows)
        lasts = [*map(self._take, survey.lasts)]
        if survey.offsets and self.rows:
            stops = marks.stops_in(survey.offsets, self.fields.pop(survey.offsets), self.rows)
            lasts.append(marks.true_before(stops, self.rows))
        if lasts:
            self.marks[Mark.LAST] = marks.any_of(lasts, self.rows)
        return stops

    def _name_flags(self, stops: Ints | None) -> None:
        """The first candidate for each flag is taken, and the others stay as fields."""
        found = self.survey.names
        for role in FLAGS:
            given = [name for own in found.candidates(role).values() for name in own]
            for name in given:
                if stops is not None and self.fields[name].rows == len(stops) != self.rows:
                    self.fields[name] = _at_ends(self.fields[name], stops)
                marks.check_one_value(self.fields[name], self.rows)
            if role == "done" and self.of("terminated") and self.of("truncated"):
                self.namesakes |= dict.fromkeys(given, role)
            elif given:
                self.namesakes |= dict.fromkeys(given[1:], role)
                self._rename({given[0]: role})
                self._take_done(role)

    def _take_done(self, role: str) -> None:
        """A `done` includes time limits, even if --rename has made it `terminated`."""
        column = self.fields[role]
        survey = self.survey
        # The library `imitation` saves each episode's `done` under the name `terminal`.
        is_imitations = column.name == "terminal" and survey.offsets == "indices"
        if not (
            role == "done" or is_imitations or field_names.matches("(next/)?dones?", column.name)
        ):
            return
        self.marks.setdefault(Mark.DONE, column)
        self.done_may_linger = survey.is_delimited
        self.is_done_truncated = role == "truncated"
        if role != "truncated":
            del self.fields[role]
        if "terminated" not in survey.columns and not self.of("terminated"):
            self.doubtful_flag = "" if survey.names.candidates("truncated") else column.name
        if role == "done":
            self.renamed[column.name] = "truncated" if self.of("terminated") else "terminated"

    def _rename(self, new_names: Mapping[str, str]) -> None:
        """The fields keep their order."""
        fields = {new_names.get(name, name): column for name, column in self.fields.items()}
        if len(fields) < len(self.fields):
            taken = next(new for old, new in new_names.items() if new != old)
            raise InvalidInput(f"two arrays would be named {taken!r}; --rename one of them")
        self.renamed |= {self.fields[old].name: new for old, new in new_names.items() if old != new}
        self.fields = fields

    def _split_obs(self, stops: Ints | None) -> bool:
        """Makes obs and next_obs out of an obs that also has each episode's last observation."""
        stops = np.array([self.rows]) if stops is None else stops
        obs = self.of("obs")
        is_longer = obs and all(self.fields[name].rows == self.rows + len(stops) for name in obs)
        if not (is_longer and self.rows) or self.of("next_obs"):
            return False
        lasts = stops + np.arange(len(stops))
        firsts = np.append(0, lasts[:-1] + 1)
        for name in obs:
            column = self.fields[name]
            self.fields[name] = selected(column, self.rows, lambda row: ~np.isin(row, lasts))
            self.fields[f"next_{name}"] = selected(
                column, self.rows, lambda row: ~np.isin(row, firsts)
            )
        return True

    def _adapt_foreign(self) -> None:
        found = self.survey.names
        roles = ("action", "reward")
        if not self.of("next_obs") and all(self.of(r) or self.of(f"prev_{r}") for r in roles):
            self.late = tuple(role for role in roles if not self.of(role))
            for role in self.late:
                self._rename({n: n.removeprefix("prev_") for n in self.of(f"prev_{role}")})
        if found.is_dreamers:
            if not self.of("obs"):
                self._gather_obs()
            if "discount" in self.fields and not (self.of("step_discount") or self.of("next_obs")):
                self._rename({"discount": "step_discount"})
        if "extras" not in self.fields:
            self._rename({n: f"extras/{n}" for group in _OF_WINDOWS for n in self.of(group)})
        self.is_complete = all(self.of(role) for role in ("obs", "action", "reward"))
        self.makes_next_obs = self.is_complete and not self.of("next_obs")

    def _gather_obs(self) -> None:
        known = {*self.of("action"), *self.of("reward"), *FLAGS, *self.namesakes}
        parts = [
            name
            for name in self.survey.names.like(
                f"(?!({field_names.DREAMERS_OWN}|{field_names.ENV_IDS})$).*"
            )
            if name in self.fields and name not in known and self.fields[name].rows == self.rows
        ]
        self._rename({name: f"obs/{name}" if len(parts) > 1 else "obs" for name in parts})

    def _leave_out(self, stops: Ints | None) -> None:
        """What describes the episodes or the whole file, and so is no part of a step."""
        for name, column in list(self.fields.items()):
            is_of_episodes = field_names.matches(field_names.OF_EPISODES, name)
            is_of_episodes |= stops is not None and column.rows == len(stops)
            is_of_episodes &= column.rows != self.rows and not field_names.matches(
                "obs(/.*)?", name
            )
            is_pickled_infos = name == "infos" and PICKLED in column.problem
            is_metadata = name.startswith("metadata/") or is_pickled_infos
            if is_of_episodes or (is_metadata and self.survey.is_foreign):
                self.left_out.append(self.fields.pop(name).name)


def _at_ends(column: Column, stops: Ints) -> Column:
    """A flag for each step, from one for each episode."""
    marks.check_one_value(column, len(stops))
    lasts = stops[marks.flags(column.name, column.whole(), np.arange(len(stops)))] - 1
    return computed(column.name, int(stops[-1]), "bool", lambda row: np.isin(row, lasts))
