"""Refuses a shared table whose steps or draws are not what SB3's algorithms assume."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_adapters.sb3._steps import ACTION_LIMIT

# The table's options can change, so they are read again after this many batches.
_BATCHES_BETWEEN_LOOKS = 256
# Masses that are this close count as equal.
_MASS_TOLERANCE = 1e-3
# So many actions that fill this much of the environment's bounds, and never leave them, were
# not scaled: SB3's own first actions are uniform in [-1, 1].
_TELLING_ACTIONS, _TELLING_SPAN = 50, 0.9
_HOW_TO_SCALE = (
    "SB3 trains on actions that are scaled from the environment's bounds to [-1, 1]. Store "
    "model.policy.scale_action(action), or give minari.import_dataset the model's replay_buffer "
    "as its address"
)


class SharedTable:
    """Owns what one buffer last read of the table's options. One thread uses it."""

    def __init__(
        self, client: ar.Client, observation_space: Any, action_space: Any, is_scaled: bool
    ) -> None:
        """`is_scaled`: continuous actions must be in [-1, 1], as an algorithm of SB3 has them."""
        self._client = client
        self._shapes = _shapes_of("obs", observation_space) | {"action": action_space.shape}
        self._is_scaled = is_scaled and isinstance(action_space, spaces.Box)
        self._batches = 0
        self._draws_by_priority = False
        self._priority = 0.0  # of the last batch's steps
        self._check_fields(client.info())
        if self._is_scaled:
            self._check_not_within(action_space)

    def check(self, batch: ar.Batch, must_be_uniform: bool) -> None:
        by_priority = must_be_uniform and self._draws_by_priority
        # One step may have so much of the mass that it fills a batch.
        has_changed = by_priority and batch.priority[0] != self._priority
        if has_changed or self._batches % _BATCHES_BETWEEN_LOOKS == 0:
            info = self._client.info()
            self._check_fields(info)
            self._draws_by_priority = _table.alpha_of(info) > 0
            if must_be_uniform:
                self._check_equal_masses(info)
        if must_be_uniform and self._draws_by_priority and _differ(batch.priority):
            raise _skewed("its steps differ in priority")
        if self._is_scaled and (largest := np.abs(batch.data["action"]).max()) > ACTION_LIMIT:
            raise ar.InvalidInput(
                f"the table has an action of size {largest:g}, but {_HOW_TO_SCALE}"
            )
        self._batches += 1
        self._priority = batch.priority[0]

    def _check_fields(self, info: ar.TableInfo) -> None:
        if not info.fields:
            return
        if "discount" in info.fields:
            raise ar.InvalidInput(
                "the table holds an Actor's n-step transitions, but this buffer needs single "
                "steps; fill it with a StepActor"
            )
        for name, shape in self._shapes.items():
            if name not in info.fields:
                raise ar.InvalidInput(f"the table's steps have no field {name}, as the model's do")
            stored = info.fields[name][1]
            if [n for n in stored if n != 1] != [n for n in shape if n != 1]:
                raise ar.InvalidInput(
                    f"{name} has the shape {stored} in the table, but {shape} in the model; store "
                    "steps as the model sees them, with an image's channels first"
                )

    def _check_equal_masses(self, info: ar.TableInfo) -> None:
        options = info.options
        if options["terminal_bias"]:
            raise _skewed(f"it has terminal_bias={options['terminal_bias']:g}")
        if self._draws_by_priority:
            if options["sampler"] != "proportional":
                raise _skewed(f"it has the sampler {options['sampler']!r}")
            if_equal = info.size * info.max_priority ** options["alpha"]
            if not math.isclose(info.mass, if_equal, rel_tol=_MASS_TOLERANCE):
                raise _skewed("its steps differ in priority")

    def _check_not_within(self, space: Any) -> None:
        """Finds unscaled actions where the bounds are so narrow that none leaves [-1, 1]."""
        low, high = space.low.reshape(-1), space.high.reshape(-1)
        is_narrow = (low > -1) | (high < 1)
        if not is_narrow.any():
            return
        least, most, count = high, low, 0
        for page in self._client.scan(fields="action"):
            actions = page.data["action"].reshape(-1, len(low))
            least = np.minimum(least, actions.min(axis=0))
            most = np.maximum(most, actions.max(axis=0))
            count += len(actions)
            if (least < low).any() or (most > high).any():
                return
        fills_bounds = most - least >= _TELLING_SPAN * (high - low)
        if count >= _TELLING_ACTIONS and (is_narrow & fills_bounds).any():
            raise ar.InvalidInput(
                f"the table's {count:,} actions fill {space} and stay in it, but {_HOW_TO_SCALE}"
            )


def _shapes_of(name: str, space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {f"{name}.{key}": part.shape for key, part in space.items()}
    return {name: space.shape}


def _differ(priorities: Any) -> bool:
    return bool(priorities.max() > priorities.min() * (1 + _MASS_TOLERANCE))


def _skewed(reason: str) -> ar.InvalidInput:
    return ar.InvalidInput(
        f"the shared table draws some steps more often than others, since {reason}, and this "
        "trainer applies no importance weights; use a table with the sampler 'uniform' and no "
        "terminal_bias, or PrioritizedDQN"
    )
