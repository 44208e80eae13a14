"""How a shard's process and its parent talk.

The parent writes the plan to the shard's standard input, and later one more line to make it stop.
While the shard starts, it writes messages to standard output, each as one line of JSON: any number
of `Logged`, and then `Ready` or `Failed`.
"""

import dataclasses
import json
import os
import sys
from dataclasses import dataclass
from typing import Literal

UNSAVED = 3  # the exit status of a shard whose last save failed


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


@dataclass(frozen=True)
class Ready:
    plain_address: str  # with TLS, where it also answers without; otherwise empty


@dataclass(frozen=True)
class Failed:
    cause: Literal["input", "port", "other"]
    reason: str


Message = Logged | Ready | Failed
_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in (Logged, Ready, Failed)}
_START = b'{"message": '


def encode(message: Message) -> bytes:
    values = {"message": type(message).__name__, **dataclasses.asdict(message)}
    return json.dumps(values).encode() + b"\n"


def decode(line: bytes) -> Message | None:
    """None for a line that something else in the process printed."""
    if not line.startswith(_START):
        return None
    values = json.loads(line)
    return _KINDS[values.pop("message")](**values)


def take_input() -> int:
    """Moves a child's standard input to a descriptor of its own, for a thread to wait on.

    On Windows, a library that is being loaded hangs while standard input is being read.
    """
    pipe = os.dup(sys.stdin.fileno())
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    return pipe
