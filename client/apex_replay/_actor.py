"""The actor's client, for n-step transitions."""

from typing import Any, Self, Unpack

from apex_replay._access import TLS, File, Service
from apex_replay._base_actor import (
    ActorOptions,
    AutoresetMode,
    BaseActor,
    RewardShape,
    WhenFull,
    recipe_of,
)
from apex_replay._base_client import TokenSource
from apex_replay._recording.arguments import NO_Q_VALUES, checked_reward_shape
from apex_replay._recording.env_options import options_for
from apex_replay._recording.nstep import NStepItems
from apex_replay._recording.recipe import PriorityFn
from apex_replay._values.convert import flag, real_option, whole_option
from apex_replay_core import limits
from apex_replay_core.errors import InvalidInput


class Actor(BaseActor):
    """Turns steps into n-step transitions with priorities, and sends them in the background.

        with Actor("localhost:50051", n_step=3, gamma=0.99) as actor:
            actor.add(obs, action, reward, next_obs, terminated, truncated, q_values=q)

    The item that starts at step t covers k <= n_step steps, fewer only at an episode's end:

        reward   = sum(gamma**i * r[t+i] for i in range(k))
        discount = gamma**k, or 0 if the episode terminated there
        next_obs = obs[t+k]

    So the target is always `reward + discount * V(next_obs)`, and T steps give T items. An item
    also has `obs`, `action`, `terminated` and `truncated` (how its window ended), and any `extras`.

    Args:
        address, table, token, tls, timeout: as for Client.
        n_step: the most steps in an item.
        gamma: the discount of one step.
        num_envs: the size of a vector environment. `add` then takes what its `step` returned.
        autoreset: how the environment resets itself: "next_step", "same_step" or "disabled". A
            vector environment needs it; a single one is taken to be reset by its caller.
        final_obs: False for a "same_step" simulator that never shows an episode's last observation.
            A terminated step is stored with the next_obs that it is given. A truncated one is left
            out, and its episode ends as truncated at the step before.
        when_full: what `add` does while the service is slow or absent: "wait", or "drop" the oldest
            unsent steps. `dropped_steps` counts those, and `close` then gives up after `timeout`.
        priority_fn: gives initial priorities to items that have no other. It gets a dict like a
            batch's data, for many items at once, in the thread that calls `add` or `flush`. On a
            Local it also runs in a thread that reads the table, for the items since the last read.
        keep_q_values: also stores `q_values` and `next_q_values` with each item.
        reward_shape: the shape of one step's reward, if that is an array. Sums go by element, and
            `discount` stays one number. It cannot be used with Q-values.
    """

    def __init__(
        self,
        address: Service,
        *,
        n_step: int = 3,
        gamma: float = 0.99,
        num_envs: int | None = None,
        autoreset: AutoresetMode | None = None,
        final_obs: bool = True,
        when_full: WhenFull = "wait",
        priority_fn: PriorityFn | None = None,
        keep_q_values: bool = False,
        reward_shape: RewardShape = (),
        table: str = "replay",
        token: TokenSource = None,
        tls: TLS | File | bool | None = None,
        timeout: float | None = 60.0,
    ) -> None:
        n_step = whole_option("n_step", n_step, 1, limits.WINDOW)
        gamma = real_option("gamma", gamma, 0, 1)
        maker = NStepItems(n_step, gamma, checked_reward_shape(reward_shape))
        keep_q_values = flag("keep_q_values", keep_q_values)
        if maker.reward_shape and keep_q_values:
            raise InvalidInput(f"keep_q_values {NO_Q_VALUES}")
        own = {"n_step": n_step, "gamma": gamma, "keep_q_values": keep_q_values}
        recipe = recipe_of(
            "Actor", maker, num_envs, autoreset, final_obs, when_full, priority_fn, **own
        )
        super().__init__(address, recipe, table, token, tls, timeout)

    @classmethod
    def for_env(cls, address: Service, env: Any, **options: Unpack[ActorOptions]) -> Self:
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
        q_values: Any = None,
        next_q_values: Any = None,
        priority: Any = None,
        discount: Any = 1.0,
        extras: Any = None,
        info: Any = None,
        valid: Any = None,
    ) -> None:
        """Copies one step. It waits while the queue is full; if it raises, the step was not taken.

        If `obs` is not the previous `next_obs`, the episode before it ends as truncated.

        Args:
            q_values: Q(obs) for every action, or for the action chosen alone. The initial priority
                is then `reward + discount * max(Q[t+k]) - Q[t][action]`.
            next_q_values: Q(next_obs). Without it, that comes from the next step's `q_values`; and
                where there is none, the episode's last Q stands in.
            priority: the initial priority of the item that starts here. It beats `q_values`.
            discount: the environment's own, from 0 to 1. It multiplies this step's gamma.
            extras: any nest of arrays, stored with the item that starts here.
            info: the step's info, for a vector environment or one that resets itself.
            valid: a bool for each environment. A row that is false is neither checked nor stored,
                and its episode ends as truncated at the step before.
        """
        arguments = (  # as in fast_path.ARGUMENTS
            obs, action, reward, next_obs, terminated, truncated,
            q_values, next_q_values, priority, discount, extras, None, info,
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
        q_values: Any = None,
        next_q_values: Any = None,
        priority: Any = None,
        discount: Any = 1.0,
        extras: Any = None,
        info: Any = None,
        valid: Any = None,
    ) -> None:
        """Copies the steps of a rollout, and makes the items that `add` would for each.

        Each array has a leading axis of time, as in (T, num_envs, ...). A list has a value for each
        step, and a single number stands for all. Lengths and numbers are checked before any step
        is taken. If a later step raises, the error says how many were taken.
        """
        arguments = (  # as in fast_path.ARGUMENTS
            obs, action, reward, next_obs, terminated, truncated,
            q_values, next_q_values, priority, discount, extras, None, info,
        )  # fmt: skip
        self._sender.extend(arguments, valid)
