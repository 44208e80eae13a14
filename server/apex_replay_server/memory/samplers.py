"""Samplers: the rules that turn priorities into masses. To add one, add it to this file."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from apex_replay_proto.arrays import Floats
from apex_replay_proto.v1 import replay_pb2 as pb


class Sampler(Protocol):
    def masses(self, priorities: Floats) -> Floats:
        """The masses of items that are given these priorities now."""


class Proportional:
    def __init__(self, settings: pb.TableSettings) -> None:
        self._alpha = settings.alpha

    def masses(self, priorities: Floats) -> Floats:
        # 0 ** 0 is 1, but a priority of 0 has no mass under any alpha.
        return priorities**self._alpha if self._alpha else np.sign(priorities)


SAMPLERS: dict[str, Callable[[pb.TableSettings], Sampler]] = {"proportional": Proportional}
