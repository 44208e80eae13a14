"""Takes a learner's params to a service, and from there to the actors, in the background."""

import sys
import time
from typing import NamedTuple

from apex_replay._deadlines import Deadline, deadline_in
from apex_replay._guard import Urgency
from apex_replay._params import PackedParams, Params, latest_version, no_params_yet
from apex_replay._remote import params_calls
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.link import Link
from apex_replay._remote.threads import Condition, start_thread
from apex_replay_core.errors import ReplayError, ReplayTimeout, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

# How often the publishing thread looks whether its params have gone with their shard.
_KEEP_S = 0.5
_LOOK_S = 2.0  # for a shard's answer to such a look
# One request waits this long for news before the watching thread looks at the other shards again.
_WATCH_S = 5.0
_MIN_REFETCH_S = 0.02
_MAX_REFETCH_S = 10.0


class _Stored(NamedTuple):
    """Params that a shard has taken."""

    packed: PackedParams
    version: int
    link: Link
    instance_id: int  # of the shard's run that took them


class RemoteParams:
    """A ParamsChannel. `publish` starts a thread that sends, and `poll` one that fetches.

    Those threads and the client's callers share its attributes under `_changed`.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._guard = cluster.guard
        self._changed = Condition()
        self._unsent: PackedParams | None = None
        self._kept: _Stored | None = None  # the last that `publish` sent, in case they are lost
        self._is_publishing = False
        self._untaken: Params | None = None
        self._version = 0  # no params up to this one are wanted
        self._polled_at = 0.0
        self._is_watching = False
        self.shares_memory = sys.platform == "linux"
        # By link, the instance_id of a shard whose memory this process could not open.
        self._out_of_reach: dict[Link, int] = {}
        cluster.listeners.append(self._changed.announce)

    # Publishing

    def publish_now(self, packed: PackedParams, deadline: Deadline) -> int:
        cluster = self._cluster
        while not (stored := self._send(packed, cluster.describe_live(deadline), deadline)):
            deadline.check(cluster.obstacle)
        return stored.version

    def publish(self, packed: PackedParams) -> None:
        packed = packed.copied()
        with self._changed:
            self._unsent = packed
            if not self._is_publishing:
                start_thread("publish", self._keep_published)
                self._is_publishing = True
            self._changed.notify_all()

    def flush(self, deadline: Deadline) -> None:
        obstacle = ReplayTimeout("waiting for the service to take the published params")
        self._cluster.wait(
            self._changed,
            lambda: self._unsent is None,
            lambda: self._unless_down(obstacle),
            deadline,
        )

    def finish(self, deadline: Deadline) -> None:
        self.flush(deadline)

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None:
        self.flush(deadline)

    def discard_held(self, deadline: Deadline) -> None:
        """Params outlast a clear of the items."""

    def forget(self, cleared_version: int) -> None:
        with self._changed:
            if self._kept and self._kept.version < cleared_version:
                self._kept = None
            if self._version < cleared_version:
                self._version = cleared_version
                self._untaken = None

    def _keep_published(self) -> None:
        while not self._guard.is_closed:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent or self._guard.is_closed, _KEEP_S)
                packed = self._unsent
                kept = self._kept
            try:
                if packed:
                    self._send_unsent(packed)
                elif kept and not self._guard.is_closed:
                    self._send_again_if_lost(kept)
            except Exception as error:
                self._guard.fail(error)
                self._note_done(packed, None)

    def _send_unsent(self, packed: PackedParams) -> None:
        deadline = deadline_in(None)
        if stored := self._send(packed, self._cluster.describe_live(deadline), deadline):
            self._note_done(packed, stored)

    def _note_done(self, packed: PackedParams | None, stored: _Stored | None) -> None:
        with self._changed:
            self._kept = stored
            if self._unsent is packed:
                self._unsent = None
            self._changed.notify_all()

    def _send_again_if_lost(self, kept: _Stored) -> None:
        """Params that have gone with their shard go to another, unless there is a later version.

        A clear and a restore each make a later version, so this undoes neither.
        """
        cluster = self._cluster
        if kept.link.is_up and kept.link.stats.instance_id == kept.instance_id:
            self.forget(self._cleared_version(kept.link))
            return
        if not (links := cluster.describe(cluster.live(), deadline_in(None))):
            return
        latest = latest_version(link.stats for link in links)
        if latest > kept.version:
            self._kept = None
        elif latest == kept.version:  # a data directory has brought them back
            link = max(links, key=lambda link: link.stats.params_version)
            self._kept = kept._replace(link=link, instance_id=link.stats.instance_id)
        elif self._kept is kept and (stored := self._send(kept.packed, links, deadline_in(None))):
            self._kept = stored

    def _cleared_version(self, link: Link) -> int:
        """Asks, since a learner that is idle hears no stats. A shard that is silent gives 0."""
        request = pb.DescribeRequest(table=self._cluster.table)
        try:
            return link.transport.describe(request, _LOOK_S).result().stats.params_cleared_version
        except ReplayError:
            return 0

    def _send(self, packed: PackedParams, live: list[Link], deadline: Deadline) -> _Stored | None:
        """Sends to the lowest of the shards that have just answered. None if that shard fails."""
        cluster = self._cluster
        link = live[0]
        instance_id = link.stats.instance_id
        latest = latest_version(shard.stats for shard in cluster.shards)
        first = pb.PublishParamsRequest(
            table=cluster.table, nest=packed.nest, above_version=latest, step=packed.step
        )
        link.note_transfer(packed.size_bytes)
        try:
            version = params_calls.publish(
                link.transport, first, packed.pieces, self.shares_memory, deadline.remaining_s()
            )
        except Unavailable as error:
            cluster.mark_down(link, error)
            return None
        return _Stored(packed, version, link, instance_id)

    # Fetching

    def fetch(self, newer_than: int, deadline: Deadline) -> Params | None:
        while True:
            self._guard.check_connected()
            link = self._best_shard(deadline)
            try:
                return self._fetch_from(link, newer_than, 0, deadline)
            except Unavailable as error:
                self._cluster.mark_down(link, error)

    def poll(self) -> Params | None:
        self._polled_at = time.monotonic()
        if self._untaken is None and self._is_watching:
            return None
        with self._changed:
            if not self._is_watching:
                self._is_watching = True
                start_thread("params", self._keep_watching)
            params, self._untaken = self._untaken, None
            if params:
                self._cluster.sender.params_version = params.version
            self._changed.notify_all()
            return params

    def wait_for_news(self, deadline: Deadline) -> None:
        self._cluster.wait(
            self._changed,
            lambda: self._untaken or self._guard.failure,
            lambda: self._unless_down(
                no_params_yet(self._cluster.table, self._cluster.sender.params_version)
            ),
            deadline,
        )

    def _keep_watching(self) -> None:
        link = None
        try:
            while not self._guard.is_closed:
                link = self._watch(link or self._best_shard(deadline_in(None)))
        except Exception as error:
            self._guard.fail(error)
        finally:
            self._is_watching = False
            if self._guard.is_closed:
                self._untaken = None

    def _watch(self, link: Link) -> Link | None:
        """Waits for news on one shard. Returns the shard if it had any."""
        try:
            params = self._fetch_from(link, self._version, _WATCH_S, deadline_in(None))
        except Unavailable as error:
            self._cluster.mark_down(link, error)
            return None
        if params is None:
            return None
        with self._changed:
            if params.version < self._version:  # they were cleared while they were on their way
                return link
            self._untaken = params
            self._version = params.version
            self._changed.notify_all()
            # Untaken params are replaced ever more rarely, so an actor that polls seldom gets
            # fresh ones without downloading every version.
            idle_s = time.monotonic() - self._polled_at
            self._changed.wait_for(
                lambda: self._untaken is None or self._guard.is_closed,
                min(max(idle_s / 2, _MIN_REFETCH_S), _MAX_REFETCH_S),
            )
        return link

    def _best_shard(self, deadline: Deadline) -> Link:
        """The one with the latest params; or else the lowest, where the next will be published."""
        links = self._cluster.describe_live(deadline)
        return max(links, key=lambda link: link.stats.params_version)

    def _fetch_from(
        self, link: Link, newer_than: int, wait_s: float, deadline: Deadline
    ) -> Params | None:
        table = self._cluster.table
        shard_run = link.stats.instance_id
        request = pb.FetchParamsRequest(table=table, newer_than=newer_than, wait_s=wait_s)
        request.takes_shared = self.shares_memory and self._out_of_reach.get(link) != shard_run
        link.note_transfer()
        try:
            return params_calls.fetch(link.transport, request, deadline.remaining_s())
        except params_calls.OutOfReach:
            self._out_of_reach[link] = shard_run
            request.takes_shared = False
            return params_calls.fetch(link.transport, request, deadline.remaining_s())

    def _unless_down(self, obstacle: ReplayError) -> ReplayError:
        return obstacle if self._cluster.live() else self._cluster.obstacle()
