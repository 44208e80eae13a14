"""Checks a header against the service's token, for the shards and the HTTP port alike."""

import hashlib
import hmac

from apex_replay_core.net import credentials


class Token:
    """Holds the token's digest, which never changes, so any thread may use it."""

    def __init__(self, token: str) -> None:
        self._expected = _digest(credentials.bearer("token", token))

    def is_in(self, header: str | bytes) -> bool:
        return hmac.compare_digest(_digest(header), self._expected)


def _digest(value: str | bytes) -> bytes:
    # Digests have one length, so that the comparison's time does not tell the token's.
    return hashlib.sha256(value if isinstance(value, bytes) else value.encode()).digest()
