"""Warnings that would otherwise repeat at every step or batch."""

import logging
from collections.abc import Callable

# Takes a topic and a message.
Warn = Callable[[str, str], None]


class WarnOnce:
    """Owns the topics that one client has warned of. Any thread may call it, with no lock."""

    def __init__(self) -> None:
        self._topics: dict[str, object] = {}

    def __call__(self, topic: str, message: str) -> None:
        first = object()
        if self._topics.setdefault(topic, first) is first:
            logging.getLogger("apex_replay").warning("%s", message)


def never_warn(topic: str, message: str) -> None:
    pass
