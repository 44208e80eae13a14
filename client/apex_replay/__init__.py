"""Clients of an apex-replay service: actors write to it, and learners sample from it."""

from apex_replay._access import TLS
from apex_replay._actor import Actor
from apex_replay._batch import Batch, Items
from apex_replay._client import Client
from apex_replay._info import ShardInfo, TableInfo
from apex_replay._learner import Learner
from apex_replay._params import Params
from apex_replay._recording.sequences import sequence_priority
from apex_replay._schedules import Linear
from apex_replay._sequence_actor import SequenceActor
from apex_replay._step_actor import StepActor
from apex_replay._values.objects import Objects
from apex_replay._values.ragged import Ragged
from apex_replay._windows import Episode, Hindsight, NStep, Sequence
from apex_replay_core import VERSION as __version__
from apex_replay_core.errors import (
    AccessDenied,
    InvalidInput,
    ReplayError,
    ReplayTimeout,
    Unavailable,
)

__all__ = [
    "TLS",
    "AccessDenied",
    "Actor",
    "Batch",
    "Client",
    "Episode",
    "Hindsight",
    "InvalidInput",
    "Items",
    "Learner",
    "Linear",
    "NStep",
    "Objects",
    "Params",
    "Ragged",
    "ReplayError",
    "ReplayTimeout",
    "Sequence",
    "SequenceActor",
    "ShardInfo",
    "StepActor",
    "TableInfo",
    "Unavailable",
    "__version__",
    "sequence_priority",
]

# Tracebacks then show the names that users can import.
for _error in (AccessDenied, InvalidInput, ReplayError, ReplayTimeout, Unavailable):
    _error.__module__ = __name__
