"""What an operation is: a generator that changes tables, and yields whatever it must wait for.

An operation never blocks. It yields one of the effects below, and its runner carries that out and
sends back the result, or throws in the exception. Other operations may run at any yield, and a
runner closes an operation whose caller has gone. So an operation checks its whole request first,
and makes each change either between two yields or inside the work of one `OnDisk`.
"""

import enum
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from apex_replay_server.storage.disk_work import DiskWork, Result, run_now

if TYPE_CHECKING:
    from apex_replay_server.shard.table_disk import TableDisk


class Clock(NamedTuple):
    """Where operations read the time, in seconds. A simulation passes its own."""

    monotonic: Callable[[], float]
    wall: Callable[[], float]


REAL_TIME = Clock(time.monotonic, time.time)


class Signal:
    """Tells the runners that something which operations wait for may have changed."""

    def __init__(self) -> None:
        self.listeners: set[Callable[[], object]] = set()

    def announce(self) -> None:
        for listener in self.listeners:
            listener()


class Lane(enum.Enum):
    """A table's disk work runs one piece at a time in each lane, and the lanes run side by side."""

    LOG = "log"  # all work that storage calls exclusive
    STATE = "state"
    PARAMS = "params"
    READS = "reads"


# When the caller stops waiting for a stalled disk.
GivesUp = Literal["always", "before it begins", "never"]


class Stalled(Exception):
    """The caller of an `OnDisk` has given up. Its work never runs, unless it had begun."""


class OnDisk(NamedTuple):
    """Runs work in a lane and gives its result. Work that has begun always runs to its end."""

    disk: "TableDisk"
    lane: Lane
    work: DiskWork[Any]
    gives_up: GivesUp
    is_bulk: bool = False  # other work may go ahead of it
    is_awaited: bool = True  # if not, the operation may go on before the work is done


class Blocking(NamedTuple):
    """Makes a long call that uses no table in service, and gives its result."""

    call: Callable[[], Any]


class Wait(NamedTuple):
    """Gives `is_done()`, as soon as that is true or the time is over."""

    signal: Signal
    is_done: Callable[[], bool]
    timeout_s: float


class Pause(NamedTuple):
    """Lets other calls run between two slices of a long operation."""


class TakeTurn(NamedTuple):
    """Lines an insert up behind the other inserts, so that other calls get in between them."""


Effect = OnDisk | Blocking | Wait | Pause | TakeTurn
Operation = Generator[Effect, Any, Result]


class Paused:
    """What `run_until_pause` returns for an operation that has more to do."""


def run_until_pause(operation: Operation[Result]) -> Result | Paused:
    """Carries out each effect on this thread. Nothing else can run meanwhile, so no Wait waits."""
    answer: object = None
    error: Exception | None = None
    while True:
        try:
            effect = operation.throw(error) if error else operation.send(answer)
        except StopIteration as stop:
            result: Result = stop.value
            return result
        finally:
            answer = error = None  # an error that this frame kept would be in a reference cycle
        try:
            if isinstance(effect, OnDisk):
                answer = run_now(effect.work)
            elif isinstance(effect, Blocking):
                answer = effect.call()
            elif isinstance(effect, Wait):
                answer = effect.is_done()
            elif isinstance(effect, Pause):
                return Paused()
        except Exception as failure:
            error = failure


def run_at_once(operation: Operation[Result]) -> Result:
    """Runs an operation to its end on this thread, for a caller that has the shard to itself."""
    while isinstance(result := run_until_pause(operation), Paused):
        pass
    return result
