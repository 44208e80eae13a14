"""n-step transitions out of steps. No I/O.

For the window of k <= n steps that starts at step t, with g[i] = gamma * discount[i]:

    reward   = r[t] + g[t] r[t+1] + g[t] g[t+1] r[t+2] + ...    (k terms)
    discount = g[t] ... g[t+k-1], or 0 if the window ends in termination
    next_obs = obs[t+k]
    TD error = reward + discount * max(Q[t+k]) - Q[t][action]

k is below n only at an episode's end, so an episode of T steps gives T items.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from apex_replay._trajectory.steplog import Steps, Window
from apex_replay_proto.arrays import Array, Floats, Ints
from apex_replay_proto.codec.encoder import Column
from apex_replay_proto.codec.schema import ARRAY, Nest

FLOAT = Nest(ARRAY, dtype="float32")
FLAG = Nest(ARRAY, dtype="bool")


class Items(NamedTuple):
    """Each field's columns, in the order of its nest; and priorities, NaN where there is none."""

    fields: dict[str, Sequence[Column]]
    priorities: Floats


class NStep:
    """The ItemMaker of an Actor. It never changes."""

    def __init__(self, n_step: int, gamma: float) -> None:
        self.window = Window(n_step)
        self._gamma = gamma

    def nests(self, obs: Nest, carried: Mapping[str, Nest]) -> dict[str, Nest]:
        own = {"reward": FLOAT, "discount": FLOAT, "terminated": FLAG, "truncated": FLAG}
        return {"obs": obs, "next_obs": obs, **own, **carried}

    def items(self, steps: Steps, starts: Ints, carried: Sequence[str]) -> Items:
        lengths = np.minimum(steps.remaining[starts], self.window.length)
        ends = starts + lengths - 1
        rewards, gammas = steps["reward"].copy(), self._gamma * steps["discount"]
        reward, discount = rewards[starts], gammas[starts]
        for offset in range(1, int(lengths.max())):
            inside, at = offset < lengths, np.minimum(starts + offset, ends)
            reward += np.where(inside, discount * rewards[at], 0)
            discount *= np.where(inside, gammas[at], 1)
        terminated = steps["terminated"][ends]
        discount[terminated] = 0

        fields: dict[str, Sequence[Column]] = {
            "obs": steps.observations(steps.obs_at[starts]),
            "next_obs": steps.observations(steps.obs_at[ends] + 1),
            "reward": [reward.astype(np.float32)],
            "discount": [discount.astype(np.float32)],
            "terminated": [terminated],
            "truncated": [steps["truncated"][ends]],
        }
        for name in carried:
            is_next = name == "next_q_values"
            fields[name] = [_next_q_values(steps, ends)] if is_next else steps.carried(name, starts)
        td_error = reward + discount * _bootstrap(steps, ends) - steps["q_chosen"][starts]
        given = steps["priority"][starts]
        return Items(fields, np.where(np.isnan(given), td_error, given))


def _bootstrap(steps: Steps, ends: Ints) -> Floats:
    """max(Q[t+k]): as given with the window's last step or the next, or else the last seen."""
    best = steps["q_best"]
    # Items with no Q of their own get no priority from it, so this never reaches past their start.
    last_seen = np.maximum.accumulate(np.where(np.isnan(best), 0, np.arange(len(best))))
    given: Floats = steps["next_q_best"][ends]
    following: Floats = best[last_seen[ends + (steps.remaining[ends] > 1)]]
    return np.where(np.isnan(given), following, given)


def _next_q_values(steps: Steps, ends: Ints) -> Array:
    has_next = steps.remaining[ends] > 1
    (values,) = steps.carried("q_values", ends + has_next)
    values[~has_next] = np.nan
    # A terminal state is worth 0, and a NaN would survive its discount of 0.
    values[steps["terminated"][ends]] = 0
    is_given = ~np.isnan(steps["next_q_best"][ends])
    values[is_given] = steps.carried("next_q_values", ends[is_given])[0]
    return values
