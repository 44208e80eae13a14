"""Schedules for beta."""

from dataclasses import dataclass

from apex_replay._values.convert import finite_number
from apex_replay_core.errors import InvalidInput


@dataclass(frozen=True)
class Linear:
    """Goes from `start` at batch 0 to `end` at batch `steps`, and stays there."""

    start: float
    end: float
    steps: float

    def __post_init__(self) -> None:
        finite_number("start", self.start)
        finite_number("end", self.end)
        if finite_number("steps", self.steps) <= 0:
            raise InvalidInput(f"steps is {self.steps!r}, but must be above 0")

    def __call__(self, batches: int) -> float:
        if batches >= self.steps:
            return self.end
        return self.start + (self.end - self.start) * batches / self.steps
