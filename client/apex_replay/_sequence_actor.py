"""The actor's client, for sequences."""

from typing import Any, Self, Unpack

from apex_replay._access import TLS, File, Service
from apex_replay._base_actor import (
    AutoresetMode,
    BaseActor,
    RewardShape,
    SequenceActorOptions,
    WhenFull,
    recipe_of,
)
from apex_replay._base_client import TokenSource
from apex_replay._recording.arguments import checked_reward_shape
from apex_replay._recording.env_options import options_for
from apex_replay._recording.recipe import PriorityFn
from apex_replay._recording.sequences import Sequences
from apex_replay._values.convert import whole_option
from apex_replay_core import limits


class SequenceActor(BaseActor):
    """Turns steps into overlapping sequences for a recurrent agent, as in R2D2.

    A sequence covers the steps [s - burn_in, s + length) of one episode, for s = 0, period,
    2 * period, ... Its `action`, `reward`, `terminated`, `truncated`, `extras` and `mask` have one
    row for each step, and `obs` has one more. Steps outside the episode are zero, with `mask`
    false. `state` is the one given with its first real step.

    Args:
        length: the steps to train on.
        period: the steps from the start of one sequence to that of the next.
        burn_in: the steps before those, for warming up the state.
        address, num_envs, autoreset, final_obs, when_full, priority_fn, reward_shape: as for Actor.
        table, token, tls, timeout: as for Client.
    """

    def __init__(
        self,
        address: Service,
        *,
        length: int = 80,
        period: int = 40,
        burn_in: int = 0,
        num_envs: int | None = None,
        autoreset: AutoresetMode | None = None,
        final_obs: bool = True,
        when_full: WhenFull = "wait",
        priority_fn: PriorityFn | None = None,
        reward_shape: RewardShape = (),
        table: str = "replay",
        token: TokenSource = None,
        tls: TLS | File | bool | None = None,
        timeout: float | None = 60.0,
    ) -> None:
        maker = Sequences(
            whole_option("length", length, 1, limits.WINDOW),
            whole_option("period", period, 1, limits.WINDOW),
            whole_option("burn_in", burn_in, 0, limits.WINDOW),
            checked_reward_shape(reward_shape),
        )
        own = dict(zip(("length", "period", "burn_in"), maker.window, strict=True))
        recipe = recipe_of(
            "SequenceActor", maker, num_envs, autoreset, final_obs, when_full, priority_fn, **own
        )
        super().__init__(address, recipe, table, token, tls, timeout)

    @classmethod
    def for_env(cls, address: Service, env: Any, **options: Unpack[SequenceActorOptions]) -> Self:
        """An actor with the num_envs, autoreset and dtypes of a Gymnasium environment."""
        return cls(address, **options_for(env, {**options}))

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        state: Any = None,
        priority: Any = None,
        extras: Any = None,
        info: Any = None,
        valid: Any = None,
    ) -> None:
        """Copies one step, as `Actor.add` does.

        Args:
            state: the recurrent state with which the agent met `obs`; any nest of arrays.
            priority: this step's TD error. Those of a sequence's steps after the burn-in are mixed
                by `sequence_priority`.
            extras: any nest of arrays, stored for each step.
            info: the step's info, for a vector environment or one that resets itself.
            valid: a bool for each environment. A row that is false is neither checked nor stored,
                and its episode ends as truncated at the step before.
        """
        arguments = (  # as in fast_path.ARGUMENTS
            obs, action, reward, next_obs, terminated, truncated,
            None, None, priority, 1.0, extras, state, info,
        )  # fmt: skip
        if valid is None:
            self._sender.add(arguments)
        else:
            self._sender.add_valid(arguments, valid)

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        state: Any = None,
        priority: Any = None,
        extras: Any = None,
        info: Any = None,
        valid: Any = None,
    ) -> None:
        """Copies the steps of a rollout, as `Actor.extend` does."""
        arguments = (  # as in fast_path.ARGUMENTS
            obs, action, reward, next_obs, terminated, truncated,
            None, None, priority, 1.0, extras, state, info,
        )  # fmt: skip
        self._sender.extend(arguments, valid)
