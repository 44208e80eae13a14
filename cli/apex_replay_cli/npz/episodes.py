"""Finds the episodes in one file of steps. None goes on into another file."""

import secrets
from typing import Any

import numpy as np

from apex_replay._inputs import nests
from apex_replay._inputs.episode_names import episode_ends
from apex_replay._transfer.import_ import Page
from apex_replay_proto.arrays import Array, Bools, byte_rows
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.errors import InvalidInput

_MAX_POSITION = 2**48
# What other programs call the flags that end an episode, and our names for them.
_OTHER_FLAGS = {
    **dict.fromkeys(["done", "dones", "terminal", "terminals"], "terminated"),
    **dict.fromkeys(["termination", "terminations", "terminateds"], "terminated"),
    **dict.fromkeys(["timeout", "timeouts"], "truncated"),
    **dict.fromkeys(["truncation", "truncations", "truncateds"], "truncated"),
}


class EpisodeFinder:
    """Owns the last row that it has seen. One thread gives it the file's pages, in order.

    Attributes:
        breaks: the episodes that ended with no flag, where obs is not the last next_obs.
    """

    def __init__(self, is_one_episode: bool) -> None:
        self.breaks = 0
        self._is_one_episode, self._first_name = is_one_episode, secrets.randbits(62)
        self._last_rows: dict[object, Array] = {}

    def named(self, page: Page) -> Page:
        """The page with its episodes. The table itself ends one at terminated or truncated."""
        if page.episodes is not None:
            positions = page.positions
            if (
                positions is not None
                and not 0 <= positions.min() <= positions.max() < _MAX_POSITION
            ):
                raise InvalidInput(f"a step's place in its episode must be 0 to {_MAX_POSITION:,}")
            return page._replace(episodes=page.episodes ^ self._first_name)
        is_first = np.zeros(page.items, np.bool_)
        is_first[0] = not self._last_rows
        nest, arrays = nests.flatten_items(page.data)
        has_ended = self._row_before("ends", episode_ends(Schema(nest), arrays)) & ~is_first
        breaks = self._differs_from_last_next_obs(page.data) & ~is_first & ~has_ended
        self._check_flags(page, has_ended, goes_on=~(is_first | has_ended | breaks))
        names = self._first_name + self.breaks + breaks.cumsum()
        self.breaks += int(breaks.sum())
        return page._replace(episodes=names)

    def _check_flags(self, page: Page, has_ended: Bools, goes_on: Bools) -> None:
        if self._is_one_episode and has_ended.any():
            raise InvalidInput(
                f"an episode ends before row {has_ended.argmax():,}, and its last observation is "
                "not in the file. Save next_obs, or a file for each episode."
            )
        for name, flags in page.data.items():
            ours = _OTHER_FLAGS.get(name.lower())
            if ours and isinstance(flags, np.ndarray) and flags.size == page.items:
                is_missed = self._row_before(name, flags.reshape(-1) != 0) & goes_on
                if is_missed.any():
                    raise InvalidInput(
                        f"{name!r} is true before row {is_missed.argmax():,}, but only terminated "
                        f"and truncated end an episode. Add --rename {name}={ours}; or, if it does "
                        "not end one, give it any other name."
                    )

    def _differs_from_last_next_obs(self, data: dict[str, Any]) -> Bools | np.bool_:
        differs: Bools | np.bool_ = np.False_
        if "obs" in data and "next_obs" in data:
            (nest, obs), (next_nest, next_obs) = (
                nests.flatten_items({"obs": data[name]}) for name in ("obs", "next_obs")
            )
            if nest.with_key_order(()) == next_nest.with_key_order(()):
                for index, (own, after) in enumerate(zip(obs, next_obs, strict=True)):
                    before = self._row_before(index, byte_rows(after))
                    differs = differs | (byte_rows(own) != before).any(axis=1)
        return differs

    def _row_before(self, key: object, array: Array) -> Array:
        """For each row, the one before it. The file's first row gets itself."""
        last = self._last_rows.get(key, array[:1])
        self._last_rows[key] = array[-1:].copy()
        return np.concatenate([last, array[:-1]])
