"""What a client's thread does while it waits for a shard that is down.

The shard may come back where it was. In a rendezvous it may be announced at another place, and its
link then moves there. If the service has another number of shards by then, all links are replaced.
"""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from apex_replay._deadlines import deadline_in, log
from apex_replay._remote.discovery import DESCRIBE_S, NEW_CHANNEL_EVERY_S
from apex_replay._remote.grpc_calls import GrpcReply
from apex_replay._remote.grpc_transport import GrpcTransport
from apex_replay._remote.link import Link
from apex_replay_core.errors import (
    AccessDenied,
    InvalidInput,
    ReplayError,
    ReplayTimeout,
    Unavailable,
)
from apex_replay_core.net.rendezvous import Rendezvous
from apex_replay_proto.v1 import replay_pb2 as pb

if TYPE_CHECKING:
    from apex_replay._remote.cluster import Cluster

_PAUSE_S = 0.2


def probe(cluster: "Cluster", link: Link) -> None:
    """Returns once the shard is up, its link is retired, or the client is closed."""
    while cluster.needs(link):
        try:
            if description := _wait_for_return(cluster, link):
                cluster.mark_up(link, description)
                break
        except ReplayError as error:
            if isinstance(error, InvalidInput | AccessDenied) and str(error) != link.problem:
                log.warning("shard %d stays down: %s", link.index, error)
            link.note_problem(error)
            time.sleep(_PAUSE_S)
    if cluster.guard.is_closed:
        link.transport.close()  # it may be a new one


def _wait_for_return(cluster: "Cluster", link: Link) -> pb.DescribeResponse | None:
    """None if the link is no longer needed, or if its shard has been announced elsewhere."""
    rendezvous = cluster.given if isinstance(cluster.given, Rendezvous) else None
    if rendezvous:
        if len(rendezvous.places()) != len(cluster.shards):
            cluster.find_again(link, None)
            return None
        _follow_move(cluster, link, rendezvous)

    def is_wanted() -> bool:
        has_moved = rendezvous and rendezvous.place_of(link.index) != link.place
        return cluster.needs(link) and not has_moved

    description = _describe_when_back(link, cluster.table, is_wanted)
    # While other shards go on, one with another count is a stranger, and is refused as such.
    if description and description.shard_count != len(cluster.shards) and _is_all_down(cluster):
        cluster.find_again(link, link.address)
        return None
    return description


def _follow_move(cluster: "Cluster", link: Link, rendezvous: Rendezvous) -> None:
    if (place := rendezvous.place_of(link.index)) == link.place:
        return
    # Shards that a later start has displaced must never be used together with that start's.
    announced = rendezvous.places()
    for other in cluster.shards:
        if other.place not in announced:
            cluster.mark_down(other, f"{other.address} is no longer announced")
    if _is_all_down(cluster):
        cluster.note_new_start()
    link.move_to(place)


def _is_all_down(cluster: "Cluster") -> bool:
    """It asks the shards, since an idle client does not notice that they have gone."""
    links = [link for link in cluster.shards if link.is_up]
    try:
        return not cluster.describe(links, deadline_in(DESCRIBE_S))
    except ReplayTimeout:  # one is frozen, which must not keep another from coming back
        return False


def _describe_when_back(
    link: Link, table: str, is_wanted: Callable[[], bool]
) -> pb.DescribeResponse | None:
    """Waits for a shard that is down to answer, and returns None once that is no longer wanted.

    The link keeps the transport that reached it.
    """
    request = pb.DescribeRequest(table=table)
    changed = threading.Event()
    attempts: dict[GrpcTransport, GrpcReply[pb.DescribeResponse]] = {}

    def begin(transport: GrpcTransport) -> None:
        attempts[transport] = transport.describe(request, DESCRIBE_S, waits_to_connect=True)
        attempts[transport].when_done(changed.set)

    def end(transport: GrpcTransport) -> None:
        attempts.pop(transport).cancel()
        if transport is not link.transport:
            transport.close()

    try:
        begin(link.transport)
        next_at = time.monotonic() + NEW_CHANNEL_EVERY_S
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
                next_at = time.monotonic() + NEW_CHANNEL_EVERY_S
                begin(link.new_transport())
        return None
    finally:
        for transport in list(attempts):
            end(transport)
