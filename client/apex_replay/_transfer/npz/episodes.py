"""Finds the episodes in one file of steps. None goes on into another file."""

import secrets
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from apex_replay._inputs import nests
from apex_replay._inputs.convert import flag_column
from apex_replay._inputs.episode_names import episode_ends
from apex_replay._inputs.tensors import map_leaves
from apex_replay._transfer.npz.page import Page
from apex_replay_proto.arrays import Bools, byte_rows
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.errors import InvalidInput

_MAX_POSITION = 2**48
# What other programs call the flags that end an episode, and our names for them.
_DONE = ("done", "dones")
_OTHER_FLAGS = {
    **dict.fromkeys([*_DONE, "terminal", "terminals"], "terminated"),
    **dict.fromkeys(["termination", "terminations", "terminateds"], "terminated"),
    **dict.fromkeys(["timeout", "timeouts"], "truncated"),
    **dict.fromkeys(["truncation", "truncations", "truncateds"], "truncated"),
}


class _Row(NamedTuple):
    """What bears on a row's episode. Observations are hashes, or None if they are not alike."""

    ends: bool
    other_flag: str  # the name of one that is true, if any is
    obs: int | None
    next_obs: int | None


class EpisodeFinder:
    """Owns the last row of each value of the array `episode`. One thread gives it a file's pages.

    Attributes:
        episodes: those found so far, unless the file is an export.
        breaks: those that ended with no flag, where obs is not the last next_obs.
    """

    def __init__(
        self, is_one_episode: bool, autoreset: str | None, terminated_from: Collection[str]
    ) -> None:
        """`terminated_from` has the file's name for the array that becomes `terminated`."""
        self.episodes = self.breaks = 0
        self._is_one_episode, self._autoreset = is_one_episode, autoreset
        self._includes_timeouts = any(name.lower() in _DONE for name in terminated_from)
        self._first_name = secrets.randbits(62)
        self._last: dict[int, tuple[int, _Row]] = {}  # each with its episode's number
        # The episodes after a flagged end that start from its next_obs, and those that do not.
        self._carried_on = self._reset = 0

    def named(self, page: Page) -> Page:
        """The page with its episodes, and without any rows of resets."""
        if (given := page.positions) is not None and (given.view(np.uint64) >= _MAX_POSITION).any():
            raise InvalidInput(f"a step's place in its episode must be 0 to {_MAX_POSITION:,}")
        if page.is_exported and page.episodes is not None:
            return page._replace(episodes=page.episodes ^ self._first_name)
        if self._includes_timeouts:
            page = page._replace(data=_without_timeouts(page))
        sources = [0] * page.items if page.episodes is None else page.episodes.tolist()
        numbers = np.array(list(map(self._episode_of, range(page.items), sources, _rows(page))))
        page = page._replace(episodes=numbers + self._first_name)
        if (is_step := numbers > 0).all():
            return page
        arrays = (page.data, page.priorities, page.episodes, page.positions)
        data, priorities, *of_steps = map_leaves(lambda array: array[is_step], arrays)
        return Page(int(is_step.sum()), data, priorities, False, *of_steps)

    def finish(self) -> None:
        if self._carried_on and not (self._reset or self._autoreset):
            raise InvalidInput(
                "each episode starts from the last one's next_obs, as when a vector environment "
                "resets itself. If the row after each end is that reset, as is Gymnasium's "
                "default, add --autoreset next_step to leave it out. If next_obs at an end is "
                "already the new episode's, save the final observation there instead. If the rows "
                "are right as they are, add --autoreset disabled."
            )

    def _episode_of(self, index: int, source: int, row: _Row) -> int:
        """Its number, from 1; or 0 for the row of a reset."""
        number, last = self._last.get(source, (0, None))
        follows = last is not None and row.obs == last.next_obs
        if last and last.ends and self._autoreset == "next_step":
            if not follows or row.ends:
                raise InvalidInput(
                    f"row {index:,} comes after an end, but is not a reset from that end's "
                    "next_obs; leave out --autoreset next_step"
                )
            self._last[source] = (0, row._replace(other_flag=""))
            return 0
        if last and last.ends:
            self._reset += not follows
            self._carried_on += follows and row.obs != row.next_obs
        elif last and not follows:
            self.breaks += 1
        elif last and (name := last.other_flag):
            raise InvalidInput(
                f"{name!r} is true before row {index:,}, but only terminated and truncated end an "
                f"episode. Add --rename {name}={_OTHER_FLAGS[name.lower()]}; or, if it does not "
                "end one, give it any other name."
            )
        if not (number and last and follows) or last.ends:
            number = self.episodes = self.episodes + 1
        if self._is_one_episode and number > 1:
            raise InvalidInput(
                f"another episode starts at row {index:,}, so the one before lacks its last "
                "observation. Save next_obs, or a file for each episode."
            )
        self._last[source] = (number, row)
        return number


def _rows(page: Page) -> list[_Row]:
    nest, arrays = nests.flatten_items(page.data)
    other_flags = np.full(page.items, "", object)
    for name, flags in _other_flags(page).items():
        other_flags[flags] = name
    ends = episode_ends(Schema(nest), arrays).tolist()
    return list(map(_Row, ends, other_flags, *_observations(page)))


def _other_flags(page: Page) -> dict[str, Bools]:
    return {
        name: flags.reshape(-1) != 0
        for name, flags in page.data.items()
        if name.lower() in _OTHER_FLAGS and getattr(flags, "size", 0) == page.items
    }


def _observations(page: Page) -> list[list[int | None]]:
    """The hashes of obs and of next_obs, in the narrower dtype where theirs differ."""
    if not {"obs", "next_obs"} <= page.data.keys():
        return [[None] * page.items] * 2
    both = [nests.flatten_items({"obs": page.data[name]})[1] for name in ("obs", "next_obs")]
    if [array.shape for array in both[0]] != [array.shape for array in both[1]]:
        return [[None] * page.items] * 2
    hashes = np.vectorize(hash, otypes=[np.int64])
    both = [[hashes(a) if a.dtype == object else a for a in arrays] for arrays in both]
    dtypes = [min(a.dtype, b.dtype, key=lambda d: d.itemsize) for a, b in zip(*both, strict=True)]
    tables = (np.hstack([*map(byte_rows, map(np.asarray, arrays, dtypes))]) for arrays in both)
    return [[hash(row.tobytes()) for row in table] for table in tables]


def _without_timeouts(page: Page) -> dict[str, Any]:
    """A flag `done` is also true at a time limit, where the last state still has its value."""
    data, done = page.data, flag_column("terminated", page.data["terminated"], page.items)
    for name, flags in _other_flags(page).items():
        if _OTHER_FLAGS[name.lower()] == "truncated" and (flags & done).any():
            raise InvalidInput(
                f"{name!r} says which ends are time limits; add --rename {name}=truncated"
            )
    if "truncated" not in data:
        return data
    done = done & ~flag_column("truncated", data["truncated"], page.items)
    return data | {
        "terminated": done.astype(data["terminated"].dtype).reshape(data["terminated"].shape)
    }
