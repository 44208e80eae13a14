"""How the rows of a vector environment's step are to be read, by its autoreset mode. No I/O.

next_step   An ending row has the true last observation. The environment's next row only resets
            it, ignoring the action, and must give no item.
same_step   An ending row has the next episode's first observation. The true last one is in
            info["final_obs"].
disabled    An ending row has the true last observation, and the caller resets.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from apex_replay._convert import choice_option, to_array
from apex_replay._nests import Packer
from apex_replay_proto.arrays import Bools, Bytes, Floats, Ints
from apex_replay_proto.errors import InvalidInput

MODES = ("next_step", "same_step", "disabled")
_ADVICE = "Pass the mode that the environment really has, or let for_env() read it."


def options_of(env: Any) -> dict[str, Any]:
    """The num_envs and autoreset of a Gymnasium environment; neither, if it is a single one."""
    inner = getattr(env, "unwrapped", env)
    if (envs := getattr(env, "num_envs", None) or getattr(inner, "num_envs", None)) is None:
        if hasattr(env, "single_observation_space"):  # envpool
            envs = len(env)
        else:
            return {}
    # Some classes share one metadata dict between their instances, so it is the second choice.
    mode = getattr(inner, "autoreset_mode", None)
    if mode is None:
        mode = getattr(env, "metadata", {}).get("autoreset_mode")
    return {"num_envs": envs, "autoreset": mode}


def is_silent(info: Any) -> bool:
    """Whether a step's info has nothing to say about how its rows are to be read."""
    return type(info) is dict and "env_id" not in info and "final_obs" not in info


class Autoreset:
    def __init__(self, envs: int, mode: Any) -> None:
        if mode is None:
            raise InvalidInput(
                f"with num_envs, autoreset is required: one of {', '.join(map(repr, MODES))}, "
                "as the vector environment has it"
            )
        self.mode = choice_option("autoreset", mode, MODES)
        self._all = np.arange(envs)
        self._has_ended = np.zeros(envs, np.bool_)  # on its last row
        self._has_row = np.zeros(envs, np.bool_)

    @property
    def flags(self) -> tuple[Bools, Bools]:
        """For the shortcut, which sets them as `took` does."""
        return self._has_ended, self._has_row

    def envs(self, info: Any) -> Ints:
        """The environment of each row."""
        if info is not None and not isinstance(info, Mapping):
            raise InvalidInput(f"info is a {type(info).__name__}, but must be the step's dict")
        # With its mask beside it, "env_id" is some environment's own entry, not the batch's.
        if info is None or "env_id" not in info or "_env_id" in info:
            return self._all
        envs = to_array('info["env_id"]', info["env_id"])
        if envs.ndim == 1 and len(envs) and envs.dtype.kind in "iu":
            ordered = np.sort(envs)
            if ordered[0] >= 0 and ordered[-1] < len(self._all) and np.diff(ordered).all():
                return envs.astype(np.int64)
        raise InvalidInput(
            f'info["env_id"] is {envs}, but must list environments from 0 to '
            f"{len(self._all) - 1}, each at most once"
        )

    def resets(
        self,
        envs: Ints,
        follows: tuple[Bools, Bools],
        reward: Floats,
        ended: Bools,
        info: Any,
    ) -> Bools:
        """Which rows only reset their environment. Raises if the rows contradict the mode."""
        same, is_open = follows
        if self.mode != "same_step" and info and "final_obs" in info and ended.any():
            raise InvalidInput(
                f'autoreset is {self.mode!r}, but info has "final_obs", which only a same-step '
                f"environment gives. {_ADVICE}"
            )
        after_end = self._has_ended[envs]
        if self.mode == "same_step" or not after_end.any():
            return np.zeros(len(envs), np.bool_)
        if self.mode == "disabled":
            _refuse(
                envs,
                after_end & same,
                "autoreset is 'disabled', but it goes on from its last observation. Reset it; if "
                f"a reset gives that same observation, say so with end_episode(mask). {_ADVICE}",
            )
            return np.zeros(len(envs), np.bool_)
        # If every episode broke off at once, the caller has reset all environments.
        if not same.all() and is_open.any() and not same[is_open].any():
            after_end &= same
        _refuse(
            envs,
            after_end & (~same | ended | (reward != 0)),
            "autoreset is 'next_step', so this row can only reset it: from its last observation, "
            f"with reward 0 and no end. Call end_episode() before a reset of your own. {_ADVICE}",
        )
        return after_end

    def first_resets(self, envs: Ints, obs: Bytes, next_obs: Any, info: Any) -> Bools:
        """With partial batches, reset() returns only some environments' first observations.

        The others arrive as rows of the first steps, though no action has led to them.
        """
        is_first = ~self._has_row[envs]
        if len(envs) == len(self._all) or not is_first.any():
            return np.zeros(len(envs), np.bool_)
        if "elapsed_step" in info:  # envpool
            is_first &= np.logical_not(info["elapsed_step"])
            return is_first
        if "episode_frame_number" in info:  # ale-py, which pads a new stack with zeros
            stacks = to_array("next_obs", next_obs)
            is_new = ~obs.any(axis=1)
            if stacks.ndim > 2 and stacks.shape[1] > 1:
                is_new |= ~stacks[:, :-1].reshape(len(envs), -1).any(axis=1)
            return is_first & is_new
        return np.zeros(len(envs), np.bool_)

    def last_observations(self, next_obs: Bytes, ended: Bools, info: Any, packer: Packer) -> Bytes:
        """`next_obs`, with the true last observation in each row that ends an episode."""
        if self.mode != "same_step" or not ended.any():
            return next_obs
        name, final = 'info["final_obs"]', info.get("final_obs") if info else None
        if final is None:
            raise InvalidInput(
                f"autoreset is 'same_step' and an episode ended, but there is no {name} with its "
                f"last observation. Pass the step's info. {_ADVICE}"
            )
        next_obs = next_obs.copy()
        if isinstance(final, list) or getattr(final, "dtype", None) == np.object_:
            if len(final) != len(ended):
                raise InvalidInput(f"{name} has {len(final)} rows, but must have {len(ended)}")
            for row in np.flatnonzero(ended).tolist():
                next_obs[row] = memoryview(packer.one(name, final[row]))
        else:
            next_obs[ended] = packer.many(name, final, len(ended))[ended]
        return next_obs

    def took(self, envs: Ints, ended: Bools) -> None:
        self._has_ended[envs] = ended
        self._has_row[envs] = True

    def were_reset(self, envs: Ints) -> None:
        self._has_ended[envs] = self._has_row[envs] = False


def _refuse(envs: Ints, is_wrong: Bools, why: str) -> None:
    if is_wrong.any():
        raise InvalidInput(
            f"environment {envs[is_wrong.argmax()]} ended on its last step and {why}"
        )
