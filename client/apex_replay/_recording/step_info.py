"""What an actor needs from the `info` of an environment that resets itself. No I/O."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay._values.convert import flag_column, shown, to_array, to_dict
from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.errors import InvalidInput

# Where an episode's last observation is: in Gymnasium and Isaac Lab; in ManiSkill and older
# Gymnasium; and in Stable-Baselines3.
FINAL_OBS_NAMES = ("final_obs", "final_observation", "terminal_observation")
TIMED_OUT = "TimeLimit.truncated"
# What shows an environment's first row in a partial batch: in envpool, and in ale-py.
FIRST_ROW_NAMES = ("elapsed_step", "episode_frame_number")


class StepInfo(NamedTuple):
    envs: Ints  # the environment of each row
    entries: dict[Any, Any]  # each has a row for each of `envs`
    timed_out: Bools | None = None  # Stable-Baselines3's word for truncated and not terminated

    def final_obs_name(self) -> str | None:
        return next((n for n in FINAL_OBS_NAMES if self.entries.get(n) is not None), None)


def read(info: Any, all_envs: Ints, is_vector: bool) -> StepInfo:
    """A vector environment's info is one dict of columns, or a list with a dict for each row."""
    if info is None:
        return StepInfo(all_envs, {})
    if isinstance(info, Mapping):
        entries = to_dict("info", info)
        if not is_vector:
            return StepInfo(all_envs, _final_obs_columns([entries]))
        return StepInfo(_envs_of(entries, all_envs), entries)
    is_list = is_vector and isinstance(info, list | tuple) and len(info) == len(all_envs)
    if not is_list or not all(isinstance(row, Mapping) for row in info):
        also = f", or a list of {len(all_envs)} dicts" if is_vector else ""
        raise InvalidInput(f"info is {shown(info)}, but must be the step's dict{also}")
    rows = [to_dict("info", row) for row in info]
    timed_out = [row.get(TIMED_OUT, False) for row in rows]
    return StepInfo(
        all_envs,
        _final_obs_columns(rows),
        flag_column(f'info["{TIMED_OUT}"]', timed_out, len(rows)),
    )


def _final_obs_columns(rows: Sequence[dict[Any, Any]]) -> dict[str, list[Any]]:
    names = (name for name in FINAL_OBS_NAMES if any(name in row for row in rows))
    return {name: [row.get(name) for row in rows] for name in names}


def _envs_of(entries: dict[Any, Any], all_envs: Ints) -> Ints:
    # With its mask beside it, "env_id" is some environment's own entry, not the batch's.
    if "env_id" not in entries or "_env_id" in entries:
        return all_envs
    envs = to_array('info["env_id"]', entries["env_id"])
    if envs.ndim == 1 and len(envs) and envs.dtype.kind in "iu":
        ordered = np.sort(envs)
        if ordered[0] >= 0 and ordered[-1] < len(all_envs) and np.diff(ordered).all():
            return envs.astype(np.int64)
    raise InvalidInput(
        f'info["env_id"] is {envs}, but must list environments from 0 to '
        f"{len(all_envs) - 1}, each at most once"
    )
