"""The parent's handle on one shard's process."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
from typing import Any

from apex_replay_proto.errors import InvalidInput, Unavailable

log = logging.getLogger("apex_replay_server")

UNSAVED = 3  # the exit status of a shard whose last save failed
_SILENCE_S = 60.0  # the longest, while it starts
_STOP_TIMEOUT_S, _SAVING_TIMEOUT_S = 5.0, 60.0
# glibc otherwise returns the buffers of large messages to the system, and every new one then pays
# for its page faults. Other allocators ignore these.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# Options of Popen with which Ctrl-C goes only to the parent, which decides.
DETACHED: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


def take_input() -> int:
    """Moves a child's standard input to a descriptor of its own, for a thread to wait on.

    On Windows, a library that is being loaded hangs while standard input is being read.
    """
    pipe = os.dup(sys.stdin.fileno())
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    return pipe


class PortTaken(Unavailable):
    pass


class ShardProcess:
    """A fresh interpreter, never a fork, which gRPC does not survive."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan
        self.plain_address = ""  # with TLS, once it is ready
        self.log_fields = {"shard": plan["identity"]["shard_index"]}
        environment = {**_ALLOCATOR, **os.environ, "OPENBLAS_NUM_THREADS": "1"}
        # The parent's path finds this package however it got there; -P keeps the working folder,
        # where a stray random.py could lie, off the front of it.
        code = (
            f"import sys; sys.path += {[str(entry) for entry in sys.path]!r}; "
            "from apex_replay_server.shard.main import main; main()"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=environment,
            **DETACHED,
        )
        self.pid = self._process.pid
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # it has gone, which wait_until_ready will say
            self._process.stdin.write(json.dumps({**plan, "parent": os.getpid()}).encode() + b"\n")

    def wait_until_ready(self) -> None:
        while "level" in (said := self._next_message()):
            log.log(said["level"], "%s", said["text"], extra=self.log_fields)
        if said.get("is_input"):
            raise InvalidInput(said["error"])
        if "ready" not in said:
            reason = said.get("error") or f"it ended with status {self._process.wait()}"
            kind = PortTaken if said.get("is_port") else Unavailable
            raise kind(f"the shard on {self.plan['address']} did not start: {reason}")
        self.plain_address = said["plain_address"]

    def exit_status(self) -> int | None:
        return self._process.poll()

    def ask_to_stop(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # it has gone, or been asked before
            self._process.stdin.write(b"\n")
        self._process.stdin.close()

    def stop(self) -> None:
        assert self._process.stdout is not None
        self.ask_to_stop()
        try:
            self._process.wait(_SAVING_TIMEOUT_S if self.plan["data_dir"] else _STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            log.error("the shard on %s did not stop, and is killed", self.plan["address"])
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()

    def _next_message(self) -> dict[str, Any]:
        """Empty once the process has ended."""
        assert self._process.stdout is not None
        watchdog = threading.Timer(_SILENCE_S, self._process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            line = next((line for line in self._process.stdout if line.startswith(b'{"')), b"{}")
        finally:
            watchdog.cancel()
        message: dict[str, Any] = json.loads(line)
        return message
