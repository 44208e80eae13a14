"""Moved to apex_replay._sampling.pacing."""

import enum

from apex_replay._sampling.pacing import Totals, block_items, describe, lead, may_insert

__all__ = ["Totals", "Urgency", "block_items", "describe", "lead", "may_insert"]


class Urgency(enum.Enum):
    """How much of what a client holds must be stored for another client's call."""

    PACED = enum.auto()  # what the ratio and a queue take at once, since a loop may make the call
    BACKUP = enum.auto()  # all that a queue has room for, whatever the ratio says
    LAST = enum.auto()  # everything, since the service is about to stop
