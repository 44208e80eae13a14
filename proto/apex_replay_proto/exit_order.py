"""At the end of a program, its clients close before the service that it started for them.

`atexit` alone would stop the service first, and what the clients still held would be lost.
"""

import atexit
from collections.abc import Callable, Collection

# The client library adds a function here, which closes its clients of a service on these ports.
client_closers: list[Callable[[Collection[int]], None]] = []


def close_at_exit(close: Callable[[], None], ports: Collection[int]) -> Callable[[], None]:
    """For a service. Returns a function that cancels this."""

    def close_in_order() -> None:
        try:
            for close_clients in client_closers:
                close_clients(ports)
        finally:
            close()

    atexit.register(close_in_order)
    return lambda: atexit.unregister(close_in_order)
