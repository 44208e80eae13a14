"""Learner, the client of a training loop: batches in, TD errors and params out."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Never, Self, cast

from apex_replay import _states
from apex_replay._access import TLS, File, Service
from apex_replay._base_client import BaseClient, TokenSource
from apex_replay._batch import Batch, finish_window, keys_in, weighted, with_weights
from apex_replay._params import pack
from apex_replay._sampling.place import marks_from, marks_state
from apex_replay._sampling.reader import MAX_BETA, MAX_PREFETCH, Normalization, Spec
from apex_replay._sampling.stacking import stacked
from apex_replay._sampling.updates import Updates
from apex_replay._sampling.weighting import weights_by_batch
from apex_replay._values.convert import flag, real_option, whole_option
from apex_replay._values.mix import Tables, mix_in
from apex_replay._values.new_values import NewValues
from apex_replay._values.tensors import register_as_dataset
from apex_replay._windows import Window, is_scheduled, window_at
from apex_replay._write_back import WriteBack
from apex_replay_core import filters, limits, windows
from apex_replay_core.errors import InvalidInput

if TYPE_CHECKING:
    # At run time a Learner registers itself as one, so that PyTorch need not be imported.
    from torch.utils.data import IterableDataset

    class _Dataset(IterableDataset[Batch]):  # type: ignore[misc,unused-ignore]
        def __getattr__(self, name: Never) -> None:  # type: ignore[misc]
            """Without PyTorch the base is unknown, and a misspelt method would pass for its."""

else:
    _Dataset = object

_STATE_VERSION = 1
_MAX_BATCHES = 1 << 16  # in one call of `sample`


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
            each fills its share of every batch by its own sampler. With ["online", "demos"], they
            are one memory. The field `table` then has each row's index among them.
        window: what to cut around each drawn step of a table that holds episodes: an NStep, a
            Sequence or a Hindsight. None gives the items as they are.
        where: draws as from a table of only the items whose scalar fields have these values, or
            lie in these ranges, as in {"version": (8, None), "extras.task": 3}. Both ends count.
        fields: the only ones to fetch, such as ["reward", "obs.state", "mask"].
        fresh_first: what arrives after the first batch is served once, in order of arrival, ahead
            of the random rows. The field `fresh` marks those rows, whose weight is 1. A Sequence
            arrives for every `length` steps of an episode, and for its end.
        batch_size: the items in a batch.
        beta: a number, or a function of the number of batches delivered so far, such as Linear.
        normalize: divides the weights by the largest in the "batch", by the largest that any item
            in the "memory" could get, or by "none".
        stratified: draws one item from each of batch_size equal parts of the mass, rather than
            every item independently. Both give an item the same expected count.
        replace: False gives no item twice in a batch, and waits for batch_size items. Each is
            drawn from those that are left, and `probability` is that of a first draw.
        prefetch: the most batches drawn ahead; 0 draws each on demand. A batch does not reflect
            updates made after it was drawn. None keeps about 10 ms of training ahead: 2 batches
            for a step of 5 ms or more, and at most 64. On a Local, none is ever drawn ahead.
        shared_memory: takes items, and publishes params, through shared memory if the shard runs
            on this Linux machine as this user, and otherwise over gRPC. False always uses gRPC.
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
        where: Mapping[str, Any] | None = None,
        fields: str | Iterable[str] | None = None,
        fresh_first: bool = False,
        table: Tables = "replay",
        token: TokenSource = None,
        tls: TLS | File | bool | None = None,
        timeout: float | None = 60.0,
    ) -> None:
        self._window = window
        self._is_scheduled = is_scheduled(window)  # the window changes from batch to batch
        fixed_window = None if self._is_scheduled else window_at(window, None)
        self._spec = Spec.checked(
            batch_size, normalize, stratified, replace, fixed_window, where, fields, fresh_first
        )
        if self._is_scheduled and self._spec.fresh_first:
            # If windows arrived by an n that changes, some would be skipped or served twice.
            first_window = window_at(window, 0)
            assert first_window is not None
            self._spec = self._spec._replace(arrival_steps=windows.steps_read(first_window))
        if prefetch is not None:
            prefetch = whole_option("prefetch", prefetch, 0, MAX_PREFETCH)
        if self._is_scheduled:
            prefetch = 0  # the next batch's window is not known yet
        self._beta = beta if callable(beta) else real_option("beta", beta, 0, MAX_BETA)
        shared_memory = flag("shared_memory", shared_memory)
        super().__init__(address, mix_in(table) or cast(str, table), token, tls, timeout)
        self._feed = self._backend.new_feed(self._spec, prefetch, shared_memory)
        self._guard.holders += [self._feed, self._backend.params]
        self._write_back = WriteBack(self._backend, self._feed)
        self._delivered = 0  # batches, for the schedules

    @property
    def dropped_updates(self) -> int:
        """The number of keys whose updates or writes were dropped, as their shard stayed down."""
        return self._feed.dropped_updates

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # DataLoader asks by isinstance, which reads this. By then PyTorch is sure to be imported.
        register_as_dataset(Learner)
        return type(self)

    def sample(
        self,
        batch_size: int | None = None,
        *,
        where: Mapping[str, Any] | None = None,
        batches: int | None = None,
    ) -> Batch:
        """The next batch. It waits up to `timeout` for min_size, the ratio, or items that match.

        A `where` takes the place of the Learner's own, and {} stands for none. A batch of another
        `batch_size` than the Learner's own is drawn on demand. So is one of another `where`, until
        several calls in a row have given the same.

        With `batches=K`, the result holds the next K batches, and every array has the shape
        (K, batch_size, ...), as `lax.scan` takes it. Each has the strata, mix and weights of a
        batch of its own, and counts for the schedules. If time runs out, none is used up.
        """
        spec = self._spec
        if batch_size is not None:
            batch_size = whole_option("batch_size", batch_size, 1, limits.REQUEST_ITEMS)
            if batch_size != spec.batch_size:
                spec = spec._replace(batch_size=batch_size)
        if where is not None:
            spec = spec._replace(where=filters.checked(where))
        if batches is not None:
            return self._next_several(spec, whole_option("batches", batches, 1, _MAX_BATCHES))
        return self._next(spec, waits_while_paced=False)

    def __iter__(self) -> Self:
        if workers := _loader_workers():
            self._check_loader(workers)
        return self

    def __next__(self) -> Batch:
        """The next batch. It waits for min_size or the ratio for as long as the service answers."""
        return self._next(self._spec, waits_while_paced=True)

    def update(self, batch_or_keys: Any, td_errors: Any) -> None:
        """Sets priorities to abs(td_errors) + epsilon. Checks at once, sends in the background.

        Keys may have any shape, with `td_errors` to match; for a batch that is (B,) or (B, 1), and
        for K batches (K, B). Keys whose items are gone are skipped, as is -1. A mix takes the
        batch, or its step_key.
        """
        self._guard.check()
        backend = self._backend
        if backend.mix:
            self._write_back.update_mix(batch_or_keys, td_errors)
            return
        keys = keys_in(batch_or_keys, backend.table)
        if not self._feed.try_update(keys, td_errors):
            updates = Updates.checked(keys, td_errors, backend.view.most_shards)
            if len(updates.keys):
                self._feed.update(updates, 0)

    def write(self, batch_or_keys: Any, values: Any) -> None:
        """As `Client.write`, but it checks at once, and sends in the background with the updates.

        The arrays may be changed as soon as it returns, so for a service it copies them. It need
        not copy an array that nothing else refers to, or what it has read from an accelerator. It
        waits, up to `timeout`, while 256 MiB of earlier writes are on their way.
        """
        self._guard.check()
        new = NewValues(values)
        del values  # so that an array which only this dict holds is seen to be out of reach
        self._write_back.write(batch_or_keys, new)

    def publish(self, params: Any, step: int | None = None) -> None:
        """Copies a nest of arrays and text, and sends it in the background. The latest wins.

        `step` is a number of your own, such as the training step. Actors get it as `Params.step`.
        """
        self._guard.check()
        self._backend.params.publish(pack(params, step))

    def flush(self) -> None:
        """Waits until every update, write and publish is applied, also on a shard that is down.

        If that shard is not back in time, its updates are dropped, and this raises Unavailable.
        It also waits until a queue knows which batches have been handed out.
        """
        self._guard.check()
        deadline = self._guard.deadline()
        self._feed.flush(deadline)
        self._backend.params.flush(deadline)
        self._guard.check()

    def state_dict(self) -> dict[str, Any]:
        """This learner's count of batches, which its schedules go by, and its random generator.

        They are plain Python values, to save beside a snapshot. It makes no call, so it works while
        the service is away, and after `close`. Batches that were drawn ahead are not counted.
        With `fresh_first` it also has how far the arrivals have been served.
        """
        generator = self._feed.generator()
        state: dict[str, Any] = {
            "kind": "Learner",
            "version": _STATE_VERSION,
            "batches": self._delivered,
            "generator": None if generator is None else _states.generator_state(generator),
        }
        if self._spec.fresh_first:
            state["fresh"] = marks_state(self._feed.reader.used.marks)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a result of `state_dict`. The options stay those of this Learner."""
        self._guard.check()
        _states.check_header(state, "Learner", _STATE_VERSION)
        batches = whole_option("state['batches']", _states.entry(state, "batches"), 0, 2**63 - 1)
        stored = _states.entry(state, "generator")
        generator = None if stored is None else _states.generator_from(stored)
        marks = marks_from(state.get("fresh", ())) if self._spec.fresh_first else None
        self._feed.resume(generator, marks)
        self._delivered = batches

    def _next(self, spec: Spec, waits_while_paced: bool) -> Batch:
        self._guard.check()
        beta = self._beta
        if callable(beta):
            beta = _beta_at(beta, self._delivered)
        if self._is_scheduled:
            spec = spec._replace(window=window_at(self._window, self._delivered))
        drawn = self._feed.take(spec, waits_while_paced)
        batch = weighted(drawn, beta, self._window, self._backend.tables, self._guard.warn)
        if drawn.table is not None:
            self._write_back.note_mixed_batch(drawn)
        self._delivered += 1
        self._feed.refill()
        return batch

    def _next_several(self, spec: Spec, count: int) -> Batch:
        self._guard.check()
        numbers = range(self._delivered, self._delivered + count)
        beta = self._beta
        betas = [_beta_at(beta, number) for number in numbers] if callable(beta) else [beta] * count
        specs = [spec] * count
        if self._is_scheduled:
            specs = [spec._replace(window=window_at(self._window, number)) for number in numbers]
        draws = self._feed.take_several(specs)
        for each in draws:
            finish_window(each, self._window)
        reader = self._feed.reader
        drawn = stacked(draws, count, reader.schema, reader.recycler)
        weight = weights_by_batch(drawn.relative_probability, betas, self._guard.warn)
        if drawn.table is not None:
            self._write_back.note_mixed_batch(drawn)
        self._delivered += count
        self._feed.refill()
        return with_weights(drawn, weight, self._backend.tables)

    def _check_loader(self, workers: int) -> None:
        """Refuses batches that are counted, since a DataLoader's workers lose or repeat some."""
        advice = "use num_workers=0, since a Learner already fetches in the background"
        if self._spec.fresh_first and workers > 1:
            raise InvalidInput(
                f"each of a DataLoader's {workers} workers would serve every new item, though "
                f"fresh_first is to serve it once; {advice}"
            )
        self._backend.find(self._guard.deadline())
        for view in self._backend.views:
            if view.is_queue or view.settings.max_uses:
                kind = "is a queue, whose items" if view.is_queue else "has max_uses, whose uses"
                raise InvalidInput(
                    f"table {view.table!r} {kind} a DataLoader's workers would lose, as they "
                    f"discard the batches that they have loaded ahead; {advice}"
                )


def _beta_at(schedule: Callable[[int], float], batches: int) -> float:
    return real_option(f"beta({batches})", schedule(batches), 0, MAX_BETA)


def _loader_workers() -> int:
    """In a DataLoader's worker, how many it has; elsewhere 0."""
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    info = worker_info() if worker_info else None
    return 0 if info is None else int(info.num_workers)
