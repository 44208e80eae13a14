"""Reads an actor's num_envs, autoreset and dtypes from an environment, whatever its library."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from apex_replay._recording.autoreset import MODES, DeclaredMode
from apex_replay._recording.spaces import Spaces, spaces_of
from apex_replay._values.convert import choice_option
from apex_replay_core.errors import InvalidInput

# The wrappers that make a single environment reset itself: Gymnasium's, and its forerunner.
_WRAPPER_MODES = {"Autoreset": "next_step", "AutoResetWrapper": "same_step"}
_MAX_WRAPPERS = 1000


class WithSpaces(NamedTuple):
    """What `for_env` gives as `autoreset`, so that the spaces need no keyword of their own."""

    autoreset: Any
    spaces: Spaces


def options_for(env: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The keywords of an actor for `env`. Those that are `given` win.

    Only a same-step environment cannot be given another mode. Its steps might not show the mistake,
    while those of any other do, and some environments declare "next_step" wrongly.
    """
    envs = _num_envs(env)
    declared = _wrapper_mode(env) if envs is None else _vector_mode(env)
    options = {"num_envs": envs, "autoreset": declared} | given
    if options["autoreset"] is None:
        options["autoreset"] = declared
    if declared is not None:
        mode = choice_option("autoreset", options["autoreset"], MODES)
        if mode == (declared := _name_of(declared)):
            options["autoreset"] = DeclaredMode(mode)
        elif declared == "same_step":
            raise InvalidInput(
                f"autoreset is {mode!r}, but the environment declares 'same_step', so the last "
                "item of each episode would lead into the next. Leave out autoreset. Only if the "
                "environment is wrong, make the actor without for_env()."
            )
    if spaces := spaces_of(env, is_vector=options["num_envs"] is not None):
        options["autoreset"] = WithSpaces(options["autoreset"], spaces)
    return options


def _name_of(mode: Any) -> str | None:
    """None for a mode that we do not know, which a given one may well replace."""
    try:
        return choice_option("autoreset", mode, MODES)
    except ValueError:
        return None


def _num_envs(env: Any) -> Any:
    inner = getattr(env, "unwrapped", env)
    envs = getattr(env, "num_envs", None) or getattr(inner, "num_envs", None)
    if envs is None and hasattr(env, "single_observation_space"):  # envpool
        return len(env)
    return envs


def _vector_mode(env: Any) -> Any:
    if hasattr(env, "env_method"):  # Stable-Baselines3's VecEnv, which has only this mode
        return "same_step"
    # Some classes share one metadata dict between their instances, so it is the second choice.
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    if mode is None and isinstance(metadata := getattr(env, "metadata", None), Mapping):
        return metadata.get("autoreset_mode")
    return mode


def _wrapper_mode(env: Any) -> str | None:
    """A single environment's metadata is no guide: a vector environment may have written to it."""
    for _ in range(_MAX_WRAPPERS):
        for kind in type(env).__mro__:
            if kind.__name__ in _WRAPPER_MODES:
                return _WRAPPER_MODES[kind.__name__]
        if (env := getattr(env, "env", None)) is None:
            break
    return None
