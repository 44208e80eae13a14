"""The parent's handle on one shard's process."""

import contextlib
import logging
import os
import subprocess
import sys
import threading
from typing import Any

from apex_replay_proto.errors import InvalidInput, Unavailable
from apex_replay_server.config import handshake
from apex_replay_server.config.handshake import Failed, Logged, Ready
from apex_replay_server.config.plan import ShardPlan

log = logging.getLogger("apex_replay_server")

_SILENCE_S = 60.0  # a shard that says nothing for this long while it starts is killed
_STOP_TIMEOUT_S, _SAVING_TIMEOUT_S = 5.0, 60.0
# glibc otherwise returns the buffers of large messages to the system, and every new one then pays
# for its page faults. Other allocators ignore these.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# Options of Popen with which Ctrl-C goes only to the parent, which decides.
DETACHED: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


class PortTaken(Unavailable):
    pass


class ShardProcess:
    """Owns one shard's process: a fresh interpreter, since gRPC does not survive a fork.

    It has no lock. The thread that starts it waits for it. After that its monitor thread uses it,
    and `Server.close` asks it to stop under the Server's lock.
    """

    def __init__(self, plan: ShardPlan) -> None:
        self.plan = plan
        self.plain_address = ""  # with TLS, once it is ready
        self.log_fields = {"shard": plan.shard_index}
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
            self._process.stdin.write(plan.to_json().encode() + b"\n")

    def wait_until_ready(self) -> None:
        while isinstance(message := self._next_message(), Logged):
            log.log(message.level, "%s", message.text, extra=self.log_fields)
        if isinstance(message, Ready):
            self.plain_address = message.plain_address
            return
        failed = message or Failed("other", f"it ended with status {self._process.wait()}")
        if failed.cause == "input":
            raise InvalidInput(failed.reason)
        kind = PortTaken if failed.cause == "port" else Unavailable
        raise kind(f"the shard on {self.plan.address} did not start: {failed.reason}")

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
            self._process.wait(_SAVING_TIMEOUT_S if self.plan.data_dir else _STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            log.error("the shard on %s did not stop, and is killed", self.plan.address)
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()

    def _next_message(self) -> handshake.Message | None:
        """None once the process has ended."""
        assert self._process.stdout is not None
        watchdog = threading.Timer(_SILENCE_S, self._process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            return next(filter(None, map(handshake.decode, self._process.stdout)), None)
        finally:
            watchdog.cancel()
