"""The learner's client."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Never, Self, cast

from apex_replay._access import TLS, File, Service
from apex_replay._base.client import BaseClient, TokenSource
from apex_replay._batch import Batch, keys_in, own_array, tables_of_rows, weighted
from apex_replay._local.batches import LocalBatches
from apex_replay._local.cluster import LocalCluster
from apex_replay._local.params import LocalPublisher
from apex_replay._local.sampler import LocalSampler
from apex_replay._remote.mix_cluster import MixCluster, Source
from apex_replay._remote.params.publisher import Publisher
from apex_replay._remote.sampling.mix_reader import MixReader
from apex_replay._remote.sampling.prefetch import MAX_PREFETCH, Prefetcher
from apex_replay._remote.sampling.reader import MAX_BETA, Normalization, Reader, Spec
from apex_replay._remote.sampling.updates import Updates
from apex_replay._values.convert import flag, real_option, whole_option
from apex_replay._values.mix import Tables, mix_in
from apex_replay._values.tensors import register_as_dataset
from apex_replay._windows import Window, is_scheduled, window_at
from apex_replay_core import limits
from apex_replay_core.errors import InvalidInput

if TYPE_CHECKING:
    # At run time a Learner registers itself as one, so that PyTorch need not be imported.
    from torch.utils.data import IterableDataset

    class _Dataset(IterableDataset[Batch]):  # type: ignore[misc,unused-ignore]
        def __getattr__(self, name: Never) -> None:  # type: ignore[misc]
            """Without PyTorch the base is unknown, and a misspelt method would pass for its."""

else:
    _Dataset = object


class Learner(BaseClient, _Dataset):
    """Draws weighted batches ahead of time, and sends TD errors and params in the background.

        with Learner("localhost:50051", batch_size=512) as learner:
            for batch in learner:
                learner.update(batch, train(batch))

    It is also a PyTorch IterableDataset of whole batches: `DataLoader(learner, batch_size=None)`.

    An item is drawn with probability mass / total mass over all shards, and its weight is
    (N * probability) ** -beta, N being the table's size.

    Args:
        address, token, tls, timeout: as for Client.
        table: a name; or several, whose items have the same fields. With {"online": 3, "demos": 1},
            each fills its share of every batch by its own law. With ["online", "demos"], they are
            one memory. The field `table` then has each row's index among them.
        window: what to cut around each drawn step of a table that holds episodes: an NStep, a
            Sequence or a Hindsight. None gives the items as they are.
        batch_size: the items in a batch.
        beta: a number, or a function of the number of batches delivered so far, such as Linear.
        normalize: divides the weights by the largest in the "batch", by the largest that any item
            in the "memory" could get, or by "none".
        stratified: draws one item from each of batch_size equal parts of the mass, rather than
            every item independently. Both give an item the same expected count.
        replace: False gives no item twice in a batch, and waits for batch_size items. It needs
            the sampler "uniform" and no terminal bias.
        prefetch: the most batches drawn ahead; 0 draws each on demand. A batch does not reflect
            updates made after it was drawn. None keeps about 10 ms of training ahead: 2 batches
            for a step of 5 ms or more, and at most 64. On a Local, none is ever drawn ahead.
        shared_memory: takes items through shared memory from shards that run on this Linux machine
            as this user, and over gRPC from any others. False takes them all over gRPC.
    """

    def __init__(
        self,
        address: Service,
        *,
        batch_size: int = 512,
        beta: float | Callable[[int], float] = 0.4,
        normalize: Normalization = "batch",
        stratified: bool = True,
        replace: bool = True,
        prefetch: int | None = None,
        shared_memory: bool = True,
        window: Window | None = None,
        table: Tables = "replay",
        token: TokenSource = None,
        tls: TLS | File | bool | None = None,
        timeout: float | None = 60.0,
    ) -> None:
        self._window, self._is_scheduled = window, is_scheduled(window)
        fixed = None if self._is_scheduled else window_at(window, None)
        spec = Spec.checked(batch_size, normalize, stratified, replace, fixed)
        if prefetch is not None:
            prefetch = whole_option("prefetch", prefetch, 0, MAX_PREFETCH)
        self._beta = beta if callable(beta) else real_option("beta", beta, 0, MAX_BETA)
        shared_memory = flag("shared_memory", shared_memory)
        mix = mix_in(table)
        first = mix.tables[0] if mix else cast(str, table)
        super().__init__(address, first, token, tls, timeout)
        self._delivered = 0
        core, cluster = self._core, self._cluster
        source: Source = cluster
        if mix:
            clusters = [cluster, *map(self._connect, mix.tables[1:])]
            source = MixCluster(clusters)
            core.after_fork.append(source.note_fork)
            seed = cluster.transport.new_seed() if isinstance(cluster, LocalCluster) else None
        reader = (
            MixReader(clusters, mix.shares, core.warn, seed) if mix else Reader(cluster, core.warn)
        )
        self._tables, self._is_mix = source.tables, reader.is_mix
        self._prefetcher: Prefetcher | LocalBatches
        if isinstance(cluster, LocalCluster):
            sampler = LocalSampler(cluster, source, reader, core.check_open, is_learner=True)
            self._prefetcher = LocalBatches(cluster, source.tables, sampler, spec)
        else:
            prefetch = 0 if self._is_scheduled else prefetch  # the next window is not known yet
            self._prefetcher = Prefetcher(source, reader, spec, prefetch, shared_memory, core.fail)
        self._publisher = (LocalPublisher if cluster.is_local else Publisher)(cluster, core.fail)
        self._core.finishers += [self._prefetcher.finish, self._publisher.flush]
        self._core.after_fork.append(self._prefetcher.reader.reseed)
        if isinstance(self._prefetcher, Prefetcher):
            core.source = source
            core.holders += [self._prefetcher, self._publisher]

    @property
    def dropped_updates(self) -> int:
        """The number of keys whose updates were dropped because their shard stayed down."""
        return self._prefetcher.dropped_updates

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # DataLoader asks by isinstance, which reads this. By then PyTorch is sure to be imported.
        register_as_dataset(Learner)
        return type(self)

    def sample(self, batch_size: int | None = None) -> Batch:
        """The next batch. It waits up to `timeout` for min_size or the ratio.

        One of another `batch_size` than the Learner's own is drawn on demand, never ahead.
        """
        if batch_size is not None:
            batch_size = whole_option("batch_size", batch_size, 1, limits.REQUEST_ITEMS)
        return self._next(batch_size, waits_while_paced=False)

    def __iter__(self) -> Self:
        if _is_in_loader_worker():
            self._cluster.find(self._core.deadline())
            if self._cluster.is_queue:
                raise InvalidInput(
                    f"table {self._cluster.table!r} is a queue, whose items a DataLoader's workers "
                    "would lose, as they discard the batches that they have loaded ahead; use "
                    "num_workers=0, since a Learner already fetches in the background"
                )
        return self

    def __next__(self) -> Batch:
        """The next batch. It waits for min_size or the ratio for as long as the service answers."""
        return self._next(None, waits_while_paced=True)

    def update(self, batch_or_keys: Any, td_errors: Any) -> None:
        """Sets priorities to abs(td_errors) + epsilon. Checks at once, sends in the background.

        `td_errors` is (B,) or (B, 1). Keys whose items are gone are skipped. With a mix of tables,
        it takes only the batch.
        """
        self._core.check()
        if self._is_mix:
            tables = tables_of_rows(batch_or_keys, self._tables)
            keys = own_array(batch_or_keys, "key")
            updates = Updates.checked(keys, td_errors, len(self._cluster.shards))
            for table in set(tables.tolist()):
                self._prefetcher.update(updates.rows(tables == table), table, self._core.deadline)
            return
        keys = keys_in(batch_or_keys, self._cluster.table)
        if isinstance(self._prefetcher, LocalBatches) and self._prefetcher.update_fast(
            keys, td_errors
        ):
            return
        updates = Updates.checked(keys, td_errors, len(self._cluster.shards))
        if len(updates.keys):
            self._prefetcher.update(updates, 0, self._core.deadline)

    def publish(self, params: Any) -> None:
        """Copies a nest of arrays and text, and sends it in the background. The latest wins."""
        self._core.check()
        self._publisher.publish(params)

    def flush(self) -> None:
        """Waits until every update and publish so far is applied, also on a shard that is down.

        If that shard is not back in time, its updates are dropped, and this raises Unavailable.
        """
        self._core.check()
        deadline = self._core.deadline()
        self._prefetcher.flush(deadline)
        self._publisher.flush(deadline)
        self._core.check()

    def _next(self, size: int | None, waits_while_paced: bool) -> Batch:
        self._core.check()
        beta = self._beta
        if callable(beta):
            beta = real_option(f"beta({self._delivered})", beta(self._delivered), 0, MAX_BETA)
        if self._is_scheduled:
            self._prefetcher.use_window(window_at(self._window, self._delivered))
        drawn = self._prefetcher.take(
            size, self._core.deadline, self._core.check, waits_while_paced
        )
        batch = weighted(drawn, beta, self._window, self._tables, self._core.warn)
        self._delivered += 1
        self._prefetcher.refill()
        return batch


def _is_in_loader_worker() -> bool:
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return worker_info is not None and worker_info() is not None
