"""Work on a table that needs the disk, written so that the caller chooses where disk calls run.

Such work is a generator. Its own code reads and changes the table, and never blocks. It yields each
disk call as a function, and is resumed with that function's result or exception. `run_now` makes
the calls on the caller's thread; a shard's process makes them on another (rpc/disk_queue.py).
"""

import functools
from collections.abc import Callable, Generator
from typing import Any, ParamSpec, TypeVar

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
DiskCall = Callable[[], Any]
DiskWork = Generator[DiskCall, Any, Result]


class MustRestart(Exception):
    """The log has a record that the table could not take, so only a restore brings them in step."""


def on_disk(
    call: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> DiskWork[Result]:
    """`yield from on_disk(f, x)` is `f(x)`, made wherever disk calls run. `f` must use no table."""
    result: Result = yield functools.partial(call, *args, **kwargs)
    return result


def at_once(result: Result) -> DiskWork[Result]:
    """Work that needs no disk call."""
    yield from ()
    return result


def attempt(call: DiskCall) -> tuple[Any, Exception | None]:
    """Makes a disk call. Returns its result, or the exception that it raised."""
    try:
        return call(), None
    except Exception as error:
        return None, error


def run_now(work: DiskWork[Result]) -> Result:
    """Runs the work to its end on this thread."""
    result, error = None, None
    while True:
        try:
            call = work.throw(error) if error else work.send(result)
        except StopIteration as stop:
            outcome: Result = stop.value
            return outcome
        result, error = attempt(call)
