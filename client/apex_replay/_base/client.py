"""What every public client has: a table to talk to, a timeout, and a way to end."""

import functools
import math
import numbers
import weakref
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from apex_replay._access import File, Service, dial_with
from apex_replay._base import exits
from apex_replay._base.core import Core
from apex_replay._local.cluster import LocalCluster
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.token import Token
from apex_replay._remote.waits import deadline_in
from apex_replay._values.convert import finite_number
from apex_replay._values.mix import check_table_name
from apex_replay_core import exit_order
from apex_replay_core.errors import InvalidInput
from apex_replay_core.in_process import InProcess
from apex_replay_core.net import address as addresses
from apex_replay_core.transport import JobIds


def connect(address: Service, table: str, token: Any, tls: Any, job_ids: JobIds) -> Cluster:
    if isinstance(address, InProcess):
        return LocalCluster(address._transport, table)
    return Cluster(addresses.parse(address), table, dial_with(token, tls, job_ids), job_ids)


class BaseClient:
    """Owns a Core, which is closed when this is dropped. Threads may share it."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _token: Any

    if not TYPE_CHECKING:  # a type checker must take the arguments from __init__

        def __new__(cls, *args, **keywords):
            client = super().__new__(cls)
            client._arguments = (args, keywords)
            return client

    def __init__(
        self, address: Service, table: str, token: Any, tls: Any, timeout: float | None
    ) -> None:
        check_table_name(table)
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout == math.inf):
            timeout = finite_number("timeout", timeout)
            if timeout <= 0:
                raise InvalidInput(f"timeout is {timeout}, but must be above 0, or None for ever")
        if isinstance(address, InProcess):
            self._local = address  # which must not close while this client can still be used
        self._token = self._take_token(token)
        # Makes a connection to a table. All of a client's keep to the same job's service.
        self._connect = functools.partial(connect, address, token=self._token, tls=tls, job_ids={})
        self._cluster = self._connect(table)
        self._core = Core(type(self).__name__, self._cluster, timeout)
        weakref.finalize(self, exits.close_dropped, self._core).atexit = False

    def close(self) -> None:
        """Sends what is still waiting, then ends all calls and threads. A second call does nothing.

        The client is closed even if this raises. Another thread or a signal handler may call it;
        a call that is waiting at the time then raises.
        """
        self._core.close(self._core.deadline())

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
        core = self._core
        if error is None:
            self.close()
        elif exits.is_hurried(error):
            core.close_quietly(deadline_in(exits.LEAVING_S))
        elif isinstance(error, Exception):
            core.close_quietly(core.deadline())
        else:  # such as SystemExit, with which the process may end as if all were well
            exit_order.note_ending(error)
            core.close_unattended(deadline_in(exits.wait_to_leave_s(core)))

    def _take_token(self, given: Any) -> Any:
        """The token to use. It replaces the given one among the arguments that a copy gets."""
        token = given._token if isinstance(given, BaseClient) else given
        if isinstance(token, str):
            token = Token(token)

        def guarded(argument: Any) -> Any:
            return token if argument is given else argument

        # By identity, since a subclass may take the token under any name.
        args, keywords = self._arguments
        keywords = {name: guarded(argument) for name, argument in keywords.items()}
        self._arguments = (tuple(map(guarded, args)), keywords)
        return token


# What a client takes as its `token`.
TokenSource = str | File | BaseClient | None
