"""Works on the arguments of `add` and `extend` as they were given, with any leading axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from apex_replay._recording.arguments import Arguments
from apex_replay._recording.fast_path import ARGUMENTS
from apex_replay._values.convert import is_dict, to_dict
from apex_replay._values.variable import is_text_rows
from apex_replay_core import limits
from apex_replay_core.arrays import Array, Bools
from apex_replay_core.codec.nest import ITEM_NODES
from apex_replay_core.dtypes import widened
from apex_replay_core.errors import InvalidInput

# The arguments that are arrays of numbers rather than nests, and the range of each.
_LARGEST = float(np.finfo(np.float32).max)
_RANGES = {
    "reward": (-_LARGEST, _LARGEST, "finite"),
    "terminated": (0, 1, "true or false"),
    "truncated": (0, 1, "true or false"),
    "q_values": (-np.inf, _LARGEST, "finite, or -inf"),
    "next_q_values": (-np.inf, _LARGEST, "finite, or -inf"),
    "priority": (-limits.PRIORITY, limits.PRIORITY, "finite"),
    "discount": (0, 1, "from 0 to 1"),
}


def map_parts(function: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    """An argument with `function(name, part)` for each part that is no dict, tuple or None."""
    if value is None:
        return None
    if type(value) is np.ndarray or name in _RANGES or name == "valid":
        return function(name, value)
    parts = 0

    def visit(path: str, part: Any, depth: int) -> Any:
        nonlocal parts
        parts += 1
        if depth > limits.NEST_DEPTH or parts > ITEM_NODES:
            raise InvalidInput(
                f"{name} has more than {ITEM_NODES:,} parts or {limits.NEST_DEPTH} levels, which "
                "are the limits. Stack values of one kind into an array."
            )
        if is_dict(part):
            pairs = to_dict(path, part).items()
            return {key: visit(f"{path}.{key}", child, depth + 1) for key, child in pairs}
        if isinstance(part, tuple) and not is_text_rows(part):
            children = (visit(f"{path}[{i}]", child, depth + 1) for i, child in enumerate(part))
            return getattr(type(part), "_make", tuple)(children)
        return None if part is None else function(path, part)

    return visit(name, value, 0)


def check_numbers(arguments: Arguments, is_kept: Bools) -> None:
    """Refuses a number that is out of range in an array, unless its row is not kept.

    `is_kept` has the arrays' leading axes. Any other mistake is left for `add` to find.
    """
    for name, value in zip(ARGUMENTS, arguments, strict=True):
        if not (name in _RANGES and isinstance(value, np.ndarray) and value.size):
            continue
        if value.dtype.kind not in "bcOSUT" and value.shape[: is_kept.ndim] == is_kept.shape:
            _check_range(name, widened(value), is_kept)


def _check_range(name: str, array: Array, is_kept: Bools) -> None:
    low, high, rule = _RANGES[name]
    if low <= float(array.min()) and float(array.max()) <= high:
        return
    numbers = array.astype(np.float64)
    is_wrong = ~((numbers >= low) & (numbers <= high))
    is_wrong[~is_kept] = False
    if is_wrong.any():
        index = np.unravel_index(is_wrong.argmax(), array.shape)
        raise InvalidInput(
            f"{name}[{', '.join(map(str, index))}] is {array[index]}, but must be {rule}. To leave "
            "out such rows, make them false in valid=."
        ) from None
