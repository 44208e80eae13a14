"""Where a client's service is, and the client's credentials."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import NoneType
from typing import Any, Self, SupportsIndex

from apex_replay._remote.grpc_transport import Credentials, Dial, GrpcTransport, JobIds
from apex_replay_core.errors import InvalidInput
from apex_replay_core.health.advice import Needs
from apex_replay_core.in_process import InProcess
from apex_replay_core.net import credentials

# What a client takes as its `address`.
Service = str | Sequence[str] | InProcess
File = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class TLS:
    """How to reach a service that has a certificate. Files are in PEM form.

    Attributes:
        ca: the authority that signed the service's certificate. None trusts the public ones.
        cert, key: this client's own, for a service that has a tls_client_ca.
        server_name: the name to expect in the service's certificate, if not the host dialled.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    server_name: str | None = None


class Token(str):
    """A token that was given as text. It stays out of pickles, which end up in files.

    A copy in memory receives it, and so does another process of `multiprocessing`. In any other
    pickle it becomes None, so the client that is loaded reads APEX_REPLAY_TOKEN.
    """

    __slots__ = ()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # A process's arguments may be wrapped in a pickle of their own, as SubprocVecEnv's are.
        if get_spawning_popen() is not None:
            return _with_secret(self)
        return NoneType, ()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return "<token>"


def _with_secret(token: Token) -> tuple[Any, ...]:
    return Token, (str(token),)


# This pickler writes only to other processes: a pool's tasks, and what goes into queues and pipes.
ForkingPickler.register(Token, _with_secret)


def needs_of(token: Any, tls: Any) -> Needs:
    """What a client with these arguments gives the service, which others then need too."""
    has_token = token is not None or bool(os.environ.get(credentials.TOKEN_VARIABLE))
    return Needs(
        has_token,
        tls is not None and tls is not False,
        isinstance(tls, TLS) and tls.cert is not None,
    )


def dial_with(token: Any, tls: Any, job_ids: JobIds) -> Dial:
    """Checks a client's `token` and `tls` arguments, and reads the files that they name."""
    name = "token"
    if isinstance(token, os.PathLike):
        token = credentials.read_token(token)
    elif token is None:
        name = credentials.TOKEN_VARIABLE
        token = os.environ.get(name, "").strip() or None
    metadata = credentials.metadata_of(token, name)

    if tls is None or tls is False:
        return functools.partial(GrpcTransport, Credentials(metadata), job_ids)
    if isinstance(tls, str | os.PathLike):
        tls = TLS(ca=tls)
    elif tls is True:
        tls = TLS()
    elif not isinstance(tls, TLS):
        raise InvalidInput(f"tls is {tls!r:.60}, but must be True, a file's path, or a TLS")
    authority = credentials.read_authority("tls.ca", tls.ca) if tls.ca else None
    identity = credentials.read_identity("tls.", tls.cert, tls.key)
    return functools.partial(
        GrpcTransport, Credentials(metadata, True, authority, identity, tls.server_name), job_ids
    )
