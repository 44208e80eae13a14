"""Names the type of a certificate's key, which the ssl module does not tell."""

import base64
import re

_PEM = re.compile(r"-----BEGIN (?:X509 )?CERTIFICATE-----([^-]*)-----END")
_VERSION_TAG, _IDENTIFIER_TAG = 0xA0, 0x06
# Object identifiers, as DER encodes them.
_ELLIPTIC_CURVE = "2a8648ce3d0201"
_ALGORITHMS = {
    "2a864886f70d010101": "RSA",
    "2a864886f70d01010a": "RSA-PSS",
    "2a8648ce380401": "DSA",
    "2b6570": "Ed25519",
    "2b6571": "Ed448",
}
_CURVES = {
    "2b81040021": "ECDSA P-224",
    "2a8648ce3d030107": "ECDSA P-256",
    "2b81040022": "ECDSA P-384",
    "2b81040023": "ECDSA P-521",
    "2b8104000a": "ECDSA secp256k1",
    "2b2403030208010107": "ECDSA brainpoolP256r1",
    "2b240303020801010b": "ECDSA brainpoolP384r1",
    "2b240303020801010d": "ECDSA brainpoolP512r1",
    "2a811ccf5501822d": "SM2",
}


def key_kinds(pem: str) -> list[str]:
    """The type of key of each certificate, such as "RSA". Empty if one is not in strict DER."""
    try:
        return [_key_kind(base64.b64decode(body)) for body in _PEM.findall(pem)]
    except (ValueError, IndexError):
        return []


def _key_kind(der: bytes) -> str:
    """The fields are those of RFC 5280, section 4.1."""
    certificate = _elements(der)[0][1]
    signed = _elements(certificate)[0][1]
    # The serial number, signature algorithm, issuer, validity and subject come before the key.
    key_info = [value for tag, value in _elements(signed) if tag != _VERSION_TAG][5]
    (_, algorithm), *parameters = _elements(_elements(key_info)[0][1])
    if algorithm.hex() != _ELLIPTIC_CURVE:
        return _ALGORITHMS.get(algorithm.hex(), "other than RSA or ECDSA")
    tag, curve = parameters[0]
    if tag != _IDENTIFIER_TAG:
        return "ECDSA with explicit curve parameters"
    return _CURVES.get(curve.hex(), "ECDSA on an uncommon curve")


def _elements(der: bytes) -> list[tuple[int, bytes]]:
    """The tag and the contents of each of a run of DER elements."""
    elements, at = [], 0
    while at < len(der):
        tag, size, at = der[at], der[at + 1], at + 2
        if size >= 0x80:  # then the size follows, in this many bytes
            end = at + size - 0x80
            size, at = int.from_bytes(der[at:end]), end
        elements.append((tag, der[at : at + size]))
        at += size
    return elements
