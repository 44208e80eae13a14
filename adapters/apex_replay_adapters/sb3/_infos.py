"""An environment's info as values that apex_replay.Objects takes, and back again."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

import apex_replay as ar

# Each container becomes a list that starts with its kind.
_ARRAY, _SCALAR, _DICT, _LIST, _TUPLE = range(5)


def to_plain(value: Any, name: str = "info") -> Any:
    if isinstance(value, np.ndarray | np.generic) and (dtype := _spelling(value.dtype)):
        kind = _ARRAY if isinstance(value, np.ndarray) else _SCALAR
        return [kind, dtype, list(value.shape), value.tobytes()]
    if isinstance(value, Mapping):
        pairs = ([to_plain(k, name), to_plain(v, f"{name}[{k!r}]")] for k, v in value.items())
        return [_DICT, *pairs]
    if isinstance(value, list | tuple):
        return [_LIST if isinstance(value, list) else _TUPLE, *(to_plain(v, name) for v in value)]
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise ar.InvalidInput(
        f"copy_info_dict is True, but {name} holds a {type(value).__name__}; only numbers, text, "
        "arrays, dicts, lists and tuples can be stored"
    )


def _spelling(dtype: np.dtype[Any]) -> str:
    """One from which NumPy makes this dtype again, or "" if its arrays cannot be stored."""
    if dtype.type.__module__ == ml_dtypes.__name__:  # such as bfloat16, whose `str` is only a size
        return dtype.name
    return dtype.str if dtype.kind in "biufcU" else ""


def from_plain(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, *parts = value
    if kind in (_ARRAY, _SCALAR):
        array = np.frombuffer(parts[2], parts[0]).reshape(parts[1]).copy()
        return array if kind == _ARRAY else array[()]
    if kind == _DICT:
        return {from_plain(key): from_plain(each) for key, each in parts}
    return (list if kind == _LIST else tuple)(map(from_plain, parts))
