"""The keywords that `for_env` passes on, for type checkers."""

import enum
from typing import Literal, TypedDict

from apex_replay._access import TLS, File
from apex_replay._base.client import TokenSource
from apex_replay._recording.recorder import PriorityFn

# The Enum is Gymnasium's AutoresetMode.
AutoresetMode = Literal["next_step", "same_step", "disabled"] | enum.Enum
RewardShape = tuple[int, ...] | list[int] | int | None


class StepActorOptions(TypedDict, total=False):
    num_envs: int | None
    autoreset: AutoresetMode | None
    priority_fn: PriorityFn | None
    reward_shape: RewardShape
    table: str
    token: TokenSource
    tls: TLS | File | bool | None
    timeout: float | None


class ActorOptions(StepActorOptions, total=False):
    n_step: int
    gamma: float
    keep_q_values: bool


class SequenceActorOptions(StepActorOptions, total=False):
    length: int
    period: int
    burn_in: int
