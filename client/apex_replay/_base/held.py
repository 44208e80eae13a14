"""What this process's open clients hold, and another of its clients must not miss.

An actor buffers steps, and a learner has updates to send and batches drawn ahead. A call that reads
or changes a whole table first has those stored or discarded, so that calls take effect in the order
in which the program made them.
"""

from collections.abc import Iterator
from typing import Protocol

from apex_replay._base import exits
from apex_replay._deadlines import Deadline
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.pacing import Urgency
from apex_replay_core import names


class Holder(Protocol):
    """The part of an actor or a learner that holds something. Any thread may call it."""

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None: ...

    def discard_held(self, deadline: Deadline) -> None: ...


def store(cluster: Cluster, deadline: Deadline, urgency: Urgency) -> None:
    for client in _clients_beside(cluster, deadline):
        client.store_held(deadline, urgency)


def discard_steps(cluster: Cluster, deadline: Deadline) -> None:
    for client in _clients_beside(cluster, deadline):
        if client.holds_steps:
            client.discard_held(deadline)


def discard_batches(cluster: Cluster, deadline: Deadline, is_cleared: bool) -> None:
    """For when items have been removed.

    A ratio has counted the batches as sampled and a queue has given them out, until a clear.
    """
    for client in _clients_beside(cluster, deadline):
        if not client.holds_steps and (is_cleared or not client.source.is_paced):
            client.discard_held(deadline)


def _clients_beside(cluster: Cluster, deadline: Deadline) -> Iterator[exits.OpenClient]:
    """Those of its table; or of its service, if it is for any table."""
    cluster.find(deadline)
    for client in exits.open_clients():
        is_of_table = cluster.table == names.ANY_TABLE or cluster.table in client.source.tables
        if is_of_table and cluster.has_same_service(client.cluster, deadline):
            yield client
