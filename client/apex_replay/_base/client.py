"""What every client has: a table to talk to, a timeout, and a way to end."""

import atexit
import functools
import logging
import math
import numbers
import os
import weakref
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

from apex_replay._access import Access
from apex_replay._connection.cluster import Cluster
from apex_replay._flow.deadlines import Deadline, Notices, log
from apex_replay._inputs.convert import finite_number
from apex_replay_proto.errors import InvalidInput, ReplayError
from apex_replay_proto.net import address as addresses

# How long a client may still send once its program is on its way out.
_LEAVING_S = 2.0

_open_clients: "weakref.WeakSet[BaseClient]" = weakref.WeakSet()


class BaseClient:
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        client = super().__new__(cls)
        client._arguments = (args, keywords)
        return client

    def __init__(
        self, address: str | Sequence[str], table: str, token: Any, tls: Any, timeout: float | None
    ) -> None:
        if not isinstance(table, str) or not table.isprintable() or not table:
            raise InvalidInput(f"table is {table!r}, but must be a name such as 'replay'")
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout == math.inf):
            timeout = finite_number("timeout", timeout)
            if timeout <= 0:
                raise InvalidInput(f"timeout is {timeout}, but must be above 0, or None for ever")
        self._cluster = Cluster(addresses.parse(address), table, Access(token, tls))
        self._timeout_s, self._notices = timeout, Notices()
        self._failure: BaseException | None = None
        self._is_closed = False
        _open_clients.add(self)

    def close(self) -> None:
        """Sends what is still waiting, then ends all calls and threads. A second call does nothing.

        The client is closed even if this raises.
        """
        self._close(self._deadline())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for a spawned worker, is a new client with the same arguments."""
        self._hand_over()
        args, keywords = self._arguments
        return functools.partial(type(self), **keywords), args

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            # An Unavailable has just shown that waiting is useless, and Ctrl-C asks for none.
            patient = issubclass(kind, Exception) and not issubclass(kind, ConnectionError)
            self._close_quietly(self._deadline() if patient else Deadline(_LEAVING_S))

    def _deadline(self) -> Deadline:
        return Deadline(self._timeout_s, self._notices)

    def _fail(self, error: BaseException) -> None:
        """Keeps a failure in the background for the next call to raise."""
        self._failure = self._failure or error

    def _check(self) -> None:
        if self._is_closed:
            raise InvalidInput(f"this {type(self).__name__} is closed; make a new one")
        if self._cluster.is_forked:
            self._cluster.check_open()
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def _finish(self, deadline: Deadline) -> None:
        """Sends what is still waiting."""

    def _hand_over(self) -> None:
        """Notes that a copy, rather than this client, may be the one to do its work."""

    def _note_fork(self) -> None:
        """In a forked child, which may use a client that has not connected yet."""
        self._cluster.note_fork()

    def _stop(self) -> None:
        """Wakes the client's threads, which then see that it is closed."""

    def _close(self, deadline: Deadline) -> None:
        if self._is_closed:
            return
        try:
            if not self._cluster.is_forked:
                self._finish(deadline)
                self._check()
        finally:
            self._is_closed = True
            _open_clients.discard(self)
            if not self._cluster.is_forked:
                self._cluster.close()
                self._stop()

    def _close_quietly(self, deadline: Deadline) -> None:
        """For when an error from closing would hide the one that matters."""
        try:
            self._close(deadline)
        except Exception as error:
            detail = not isinstance(error, ReplayError) and log.isEnabledFor(logging.DEBUG)
            log.warning("closing a %s failed: %s", type(self).__name__, error, exc_info=detail)


def _note_fork() -> None:
    for client in _open_clients:
        client._note_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@atexit.register
def _close_forgotten() -> None:
    """A thread still inside gRPC when the interpreter ends could crash it."""
    # Those that cannot reach their service share one wait, and take none from the others.
    shared = Deadline(_LEAVING_S)
    for client in list(_open_clients):
        client._close_quietly(Deadline(_LEAVING_S) if client._cluster.live() else shared)
