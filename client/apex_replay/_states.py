"""What the results of every `state_dict` share: a header, and checks for loading them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from apex_replay._values.convert import shown, whole_option
from apex_replay_core.errors import InvalidInput

_GENERATOR_KEYS = ("state", "inc", "has_uint32", "uinteger")


def check_header(state: Any, kind: str, version: int) -> None:
    """Refuses what is not a state of this `kind` of client, of this `version` or an earlier one."""
    if not isinstance(state, Mapping) or "kind" not in state:
        raise InvalidInput(f"state is {shown(state)}, but must be a result of {kind}.state_dict()")
    if not isinstance(state["kind"], str) or state["kind"] != kind:
        raise InvalidInput(
            f"state['kind'] is {shown(state['kind'])}, but must be {kind!r}; load a state into "
            "the same class of client that made it"
        )
    stored = whole_option("state['version']", entry(state, "version"), 1, 2**31)
    if stored > version:
        raise InvalidInput(
            f"state['version'] is {stored}, but this release reads up to {version}; upgrade "
            "apex-replay to load it"
        )


def entry(state: Mapping[str, Any], key: str) -> Any:
    if key not in state:
        raise InvalidInput(f"state has no {key!r}; load the whole result of state_dict()")
    return state[key]


def generator_state(generator: np.random.Generator) -> dict[str, str]:
    """Its numbers are in hexadecimal, since many formats hold no integers of 128 bits."""
    state = generator.bit_generator.state
    numbers = {**state, **state["state"]}
    return {key: f"{numbers[key]:x}" for key in _GENERATOR_KEYS}


def generator_from(state: Any) -> np.random.Generator:
    bits = np.random.PCG64(0)
    try:
        numbers = {key: int(state[key], 16) for key in _GENERATOR_KEYS}
        whole: Any = {**numbers, "bit_generator": "PCG64", "state": numbers}
        bits.state = whole
    except (LookupError, TypeError, ValueError, OverflowError):
        raise InvalidInput(
            f"state['generator'] is {shown(state)}, which is not as state_dict() made it"
        ) from None
    return np.random.Generator(bits)
