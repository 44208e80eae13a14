"""Which step a row's action and reward belong to, in files with a row for each observation.

Programs that mark episodes with is_first and is_last agree on the names, but not on that. Their
padding tells them apart:

                 action                reward                padding
    RLDS         taken in this row     for that action       both in the last row, of any value
    DreamerV2    led to this row       for that action       zeros for both in the first row
    DreamerV3    taken in this row     for the one before    zeros: last action, first reward

Many robot datasets with RLDS's names have no padding: their terminal row is a step, with a reward.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay._transfer.files.column import Chunk, array_of, is_nonzero, side_by_side
from apex_replay._transfer.steps import field_names
from apex_replay._transfer.steps.marks import Mark
from apex_replay._transfer.steps.step_plan import StepPlan
from apex_replay_core.arrays import Bools
from apex_replay_core.errors import InvalidInput


class Sign(enum.Flag):
    """Evidence of an alignment. An action or a reward counts unless it is all zeros or NaN."""

    FIRST_ROW = enum.auto()
    FIRST_ACTION = enum.auto()
    FIRST_REWARD = enum.auto()
    LAST_ROW = enum.auto()
    LAST_ACTION = enum.auto()
    LAST_REWARD = enum.auto()
    TERMINAL_ROW = enum.auto()
    TERMINAL_ACTION = enum.auto()
    TERMINAL_REWARD = enum.auto()
    REWARD = enum.auto()
    INTEGER_ACTIONS = enum.auto()  # of which 0 is as real as any other
    DREAMER_V3_STEPID = enum.auto()
    RLDS_OBSERVATION = enum.auto()
    IS_TERMINAL = enum.auto()  # by which RLDS and Dreamer mean that the row's observation is final


class Alignment(NamedTuple):
    last_row_is_no_step: bool = False  # it has only the last observation, and how the episode ended
    from_next_row: tuple[str, ...] = ()  # the fields that a step finds there


def signs_in(plan: StepPlan) -> Sign:
    """Reads a file's actions, rewards and markers through, and returns what they show."""
    action, reward, terminated = (
        [plan.fields[name] for name in plan.of(role)] for role in ("action", "reward", "terminated")
    )
    starts = plan.marks[Mark.STARTS]
    lasts = [*terminated, plan.marks[Mark.LAST]] if Mark.LAST in plan.marks else terminated
    given = plan.survey.columns
    found = {
        Sign.INTEGER_ACTIONS: not any("float" in column.row.dtype for column in action),
        Sign.DREAMER_V3_STEPID: "stepid" in given,
        Sign.RLDS_OBSERVATION: any(
            field_names.matches("observation(/.*)?", name) for name in given
        ),
        Sign.IS_TERMINAL: "is_terminal" in given,
    }
    columns = [*action, *reward, starts, *lasts]
    for page in side_by_side({column: column for column in columns}, plan.rows):
        rows = len(array_of(page[starts]))
        has_action, has_reward, is_first, is_last, is_terminal = (
            _has_value([page[column] for column in own], rows)
            for own in (action, reward, [starts], lasts, terminated)
        )
        for sign, where in {
            Sign.FIRST_ROW: is_first,
            Sign.FIRST_ACTION: is_first & has_action,
            Sign.FIRST_REWARD: is_first & has_reward,
            Sign.LAST_ROW: is_last,
            Sign.LAST_ACTION: is_last & has_action,
            Sign.LAST_REWARD: is_last & has_reward,
            Sign.TERMINAL_ROW: is_terminal,
            Sign.TERMINAL_ACTION: is_terminal & has_action,
            Sign.TERMINAL_REWARD: is_terminal & has_reward,
            Sign.REWARD: has_reward,
        }.items():
            found[sign] = found.get(sign, False) or bool(where.any())
    return Sign(sum(sign.value for sign, is_found in found.items() if is_found))


def _has_value(chunks: Sequence[Chunk], rows: int) -> Bools:
    found = np.zeros(rows, np.bool_)
    for chunk in chunks:
        found |= is_nonzero(np.nan_to_num(array_of(chunk)))
    return found


def told_by(signs: Sign, is_reward_pinned: bool) -> Alignment:
    """The alignment that the `signs` of all the files of an import show."""
    pads_first_action = Sign.FIRST_ROW in signs and Sign.FIRST_ACTION not in signs
    pads_last_action = Sign.LAST_ROW in signs and Sign.LAST_ACTION not in signs
    has_last_reward = Sign.LAST_REWARD in signs
    cannot_be_late = Sign.REWARD not in signs and not pads_first_action
    if Sign.DREAMER_V3_STEPID in signs and not is_reward_pinned:
        return Alignment(True, ("reward",))
    if is_reward_pinned or Sign.FIRST_REWARD in signs or cannot_be_late:
        if Sign.TERMINAL_ROW not in signs:
            return Alignment(pads_last_action and not has_last_reward)
        # Only terminal rows count, since a truncated episode's last row is left out either way.
        has_no_action = Sign.IS_TERMINAL in signs or Sign.TERMINAL_ACTION not in signs
        return Alignment(has_no_action and Sign.TERMINAL_REWARD not in signs)
    if Sign.INTEGER_ACTIONS not in signs:
        # A robot's first action may well be to stand still, so RLDS's names leave a doubt.
        if pads_first_action and not pads_last_action and Sign.RLDS_OBSERVATION not in signs:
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
