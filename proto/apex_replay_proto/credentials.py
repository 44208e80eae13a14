"""Tokens, keys and certificates, read and checked alike at both ends.

gRPC reports a bad file only as a failure to listen or connect, so they are checked here first. No
message ever holds a secret.
"""

import os
import ssl
from typing import Any

from apex_replay_proto import files
from apex_replay_proto.errors import InvalidInput

HEADER = "authorization"
TOKEN_VARIABLE = "APEX_REPLAY_TOKEN"
_MAX_TOKEN_LENGTH = 4096


def bearer(name: str, token: Any) -> str:
    """The header's value for this token."""
    text = token.strip() if isinstance(token, str) else ""
    if not (0 < len(text) <= _MAX_TOKEN_LENGTH and text.isascii() and text.isprintable()):
        raise InvalidInput(f"{name} must be one line of 1 to {_MAX_TOKEN_LENGTH} ASCII characters")
    return f"Bearer {text}"


def read_token(path: str | os.PathLike[str]) -> str:
    token = files.read_text("token file", path).strip()
    bearer(f"the token in {path}", token)
    return token


def read_authority(name: str, path: str | os.PathLike[str]) -> str:
    pem = files.read_text(f"{name} file", path)
    try:
        # Bundles have comments between their certificates, which need not be ASCII.
        ascii_pem = pem.encode("ascii", "ignore").decode()
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=ascii_pem)
    except (ssl.SSLError, ValueError):
        raise InvalidInput(f"the {name} file {path} holds no certificate in PEM form") from None
    return pem


def read_identity(prefix: str, cert: Any, key: Any) -> tuple[str, str] | None:
    """A private key and its certificate. `prefix` starts the names of the two options."""
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise InvalidInput(f"{prefix}cert and {prefix}key go together: give both or neither")
    pems = files.read_text(f"{prefix}key file", key), read_authority(f"{prefix}cert", cert)
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(os.path.expanduser(cert), os.path.expanduser(key), password="")
    except ssl.SSLError:
        raise InvalidInput(
            f"the {prefix}key file {key} must hold the key of the certificate in {cert}, in PEM "
            "form and with no password"
        ) from None
    return pems
