"""n-step transitions out of steps. No I/O.

The item of step t covers k steps, which is n or what is left of the episode. So an episode of T
steps gives T items. `n_step_returns` defines an item's reward and discount, and the rest is:

    next_obs = obs[t+k]
    TD error = reward + discount * max(Q[t+k]) - Q[t][action]
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from apex_replay._recording import kernels
from apex_replay._recording.open_episodes import SourcedSteps
from apex_replay._recording.steps import Steps, Window
from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_core.codec.encoder import Column, rows_of
from apex_replay_core.codec.nest import Nest
from apex_replay_core.nstep import n_step_returns
from apex_replay_core.windows import FLAG, FLOAT


class Items(NamedTuple):
    """Each field's columns, in the order of its nest; and priorities, NaN where there is none."""

    fields: dict[str, Sequence[Column]]
    priorities: Floats
    episodes: SourcedSteps | None = None  # if the items are steps

    def rows(self, rows: Ints) -> "Items":
        """It leaves out the episodes."""
        fields: dict[str, Sequence[Column]] = {
            name: [rows_of(column, rows) for column in own] for name, own in self.fields.items()
        }
        return Items(fields, self.priorities[rows])


class NStepItems:
    """The ItemMaker of an Actor. It never changes."""

    has_episodes = False

    def __init__(self, n_step: int, gamma: float, reward_shape: tuple[int, ...]) -> None:
        self.window = Window(n_step)
        self.reward_shape = reward_shape
        self.steps_between_seals = 128
        self._gamma = gamma

    def nests(self, obs: Nest, carried: Mapping[str, Nest]) -> dict[str, Nest]:
        reward = FLOAT._replace(shape=self.reward_shape)
        own = {"reward": reward, "discount": FLOAT, "terminated": FLAG, "truncated": FLAG}
        return {"obs": obs, "next_obs": obs, **own, **carried}

    def items(self, steps: Steps, starts: Ints, carried: Sequence[str]) -> Items:
        count = len(starts)
        ends = np.empty(count, np.int64)
        sums = np.empty((2, count), np.float32)
        flags = np.empty((2, count), np.bool_)
        priorities = np.empty(count)
        kernels.active.sum_windows(
            steps.rows,
            steps.remaining,
            starts,
            self.window.length,
            self._gamma,
            ends,
            sums,
            flags,
            priorities,
        )
        fields: dict[str, Sequence[Column]] = {
            "obs": steps.observations(steps.obs_at.take(starts)),
            "next_obs": steps.observations(steps.obs_at.take(ends) + 1),
            "reward": [self._array_rewards(steps, starts, ends) if self.reward_shape else sums[0]],
            "discount": [sums[1]],
            "terminated": [flags[0]],
            "truncated": [flags[1]],
        }
        for name in carried:
            is_next = name == "next_q_values"
            fields[name] = [_next_q_values(steps, ends)] if is_next else steps.carried(name, starts)
        return Items(fields, priorities)

    def _array_rewards(self, steps: Steps, starts: Ints, ends: Ints) -> Array:
        """The kernel sums only rewards that are single numbers."""
        (rewards,) = steps.carried("reward", np.arange(len(steps.rows)))
        gammas = self._gamma * steps["discount"]
        lengths = ends - starts + 1
        total, _ = n_step_returns(rewards, gammas, starts, lengths, steps["terminated"][ends])
        return total.astype(np.float32).reshape(-1, *self.reward_shape)


def _next_q_values(steps: Steps, ends: Ints) -> Array:
    """Q[t+k]: as given with the last step, or else those of the step after it, or else NaN."""
    has_next = steps.remaining[ends] > 1
    (values,) = steps.carried("q_values", ends + has_next)
    values[~has_next] = np.nan
    # A terminal state is worth 0, and a NaN would survive its discount of 0.
    values[steps["terminated"][ends]] = 0
    is_given = ~np.isnan(steps["next_q_best"][ends])
    values[is_given] = steps.carried("next_q_values", ends[is_given])[0]
    return values
