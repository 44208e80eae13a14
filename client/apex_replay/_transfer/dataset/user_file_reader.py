"""Reads the columns of a user's file as items or as steps, a page at a time."""

import collections
import secrets
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from apex_replay._transfer.export_layout import PRIORITY
from apex_replay._transfer.files.column import Chunk, Column, Memo, array_of, side_by_side
from apex_replay._transfer.import_options import ImportRequest
from apex_replay._transfer.page import Page
from apex_replay._transfer.steps import alignment, field_names, sb3_arrays
from apex_replay._transfer.steps.alignment import Alignment, Sign
from apex_replay._transfer.steps.checks import Endings
from apex_replay._transfer.steps.finder import EpisodeFinder
from apex_replay._transfer.steps.step_plan import StepPlan, Survey
from apex_replay_core import limits
from apex_replay_core.codec.nest import Nest, dict_nest
from apex_replay_core.codec.schema import Schema, listed
from apex_replay_core.errors import InvalidInput
from apex_replay_core.windows import FLAG


class UserFileReader:
    """For one part of an open file. Making one checks the headers.

    Args:
        columns: by the names that --rename leaves them with, as are `priority` and `pinned`.
        is_episode: they are those of a group that holds one episode.

    Attributes:
        schema: of what `pages` yields, if there are any items.
        template: the schema's containers, in the file's key order.
        items: the number of rows. Some may turn out to be no steps.
        size_bytes: of all the columns.
        lists: the paths of the fields that only happen to have rows of one length.
        without_rows: the entries that are left out for having none, by their names in the file.
        plan: if the rows are steps.
        counts: of "unfilled" rows; and after `pages`, those of an EpisodeFinder.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        request: ImportRequest,
        priority: str | None,
        pinned: Collection[str],
        is_episode: bool,
        is_npz: bool,
        memo: Memo,
    ) -> None:
        self.counts = collections.Counter[str]()
        self._request = request
        self._pinned = pinned
        is_foreign = not is_npz
        may_be_steps = request.episodes is not False
        if not is_episode and (buffer := sb3_arrays.unrolled(columns, may_be_steps, memo)):
            columns = buffer.columns
            is_foreign = is_foreign or buffer.has_env_axis
            self.counts["unfilled"] = buffer.unfilled_rows
        survey = Survey(columns, pinned, is_episode, is_foreign)
        is_steps = survey.has_episodes if request.episodes is None else request.episodes
        if request.autoreset and not is_steps:
            raise InvalidInput("--autoreset is for steps; add --episodes")
        self.plan = StepPlan(survey) if is_steps and survey.rows else None
        self._fields = fields = self.plan.fields if self.plan else dict(columns)
        self.items = survey.rows
        self.without_rows = self._take_those_without_rows()
        if self.items:
            _check_columns(fields, self.items, is_steps)
        self.size_bytes = sum(column.rows * column.row_bytes for column in fields.values())
        if priority is not None and priority not in fields:
            raise InvalidInput(
                f"it has no array {priority!r} with a row for each item, only {listed(fields)}"
            )
        self.priority = priority or (PRIORITY if PRIORITY in fields else None)
        stored = {name: column for name, column in fields.items() if name != self.priority}
        if self.plan:
            self._check_time_limits(self.plan)
            if self.plan.makes_next_obs:
                stored |= {f"next_{name}": fields[name] for name in self.plan.of("obs")}
        self.lists = {tuple(name.split("/")) for name, c in stored.items() if c.is_list}
        rows = {name: column.row for name, column in stored.items()}
        rows |= dict.fromkeys(self.plan.made_flags if self.plan else (), FLAG)
        self.template = _grouped(dict.fromkeys(rows))
        self.schema = Schema(_nest(_grouped(rows)), is_steps)

    def signs(self) -> Sign:
        """What its rows show of its alignment, which may take reading a few columns through."""
        if not (plan := self._plan_with_unknown_alignment()):
            return Sign(0)
        return alignment.signs_in(plan)

    def pages(self, signs: Sign, endings: Endings) -> Iterator[Page]:
        """`signs` and `endings` are those of all the import's files."""
        if self.plan is None:
            start = 0
            for fields in side_by_side(self._fields, self.items):
                yield (page := self._page(fields, start))
                start += page.items
            return
        own = Alignment(bool(self.plan.late), self.plan.late)
        if self._plan_with_unknown_alignment():
            own = alignment.told_by(signs, "reward" in self._pinned)
        finder = EpisodeFinder(self.plan, own, self._request.autoreset, endings)
        first_name = secrets.randbits(62)
        for steps in finder.steps():
            page = self._page(steps.fields, steps.first_row)
            episodes = steps.first_rows + first_name
            yield page._replace(episodes=episodes, positions=steps.positions, ends=steps.ends)
        self.counts += finder.counts

    def _page(self, fields: dict[str, Chunk], first_row: int) -> Page:
        items = len(array_of(next(iter(fields.values()))))
        priorities = array_of(fields.pop(self.priority)) if self.priority else None
        return Page(items, _grouped(fields), priorities, False, first_row=first_row)

    def _plan_with_unknown_alignment(self) -> StepPlan | None:
        plan = self.plan
        is_unknown = plan and plan.makes_next_obs and plan.survey.names.is_dreamers
        return plan if plan and is_unknown and not plan.late else None

    def _take_those_without_rows(self) -> list[str]:
        fields = self._fields
        found = [n for n, c in fields.items() if c.is_scalar or (self.items and not c.rows)]
        if found and len(found) == len(fields):
            raise InvalidInput("it has only single values, and no array with a row for each item")
        return [fields.pop(name).name for name in found]

    def _check_time_limits(self, plan: StepPlan) -> None:
        """A file that marks only terminations may hide the resets at its time limits."""
        is_marked = plan.survey.is_delimited or plan.survey.ids or plan.marks
        if not (is_marked or plan.compared or plan.of("truncated") or self._request.episodes):
            raise InvalidInput(
                "nothing in it shows where an episode ended at a time limit: it has no timeouts, "
                "episode ids or next observations like its observations. Save one of those. If no "
                "episode ended so, except perhaps the last, add --episodes."
            )


def _check_columns(columns: Mapping[str, Column], items: int, is_steps: bool) -> None:
    """Names every array that cannot be a field, so that one more run is enough."""
    usual = next((column.name for column in columns.values() if column.rows == items), "")
    problems = []
    spare = []
    for name, column in columns.items():
        problem = column.problem
        if not problem and column.rows != items:
            problem = f"has {column.rows:,} rows, but {usual!r} has {items:,}"
            if not is_steps and field_names.is_vital(name):
                problem += " (if the rows are steps of episodes, add --episodes)"
        if name.count("/") >= limits.NEST_DEPTH:
            problem = f"is nested over {limits.NEST_DEPTH} levels deep"
        if problem:
            problems.append(f"{column.name[:200]!r} {problem}")
            spare += [] if field_names.is_vital(name) else [f"--skip {shlex.quote(column.name)}"]
    if problems:
        advice = (
            f", or leave out what the items do not need with {' '.join(spare)}" if spare else ""
        )
        raise InvalidInput(
            f"{'; '.join(problems)}. Each array must hold bools, numbers or strings, with a row "
            f"for each item. Save them that way{advice}"
        )


def _grouped(values: Mapping[str, Any]) -> dict[str, Any]:
    """{"obs/camera": x} becomes {"obs": {"camera": x}}. Keys keep their order, at every depth."""
    root: dict[str, Any] = {}
    for name, value in values.items():
        *groups, last = name.split("/")
        node = root
        for depth, group in enumerate(groups, 1):
            if (outer := "/".join(groups[:depth])) in values:
                raise InvalidInput(f"{name!r} lies inside {outer!r}, which is an array itself")
            node = node.setdefault(group, {})
        node[last] = value
    return root


def _nest(node: dict[str, Any] | Nest) -> Nest:
    if isinstance(node, Nest):
        return node
    return dict_nest({name: _nest(child) for name, child in node.items()})
