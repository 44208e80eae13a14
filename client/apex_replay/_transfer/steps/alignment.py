"""Which step a row's action and reward belong to, in files with a row for each observation.

Programs that mark episodes with is_first and is_last agree on the names, but not on that. Each pads
what has no value with zeros, which tells them apart:

                 action                reward                zeros
    RLDS         taken in this row     for that action       both in the last row
    DreamerV2    led to this row       for that action       both in the first row
    DreamerV3    taken in this row     for the one before    the last action, the first reward
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay._transfer.files.column import Column, is_nonzero, side_by_side
from apex_replay_proto.errors import InvalidInput


class Sign(enum.Flag):
    """What some files hold that is not zero."""

    FIRST_ROW = enum.auto()
    FIRST_ACTION = enum.auto()
    FIRST_REWARD = enum.auto()
    LAST_ROW = enum.auto()
    LAST_ACTION = enum.auto()
    LAST_REWARD = enum.auto()
    REWARD = enum.auto()


class Alignment(NamedTuple):
    last_row_is_no_step: bool = False  # it has only the last observation, and how the episode ended
    from_next_row: tuple[str, ...] = ()  # the fields that a step finds there


def signs_in(
    action: Sequence[Column], reward: Sequence[Column], starts: Column, last: Column
) -> Sign:
    signs, columns = Sign(0), [*action, *reward, starts, last]
    for page in side_by_side({column: column for column in columns}, starts.rows):
        has_action, has_reward = (
            np.logical_or.reduce([is_nonzero(page[column]) for column in own])
            for own in (action, reward)
        )
        is_first, is_last = is_nonzero(page[starts]), is_nonzero(page[last])
        for sign, rows in {
            Sign.FIRST_ROW: is_first,
            Sign.FIRST_ACTION: is_first & has_action,
            Sign.FIRST_REWARD: is_first & has_reward,
            Sign.LAST_ROW: is_last,
            Sign.LAST_ACTION: is_last & has_action,
            Sign.LAST_REWARD: is_last & has_reward,
            Sign.REWARD: has_reward,
        }.items():
            if rows.any():
                signs |= sign
    return signs


def told_by(signs: Sign, is_reward_pinned: bool) -> Alignment:
    """`signs` are those of all the files of an import."""
    pads_first_action = Sign.FIRST_ROW in signs and Sign.FIRST_ACTION not in signs
    pads_last_action = Sign.LAST_ROW in signs and Sign.LAST_ACTION not in signs
    has_last_reward = Sign.LAST_REWARD in signs
    cannot_be_late = Sign.REWARD not in signs and not pads_first_action
    if is_reward_pinned or Sign.FIRST_REWARD in signs or cannot_be_late:
        return Alignment(pads_last_action and not has_last_reward)
    if pads_first_action and not pads_last_action:
        return Alignment(True, ("action", "reward"))
    if pads_last_action and not pads_first_action and has_last_reward:
        return Alignment(True, ("reward",))
    raise InvalidInput(
        "its episodes start with a reward of 0, so it is not clear which step a row's reward is "
        "for. If it came on arriving at the row's observation, as in Dreamer, add --rename "
        "reward=prev_reward; and if the row's action led there too, also --rename "
        "action=prev_action. If it came for acting on that observation, as in RLDS, add --rename "
        "reward=reward."
    )
