"""The background threads of a client of a service, and the condition that they wait on."""

import threading
from collections.abc import Callable


class Condition(threading.Condition):
    """A Condition that keeps a KeyboardInterrupt.

    Ctrl-C can end `wait` after it has released the lock and before it would take it back. The
    standard class then raises a RuntimeError in the place of the KeyboardInterrupt.
    """

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.release()
        except RuntimeError:
            if kind is None:
                raise

    def announce(self) -> None:
        with self:
            self.notify_all()


def start_thread(name: str, target: Callable[..., None], *args: object) -> threading.Thread:
    """A daemon, so that a script that forgets close() still exits."""
    thread = threading.Thread(target=target, args=args, name=f"apex-replay {name}", daemon=True)
    thread.start()
    return thread
