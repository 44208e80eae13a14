"""How the rows of an environment's step are to be read, by its autoreset mode. No I/O.

next_step   An ending row has the true last observation. The environment's next row only resets
            it, ignoring the action, and must give no item.
same_step   An ending row has the next episode's first observation. The true last one is in `info`.
            With final_obs=False it is nowhere, and selection.py deals with such rows.
disabled    An ending row has the true last observation, and the caller resets.

An error here never suggests another mode without saying how to tell that it is the right one: a
same-step environment that is declared as another can link episodes with no sign in its data.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from apex_replay._recording import step_info
from apex_replay._recording.packer import Packer
from apex_replay._recording.step_info import FINAL_OBS_NAMES, TIMED_OUT, StepInfo
from apex_replay._values.convert import choice_option, flag_column, to_array
from apex_replay_core.arrays import Bools, Bytes, Floats, Ints
from apex_replay_core.errors import InvalidInput

MODES = ("next_step", "same_step", "disabled")
WHICH_MODE = (
    "The mode is 'same_step' if the step that ends an episode returns the next one's first "
    "observation, 'next_step' if the step after it does, and 'disabled' if only reset() does; "
    "for_env() reads it from an environment that declares it."
)


class DeclaredMode(NamedTuple):
    """A mode that the environment itself declares, rather than one that the user has named."""

    name: str


class Autoreset:
    """Owns, for each environment, whether its last row ended an episode.

    It is used under the actor's lock, except for `read`, which looks at no state.
    """

    def __init__(self, envs: int | None, mode: Any, has_final_obs: bool = True) -> None:
        """`envs` is None for a single environment, whose steps have no axis of rows."""
        if mode is None and envs is not None:
            raise InvalidInput(f"with num_envs, autoreset is required. {WHICH_MODE}")
        self.mode = "disabled" if mode is None else choice_option("autoreset", mode, MODES)
        if not has_final_obs and self.mode != "same_step":
            raise InvalidInput(
                f"final_obs is False, but autoreset is {self.mode!r}, in which a step that ends an "
                "episode returns its last observation. Only with 'same_step' can that be missing. "
                f"{WHICH_MODE}"
            )
        self.has_final_obs = has_final_obs
        self.envs = envs or 1
        self.is_vector = envs is not None
        self.is_plain = envs is None and self.mode == "disabled"  # one that its caller resets
        # A wrapper may change the reward of a row that only resets. Unless the environment itself
        # declares its mode, such a reward is more likely the sign of a wrong mode.
        self.is_declared = isinstance(mode, DeclaredMode) and not self.is_plain
        self._all = np.arange(self.envs)
        # For each environment. Both paths set these as they take a step.
        self.has_ended = np.zeros(self.envs, np.bool_)  # its last row ended an episode
        self.has_row = np.zeros(self.envs, np.bool_)  # it has had a row since its caller's reset

    def read(self, info: Any) -> StepInfo:
        return step_info.read(info, self._all, self.is_vector)

    def resets(
        self, envs: Ints, follows: tuple[Bools, Bools], reward: Floats, ended: Bools
    ) -> Bools:
        """Which rows only reset their environment. Raises if the rows contradict the mode."""
        same, is_open = follows
        after_end = self.has_ended[envs]
        if self.mode == "same_step" or not after_end.any():
            return np.zeros(len(envs), np.bool_)
        if self.mode == "disabled":
            _refuse(
                envs,
                after_end & same,
                f"autoreset is 'disabled', but it goes on from its last observation. {WHICH_MODE} "
                "Only if you did reset it, and got that same observation, call end_episode(mask).",
            )
            return np.zeros(len(envs), np.bool_)
        # If every episode broke off at once, the caller has reset all environments.
        if not self.is_vector or (is_open.any() and not same[is_open].any()):
            after_end &= same
        _refuse(
            envs,
            after_end & self._cannot_reset(same, reward, ended),
            "autoreset is 'next_step', so this row can only reset it: from its last observation, "
            f"with no end, and with reward 0 unless for_env() has read the mode. {WHICH_MODE} "
            "Only if you did reset it yourself, call end_episode() first.",
        )
        return after_end

    def first_resets(self, info: StepInfo, obs: Bytes, next_obs: Any) -> Bools:
        """With partial batches, reset() returns only some environments' first observations.

        The others arrive as rows of the first steps, though no action has led to them.
        """
        is_first = ~self.has_row[info.envs]
        rows = len(info.envs)
        if rows == len(self._all) or not is_first.any():
            return np.zeros(rows, np.bool_)
        if "elapsed_step" in info.entries:  # envpool
            name = 'info["elapsed_step"]'
            elapsed = to_array(name, info.entries["elapsed_step"])
            return is_first & flag_column(name, elapsed == 0, rows)
        if "episode_frame_number" in info.entries:  # ale-py, which pads a new stack with zeros
            stacks = to_array("next_obs", next_obs)
            is_new = ~obs.any(axis=1)
            if stacks.ndim > 2 and stacks.shape[1] > 1:
                is_new |= ~stacks[:, :-1].reshape(rows, -1).any(axis=1)
            return is_first & is_new
        return np.zeros(rows, np.bool_)

    def last_observations(
        self, next_obs: Bytes, ended: Bools, info: StepInfo, packer: Packer
    ) -> Bytes:
        """`next_obs`, with the true last observation in each row that ends an episode."""
        if not ended.any():
            return next_obs
        name = info.final_obs_name()
        if self.mode == "same_step":
            if name is None:
                raise InvalidInput(self._no_last_observation())
            return _with_final_rows(next_obs, ended, name, info.entries[name], packer)
        if name and self._shows_same_step(next_obs, ended, name, info.entries[name], packer):
            raise InvalidInput(
                f'autoreset is {self.mode!r}, but info has "{name}", which only a same-step '
                "environment gives. Pass autoreset='same_step', and keep passing info."
            )
        return next_obs

    def check_single_info(self, next_obs: Bytes, info: Any, packer: Packer) -> None:
        """For a step that ends the episode of a single environment that its caller resets."""
        read = self.read(info if type(info) is dict else None)
        if not (name := read.final_obs_name()):
            return
        try:
            final = _with_final_rows(next_obs, np.ones(1, bool), name, read.entries[name], packer)
        except InvalidInput:  # the caller gives observations in another form than the environment
            return
        if (final != next_obs).any():
            raise InvalidInput(
                f'the episode has ended, but next_obs is not its last observation, info["{name}"], '
                "so the environment resets itself in the same step. Pass autoreset='same_step', "
                "and keep passing info."
            )

    def will_reset(self, envs: Ints, ended: Bools) -> Bools:
        """For rows that are left out: whether each environment's next row only resets it."""
        return ended & ~self.has_ended[envs] & (self.mode == "next_step")

    def note_reset_by_caller(self, envs: Ints) -> None:
        self.has_ended[envs] = self.has_row[envs] = False

    def has_restarted(
        self, envs: Ints, follows: tuple[Bools, Bools], reward: Floats, ended: Bools
    ) -> bool:
        """For the first rows after `load`: whether they come from new environments.

        A new environment may by chance start where the old one stopped, so most rows decide.
        """
        same, is_open = follows
        after_end = self.has_ended[envs]
        if self.mode != "next_step":
            return self.mode == "disabled" and bool((after_end & same).any())
        cannot_reset = after_end & self._cannot_reset(same, reward, ended)
        return bool(cannot_reset.any() or 2 * (is_open & ~same).sum() > is_open.sum())

    def state(self) -> dict[str, bytes]:
        return {"has_ended": self.has_ended.tobytes(), "has_row": self.has_row.tobytes()}

    def load(self, state: Mapping[str, bytes]) -> None:
        self.has_ended[:] = np.frombuffer(state["has_ended"], np.bool_)
        self.has_row[:] = np.frombuffer(state["has_row"], np.bool_)

    def _cannot_reset(self, same: Bools, reward: Floats, ended: Bools) -> Bools:
        """The rows that are unlike one that only resets its environment."""
        has_reward: Bools = (reward != 0) & (not self.is_declared)
        return ~same | ended | has_reward

    def _shows_same_step(
        self, next_obs: Bytes, ended: Bools, name: str, final: Any, packer: Packer
    ) -> bool:
        if name == "final_obs":
            return True
        # Environments of any mode use the older names for a copy of their last observation.
        try:
            return bool((_with_final_rows(next_obs, ended, name, final, packer) != next_obs).any())
        except InvalidInput:
            return not self.is_declared

    def _no_last_observation(self) -> str:
        names = ", ".join(f'info["{name}"]' for name in FINAL_OBS_NAMES)
        doubt = "" if self.is_declared else f" {WHICH_MODE}"
        return (
            "autoreset is 'same_step' and an episode ended, so next_obs is the next episode's, but "
            f"there is no info entry with the last observation ({names}). Pass the step's info, "
            "and have the environment fill that in: in Isaac Lab, set compute_final_obs=True. "
            "If it cannot, as in Brax, make the actor with final_obs=False. "
            f"Reading a same-step environment in another mode would link its episodes.{doubt}"
        )


def check_not_timed_out(terminated: Bools, info: StepInfo) -> None:
    """Stable-Baselines3's `dones` also count time limits, after which the value is not 0."""
    if info.timed_out is not None and (is_wrong := terminated & info.timed_out).any():
        raise InvalidInput(
            f'terminated[{is_wrong.argmax()}] is true, but its info has "{TIMED_OUT}". Pass '
            f'truncated=[i.get("{TIMED_OUT}", False) for i in infos], and as terminated, the '
            "dones that are not truncated."
        )


def _with_final_rows(next_obs: Bytes, ended: Bools, key: str, final: Any, packer: Packer) -> Bytes:
    name = f'info["{key}"]'
    next_obs = next_obs.copy()
    is_objects = isinstance(final, np.ndarray) and final.dtype == np.object_ and final.ndim
    if isinstance(final, list) or is_objects:
        if len(final) != len(ended):
            raise InvalidInput(f"{name} has {len(final)} rows, but must have {len(ended)}")
        for row in np.flatnonzero(ended).tolist():
            next_obs[row] = memoryview(packer.one(name, packer.wrapped(final[row])))
    else:
        next_obs[ended] = packer.many(name, final, len(ended))[ended]
    return next_obs


def _refuse(envs: Ints, is_wrong: Bools, why: str) -> None:
    if is_wrong.any():
        env = envs[is_wrong.argmax()]
        raise InvalidInput(f"environment {env} ended on its last step and {why}")
