"""Tokens, keys and certificates, read and checked alike at both ends.

gRPC reports a bad file only as a failure to listen or connect, so they are checked here first. No
message ever holds a secret.
"""

import base64
import hashlib
import hmac
import os
import re
import ssl
from typing import Any

from apex_replay_core import text_files
from apex_replay_core.errors import InvalidInput

HEADER = "authorization"
TOKEN_VARIABLE = "APEX_REPLAY_TOKEN"
_MAX_TOKEN_LENGTH = 4096
_CERTIFICATE = re.compile(r"-----BEGIN (?:X509 )?CERTIFICATE-----([^-]*)-----END")
# The ssl module loads more types of key than gRPC can use, and does not tell a key's type. A
# certificate names its key's type by an object identifier, so the check looks for these.
_OWN_KEYS = {
    "RSA": "06092a864886f70d010101",
    "ECDSA P-256": "06082a8648ce3d030107",
    "ECDSA P-384": "06052b81040022",
}
# gRPC can check the signatures of a few more.
_AUTHORITY_KEYS = _OWN_KEYS | {
    "ECDSA P-224": "06052b81040021",
    "ECDSA P-521": "06052b81040023",
    "Ed25519": "300506032b65700321",  # with what follows in a key, as a signature has the same name
}
_USE_ANOTHER_KEY = "Make one with RSA of 2048 bits or more, ECDSA P-256 or ECDSA P-384."
# By OpenSSL's name for the reason.
_WEAKNESSES = {
    "EE_KEY_TOO_SMALL": "has too short a key",
    "CA_KEY_TOO_SMALL": "comes with an authority that has too short a key",
    "CA_MD_TOO_WEAK": "is signed with a hash as weak as SHA-1, where SHA-256 is needed",
}


def bearer(name: str, token: Any) -> str:
    """The header's value for this token."""
    # Text that was read from a file as plain UTF-8 still has the file's byte-order mark.
    text = token.removeprefix("\ufeff").strip() if isinstance(token, str) else ""
    if not (0 < len(text) <= _MAX_TOKEN_LENGTH and text.isascii() and text.isprintable()):
        raise InvalidInput(f"{name} must be one line of 1 to {_MAX_TOKEN_LENGTH} ASCII characters")
    return f"Bearer {text}"


def metadata_of(token: Any, name: str = "the token") -> tuple[tuple[str, str], ...]:
    """What a call sends for this token, if there is one."""
    return () if token is None else ((HEADER, bearer(name, token)),)


class ExpectedToken:
    """Checks headers against a service's token. It never changes, so any thread may use it."""

    def __init__(self, token: str) -> None:
        self._expected = _digest(bearer("token", token))

    def is_in(self, header: str | bytes) -> bool:
        return hmac.compare_digest(_digest(header), self._expected)


def _digest(value: str | bytes) -> bytes:
    # Digests have one length, so that the comparison's time does not tell the token's.
    return hashlib.sha256(value if isinstance(value, bytes) else value.encode()).digest()


def read_token(path: str | os.PathLike[str]) -> str:
    token = text_files.read_text("token file", path, is_secret=True).strip()
    bearer(f"the token in {path}", token)
    return token


def read_authority(name: str, path: str | os.PathLike[str]) -> str:
    """One usable certificate is enough, since a bundle may hold authorities of every kind."""
    pem = _read_certificates(name, path)
    certificates = _CERTIFICATE.findall(pem)
    if certificates and not any(_has_key(each, _AUTHORITY_KEYS) for each in certificates):
        raise InvalidInput(
            f"the authority in the {name} file {path} has a type of key whose signatures gRPC "
            f"cannot check. The types that work are {', '.join(_AUTHORITY_KEYS)}."
        )
    return pem


def _has_key(certificate: str, key_types: dict[str, str]) -> bool:
    der = base64.b64decode(certificate.encode())
    return any(bytes.fromhex(identifier) in der for identifier in key_types.values())


def _read_certificates(name: str, path: str | os.PathLike[str]) -> str:
    pem = text_files.read_text(f"{name} file", path)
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
    key_pem = text_files.read_text(f"{prefix}key file", key, is_secret=True)
    cert_pem = _read_certificates(f"{prefix}cert", cert)
    first = _CERTIFICATE.search(cert_pem)  # any others are its authorities
    if first and not _has_key(first[1], _OWN_KEYS):
        raise InvalidInput(
            f"the certificate in the {prefix}cert file {cert} has a type of key that gRPC cannot "
            f"use. {_USE_ANOTHER_KEY}"
        )
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(os.path.expanduser(cert), os.path.expanduser(key), password="")
    except ssl.SSLError as error:
        if weakness := _WEAKNESSES.get(error.reason):
            raise InvalidInput(
                f"the certificate in the {prefix}cert file {cert} {weakness}. {_USE_ANOTHER_KEY}"
            ) from None
        raise InvalidInput(
            f"the {prefix}key file {key} must hold the key of the certificate in {cert}, in PEM "
            "form and with no password"
        ) from None
    return key_pem, cert_pem
