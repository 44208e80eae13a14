"""The dtypes that an environment's spaces give to an actor's obs and action. No I/O."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from apex_replay._recording.arguments import Step
from apex_replay._recording.fast_path import FastPath, unless_unreadable
from apex_replay._values.convert import cast, to_array
from apex_replay._values.warn_once import Warn, never_warn
from apex_replay_core import limits
from apex_replay_core.arrays import Array
from apex_replay_core.codec.nest import Field, Nest, Path
from apex_replay_core.dtypes import DTYPES, is_float, is_narrow
from apex_replay_core.errors import InvalidInput

_OWNER = "the environment's space"


class Box(NamedTuple):
    """A space of one array."""

    dtype: np.dtype[Any]
    shapes: tuple[tuple[int, ...], ...]  # those that one environment's array may have


# By the path of a field, such as ("obs", "camera").
Spaces = Mapping[Path, Box]


def spaces_of(env: Any, is_vector: bool) -> Spaces:
    """Those of Gymnasium, or of anything with its attributes."""
    found: dict[Path, Box] = {}
    for name, attribute in (("obs", "observation_space"), ("action", "action_space")):
        single = getattr(env, f"single_{attribute}", None) if is_vector else None
        if single is not None:
            found.update(_boxes(single, (name,), may_have_rows=False))
        else:
            found.update(_boxes(getattr(env, attribute, None), (name,), may_have_rows=is_vector))
    return found


def _boxes(space: Any, path: Path, may_have_rows: bool) -> Iterator[tuple[Path, Box]]:
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping | tuple) and len(path) < limits.NEST_DEPTH:
        for key, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            yield from _boxes(part, (*path, key), may_have_rows)
        return
    shape = getattr(space, "shape", None)
    dtype = getattr(space, "dtype", None)
    if not (isinstance(shape, tuple) and isinstance(dtype, np.dtype | type)):
        return
    if (name := np.dtype(dtype).name) in DTYPES:
        yield path, Box(DTYPES[name], (shape, shape[1:]) if may_have_rows else (shape,))


def with_dtypes_of(spaces: Spaces, root: str, nest: Nest, arrays: list[Array]) -> Nest:
    """The nest of an actor's first step, with the dtypes of the spaces that describe its arrays.

    A caller may store something other than what its environment gives. So a field keeps its dtype
    if it has another shape or kind of number than its space, and never grows to float64.
    """
    dtypes = {}
    for field, array in zip(nest.fields((root,)), arrays, strict=True):
        box = spaces.get(field.path)
        if box and _describes(box, field) and _holds(box, field, array):
            dtypes[field.path] = box.dtype.name
    return nest.map(lambda at, leaf: leaf._replace(dtype=dtypes.get(at, leaf.dtype)), (root,))


def _describes(box: Box, field: Field) -> bool:
    if field.variable or field.shape not in box.shapes:
        return False
    if is_float(box.dtype):
        return is_float(field.dtype) and box.dtype != np.float64
    return box.dtype.kind in "iub" and field.dtype.kind in "iub"


def _holds(box: Box, field: Field, array: Array) -> bool:
    try:
        cast(field.name, array, box.dtype, _OWNER, never_warn)
    except InvalidInput:
        return False
    return True


class Casts:
    """Casts the fields that have the dtypes of their spaces, with no warning. It never changes."""

    def __init__(self, spaces: Spaces, obs: Nest, action: Nest) -> None:
        fields = [
            field
            for field in (*obs.fields(("obs",)), *action.fields(("action",)))
            if field.path in spaces and spaces[field.path].dtype == field.dtype
        ]
        self._dtypes = {field.path: field.dtype for field in fields if not field.variable}
        self._branches = {path[:depth] for path in self._dtypes for depth in range(len(path))}
        self._quiet_topics = {f"rounding {field.name}" for field in fields}

    def quietly(self, warn: Warn) -> Warn:
        return lambda topic, text: None if topic in self._quiet_topics else warn(topic, text)

    def are_needed(self, step: Step) -> bool:
        """For a step that has been checked."""
        if not self._dtypes:
            return False
        dtypes = []

        def note(value: Any, dtype: np.dtype[Any]) -> Any:
            dtypes.append((to_array("", value).dtype, dtype))

        self._map(note, step.obs, ("obs",))
        self._map(note, step.next_obs, ("obs",))
        self._map(note, step.carried["action"], ("action",))
        return any(given != wanted for given, wanted in dtypes)

    def before(self, add: FastPath, last_next_obs: list[Any]) -> FastPath:
        """The fast path casts no array, and the Python path takes many times as long as this."""

        def cast_and_add(seal_at: int, given: tuple[Any, ...]) -> bool:
            if (values := unless_unreadable(Casts._cast_step, self, given)) is None:
                return False
            obs, action, next_obs = values
            info = given[-1]
            if type(info) is dict and info.get("final_obs") is given[3]:  # see selection.py
                info = info | {"final_obs": next_obs}
            if is_taken := add(seal_at, (obs, action, given[2], next_obs, *given[4:-1], info)):
                last_next_obs[0] = given[3]
            return is_taken

        return cast_and_add

    def _cast_step(self, given: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            obs = self._map(_quick_cast, given[0], ("obs",))
            action = self._map(_quick_cast, given[1], ("action",))
            return obs, action, self._map(_quick_cast, given[3], ("obs",))

    def _map(self, function: Callable[[Any, np.dtype[Any]], Any], value: Any, path: Path) -> Any:
        """Named tuples are left as they are, as their order may not be the table's."""
        if (dtype := self._dtypes.get(path)) is not None:
            return function(value, dtype)
        if path not in self._branches:
            return value
        if isinstance(value, dict):
            return {key: self._map(function, part, (*path, key)) for key, part in value.items()}
        if type(value) is tuple:
            return tuple(self._map(function, part, (*path, i)) for i, part in enumerate(value))
        return value


def _quick_cast(value: Any, dtype: np.dtype[Any]) -> Array:
    """Leaves the array as it is unless `cast` would give the same."""
    array = to_array("a value", value)
    if array.dtype == dtype:
        return array
    if dtype.kind == "f" and is_float(array.dtype) and not is_narrow(dtype):
        return array.astype(dtype)
    if dtype.kind in "iub" and array.dtype.kind in "iub":
        result = array.astype(dtype)
        return result if (result == array).all() else array
    return array
