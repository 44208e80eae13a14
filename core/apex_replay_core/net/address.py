"""Addresses as people write them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from apex_replay_core.errors import InvalidInput

DEFAULT_PORT = 50051

_FORM = re.compile(
    r"(?:grpc://)?(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?/?",
    re.IGNORECASE,
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Place:
    """Where a shard is. One that was found in a rendezvous has more than an address."""

    address: Address
    announcement_id: str = ""
    shard_index: int = 0
    token: str | None = field(default=None, repr=False)  # in place of the client's own

    @property
    def name(self) -> Address | int:
        """What the shards that follow each other here have in common."""
        return self.shard_index if self.announcement_id else self.address


def parse(text: str | Sequence[str]) -> list[Address]:
    """Reads one address or several: in a list, or separated by commas."""
    if isinstance(text, list | tuple) and all(isinstance(part, str) for part in text):
        text = ",".join(text)
    if not isinstance(text, str):
        raise InvalidInput(
            f"address is {text!r}, but must be text such as 'localhost:50051', or 'file:DIR' for "
            "a rendezvous"
        )
    parts = [part.strip() for part in text.split(",") if part.strip()]
    return [_parse_one(part) for part in parts or [""]]


def _parse_one(text: str) -> Address:
    match = _FORM.fullmatch(text)
    if match and not text.isdigit():
        port = int(match["port"] or DEFAULT_PORT)
        if 1 <= port <= 65535:
            return Address((match["ipv6"] or match["host"]).lower(), port)
    raise InvalidInput(
        f"address {text!r} must be host, host:port or [ipv6]:port, with a port from 1 to 65535"
    )
