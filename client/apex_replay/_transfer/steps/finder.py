"""Finds the episodes in one file of steps, a page at a time. None goes on into another file.

Whether a row ends its episode depends on the row after it, and whether it is the last that is kept
may depend on the one after that. So the last two rows of each open episode wait for the next page.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from apex_replay._transfer.files.column import (
    Chunk,
    Column,
    array_of,
    computed,
    flat,
    is_nonzero,
    joined,
    side_by_side,
)
from apex_replay._transfer.page import checked_positions
from apex_replay._transfer.steps import marks
from apex_replay._transfer.steps.alignment import Alignment
from apex_replay._transfer.steps.checks import Endings, FileChecks, RowLinks
from apex_replay._transfer.steps.marks import Mark
from apex_replay._transfer.steps.step_plan import StepPlan
from apex_replay_core.arrays import Bools, Ints, byte_rows

Rows = dict[str | Mark, Chunk]


class StepRows(NamedTuple):
    fields: dict[str, Chunk]
    first_rows: Ints  # of each step's episode, which names that within the file
    positions: Ints | None
    ends: Bools  # the steps with which a marker, an id or the file ends an episode
    first_row: int  # of these steps


class EpisodeFinder:
    """Owns the rows that wait for their successors. One thread reads one file with it, once.

    Attributes:
        counts: of "episodes"; "breaks", which are ends that only a jump in the observations shows;
            and rows that are left out, as "resets" or as "unfinished" steps with no next_obs.
    """

    def __init__(
        self, plan: StepPlan, alignment: Alignment, autoreset: str | None, endings: Endings
    ) -> None:
        self.counts = collections.Counter[str]()
        self._plan = plan
        self._alignment = alignment
        self._endings = endings
        self._drops_resets = autoreset == "next_step"
        self._columns: dict[str | Mark, Column] = dict([*plan.fields.items(), *plan.marks.items()])
        self._columns[Mark.ROW] = computed("", plan.rows, "int64", lambda row: row)
        self._columns[Mark.SOURCE] = computed(
            "", plan.rows, "int64", lambda row: np.full(len(row), plan.rows - 1)
        )
        ids = marks.Ids(plan.ids, plan.rows) if plan.ids else None
        if ids and ids.are_contiguous and plan.survey.has_foreign_ids:
            # As one source, so that the row of a reset is found even if it has the next id.
            lasts = [marks.true_before(ids.last_rows + 1, plan.rows)]
            lasts += [plan.marks[Mark.LAST]] if Mark.LAST in plan.marks else []
            self._columns[Mark.LAST] = marks.any_of(lasts, plan.rows)
        elif ids:
            self._columns[Mark.SOURCE] = ids.sources()
        self._checks = FileChecks(plan, autoreset)

    def steps(self) -> Iterator[StepRows]:
        waiting: Rows = {}
        for rows in side_by_side(self._columns, self._plan.rows):
            count = len(flat(rows[Mark.ROW]))
            rows[Mark.FIRST_ROW] = np.full(count, -1)
            rows[Mark.IS_RESET] = np.zeros(count, np.bool_)
            rows[Mark.HAS_LINGERED] = np.zeros(count, np.bool_)
            if waiting:
                rows = {key: joined([waiting[key], chunk]) for key, chunk in rows.items()}
            links = self._links(rows)
            self._checks.see(links)
            if self._plan.doubtful_flag and self._plan.of("reward"):
                self._endings.see_flag(self._plan.doubtful_flag, links)
            steps = self._steps(rows, links)
            waiting = {key: chunk[~links.is_ready] for key, chunk in rows.items()}
            self._checks.see_waiting(int((~links.is_ready).sum()))
            del rows
            if steps:
                yield steps
        self._checks.finish()

    def _links(self, rows: Rows) -> RowLinks:
        """How the rows follow each other. It also fills in FIRST_ROW, HAS_LINGERED and IS_RESET."""
        plan = self._plan
        row = flat(rows[Mark.ROW])
        source = flat(rows[Mark.SOURCE])
        order = source.argsort(kind="stable")
        is_pair = source[order[1:]] == source[order[:-1]]
        after = np.arange(len(row))
        after[order[:-1][is_pair]] = order[1:][is_pair]
        has_next = after != np.arange(len(row))
        is_known = has_next | (row == source)
        is_cut = ~has_next | self._flag(rows, Mark.LAST) | self._flag(rows, Mark.STARTS)[after]
        follows = self._are_equal(rows, after)
        is_jump = ~follows
        if Mark.POSITION in rows:
            positions = checked_positions(flat(rows[Mark.POSITION]))
            is_jump |= positions[after] != positions + 1
        done = self._flag(rows, Mark.DONE)
        truncated = self._flag(rows, "truncated")
        has_lingered = flat(rows[Mark.HAS_LINGERED])
        if plan.done_may_linger:
            # A demonstration goes on for some steps after its success, with `done` true in all.
            lingers = done & done[after] & ~(is_cut | is_jump)
            has_lingered[after[lingers]] = True
            done = done & ~lingers
            if plan.is_done_truncated:
                truncated = done
        terminated = self._flag(rows, "terminated") if "terminated" in rows else done & ~truncated
        truncated = truncated | (done & ~terminated)
        is_reset = flat(rows[Mark.IS_RESET])
        if self._drops_resets:
            is_reset[after[(terminated | truncated) & has_next & follows]] = True
        is_end = terminated | truncated | is_cut | is_jump | is_reset
        rows[Mark.FIRST_ROW] = _first_rows(row, flat(rows[Mark.FIRST_ROW]), order, is_pair, is_end)
        has_reward = np.zeros(len(row), np.bool_)
        for name in plan.of("reward"):
            has_reward |= is_nonzero(rows[name])
        return RowLinks(
            row=row,
            first_row=flat(rows[Mark.FIRST_ROW]),
            after=after,
            has_next=has_next,
            is_ready=is_known & is_known[after],
            is_cut=is_cut,
            is_jump=is_jump,
            follows=follows,
            has_moved=~self._are_equal(rows, slice(None)),
            terminated=terminated,
            truncated=truncated,
            has_lingered=has_lingered,
            is_reset=is_reset,
            is_end=is_end,
            has_reward=has_reward,
            namesakes={name: self._flag(rows, name) for name in plan.namesakes},
        )

    def _steps(self, rows: Rows, links: RowLinks) -> StepRows | None:
        """The rows that are ready and are steps, with their flags and next_obs."""
        plan = self._plan
        after = links.after
        terminated = links.terminated
        truncated = links.truncated
        is_end = links.is_end
        is_step = ~links.is_reset
        next_obs_at = np.where(is_end, np.arange(len(after)), after)
        if plan.makes_next_obs and self._alignment.last_row_is_no_step:
            is_step &= ~is_end
            is_unfinished = is_end & ~(links.is_flagged | self._flag(rows, Mark.LAST))
            self.counts["unfinished"] += int((is_unfinished & links.is_ready).sum())
            terminated = terminated[after]
            truncated = truncated[after]
            is_end = is_end[after]
        elif plan.makes_next_obs:
            # The row of a reset shows the last observation. Without that, a terminated step can do
            # without one, and a truncated one cannot.
            is_before_reset = links.has_next & links.is_reset[after]
            next_obs_at[is_before_reset] = after[is_before_reset]
            is_unfinished = is_step & is_end & ~terminated & ~is_before_reset
            is_step &= ~is_unfinished
            is_end = is_end | is_unfinished[after]
            self.counts["unfinished"] += int((is_unfinished & links.is_ready).sum())
            self._checks.see_rewards(links)
            self._endings.see_rewards(links, is_step, is_unfinished)
        kept = np.flatnonzero(is_step & links.is_ready)
        first_rows = links.first_row[kept]
        self.counts["episodes"] += int((first_rows == links.row[kept]).sum())
        self.counts["resets"] += int((links.is_reset & links.is_ready).sum())
        self.counts["breaks"] += int(links.is_break.sum())
        if not len(kept):
            return None
        is_stretch = kept[-1] - kept[0] + 1 == len(kept)  # which needs no copy
        own = slice(kept[0], kept[-1] + 1) if is_stretch else kept
        fields = {name: rows[name][own] for name in plan.fields}
        if plan.makes_next_obs:
            fields |= {f"next_{name}": rows[name][next_obs_at[kept]] for name in plan.of("obs")}
            for role in self._alignment.from_next_row:
                late = plan.of(role) + (plan.of("step_discount") if role == "reward" else [])
                fields |= {name: rows[name][after[kept]] for name in late}
        if plan.is_complete:
            truncated = truncated | (is_end & ~terminated)
        flags = {"terminated": terminated, "truncated": truncated}
        fields |= {name: flags[name][kept] for name in plan.made_flags}
        positions = None
        if Mark.POSITION in rows:
            positions = flat(rows[Mark.POSITION])[kept].astype(np.int64)
        ends = is_end if plan.makes_next_obs else links.is_cut
        return StepRows(fields, first_rows, positions, ends[kept], int(links.row[kept[0]]))

    def _flag(self, rows: Rows, key: str | Mark) -> Bools:
        """A column of flags, which are all false if the file lacks it."""
        row = flat(rows[Mark.ROW])
        if key not in rows:
            return np.zeros(len(row), np.bool_)
        return marks.flags(self._columns[key].name, rows[key], row)

    def _are_equal(self, rows: Rows, others: Ints | slice) -> Bools:
        """Whether each row's next_obs is the obs of these others, if that can be told."""
        equal = np.ones(len(flat(rows[Mark.ROW])), np.bool_)
        for name in self._plan.compared:
            obs = array_of(rows[name])[others]
            next_obs = array_of(rows[f"next_{name}"])
            if obs.dtype != object:
                # As bytes, so that a NaN equals itself; and in the narrower dtype of the two.
                dtype = min(obs.dtype, next_obs.dtype, key=lambda each: each.itemsize)
                obs, next_obs = (byte_rows(np.asarray(each, dtype)) for each in (obs, next_obs))
            equal &= (obs == next_obs).reshape(len(equal), -1).all(axis=1)
        return equal


def _first_rows(row: Ints, known: Ints, order: Ints, is_pair: Bools, is_end: Bools) -> Ints:
    """The first row of each row's episode. `order` groups the rows by source."""
    goes_on = np.append(False, is_pair & ~is_end[order[:-1]])
    own = np.where(known < 0, row, known)[order]
    latest_start = np.maximum.accumulate(np.where(goes_on, 0, np.arange(len(row))))
    first_rows = np.empty_like(row)
    first_rows[order] = own[latest_start]
    return first_rows
