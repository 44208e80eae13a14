"""Who may use the HTTP port: the same callers as may use the shards, and no other web site."""

import base64
import ipaddress
import os
import re
import socket
import ssl
from collections.abc import Mapping

from apex_replay_core.net import address, credentials
from apex_replay_server.config.plan import Secrets
from apex_replay_server.config.settings import ServiceSettings
from apex_replay_server.dashboard.listener import Request, Response

_HOST = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:]+?)\.?)(?::[0-9]*)?")
_BASIC = ("WWW-Authenticate", 'Basic realm="apex-replay: the password is the token"')
# A browser answers a Basic challenge with a password box of its own, and leaves this to the page.
_BEARER = ("WWW-Authenticate", 'Bearer realm="apex-replay"')


def tls_of(service: ServiceSettings, secrets: Secrets) -> ssl.SSLContext | None:
    if not (service.tls_cert and service.tls_key):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*map(os.path.expanduser, (service.tls_cert, service.tls_key)))
    if authority := secrets.client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=authority.encode("ascii", "ignore").decode())
    return context


class Gate:
    """Decides which requests to refuse. It never changes, and the HTTP thread uses it."""

    def __init__(
        self, service: ServiceSettings, token: str | None, files: Mapping[str, Response]
    ) -> None:
        """`files` are the page's own, by path. They are the same for every service."""
        self._token = credentials.ExpectedToken(token) if token else None
        self._files = files
        self._has_tls = bool(service.tls_cert)
        peers = [peer.host for peer in address.parse(service.peers)] if service.peers else []
        names = ["localhost", socket.gethostname(), service.host, *peers, *service.http_hosts]
        self._names = {name.lower().removesuffix(".") for name in names}

    def refusal(self, request: Request) -> Response | None:
        if self._token:
            if self._token.is_in(_as_bearer(request.headers.get("authorization", ""))):
                return None
            return self._refusal_without_token(request)
        # Another site can point its own name at this port, and its scripts may then read it. It
        # has no token to send, and no certificate for that name is served here.
        if self._has_tls or self._is_ours(request.headers.get("host", "localhost")):
            return None
        return Response.refusal(
            421,
            "The service does not know this host name. Use its IP address, add the name to "
            "--http-hosts, or give the service a --token-file.",
        )

    def _refusal_without_token(self, request: Request) -> Response | None:
        """A browser gets the empty page and its files, so that the page can ask for the token."""
        path = request.target.partition("?")[0]
        if path != "/" and path in self._files:
            return None
        if path == "/" and "text/html" in request.headers.get("accept", ""):
            return self._files[path]._replace(status=401, headers=(_BEARER,))
        return Response.refusal(
            401,
            "This needs the service's token: as a bearer token, or as any user's password.",
            _BEARER if "x-requested-with" in request.headers else _BASIC,
        )

    def _is_ours(self, host: str) -> bool:
        if not (match := _HOST.fullmatch(host.lower())):
            return False
        try:
            ipaddress.ip_address(match["ipv6"] or match["name"])
        except ValueError:
            return match["name"] in self._names
        return True


def _as_bearer(header: str) -> bytes:
    """The token may also come as the password of any user."""
    scheme, _, value = header.encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            value = base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    elif scheme.lower() != b"bearer":
        return b""
    return b"Bearer " + value.strip()
