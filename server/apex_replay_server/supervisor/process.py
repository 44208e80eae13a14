"""The parent's handle on one shard's process."""

import contextlib
import logging
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeVar

from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_server.config import handshake
from apex_replay_server.config.consent import Fits
from apex_replay_server.config.handshake import Done, Failed, Logged, Order, Ready
from apex_replay_server.config.plan import ShardPlan

log = logging.getLogger("apex_replay_server")

_SILENCE_S = 60.0  # a shard that says nothing for this long while it starts is killed
_ANSWER_S = 10.0  # for a sign of life, after an order
_STOP_TIMEOUT_S = 5.0
_SAVING_TIMEOUT_S = 60.0
# glibc otherwise returns the buffers of large messages to the system, and every new one then pays
# for its page faults. Other allocators ignore these.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# Options of Popen with which Ctrl-C goes only to the parent, which decides.
DETACHED: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


Expected = TypeVar("Expected", Done, Ready)


class PortTaken(Unavailable):
    pass


@contextlib.contextmanager
def _job_signals_blocked() -> Iterator[None]:
    """Blocks them in this thread only. A child inherits that, until it ignores the signals."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, handshake.JOB_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class ShardProcess:
    """Owns one shard's process: a fresh interpreter, since gRPC does not survive a fork.

    It has no lock. The thread that starts it waits for it. After that its monitor thread uses it,
    and `Server.close` asks it to stop under the Server's lock. One thread at a time gives orders.
    """

    def __init__(self, plan: ShardPlan) -> None:
        self.plan = plan
        self.plain_address = ""  # with TLS, once it is ready
        self.is_ready = False
        self._answers = queue.SimpleQueue[handshake.Message | None]()
        self._reader = threading.Thread(
            target=self._read_answers, name="apex-replay orders", daemon=True
        )
        self._unanswered = 0  # orders
        self.log_fields = {"shard": plan.shard_index}
        environment = {**_ALLOCATOR, **os.environ, "OPENBLAS_NUM_THREADS": "1"}
        environment["PYTHONUTF8"] = str(sys.flags.utf8_mode)  # so that both spell a path alike
        # The parent's path finds this package however it got there; -P keeps the working folder,
        # where a stray random.py could lie, off the front of it.
        code = (
            f"import sys; sys.path += {[str(entry) for entry in sys.path]!r}; "
            "from apex_replay_server.rpc.main import main; main()"
        )
        with _job_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=environment,
                **DETACHED,
            )
        self.pid = self._process.pid
        self._write(plan.to_json().encode() + b"\n")

    def wait_for_fits(self) -> Fits:
        """During a start that `waits_for_consent`."""
        return self._wait_during_start(Done).fits

    def give_during_start(self, order: Order) -> None:
        self._write(order.encode())

    def wait_until_ready(self) -> None:
        self.plain_address = self._wait_during_start(Ready).plain_address
        self.is_ready = True

    def _wait_during_start(self, expected: type[Expected]) -> Expected:
        while isinstance(message := self._next_message(), Logged):
            log.log(message.level, "%s", message.text, extra=self.log_fields)
        if isinstance(message, expected):
            return message
        failed = (
            message
            if isinstance(message, Failed)
            else Failed("other", f"it ended with status {self._process.wait()}")
        )
        if failed.cause == "input":
            raise InvalidInput(failed.reason)
        kind = PortTaken if failed.cause == "port" else Unavailable
        raise kind(f"the shard on {self.plan.address} did not start: {failed.reason}")

    def check_free(self) -> None:
        """Raises Unavailable unless the shard can take an order now."""
        with contextlib.suppress(queue.Empty):
            while self._unanswered:
                if isinstance(self._answers.get_nowait(), Done | Failed):
                    self._unanswered -= 1
        if not self.is_ready or self._unanswered or self.exit_status() is not None:
            raise Unavailable(f"the shard on {self.plan.address} is not answering; try again")

    def give(self, order: Order) -> None:
        with contextlib.suppress(RuntimeError):  # the thread has been started
            self._reader.start()
        self._unanswered += 1
        self._write(order.encode())

    def wait_for_answers(self, at_most_s: float = math.inf) -> Fits:
        """Raises if the last order failed."""
        message = None
        end = time.monotonic() + at_most_s
        with contextlib.suppress(queue.Empty):
            while self._unanswered and time.monotonic() < end:
                if (message := self._answers.get(timeout=_ANSWER_S)) is None:
                    break
                if isinstance(message, Done | Failed):
                    self._unanswered -= 1
        if self._unanswered:
            raise Unavailable(f"the shard on {self.plan.address} is not answering; try again")
        if isinstance(message, Failed):
            raise (InvalidInput if message.cause == "input" else Unavailable)(message.reason)
        return message.fits if isinstance(message, Done) else {}

    def exit_status(self) -> int | None:
        return self._process.poll()

    def ask_to_stop(self) -> None:
        assert self._process.stdin is not None
        self._write(b"\n")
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
        if self._reader.ident:
            self._reader.join()
        self._process.stdout.close()

    def _write(self, line: bytes) -> None:
        assert self._process.stdin is not None
        # If the shard has gone or was asked to stop, the wait for its answer will say so.
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(line)

    def _read_answers(self) -> None:
        assert self._process.stdout is not None
        with contextlib.suppress(ValueError):  # the pipe was closed before this thread began
            for message in filter(None, map(handshake.decode, self._process.stdout)):
                self._answers.put(message)
        self._answers.put(None)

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
