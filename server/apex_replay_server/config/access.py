"""Who may call the service: its token and certificates, as the parent reads them for its shards."""

import ipaddress
import secrets

from apex_replay_core.errors import InvalidInput
from apex_replay_core.net import credentials
from apex_replay_server.config.options import Options
from apex_replay_server.config.plan import Secrets


def secrets_of(options: Options) -> Secrets:
    """The token and the files' contents. They reach a shard through a pipe, never as arguments."""
    service = options.service
    identity = credentials.read_identity("tls_", service.tls_cert, service.tls_key)
    client_ca = service.tls_client_ca
    if client_ca and not identity:
        raise InvalidInput("tls_client_ca needs tls_cert and tls_key")
    key, cert = identity or (None, None)
    return Secrets(
        token=_token_of(options),
        tls_key=key,
        tls_cert=cert,
        client_ca=credentials.read_authority("tls_client_ca", client_ca) if client_ca else None,
        dashboard_token=secrets.token_hex() if identity and service.http_port is not None else None,
    )


def check_closed(options: Options) -> None:
    """Refuses a service that any machine could call, on the shards' ports or the HTTP port."""
    service = options.service
    has_token = service.token_file or options.source.token or service.rendezvous
    if not (_is_loopback(service.host) or has_token or service.tls_client_ca or service.no_auth):
        raise InvalidInput(
            f"host is {service.host!r}, but the service has neither a token nor client "
            "certificates, so anyone who can reach it could read and change the tables. Set "
            f"{credentials.TOKEN_VARIABLE} to a secret, for the service and its clients; or give "
            "--token-file or --tls-client-ca. On a network that you trust, --no-auth "
            "(no_auth=True) lets it listen without them."
        )


def _token_of(options: Options) -> str | None:
    if options.service.token_file:
        return credentials.read_token(options.service.token_file)
    if options.source.token is None:
        # A new one for each start: a client may send it to whoever has the port afterwards.
        is_announced = options.service.rendezvous and not options.service.no_auth
        return secrets.token_hex() if is_announced else None
    token = options.source.token.get_secret_value()
    credentials.bearer(credentials.TOKEN_VARIABLE, token)  # refuses a malformed token
    return token


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
