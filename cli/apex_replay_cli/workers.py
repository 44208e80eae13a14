"""Actor and learner processes, from the parent's side and from their own.

A worker reports in lines of JSON on its standard output. Nothing is ever written to its standard
input, which therefore ends exactly when the parent does, however that dies.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, Self

import apex_replay as ar

_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)


class Worker:
    """Runs a module of apex_replay_cli in a fresh interpreter, as gRPC does not survive a fork.

    It owns the process, and a thread that reads its output. Only the command's thread calls it.
    """

    def __init__(self, name: str, module: str, **arguments: Any) -> None:
        self.name = name
        self.latest: dict[str, float] = {}  # of each figure that it has reported
        self._process = subprocess.Popen(
            # -P keeps the working folder, where a stray random.py could lie, off the path.
            [sys.executable, "-P", "-m", f"{__package__}.{module}", json.dumps(arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD,
            # So that Ctrl-C goes only to the parent. Each system ignores the other's argument.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._reader = threading.Thread(target=self._read, name=name, daemon=True)
        self._reader.start()

    def is_running(self) -> bool:
        """Raises if it has failed."""
        status = self._process.poll()
        if status:
            how = f"signal {-status}" if status < 0 else f"exit status {status}"
            raise ar.ReplayError(f"{self.name} died ({how})")
        return status is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:  # closes the pipes, and waits
            self._process.kill()  # it holds nothing worth saving
            self._reader.join()

    def _read(self) -> None:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            if line.startswith(b"{"):  # an imported library may print, too
                self.latest = self.latest | json.loads(line)


def work(job: Callable[..., None]) -> None:
    """A worker's main function: calls `job` with the arguments given to its Worker."""
    # On Windows, a library that is being loaded hangs while standard input is being read.
    pipe = os.dup(sys.stdin.fileno())
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())

    def end_with_parent() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        job(**json.loads(sys.argv[1]))
    except ar.ReplayError as error:
        sys.exit(f"Error: {error}")


def report(**figures: float) -> None:
    try:
        # One short write is atomic, so a worker that is killed leaves no half of a line.
        os.write(sys.stdout.fileno(), f"{json.dumps(figures)}\n".encode())
    except OSError:  # the parent has gone
        os._exit(1)
