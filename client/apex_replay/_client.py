"""The plain client."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apex_replay._access import TLS, File, Service
from apex_replay._base.client import BaseClient
from apex_replay._batch import Batch, keys_in, weighted
from apex_replay._connection.waits import pause
from apex_replay._flow.deadlines import Deadline
from apex_replay._info import TableInfo, table_info
from apex_replay._inputs.convert import key_column, real_option
from apex_replay._local.cluster import LocalCluster
from apex_replay._local.sampler import LocalSampler
from apex_replay._local.writer import LocalWriter
from apex_replay._params import Params
from apex_replay._publishing.watcher import fetch_latest
from apex_replay._sampling import lookup
from apex_replay._sampling.on_demand import OnDemandSampler
from apex_replay._sampling.reader import MAX_BETA, POLL_S, Normalization, Reader, Spec
from apex_replay._sampling.updates import Updates, apply_now
from apex_replay._windows import Window, window_at
from apex_replay._writing.inserter import Inserter
from apex_replay._writing.writer import Writer
from apex_replay_proto.v1 import replay_pb2 as pb


class Client(BaseClient):
    """Inserts, samples and updates any data. Each call returns once the service has applied it.

    Args:
        address: any one shard, as "host:port"; or every shard, separated by commas; or a Local.
        table: the table's name.
        token: the service's token, or the Path of its file. None reads APEX_REPLAY_TOKEN.
        tls: for a service with a certificate: a TLS, the file of the authority to trust, or True
            to trust the public ones.
        timeout: the seconds that one call may wait, or None for ever.

    A client may be made before its service starts, and shared between threads.
    """

    def __init__(
        self,
        address: Service,
        *,
        table: str = "replay",
        token: str | File | None = None,
        tls: TLS | File | bool | None = None,
        timeout: float | None = 60.0,
    ) -> None:
        super().__init__(address, table, token, tls, timeout)
        core = self._core
        cluster = self._cluster
        new_writer = LocalWriter if cluster.is_local else Writer
        self._inserter = Inserter(cluster, core.timeout_s, core.warn, new_writer)
        self._sampler: OnDemandSampler
        reader = Reader(cluster, core.warn)
        if isinstance(cluster, LocalCluster):
            self._sampler = LocalSampler(cluster, cluster, reader, core.check_open)
        else:
            self._sampler = OnDemandSampler(cluster, reader, core.check_open)
        core.finishers.append(self._sampler.finish)
        core.after_fork.append(self._sampler.reader.reseed)

    def insert(
        self, data: Mapping[str, Any], priorities: Any = None, episode: Any = None
    ) -> NDArray[np.int64]:
        """Stores items, and returns their keys.

        Args:
            data: a dict, which may nest dicts and tuples, of arrays with one row for each item.
                A table's first insert fixes their names, dtypes and shapes. Later ones are cast to
                those dtypes, if that at most rounds a float.
            priorities: one for each item, or one for all, taken as TD errors are. With None, the
                items get the highest priority in the table.
            episode: makes the items steps, from which a draw can cut windows. It is a name (an int
                or a str), or one for each row. This client's rows of one name follow each other,
                across calls, until one whose field `terminated` or `truncated` is true.
        """
        return self._inserter.insert(data, priorities, False, self._begin(), episode)

    def sample(
        self,
        batch_size: int,
        *,
        beta: float = 0.4,
        normalize: Normalization = "batch",
        stratified: bool = True,
        replace: bool = True,
        window: Window | None = None,
    ) -> Batch:
        """Draws a batch, once the table holds min_size items. The arguments are as for Learner."""
        deadline = self._begin()
        spec = Spec.checked(batch_size, normalize, stratified, replace, window_at(window, None))
        beta = real_option("beta", beta, 0, MAX_BETA)
        drawn = self._sampler.draw(spec, deadline)
        return weighted(drawn, beta, window, self._cluster.tables, self._core.warn)

    def update(self, keys: Any, td_errors: Any) -> int:
        """Sets the priorities of `keys` (or a Batch). Returns how many distinct keys were live."""
        cluster, deadline = self._cluster, self._begin()
        cluster.find(deadline)
        updates = Updates.checked(keys_in(keys, cluster.table), td_errors, len(cluster.shards))
        return sum(apply_now(cluster, part, deadline) for part in updates.in_requests())

    def get(self, keys: Any) -> dict[str, Any]:
        """The items with these keys (or a Batch's), in order. One that is gone is InvalidInput."""
        deadline, column = self._begin(), key_column(keys_in(keys, self._cluster.table))
        return lookup.get(self._cluster, column, self._sampler.reader.recycler, deadline)

    def trim(self) -> int:
        """Removes the oldest items down to the capacity, and returns their number."""
        cluster, deadline = self._cluster, self._begin()
        cluster.find(deadline)
        request = pb.TrimRequest(table=cluster.table)
        answers = cluster.call_all(
            cluster.shards,
            lambda link: link.transport.trim(request, deadline.remaining_s()),
            deadline,
        )
        return sum(answer.removed for answer in answers)

    def clear(self) -> None:
        """Removes every item and the schema, and sets the counters to 0. Params stay."""
        cluster, deadline = self._cluster, self._begin()
        cluster.find(deadline)
        request = pb.ClearRequest(table=cluster.table)
        cluster.call_all(
            cluster.shards,
            lambda link: link.transport.clear(request, deadline.remaining_s()),
            deadline,
        )
        cluster.schema = None

    def fetch_params(self) -> Params | None:
        """The latest params that a learner published, or None if there are none."""
        fetched = fetch_latest(self._cluster, self._begin())
        return Params(*fetched) if fetched else None

    def info(self) -> TableInfo:
        """Sizes and counters, in total and by shard. It does not wait for a shard that is down."""
        cluster, deadline = self._cluster, self._begin()
        cluster.find(deadline)
        deadline = deadline.at_least(1.0)  # a frozen shard may have taken all the time
        while not (answered := cluster.describe([s for s in cluster.shards if s.is_up], deadline)):
            cluster.check_reachable()
            pause(deadline, POLL_S, cluster.obstacle)
        return table_info(cluster, answered)

    def _begin(self) -> Deadline:
        self._core.check()
        return self._core.deadline()
