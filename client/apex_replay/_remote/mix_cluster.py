"""A learner's connections to the tables of a mix, which a draw uses as it does those to one."""

from collections.abc import Callable

from apex_replay._deadlines import Deadline, Obstacle
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.link import Link
from apex_replay._remote.waits import Condition
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import ReplayError
from apex_replay_proto.v1 import replay_pb2 as pb


class MixCluster:
    """Owns a Cluster for each table but the first, with which it closes. It has no lock of its own.

    Its links are those of each table in turn.
    """

    is_queue = False  # a mix refuses one

    def __init__(self, clusters: list[Cluster]) -> None:
        self.clusters, self._first = clusters, clusters[0]
        self.given, self.is_local = self._first.given, self._first.is_local
        self.tables = tuple(cluster.table for cluster in clusters)
        self.listeners = self._first.listeners
        self.listeners.append(self._close_with_first)

    @property
    def is_closed(self) -> bool:
        return self._first.is_closed

    @property
    def is_forked(self) -> bool:
        return self._first.is_forked

    @property
    def is_paced(self) -> bool:
        return any(cluster.is_paced for cluster in self.clusters)

    @property
    def schema(self) -> Schema | None:
        """Of any of the tables, to estimate sizes by."""
        return next((cluster.schema for cluster in self.clusters if cluster.schema), None)

    @property
    def shards(self) -> list[Link]:
        return _joined([cluster.shards for cluster in self.clusters])

    def live(self) -> list[Link]:
        return _joined([cluster.live() for cluster in self.clusters])

    def obstacle(self) -> ReplayError:
        return next((c for c in self.clusters if not c.live()), self._first).obstacle()

    def note_fork(self) -> None:
        for cluster in self.clusters[1:]:
            cluster.note_fork()

    def try_to_find(self, deadline: Deadline) -> bool:
        return all(cluster.try_to_find(deadline) for cluster in self.clusters)

    def wait_for_live(self, deadline: Deadline) -> list[Link]:
        return _joined([cluster.wait_for_live(deadline) for cluster in self.clusters])

    def wait(
        self,
        changed: Condition,
        is_done: Callable[[], object],
        obstacle: Obstacle,
        deadline: Deadline,
    ) -> None:
        self._first.wait(changed, is_done, obstacle, deadline)

    def note_stats(self, link: Link, stats: pb.Stats) -> None:
        self._owner(link).note_stats(link, stats)

    def mark_down(self, link: Link, problem: object) -> None:
        self._owner(link).mark_down(link, problem)

    def _owner(self, link: Link) -> Cluster:
        return next(cluster for cluster in self.clusters if link in cluster.shards)

    def _close_with_first(self) -> None:
        for cluster in self.clusters[1:] if self.is_closed else ():
            cluster.close()


# What a reader draws from.
Source = Cluster | MixCluster


def _joined(links: list[list[Link]]) -> list[Link]:
    """None of them, unless every table has some."""
    return [link for own in links for link in own] if all(links) else []
