"""Worker processes that report their failures, and never outlive their parent."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self

from apex_replay import ReplayError

# A fork of a process that has used gRPC may hang.
_CONTEXT = multiprocessing.get_context("spawn")
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_TERMINATED = 143


class Workers:
    """A context manager, which kills the workers that still run at its end."""

    def __init__(self) -> None:
        self._workers: list[tuple[BaseProcess, Connection]] = []

    def start(self, name: str, work: Callable[..., None], *args: Any) -> None:
        receiver, sender = _CONTEXT.Pipe(duplex=False)
        process = _CONTEXT.Process(target=_run, args=(sender, work, args), name=name, daemon=True)
        with _inherited_settings():
            process.start()
            self._workers.append((process, receiver))
        sender.close()

    def any_running(self) -> bool:
        """Raises if a worker has failed."""
        statuses = [process.exitcode for process, _ in self._workers]
        for (process, receiver), status in zip(self._workers, statuses, strict=True):
            if status:
                reason = f"it ended with status {status}"
                with contextlib.suppress(EOFError):
                    reason = receiver.recv_bytes().decode()
                raise ReplayError(f"{process.name} failed: {reason}")
        return None in statuses

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process, _receiver in self._workers:
            process.kill()
        for process, receiver in self._workers:
            process.join()
            receiver.close()


def exit_on_sigterm() -> None:
    """Makes SIGTERM unwind the stack as Ctrl-C does, so that clean-ups run."""

    def leave(*_: object) -> None:
        raise SystemExit(_TERMINATED)

    signal.signal(signal.SIGTERM, leave)


@contextlib.contextmanager
def _inherited_settings() -> Iterator[None]:
    """A worker has these from birth: one BLAS thread, and Ctrl-C left to its parent."""
    added = {name: value for name, value in _ONE_THREAD.items() if name not in os.environ}
    os.environ.update(added)
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for name in added:
            del os.environ[name]


def _run(sender: Connection, work: Callable[..., None], args: tuple[Any, ...]) -> None:
    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        work(*args)
    except ReplayError as error:
        sender.send_bytes(str(error)[:2000].encode())
        raise SystemExit(1) from None
