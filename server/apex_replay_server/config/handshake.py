"""How a shard's process and its parent talk.

Each line is one message, in JSON. The parent writes the plan to the shard's standard input. While
the shard starts, it writes to standard output any number of `Logged`, and then `Ready` or `Failed`.
After that the parent may write an `Order`, which the shard answers with any number of `Working`,
and then `Done` or `Failed`. An empty line makes the shard stop.

A shard whose plan `waits_for_consent` pauses in its start, once it has read its data directory. It
writes `Done`, answers each order "measure" with another, and goes on at the order "apply".
"""

import dataclasses
import json
import os
import signal
import sys
from dataclasses import dataclass
from typing import Literal, get_args

from apex_replay_core.errors import InvalidInput
from apex_replay_server.config.consent import Fit, Fits, Sizes
from apex_replay_server.config.plan import TablePlan, as_text, tables_from_json

UNSAVED = 3  # the exit status of a shard whose last save failed
# What terminals and schedulers send to every process of a job. A shard ignores these: its parent
# may still need it for a last snapshot, and it stops when its parent says so or is gone.
JOB_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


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

    @classmethod
    def of(cls, error: Exception) -> "Failed":
        return cls(
            "input" if isinstance(error, InvalidInput) else "other", " ".join(str(error).split())
        )


@dataclass(frozen=True)
class Working:
    pass


@dataclass(frozen=True)
class Done:
    fits: Fits = dataclasses.field(default_factory=dict)  # of the change that is under way


@dataclass(frozen=True)
class Order:
    """A step of a change of the tables (shard/reconfiguring.py), or a note for `status`."""

    step: Literal["check", "measure", "prepare", "apply", "abandon", "note"]
    tables: dict[str, TablePlan] = dataclasses.field(default_factory=dict)
    problem: str = ""  # why the config file is not applied
    sizes: Sizes = dataclasses.field(default_factory=dict)

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), default=as_text).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> "Order":
        values = json.loads(line)
        return cls(**values | {"tables": tables_from_json(values["tables"])})


Message = Logged | Ready | Failed | Working | Done
_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}
_START = b'{"message": '


def encode(message: Message) -> bytes:
    values = {"message": type(message).__name__, **dataclasses.asdict(message)}
    return json.dumps(values).encode() + b"\n"


def decode(line: bytes) -> Message | None:
    """None for a line that something else in the process printed."""
    if not line.startswith(_START):
        return None
    values = json.loads(line)
    if "fits" in values:
        values["fits"] = {table: Fit(**fit) for table, fit in values["fits"].items()}
    return _KINDS[values.pop("message")](**values)


def take_input() -> int:
    """Moves a child's standard input to a descriptor of its own, for a thread to wait on.

    On Windows, a library that is being loaded hangs while standard input is being read.
    """
    pipe = os.dup(sys.stdin.fileno())
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    return pipe
