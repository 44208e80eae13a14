"""Waits for a shard that is down to answer again.

A channel backs off for up to two minutes from a name that does not resolve, and the kernel ever
longer from a host that does not answer. So a new channel joins the attempt every second.
"""

import threading
import time
from collections.abc import Callable

from apex_replay._remote.link import Link
from apex_replay_core.errors import ReplayTimeout, Unavailable
from apex_replay_core.transport import Reply, Transport
from apex_replay_proto.v1 import replay_pb2 as pb

_NEW_CHANNEL_EVERY_S = 1.0
_ATTEMPT_S = 5.0


def describe_when_back(
    link: Link, table: str, is_wanted: Callable[[], bool]
) -> pb.DescribeResponse:
    """The link is left with the transport that answered."""
    request, changed = pb.DescribeRequest(table=table), threading.Event()
    attempts: dict[Transport, Reply[pb.DescribeResponse]] = {}

    def begin(transport: Transport) -> None:
        attempts[transport] = transport.describe(request, _ATTEMPT_S, waits_to_connect=True)
        attempts[transport].when_done(changed.set)

    def end(transport: Transport) -> None:
        attempts.pop(transport).cancel()
        if transport is not link.transport:
            transport.close()

    try:
        begin(link.transport)
        next_at = time.monotonic() + _NEW_CHANNEL_EVERY_S
        while is_wanted():
            changed.wait(max(next_at - time.monotonic(), 0))
            changed.clear()
            for transport in [each for each, reply in attempts.items() if reply.is_done()]:
                try:
                    description = attempts[transport].result()
                    if transport is not link.transport:
                        link.replace_transport(transport)
                    return description
                except Unavailable as error:
                    link.note_problem(error)
                except ReplayTimeout:
                    pass
                finally:
                    end(transport)
            if time.monotonic() >= next_at:
                next_at = time.monotonic() + _NEW_CHANNEL_EVERY_S
                begin(link.new_transport())
        raise Unavailable("the client is closed")
    finally:
        for transport in list(attempts):
            end(transport)
