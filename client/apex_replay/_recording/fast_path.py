"""The fast path of an actor's `add`, in C. python_path.py is its specification.

The first step's nests are compiled into lists of nodes, which the C code walks. It leaves a step to
the Python path if that would refuse it or round a value, if an array needs a cast or a named tuple
another order, if an episode breaks off with no flag, and for an environment's first row in a
partial batch. Until a ResetCheck trusts the mode, it also leaves each row that ends an episode or
follows an end. Steps that have a variable field or a None have no fast path.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from apex_replay._recording import kernels
from apex_replay._recording.autoreset import MODES, Autoreset
from apex_replay._recording.packer import Packer
from apex_replay._recording.step_info import FINAL_OBS_NAMES, TIMED_OUT
from apex_replay._recording.steplog import StepLog
from apex_replay._values.convert import is_dict, to_array, to_dict
from apex_replay_core import limits
from apex_replay_core.codec.nest import ARRAY, DICT, NONE, TUPLE, Nest
from apex_replay_core.dtypes import DTYPES, is_narrow, widened

# A step is a tuple of these. One that a kind of actor does not take has its default.
ARGUMENTS = (
    *("obs", "action", "reward", "next_obs", "terminated", "truncated"),
    *("q_values", "next_q_values", "priority", "discount", "extras", "state", "info"),
)
INFO_KEYS = ("env_id", "_env_id", TIMED_OUT, *FINAL_OBS_NAMES)
_TRUSTED, _DECLARED, _UNTRUSTED = range(3)  # as in add.h
_THREAD, _SEAL_AT = range(2)  # of a Permit's cells

# Takes the number of fresh steps at which the log is full, and a step. It returns False, with
# nothing changed, if the log is full or the step needs the Python path. A caller that has no lock
# gives BY_PERMIT for that number.
BY_PERMIT = -1
FastPath = Callable[[int, tuple[Any, ...]], bool]


class Permit:
    """Lets one thread add an actor's steps with no lock, which would take a third of each `add`.

    The C code holds the GIL from its look at the permit until the step is in the log. So it is
    enough to withdraw the permit before any other use of the log. Any thread may, with no lock.
    """

    def __init__(self) -> None:
        # The thread that may add, or 0; and the number of fresh steps at which it must stop.
        self.cells = np.zeros(2, np.uint64).data

    def grant(self, thread: int, seal_at: int) -> None:
        self.cells[_SEAL_AT] = seal_at
        self.cells[_THREAD] = thread

    def withdraw(self) -> None:
        self.cells[_THREAD] = 0


def no_fast_path(seal_at: int, arguments: tuple[Any, ...]) -> bool:
    return False


def fast_path_into(
    log: StepLog,
    autoreset: Autoreset,
    is_trusted: bool,
    max_env_steps: int,
    reward_limit: float,
    permit: Permit,
    last_next_obs: list[Any],
) -> FastPath:
    """The result puts each step's next_obs, as it was given, in `last_next_obs[0]`."""
    if not all(_is_plain(packer.nest) for packer in (log.obs, *log.carried.values())):
        return no_fast_path
    to_plain = functools.partial(
        unless_unreadable, _to_plain, _tuple_names([log.obs, *log.carried.values()])
    )
    mode = 0 if autoreset.is_plain else 1 + MODES.index(autoreset.mode)
    trust = _DECLARED if autoreset.is_declared else _TRUSTED if is_trusted else _UNTRUSTED
    carried = [
        (ARGUMENTS.index(name), nodes_of(packer.nest), log.carried_tables[name])
        for name, packer in log.carried.items()
    ]
    return kernels.active.adder(
        (*log.tables(), autoreset.has_ended, autoreset.has_row, permit.cells),
        *(nodes_of(log.obs.nest), carried),
        *(np.ndarray, np.generic, to_plain, INFO_KEYS, last_next_obs),
        *(mode, autoreset.is_vector, trust),
        *(log.obs_rows, max_env_steps, reward_limit, limits.PRIORITY),
    )


def _is_plain(nest: Nest) -> bool:
    return nest.kind != NONE and not nest.variable and all(map(_is_plain, nest.children))


def nodes_of(nest: Nest, key: object = None) -> list[tuple[int, object, int, Any, Any]]:
    """Depth first: each node's kind, key and number of children, an array like it, and `to_bits`.

    NumPy has no buffer for a narrow float, so such a node's values go through its `to_bits` first.
    """
    like = np.empty(nest.shape, DTYPES[nest.dtype]) if nest.kind == ARRAY else None
    to_bits = None
    if like is not None and is_narrow(like.dtype):
        to_bits = functools.partial(unless_unreadable, _to_bits, like.dtype)
        like = to_bits(like)
    nodes = [((ARRAY, DICT, TUPLE).index(nest.kind), key, len(nest.children), like, to_bits)]
    for index, child in enumerate(nest.children):
        nodes += nodes_of(child, nest.names[index] if nest.names else None)
    return nodes


def _tuple_names(packers: list[Packer]) -> set[tuple[str, ...]] | None:
    """Those with which a named tuple is in the order of its node; None if no node has names."""
    known = {each.tuple_names for packer in packers for each in packer.nest.containers()} - {()}
    orders = collections.Counter(map(frozenset, known))
    return {names for names in known if orders[frozenset(names)] == 1} if known else None


def unless_unreadable(convert: Callable[[Any, Any], Any], form: Any, value: Any) -> Any:
    """`convert(form, value)`; or None if the value makes it raise, for the Python path to say why.

    A signal handler's exception must not be swallowed so. Unlike a value's, it does not come again.
    """
    try:
        return convert(form, value)
    except Exception:
        try:
            convert(form, value)
        except Exception:
            return None
        raise


def _to_bits(dtype: np.dtype[Any], value: Any) -> Any:
    """An array of this narrow float, in a dtype that C copies but takes for no index; or None."""
    array = np.asarray(to_array("a value", value), order="C")
    if array.dtype != dtype or isinstance(value, tuple):
        return None
    return array.view(np.float16 if dtype.itemsize == 2 else np.bool_)


def _to_plain(tuple_names: set[tuple[str, ...]] | None, value: Any) -> Any:
    """For what C cannot read, such as a tensor: a dict, a tuple, an array in C order, or None."""
    if isinstance(value, tuple):
        is_in_order = tuple_names is None or getattr(value, "_fields", None) in tuple_names
        return tuple(value) if is_in_order else None
    if is_dict(value):
        return to_dict("a value", value)
    if hasattr(value, "detach"):
        try:  # as `to_array` does
            return np.asarray(value.numpy(force=True), order="C")
        except TypeError:  # NumPy lacks the tensor's dtype
            pass
    return np.asarray(widened(to_array("a value", value)), order="C")
