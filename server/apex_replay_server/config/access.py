"""Who may call the service: its token and certificates, as the parent reads them for its shards."""

import ipaddress
import logging
import os
import secrets

from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.net import credentials
from apex_replay_server.config.plan import Secrets
from apex_replay_server.config.settings import ServiceSettings

log = logging.getLogger("apex_replay_server")


def secrets_of(service: ServiceSettings) -> Secrets:
    """The files' contents. They reach a shard through a pipe, never its command line."""
    identity = credentials.read_identity("tls_", service.tls_cert, service.tls_key)
    client_ca = service.tls_client_ca
    if client_ca and not identity:
        raise InvalidInput("tls_client_ca needs tls_cert and tls_key")
    key, cert = identity or (None, None)
    return Secrets(
        token=credentials.read_token(service.token_file) if service.token_file else None,
        tls_key=key,
        tls_cert=cert,
        client_ca=credentials.read_authority("tls_client_ca", client_ca) if client_ca else None,
        dashboard_token=secrets.token_hex() if identity and service.http_port is not None else None,
    )


def warn_if_open(service: ServiceSettings) -> None:
    if os.environ.get(credentials.TOKEN_VARIABLE) and not service.token_file:
        log.warning("%s is for clients; the service needs a token_file", credentials.TOKEN_VARIABLE)
    try:
        is_loopback = ipaddress.ip_address(service.host).is_loopback
    except ValueError:
        is_loopback = service.host.lower() == "localhost"
    if not (is_loopback or service.token_file or service.tls_client_ca):
        log.warning(
            "listening on %s with no token_file and no tls_client_ca: anyone who can reach it can "
            "read and change the tables",
            service.host,
        )
