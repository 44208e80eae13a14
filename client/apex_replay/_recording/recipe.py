"""An actor's checked options, and the part of them that differs between the kinds of actor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from apex_replay._recording.actor_state import Identity
from apex_replay._recording.arguments import Step, read_step
from apex_replay._recording.autoreset import Autoreset
from apex_replay._recording.nstep import Items
from apex_replay._recording.selection import Selection
from apex_replay._recording.spaces import Spaces
from apex_replay._recording.steps import Steps, Window
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.nest import Nest

PriorityFn = Callable[[dict[str, Any]], Any]


class ItemMaker(Protocol):
    """All that differs between the kinds of actor: which items are made of the steps."""

    window: Window
    has_episodes: bool  # the items are steps
    reward_shape: tuple[int, ...]  # of one step's
    steps_between_seals: int  # of one environment, where no thread seals them by age

    def nests(self, obs: Nest, carried: Mapping[str, Nest]) -> dict[str, Nest]:
        """An item's fields, given those of a step."""

    def items(self, steps: Steps, starts: Ints, carried: Sequence[str]) -> Items:
        """The items that start at these steps."""


class Recipe(NamedTuple):
    maker: ItemMaker
    autoreset: Autoreset
    spaces: Spaces
    priority_fn: PriorityFn | None
    keeps_q_values: bool
    drops: bool  # when_full="drop"
    identity: Identity

    def read(self, rows: Selection) -> Step:
        has_array_rewards = bool(self.maker.reward_shape)
        return read_step(
            rows.arguments, rows.given, self.autoreset, self.keeps_q_values, has_array_rewards
        )
