"""What every public client has: a backend, which is chosen here, and a guard that closes it."""

import functools
import math
import numbers
import weakref
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from apex_replay import _exits
from apex_replay._access import File, Service, Token, dial_with
from apex_replay._backend import Backend
from apex_replay._guard import Guard, open_guards
from apex_replay._local.backend import LocalBackend
from apex_replay._remote.backend import RemoteBackend
from apex_replay._remote.discovery import Given
from apex_replay._remote.grpc_transport import JobIds
from apex_replay._values.convert import finite_number
from apex_replay._values.mix import Mix, check_table_name
from apex_replay_core.errors import InvalidInput
from apex_replay_core.in_process import InProcess
from apex_replay_core.net import address as addresses
from apex_replay_core.net import rendezvous

Argument = TypeVar("Argument")


def connect(
    guard: Guard, table: str | Mix, address: Service, token: Any, tls: Any, job_ids: JobIds
) -> Backend:
    """The one place that tells a Local from a service."""
    if isinstance(address, InProcess):
        return LocalBackend(guard, table, address._shard)
    folder = rendezvous.folder_in(address)
    given: Given = rendezvous.Rendezvous(folder) if folder else addresses.parse(address)
    return RemoteBackend(guard, table, given, dial_with(token, tls, job_ids), job_ids)


class BaseClient:
    """Owns a Guard, which closes when this is dropped. Threads may share it."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _token: Any

    if not TYPE_CHECKING:  # a type checker must take the arguments from __init__

        def __new__(cls, *args, **keywords):
            client = super().__new__(cls)
            client._arguments = (args, keywords)
            return client

    def __init__(
        self, address: Service, table: str | Mix, token: Any, tls: Any, timeout: float | None
    ) -> None:
        if not isinstance(table, Mix):
            check_table_name(table)
        self._guard = Guard(type(self).__name__, _checked_timeout(timeout))
        self._token = self._take_token(token)
        if folder := rendezvous.folder_in(address):  # the working folder may change
            address = self._replace_argument(address, f"{rendezvous.SCHEME}{folder}")
        # All of a client's backends share `job_ids`, and so keep to the same job's service. This
        # also keeps a Local from being collected, and so closed, while the client can be used.
        self._connect = functools.partial(
            connect, address=address, token=self._token, tls=tls, job_ids={}
        )
        self._backend = self._connect(self._guard, table)
        open_guards[self._guard] = None
        weakref.finalize(self, self._guard.note_dropped).atexit = False

    def close(self) -> None:
        """Sends what is still waiting, then ends all calls and threads. A second call does nothing.

        The client is closed even if this raises. Another thread or a signal handler may call it;
        a call that is waiting at the time then raises.
        """
        self._guard.close(self._guard.deadline())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for a spawned worker, is a new client with the same arguments. See Token."""
        args, keywords = self._arguments
        return functools.partial(type(self), **keywords), args

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            _exits.close_after_error(self._guard, error)

    def _take_token(self, given: Any) -> Any:
        """The token to use. It replaces the given one among the arguments that a copy gets."""
        token = given._token if isinstance(given, BaseClient) else given
        return self._replace_argument(given, Token(token) if isinstance(token, str) else token)

    def _replace_argument(self, given: object, used: Argument) -> Argument:
        """For a copy of this client. It goes by identity, as a subclass may use any name."""

        def replaced(argument: Any) -> Any:
            return used if argument is given else argument

        args, keywords = self._arguments
        keywords = {name: replaced(argument) for name, argument in keywords.items()}
        self._arguments = (tuple(map(replaced, args)), keywords)
        return used


def _checked_timeout(timeout: Any) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, numbers.Real) and timeout == math.inf:
        return math.inf
    timeout_s = finite_number("timeout", timeout)
    if timeout_s <= 0:
        raise InvalidInput(f"timeout is {timeout_s}, but must be above 0, or None for ever")
    return timeout_s


# What a client takes as its `token`.
TokenSource = str | File | BaseClient | None
