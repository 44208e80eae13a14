"""Waits for a shard that is down to answer again.

A channel backs off for up to two minutes from a name that does not resolve, and the kernel ever
longer from a host that does not answer. So a new channel joins the attempt every second.
"""

import threading
import time
from collections.abc import Callable

from apex_replay._connection.link import Call, Link
from apex_replay_proto.errors import ReplayTimeout, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

_NEW_CHANNEL_EVERY_S = 1.0
_ATTEMPT_S = 5.0


def describe_when_back(
    link: Link, table: str, is_wanted: Callable[[], bool]
) -> pb.DescribeResponse:
    """The link is left with the channel that answered."""
    request, changed = pb.DescribeRequest(table=table), threading.Event()
    attempts: dict[Link, Call] = {}

    def begin(attempt: Link) -> None:
        attempts[attempt] = attempt.start("Describe", request, _ATTEMPT_S, wait=True)
        attempts[attempt].when_over(changed.set)

    def end(attempt: Link) -> None:
        attempts.pop(attempt).cancel()
        if attempt is not link:
            attempt.close()

    try:
        begin(link)
        next_at = time.monotonic() + _NEW_CHANNEL_EVERY_S
        while is_wanted():
            changed.wait(max(next_at - time.monotonic(), 0))
            changed.clear()
            for attempt in [attempt for attempt, call in attempts.items() if call.is_over()]:
                try:
                    description: pb.DescribeResponse = attempts[attempt].result()
                    if attempt is not link:
                        link.take_channel(attempt)
                    return description
                except Unavailable as error:
                    link.problem = str(error)
                except ReplayTimeout:
                    pass
                finally:
                    end(attempt)
            if time.monotonic() >= next_at:
                next_at = time.monotonic() + _NEW_CHANNEL_EVERY_S
                begin(link.twin())
        raise Unavailable("the client is closed")
    finally:
        for attempt in list(attempts):
            end(attempt)
