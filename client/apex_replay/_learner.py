"""The learner's client."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from apex_replay._access import TLS, File
from apex_replay._base.client import BaseClient
from apex_replay._batch import Batch
from apex_replay._flow.deadlines import Deadline
from apex_replay._inputs.convert import flag, real_option, whole_option
from apex_replay._inputs.tensors import register_as_dataset
from apex_replay._params import Publisher
from apex_replay._sampling.prefetch import MAX_PREFETCH, Fetcher
from apex_replay._sampling.reader import MAX_BETA, Spec
from apex_replay._sampling.updates import Updates


class Learner(BaseClient):
    """Draws weighted batches ahead of time, and sends TD errors and params in the background.

        with Learner("localhost:50051", batch_size=512) as learner:
            for batch in learner:
                learner.update(batch, train(batch))

    It is also a PyTorch IterableDataset of whole batches: `DataLoader(learner, batch_size=None)`.

    An item is drawn with probability mass / total mass over all shards, and its weight is
    (N * probability) ** -beta, N being the table's size.

    Args:
        address, table, token, tls, timeout: as for Client.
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
            for a step of 5 ms or more, and at most 64.
        shared_memory: takes items through shared memory from shards that run on this Linux machine
            as this user, and over gRPC from any others. False takes them all over gRPC.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        batch_size: int = 512,
        beta: float | Callable[[int], float] = 0.4,
        normalize: str = "batch",
        stratified: bool = True,
        replace: bool = True,
        prefetch: int | None = None,
        shared_memory: bool = True,
        table: str = "replay",
        token: str | File | None = None,
        tls: TLS | File | bool | None = None,
        timeout: float | None = 60.0,
    ) -> None:
        spec = Spec.checked(batch_size, normalize, stratified, replace)
        if prefetch is not None:
            prefetch = whole_option("prefetch", prefetch, 0, MAX_PREFETCH)
        self._beta = beta if callable(beta) else real_option("beta", beta, 0, MAX_BETA)
        shared_memory = flag("shared_memory", shared_memory)
        super().__init__(address, table, token, tls, timeout)
        self._delivered = 0
        self._fetcher = Fetcher(self._cluster, spec, prefetch, shared_memory, self._fail)
        self._publisher = Publisher(self._cluster, self._fail)

    @property
    def dropped_updates(self) -> int:
        """The number of keys whose updates were dropped because their shard was down."""
        return self._fetcher.updates.dropped

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # DataLoader asks by isinstance, which reads this. By then PyTorch is sure to be imported.
        register_as_dataset(Learner)
        return type(self)

    def sample(self) -> Batch:
        """The next batch. It waits up to `timeout` for min_size or the ratio."""
        return self._next(is_patient=False)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        """The next batch. It waits for min_size or the ratio for as long as the service answers."""
        return self._next(is_patient=True)

    def update(self, batch_or_keys: Any, td_errors: Any) -> None:
        """Sets priorities to abs(td_errors) + epsilon. Checks at once, sends in the background.

        `td_errors` is (B,) or (B, 1). Keys whose items are gone are skipped.
        """
        self._check()
        updates = Updates.checked(
            batch_or_keys, td_errors, self._cluster.table, len(self._cluster.links)
        )
        if len(updates.keys):
            self._fetcher.update(updates, self._deadline)

    def publish(self, params: Any) -> None:
        """Copies a nest of arrays, and sends it in the background. The latest wins."""
        self._check()
        self._publisher.publish(params)

    def flush(self) -> None:
        """Waits until every update and publish so far is applied."""
        self._check()
        deadline = self._deadline()
        self._fetcher.flush(deadline)
        self._publisher.flush(deadline)
        self._check()

    def _next(self, is_patient: bool) -> Batch:
        self._check()
        beta = self._beta
        if callable(beta):
            beta = real_option(f"beta({self._delivered})", beta(self._delivered), 0, MAX_BETA)
        drawn = self._fetcher.take(self._deadline, self._check, is_patient)
        self._delivered += 1
        batch = drawn.weighted(beta, self._cluster)
        self._fetcher.refill()
        return batch

    def _finish(self, deadline: Deadline) -> None:
        self._fetcher.finish(deadline)
        self._publisher.flush(deadline)

    def _hand_over(self) -> None:
        self._fetcher.reader.party.is_expected = False

    def _note_fork(self) -> None:
        super()._note_fork()
        self._fetcher.reader.renew()

    def _stop(self) -> None:
        self._fetcher.stop()
        self._publisher.stop()
