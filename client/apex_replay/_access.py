"""A client's credentials."""

import os
from dataclasses import dataclass
from typing import Any

import grpc

from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.net import channels, credentials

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


class Access:
    def __init__(self, token: Any, tls: Any) -> None:
        """`token` is the token, or the Path of its file.

        `tls` is a TLS, the path of its `ca`, or True for the public authorities.
        """
        name = "token"
        if isinstance(token, os.PathLike):
            token = credentials.read_token(token)
        elif token is None:
            name = credentials.TOKEN_VARIABLE
            token = os.environ.get(name, "").strip() or None
        self.metadata: tuple[tuple[str, str], ...] | None = None
        if token is not None:
            self.metadata = ((credentials.HEADER, credentials.bearer(name, token)),)

        if isinstance(tls, str | os.PathLike):
            tls = TLS(ca=tls)
        elif tls is True:
            tls = TLS()
        elif tls is not None and tls is not False and not isinstance(tls, TLS):
            raise InvalidInput(f"tls is {tls!r:.60}, but must be True, a file's path, or a TLS")
        self.uses_tls = bool(tls)
        self._server_name = tls.server_name if tls else None
        self._ca = credentials.read_authority("tls.ca", tls.ca) if tls and tls.ca else None
        self._identity = credentials.read_identity("tls.", tls.cert, tls.key) if tls else None

    def channel(self, address: str, options: dict[str, Any]) -> grpc.Channel:
        if self._server_name:
            options = options | {"grpc.ssl_target_name_override": self._server_name}
        tls = channels.tls(self._ca, self._identity) if self.uses_tls else None
        return channels.dial(address, tls, options)
