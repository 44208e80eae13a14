"""The actor's client, for steps from which learners cut their own windows."""

from typing import Any, Self, Unpack

from apex_replay._access import TLS, File, Service
from apex_replay._base_actor import (
    AutoresetMode,
    BaseActor,
    RewardShape,
    StepActorOptions,
    WhenFull,
    recipe_of,
)
from apex_replay._base_client import TokenSource
from apex_replay._recording.arguments import checked_reward_shape
from apex_replay._recording.env_options import options_for
from apex_replay._recording.recipe import PriorityFn
from apex_replay._recording.single_steps import SingleSteps


class StepActor(BaseActor):
    """Stores each step once, in its episode, so that each draw can choose its own window.

        with StepActor(address) as actor:
            actor.add(obs, action, reward, next_obs, terminated, truncated)
        Learner(address, window=NStep(3, gamma=0.99))

    An item has `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated`, `step_discount`
    and any `extras`. Episodes end as they do for an Actor, and each stays on one shard.

    Args:
        address, num_envs, autoreset, final_obs, when_full, priority_fn, reward_shape: as for Actor.
        table, token, tls, timeout: as for Client.
    """

    def __init__(
        self,
        address: Service,
        *,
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
        maker = SingleSteps(checked_reward_shape(reward_shape))
        recipe = recipe_of(
            "StepActor", maker, num_envs, autoreset, final_obs, when_full, priority_fn
        )
        super().__init__(address, recipe, table, token, tls, timeout)

    @classmethod
    def for_env(cls, address: Service, env: Any, **options: Unpack[StepActorOptions]) -> Self:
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
        priority: Any = None,
        discount: Any = 1.0,
        extras: Any = None,
        info: Any = None,
        valid: Any = None,
    ) -> None:
        """Copies one step, as `Actor.add` does. `discount` is stored as `step_discount`."""
        arguments = (  # as in fast_path.ARGUMENTS
            obs, action, reward, next_obs, terminated, truncated,
            None, None, priority, discount, extras, None, info,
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
        priority: Any = None,
        discount: Any = 1.0,
        extras: Any = None,
        info: Any = None,
        valid: Any = None,
    ) -> None:
        """Copies the steps of a rollout, as `Actor.extend` does."""
        arguments = (  # as in fast_path.ARGUMENTS
            obs, action, reward, next_obs, terminated, truncated,
            None, None, priority, discount, extras, None, info,
        )  # fmt: skip
        self._sender.extend(arguments, valid)
