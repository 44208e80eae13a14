"""Overlapping sequences out of steps, for recurrent agents. No I/O.

A sequence covers the steps [s - burn_in, s + length) of one episode, for s = 0, period,
2 * period, ... below the episode's length. Steps outside the episode are zero, with mask false.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apex_replay._recording.nstep import Items
from apex_replay._recording.steps import Steps, Window
from apex_replay._values.convert import real_array, real_option
from apex_replay_core import priorities
from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec.encoder import Column
from apex_replay_core.codec.nest import Nest
from apex_replay_core.errors import InvalidInput
from apex_replay_core.windows import FLAG, FLOAT


def sequence_priority(td_errors: Any, mask: Any, eta: float = 0.9) -> NDArray[np.float64]:
    """eta * max + (1 - eta) * mean of abs(td_errors), over the real steps of each sequence.

    Args:
        td_errors: (B, T), or (T,) for one sequence. Values where `mask` is false do not count.
        mask: of the same shape; true for the real steps. A sequence with none gets 0.
        eta: from 0 to 1.

    Returns:
        (B,) float64, or one number for one sequence.
    """
    eta = real_option("eta", eta, 0, 1)
    errors = real_array("td_errors", td_errors)
    is_real = real_array("mask", mask) != 0
    if errors.shape == (*is_real.shape, 1):
        errors = errors[..., 0]
    if errors.shape != is_real.shape or not errors.ndim:
        raise InvalidInput(
            f"td_errors has shape {errors.shape} and mask {is_real.shape}, but both must be "
            "(B, T); if the errors leave out the burn-in, pass mask[:, burn_in:]"
        )
    sizes = np.abs(np.where(is_real, errors, 0).astype(np.float64))
    priorities.check("td_errors", sizes)
    mean = sizes.sum(axis=-1) / np.maximum(is_real.sum(axis=-1), 1)
    mixed: NDArray[np.float64] = eta * sizes.max(axis=-1, initial=0) + (1 - eta) * mean
    return mixed


class Sequences:
    """The ItemMaker of a SequenceActor. It never changes."""

    has_episodes = False

    def __init__(
        self, length: int, period: int, burn_in: int, reward_shape: tuple[int, ...]
    ) -> None:
        self.window = Window(length, period, burn_in)
        self.reward_shape = reward_shape
        # Neighbouring blocks each store the steps that their sequences share.
        self.steps_between_seals = max(4 * (length + burn_in), 128)

    def nests(self, obs: Nest, carried: Mapping[str, Nest]) -> dict[str, Nest]:
        span = self.window.before + self.window.length
        each_step = {
            "reward": FLOAT._replace(shape=self.reward_shape),
            "terminated": FLAG,
            "truncated": FLAG,
            "mask": FLAG,
            **carried,
        }
        return {"obs": obs.with_rows(span + 1)} | {
            name: nest if name == "state" else nest.with_rows(span)
            for name, nest in each_step.items()
        }

    def items(self, steps: Steps, starts: Ints, carried: Sequence[str]) -> Items:
        length, _, burn_in = self.window
        offsets = np.arange(-burn_in, length + 1)
        before = np.minimum(steps["time"][starts], burn_in)
        remaining = steps.remaining[starts, None]
        has_obs = (offsets >= -before[:, None]) & (offsets <= remaining)
        mask = (has_obs & (offsets < remaining))[:, :-1]
        at = starts[:, None] + offsets[:-1] * mask

        def masked(array: Array) -> Array:
            array[~mask] = 0
            return array

        rewards = steps.carried("reward", at)[0] if self.reward_shape else steps["reward"][at]
        obs_at = np.where(has_obs, steps.obs_at[starts, None] + offsets, steps.zero_obs_at)
        fields: dict[str, Sequence[Column]] = {
            "obs": steps.observations(obs_at),
            "reward": [masked(rewards.astype(np.float32))],
            "terminated": [masked(steps["terminated"][at])],
            "truncated": [masked(steps["truncated"][at])],
            "mask": [mask],
        }
        for name in carried:
            if name == "state":
                fields[name] = steps.carried(name, starts - before)
            else:
                fields[name] = [masked(array) for array in steps.carried(name, at)]
        given = steps["priority"][at[:, burn_in:]]
        counts = mask[:, burn_in:] & ~np.isnan(given)
        return Items(fields, np.where(counts.any(axis=1), sequence_priority(given, counts), np.nan))
