"""Refuses an import whose episodes' ends would be misread, which only all its files can show."""

import collections

import numpy as np

from apex_replay._transfer.steps.checks import Links
from apex_replay_core.arrays import Bools
from apex_replay_core.errors import InvalidInput

# So many episodes of the greatest length, with so many steps between them, show a time limit.
_EPISODES_AT_LIMIT, _STEPS_AT_LIMIT = 3, 75


class Endings:
    """Owns counts of how the episodes of one pass over the files end. One thread uses it."""

    def __init__(self) -> None:
        self._flag = ""
        self._open_lengths = collections.Counter[int]()  # by each episode's first row
        self._lengths_at_flag = collections.Counter[int]()
        self._longest_unflagged = 0
        self._has_kept_reward = self._has_lost_reward = False

    def see_flag(self, name: str, links: Links) -> None:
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

    def see_rewards(self, links: Links, is_step: Bools, is_unfinished: Bools) -> None:
        """For a file whose unfinished last steps are left out."""
        has_reward = links.is_ready & links.has_reward
        self._has_kept_reward |= bool(is_step[has_reward].any())
        self._has_lost_reward |= bool(is_unfinished[has_reward].any())

    def check(self) -> None:
        longest = max(self._lengths_at_flag, default=0)
        episodes, name = self._lengths_at_flag[longest], self._flag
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
