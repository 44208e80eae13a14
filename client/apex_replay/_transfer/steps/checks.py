"""Refuses an import whose episodes cannot be told for certain, and names the cause.

`FileChecks` looks at one file of steps. `Endings` looks at how episodes end in all of them.
"""

import collections
from typing import NamedTuple

import numpy as np

from apex_replay._transfer.steps.step_plan import StepPlan
from apex_replay_core import limits
from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.errors import InvalidInput

_MAX_WAITING_BYTES = 1 << 30
# If most steps have a reward, it is no chance that this many episodes all start without one.
_UNREWARDED_STARTS = 5
_REWARDED_SHARE = 0.9
# This many episodes of the greatest length, with this many steps in all, show a time limit.
_EPISODES_AT_LIMIT = 3
_STEPS_AT_LIMIT = 75


class RowLinks(NamedTuple):
    """How some rows follow each other. Each array has a value for each of them."""

    row: Ints  # its number in the file
    first_row: Ints  # that of its episode's first
    after: Ints  # the index of its source's next row, or its own if that is not among them
    has_next: Bools
    is_ready: Bools  # all that bears on it is among them. The others will be seen again.
    is_cut: Bools  # a marker or the end of the file ends its episode
    is_jump: Bools  # the next row's obs or position does not follow on
    follows: Bools  # the next row's obs is its next_obs, or that cannot be told
    has_moved: Bools  # its next_obs is known to differ from its obs
    terminated: Bools
    truncated: Bools
    has_lingered: Bools  # `done` was already true in the row before it
    is_reset: Bools
    is_end: Bools  # for any of those reasons
    has_reward: Bools
    namesakes: dict[str, Bools]

    @property
    def is_flagged(self) -> Bools:
        return self.terminated | self.truncated

    @property
    def is_break(self) -> Bools:
        """The ready rows whose episode ends for no reason but a jump."""
        return self.is_ready & self.is_jump & ~(self.is_flagged | self.is_cut | self.is_reset)


class FileChecks:
    """Owns counts of what one file's rows have shown so far. One thread uses it."""

    def __init__(self, plan: StepPlan, autoreset: str | None) -> None:
        self._plan = plan
        self._autoreset = autoreset
        self._seen = collections.Counter[str]()

    def see(self, links: RowLinks) -> None:
        after = links.after
        has_next = links.is_ready & links.has_next
        ends = has_next & links.is_flagged
        self._check_namesakes(links)
        self._count_returning_ids(links)
        if self._plan.has_extra_obs and (row := _first(links, has_next & links.is_end)) is not None:
            raise InvalidInput(
                f"an episode ends at row {row:,} and others follow, so it lacks its last "
                "observation. Save next_obs, or a file for each episode."
            )
        is_before_reset = links.follows & ~(links.is_flagged | links.has_reward)[after]
        row = _first(links, ends & ~is_before_reset & (links.follows | ~links.is_cut))
        if self._autoreset == "next_step" and row is not None:
            raise InvalidInput(
                f"an episode ends at row {row:,}, but the row after it is no reset, which starts "
                "from that next_obs and has no reward; leave out --autoreset next_step"
            )
        if self._plan.done_may_linger:
            ends &= links.is_cut  # within a demonstration, `done` may only mean a success
        carries_on = ends & links.follows & links.has_moved[after]
        self._count(
            breaks=links.is_break,
            links=has_next & ~links.is_end,
            restarts=ends & ~links.follows,
            carried_on=carries_on,
            carried_on_by_a_step=carries_on & ~is_before_reset,
        )

    def see_waiting(self, rows: int) -> None:
        """`rows` wait for the next page: up to two of each episode that is open."""
        row_bytes = sum(column.row_bytes for column in self._plan.fields.values())
        if rows > limits.OPEN_EPISODES_OF_CLIENT or rows * row_bytes > _MAX_WAITING_BYTES:
            raise InvalidInput(
                f"its rows are mixed from {rows // 2:,} or more episodes at a time, which is too "
                "many; sort them by episode, and within each by time"
            )

    def see_rewards(self, links: RowLinks) -> None:
        """For a file whose next_obs is the next row's obs, and whose rows all hold steps."""
        has_reward = links.is_ready & links.has_reward
        is_start = links.is_ready & (links.row == links.first_row) & (links.row > 0)
        self._count(
            rewards=has_reward,
            starts=is_start,
            rewarded_starts=is_start & has_reward,
        )

    def finish(self) -> None:
        seen = self._seen
        plan = self._plan
        if seen["breaks"] > max(seen["links"], 2):
            raise InvalidInput(
                f"{seen['breaks']:,} of its {plan.rows:,} rows have a next_obs or a position that "
                "the row after them does not follow, so they are not the steps of episodes in "
                "order. If several environments take turns, name the array that says which with "
                "--episodes --rename NAME=env_id. If they are separate transitions, as from a "
                "shuffled buffer, import them with --no-episodes."
            )
        if seen["carried_on"] and not (seen["restarts"] or self._autoreset):
            advice = (
                "If the row after each end is that reset, as is Gymnasium's default, add "
                "--autoreset next_step to leave it out. "
            )
            raise InvalidInput(
                "each episode starts from the last one's next_obs, as when a vector environment "
                f"resets itself. {'' if seen['carried_on_by_a_step'] else advice}If next_obs at an "
                "end is already the new episode's, save the final observation there instead. Only "
                "if the environment really goes on from where it was, add --autoreset disabled."
            )
        if plan.has_doubtful_ids and seen["gaps_after_stretches"] > seen["gaps"] / 2:
            name = plan.ids[0].name
            raise InvalidInput(
                f"values of {name!r} come back after other episodes' rows, and nothing shows "
                f"whether the same episodes go on there. If they do, add --rename {name}=episode. "
                "If two episodes have one id, save them with different ones."
            )
        self._check_rewards()

    def _check_rewards(self) -> None:
        seen = self._seen
        plan = self._plan
        is_dense = seen["rewards"] >= _REWARDED_SHARE * (plan.rows - seen["starts"] - 1)
        are_starts_empty = seen["starts"] >= _UNREWARDED_STARTS and not seen["rewarded_starts"]
        if is_dense and are_starts_empty and not self._autoreset:
            raise InvalidInput(
                "most rows have a reward, but no episode's first does, so that row may be no step. "
                "If it is a vector environment's reset, add --autoreset next_step. If a row's "
                "reward came on arriving at its observation, add --rename "
                f"{plan.fields[plan.of('reward')[0]].name}=prev_reward. If it is a step like the "
                "others, add --autoreset disabled."
            )

    def _count(self, **rows: Bools) -> None:
        self._seen.update({name: int(flags.sum()) for name, flags in rows.items()})

    def _check_namesakes(self, links: RowLinks) -> None:
        flags = {"terminated": links.terminated, "truncated": links.truncated}
        for name, role in self._plan.namesakes.items():
            is_unheeded = links.namesakes[name] & ~flags.get(role, links.is_end) & links.is_ready
            if (row := _first(links, is_unheeded)) is not None:
                fields = self._plan.fields
                ours = [role] if role in flags else list(flags)
                others = " and ".join(repr(fields[n].name) for n in ours if n in fields)
                raise InvalidInput(
                    f"{fields[name].name!r} is true in row {row:,}, unlike {others or role}, so it "
                    "is not clear how the episode ends. Leave out the one that does not say so "
                    "with --skip."
                )

    def _count_returning_ids(self, links: RowLinks) -> None:
        """An id that comes back after one row is of an environment that takes turns with others.

        After a stretch of rows it may be that too, or else the id of a second episode.
        """
        row = links.row
        after = links.after
        is_adjacent = links.has_next & (row[after] == row + 1)
        is_before_gap = links.has_next & ~is_adjacent & ~links.is_end
        self._count(
            gaps=links.is_ready & is_before_gap,
            gaps_after_stretches=links.is_ready & is_adjacent & is_before_gap[after],
        )


def _first(links: RowLinks, where: Bools) -> int | None:
    """The file's number for the first row where `where` is true."""
    return int(links.row[where][0]) if where.any() else None


class Endings:
    """Owns counts of how the episodes of one pass over the files end. One thread uses it."""

    def __init__(self) -> None:
        self._flag = ""
        self._open_lengths = collections.Counter[int]()  # by each episode's first row
        self._lengths_at_flag = collections.Counter[int]()
        self._longest_unflagged = 0
        self._has_kept_reward = self._has_lost_reward = False

    def see_flag(self, name: str, links: RowLinks) -> None:
        """For a file in which the flag `name` may mark time limits as well as terminations."""
        self._flag = name
        first_rows, counts = np.unique(links.first_row[links.is_ready], return_counts=True)
        self._open_lengths.update(dict(zip(first_rows.tolist(), counts.tolist(), strict=True)))
        for end in np.flatnonzero(links.is_ready & links.is_end):
            length = self._open_lengths.pop(int(links.first_row[end]))
            if not links.terminated[end]:
                self._longest_unflagged = max(self._longest_unflagged, length)
            elif not links.has_lingered[end]:  # a flag that lingers marks a success
                self._lengths_at_flag[length] += 1

    def see_rewards(self, links: RowLinks, is_step: Bools, is_unfinished: Bools) -> None:
        """For a file whose unfinished last steps are left out."""
        has_reward = links.is_ready & links.has_reward
        self._has_kept_reward |= bool(is_step[has_reward].any())
        self._has_lost_reward |= bool(is_unfinished[has_reward].any())

    def check(self) -> None:
        longest = max(self._lengths_at_flag, default=0)
        episodes = self._lengths_at_flag[longest]
        name = self._flag
        are_many = episodes >= _EPISODES_AT_LIMIT and episodes * longest >= _STEPS_AT_LIMIT
        if are_many and longest > max(self._longest_unflagged, 1):
            advice = "Save an array `timeouts` that is true at those ends."
            if len(self._lengths_at_flag) == 1:
                advice = f"If it is one, add --rename {name}=truncated."
            raise InvalidInput(
                f"{name!r} ends {episodes:,} episodes after exactly {longest:,} steps and none "
                f"later, which looks like a time limit. {advice} If they did terminate, add "
                f"--rename {name}=terminated."
            )
        if self._has_lost_reward and not self._has_kept_reward:
            raise InvalidInput(
                "its only rewards are in its episodes' last rows, which have no next observation, "
                "and no flag says that the episodes terminate there. Save an array `terminated` or "
                "`next_obs`; or import the rows as separate items, with --no-episodes."
            )
