"""The methods and keywords that the three kinds of actor share."""

import enum
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, get_args

from apex_replay._access import TLS, File, Service
from apex_replay._base_client import BaseClient, TokenSource
from apex_replay._params import Params
from apex_replay._recording.actor_state import Identity
from apex_replay._recording.autoreset import Autoreset
from apex_replay._recording.env_options import WithSpaces
from apex_replay._recording.recipe import ItemMaker, PriorityFn, Recipe
from apex_replay._recording.step_sender import StepSender
from apex_replay._values.convert import choice_option, flag, whole_option
from apex_replay_core.errors import InvalidInput

_MAX_ENVS = 1 << 16

# The Enum is Gymnasium's AutoresetMode.
AutoresetMode = Literal["next_step", "same_step", "disabled"] | enum.Enum
WhenFull = Literal["wait", "drop"]
RewardShape = tuple[int, ...] | list[int] | int | None


class StepActorOptions(TypedDict, total=False):
    """The keywords that `for_env` passes on, for type checkers."""

    num_envs: int | None
    autoreset: AutoresetMode | None
    final_obs: bool
    when_full: WhenFull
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


def recipe_of(
    kind: str,
    maker: ItemMaker,
    num_envs: int | None,
    autoreset: AutoresetMode | WithSpaces | None,
    final_obs: bool,
    when_full: WhenFull,
    priority_fn: PriorityFn | None,
    **own: Any,
) -> Recipe:
    """`own` are the checked options that only this `kind` of actor has."""
    if priority_fn is not None and not callable(priority_fn):
        raise InvalidInput(f"priority_fn is {priority_fn!r:.60}, but must be a function")
    if num_envs is not None:
        num_envs = whole_option("num_envs", num_envs, 1, _MAX_ENVS)
    mode, spaces = autoreset if isinstance(autoreset, WithSpaces) else (autoreset, {})
    reading = Autoreset(num_envs, mode, flag("final_obs", final_obs))
    drops = choice_option("when_full", when_full, get_args(WhenFull)) == "drop"
    shape = list(maker.reward_shape)
    options = {**own, "num_envs": num_envs, "autoreset": reading.mode, "reward_shape": shape}
    options["final_obs"] = reading.has_final_obs
    keeps_q_values = own.get("keep_q_values", False)
    return Recipe(
        maker, reading, spaces, priority_fn, keeps_q_values, drops, Identity(kind, options)
    )


class BaseActor(BaseClient):
    """Owns a StepSender, which does its own locking. Subclasses give it their steps."""

    def __init__(
        self,
        address: Service,
        recipe: Recipe,
        table: str,
        token: Any,
        tls: Any,
        timeout: float | None,
    ) -> None:
        super().__init__(address, table, token, tls, timeout)
        self._sender = StepSender(self._backend, recipe)

    @property
    def possible_duplicates(self) -> int:
        """Items sent to a second shard because the first went silent, and may have kept them."""
        return self._sender.writer.backlog.progress.possible_duplicates

    @property
    def dropped_steps(self) -> int:
        """The steps that when_full="drop" has given up. Each environment's step counts as one."""
        return self._sender.writer.dropped_steps

    def end_episode(self, mask: Any = None) -> None:
        """Says that the caller is about to reset: open episodes end here, as truncated.

        `mask` has one bool for each environment, and picks some of them.
        """
        self._guard.check()
        self._sender.end_episodes(True if mask is None else mask)

    def flush(self) -> None:
        """Waits until every finished item is stored. Unfinished ones keep waiting for steps."""
        self._guard.check()
        self._sender.flush(self._guard.deadline())
        self._guard.check()

    def state_dict(self) -> dict[str, Any]:
        """The unfinished items and open episodes, as plain values, to save beside a snapshot.

        It waits for no service, and the actor can go on. Call it before `close`.
        """
        self._guard.check()
        return self._sender.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from the state of an actor with the same options. Call it before the first `add`.

        Items that the table already has are not stored again. If the next `obs` does not follow
        the state's last, that episode ends as truncated.
        """
        self._guard.check()
        self._sender.load(state)

    def poll_params(self) -> Params | None:
        """The latest published params, if they have not been returned before. Never waits.

        With a service, the first call starts fetching them in the background, and returns None.
        """
        self._guard.check_for_reading()
        return self._backend.params.poll()

    def wait_for_params(self) -> Params:
        """As `poll_params`, but waits up to `timeout` until there are some to return."""
        deadline = self._guard.deadline()
        while not (params := self.poll_params()):
            self._backend.params.wait_for_news(deadline)
        return params
