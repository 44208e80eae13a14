"""Client, which makes each call on a table in the caller's thread and waits for its result."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from apex_replay import _epoch, _get, _other_clients, _scan, _states, _table_calls, _write_back
from apex_replay._access import TLS, File, Service, needs_of
from apex_replay._backend import Backend
from apex_replay._base_client import BaseClient, TokenSource
from apex_replay._batch import Batch, Items, keys_in, weighted
from apex_replay._deadlines import Deadline
from apex_replay._guard import Guard, Urgency
from apex_replay._info import TableInfo, table_info
from apex_replay._params import MAX_NUMBER, Params, pack
from apex_replay._recording.inserter import Inserter
from apex_replay._sampling.columns import Recycler
from apex_replay._sampling.reader import MAX_BETA, Normalization, Spec
from apex_replay._transfer.import_options import Progress, no_progress
from apex_replay._values.convert import (
    choice_option,
    flag,
    key_array,
    key_column,
    path_option,
    real_option,
    whole_option,
)
from apex_replay._values.new_values import NewValues
from apex_replay._watch import reports
from apex_replay._windows import Window, window_at
from apex_replay_core import filters, limits, names
from apex_replay_core.codec.selection import checked_names
from apex_replay_core.errors import InvalidInput

_Result = TypeVar("_Result")
_STATE_VERSION = 1


class Client(BaseClient):
    """Inserts, samples and updates any data. Each call returns once the service has applied it.

    Args:
        address: any one shard, as "host:port"; or every shard, separated by commas; or a Local.
        table: the table's name.
        token: the service's token, the Path of its file, or another client whose token to use.
            None reads APEX_REPLAY_TOKEN. A token's text is in no pickle of a client, except for a
            process of `multiprocessing`; the client that is loaded from one reads that variable.
        tls: for a service with a certificate: a TLS, the file of the authority to trust, or True
            to trust the public ones.
        timeout: the seconds that one call may wait, or None for ever.

    A client may be made before its service starts, and shared between threads. `export_to` and
    `snapshot` first flush the actors and learners that this process has open. So do `scan` and
    `epoch`, as far as a ratio or a queue allows.
    """

    def __init__(
        self,
        address: Service,
        *,
        table: str = "replay",
        token: TokenSource = None,
        tls: TLS | File | bool | None = None,
        timeout: float | None = 60.0,
    ) -> None:
        super().__init__(address, table, token, tls, timeout)
        self._sampler = self._backend.new_batch_source()
        self._guard.holders.append(self._sampler)
        self._inserter = Inserter(self._backend)
        self._importer: Inserter | None = None  # see _without_ratio
        self._recycler = Recycler()  # for `get`
        self._needs = needs_of(self._token, tls)

    def insert(
        self,
        data: Any,
        priorities: Any = None,
        episode: Any = None,
        *,
        last: Any = False,
        ignore_ratio: bool = False,
    ) -> NDArray[np.int64]:
        """Stores items, and returns their keys.

        Args:
            data: a dict, which may nest dicts and tuples, of arrays with one row for each item.
                A list of str or of bytes, a Ragged and an Objects may stand for an array.
                A table's first insert fixes their names, dtypes and shapes. Later ones are cast to
                those dtypes, if that at most rounds a float.
            priorities: one for each item, or one for all, taken as TD errors are. With None, the
                items get the highest priority in the table.
            episode: makes the items steps, from which a draw can cut windows. It is a name (an int
                or a str), or one for each row. This client's rows of one name follow each other,
                across calls, until one whose field `terminated` or `truncated` is true.
            last: True ends each of those episodes with its last row here, whatever the fields are.
                It may also be a flag for each row.
            ignore_ratio: does not wait for the learners of a table with samples_per_insert, as an
                import does not. An episode goes on only among calls that agree in this.
        """
        deadline = self._begin()
        inserter = self._without_ratio() if flag("ignore_ratio", ignore_ratio) else self._inserter
        return inserter.insert(data, priorities, False, deadline, episode, last=last)

    def sample(
        self,
        batch_size: int,
        *,
        beta: float = 0.4,
        normalize: Normalization = "batch",
        stratified: bool = True,
        replace: bool = True,
        window: Window | None = None,
        where: Mapping[str, Any] | None = None,
        fields: str | Iterable[str] | None = None,
    ) -> Batch:
        """Draws a batch, once the table holds min_size items. The arguments are as for Learner."""
        deadline = self._begin()
        spec = Spec.checked(
            batch_size, normalize, stratified, replace, window_at(window, None), where, fields
        )
        beta = real_option("beta", beta, 0, MAX_BETA)
        drawn = self._sampler.draw(spec, deadline)
        return weighted(drawn, beta, window, self._backend.tables, self._guard.warn)

    def update(self, keys: Any, td_errors: Any) -> int:
        """Sets the priorities of `keys` (or a Batch). Returns how many distinct keys were live.

        The keys may have any shape, with `td_errors` to match. A key of -1 is skipped.
        """
        deadline = self._begin()
        return _table_calls.update(
            self._backend, keys_in(keys, self._backend.table), td_errors, deadline
        )

    def write(self, keys: Any, values: Any) -> int:
        """Gives stored items new values. Returns how many distinct keys were live.

        Args:
            keys: of any shape, such as `batch.step_key`; or a Batch. Those whose items are gone are
                skipped, as is -1. Of repeated keys, the last wins.
            values: some of the fields that the table's option `writable` names, nested as in its
                items. Each has the shape of the keys, followed by its own. They are cast as for
                `insert`.
        """
        deadline = self._begin()
        return _write_back.write(self._backend, keys, NewValues(values), deadline)

    def get(
        self, keys: Any, *, window: Window | None = None, fields: str | Iterable[str] | None = None
    ) -> dict[str, Any]:
        """The items with these keys (or a Batch's), in order. One that is gone is InvalidInput.

        Args:
            window: gives the window around each step, as a draw would. An Episode is the one that
                has the step. A step that has no such window is InvalidInput.
            fields: the only ones to fetch, as for Learner.
        """
        deadline = self._begin()
        wanted = () if fields is None else checked_names("fields", fields)
        checked = self._checked_keys(keys)
        return _get.get(self._backend, checked, self._recycler, deadline, window, wanted).data

    def scan(
        self,
        page: int = 4096,
        fields: str | Iterable[str] | None = None,
        *,
        where: Mapping[str, Any] | None = None,
    ) -> Iterator[Items]:
        """The items that the table has now, oldest first on each shard. None counts as drawn.

        The table may be used meanwhile; items that go before their turn are left out.

        Args:
            page: the most items at a time. A page is from one shard, and ends early at 256 MiB.
            fields: the only ones to fetch, such as ["reward", "obs.state", "extras"].
            where: gives only the items that meet it, as for Learner.
        """
        page = whole_option("page", page, 1, limits.REQUEST_ITEMS)
        conditions = filters.checked(where)
        _other_clients.store_held(self._backend, self._begin(), Urgency.PACED)
        return self._kept_open_for(_scan.Scan(self._backend).items(page, fields, conditions))

    def epoch(
        self,
        batch_size: int,
        *,
        window: Window | None = None,
        where: Mapping[str, Any] | None = None,
        fields: str | Iterable[str] | None = None,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> Iterator[Batch]:
        """Each item that the table has now, once, in shuffled batches. None counts as drawn.

        The weights are 1. Items that go, or stop meeting `where`, before their turn are left out.

        Args:
            window, where, fields: as for Learner.
            seed: fixes the order, and each rank's part. Give another for each epoch.
            rank, world_size: callers with one seed get disjoint parts, and equally many batches.
        """
        batch_size = whole_option("batch_size", batch_size, 1, limits.REQUEST_ITEMS)
        part = _epoch.Part.checked(seed, rank, world_size)
        wanted = () if fields is None else checked_names("fields", fields)
        conditions = filters.checked(where)
        _other_clients.store_held(self._backend, self._begin(), Urgency.PACED)
        epoch = _epoch.Epoch(self._backend, part, window, conditions, wanted)
        return self._kept_open_for(epoch.batches(batch_size))

    def delete(self, keys: Any, *, episodes: bool = False) -> int:
        """Removes these items (or those of a Batch) for good. Returns how many were live.

        A deleted step ends its episode before it, and the next step starts a new one. Batches that
        a Learner has already drawn ahead may still hold them, if it is in another process or the
        table is a queue or has a ratio.

        Args:
            episodes: removes every step of these steps' episodes, and counts them all.
        """
        deadline = self._begin()
        are_whole = flag("episodes", episodes)
        return _table_calls.delete(self._backend, self._checked_keys(keys), deadline, are_whole)

    def expire(self, field: str, below: Any) -> int:
        """Deletes each item whose `field` is less than `below`, and returns how many.

        `field` has one number for each item, and is named as in `info().fields`: "extras.version".
        """
        return _table_calls.expire(self._backend, field, below, self._begin())

    def trim(self) -> int:
        """Removes items down to the capacity, as `evict` says, and returns their number."""
        return _table_calls.trim(self._backend, self._begin())

    def clear(self, params: bool = False) -> None:
        """Removes every item and the schema, and sets the counters to 0.

        The steps that this process's actors hold go too, as do its learners' prefetched batches.
        The published params stay, unless `params` is true.
        """
        _table_calls.clear(self._backend, flag("params", params), self._begin())

    def publish(self, params: Any, step: int | None = None) -> int:
        """As `Learner.publish`, but it waits until they are stored, and returns their version."""
        deadline = self._begin()
        return self._backend.params.publish_now(pack(params, step), deadline)

    def fetch_params(self, newer_than: int | None = None) -> Params | None:
        """The latest params that a learner published, or None if there are none.

        Args:
            newer_than: a `Params.version`. Unless the latest is above it, the result is None, and
                no data is moved.
        """
        deadline = self._begin()
        known = 0 if newer_than is None else whole_option("newer_than", newer_than, 0, MAX_NUMBER)
        return self._backend.params.fetch(known, deadline)

    def info(self) -> TableInfo:
        """Sizes and counters, in total and by shard. It does not wait for a shard that is down."""
        answered = self._backend.describe_reachable(self._begin())
        return table_info(self._backend.view, answered)

    def tables(self) -> list[str]:
        """The names of all the service's tables, sorted. This client's own need not be one."""
        deadline = self._begin()
        with self._backend_for_all_tables() as backend:
            shard, *_ = backend.describe_reachable(deadline)
            return sorted(shard.description.tables)

    def watch(self) -> Iterator[dict[str, Any]]:
        """Once a second, what `apex-replay status --json` prints. A Local has none of it.

        While the service is away, a report has only `table` and `error`.
        """
        return reports(self._backend, self.info, self._needs)

    def export_to(
        self, path: File, *, force: bool = False, progress: Progress | None = None
    ) -> int:
        """Writes the items, priorities and episodes to an .npz file. Returns how many items.

        Args:
            force: replaces the file if it exists.
            progress: is called now and then with the phase, the fraction of it that is done, and
                a few figures as text.
        """
        from apex_replay._transfer.export import export_to  # which most programs never need

        file = path_option("path", path)
        force = flag("force", force)
        _other_clients.store_held(self._backend, self._begin(), Urgency.BACKUP)
        return export_to(self._backend, file, force, progress or no_progress)

    def import_from(
        self,
        path: File | Iterable[File],
        *,
        priority: str | None = None,
        skip: str | Iterable[str] = (),
        rename: Mapping[str, str] | Iterable[tuple[str, str]] = (),
        episodes: bool | None = None,
        autoreset: Literal["next_step", "disabled"] | None = None,
        if_empty: bool = False,
        keep_newest: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Adds the items of files, or of folders of them, whatever the table's ratio says.

        They may be exports, or .npz, HDF5 or Parquet files with a row for each item. All are
        checked first, so a bad one changes nothing. Returns how many of their items it has kept.

        Args:
            priority, skip, rename, autoreset: as the flags of `apex-replay import`.
            episodes: whether the rows are steps of episodes. None leaves that to the files.
            if_empty: adds nothing, and returns 0, unless the table is empty. Of processes that
                restore a checkpoint in this way at the same time, one does so.
            keep_newest: lets the import push out the oldest items, its own included. Without it,
                an import that does not fit is refused before it adds anything.
            progress: as for `export_to`. The last phase is "imported", with a summary.
        """
        from apex_replay._transfer.import_ import import_from
        from apex_replay._transfer.import_options import ImportRequest

        self._guard.check()
        paths = path if isinstance(path, Iterable) and not isinstance(path, str) else [path]
        request = ImportRequest(
            [path_option("path", each) for each in paths],
            priority,
            [skip] if isinstance(skip, str) else list(skip),
            list(rename.items() if isinstance(rename, Mapping) else rename),
            None if episodes is None else flag("episodes", episodes),
            autoreset and choice_option("autoreset", autoreset, ("next_step", "disabled")),
        )
        return import_from(
            self._backend,
            self._without_ratio(),
            request,
            flag("if_empty", if_empty),
            flag("keep_newest", keep_newest),
            progress or no_progress,
        )

    def snapshot(
        self, directory: File, *, force: bool = False, progress: Progress | None = None
    ) -> int:
        """Copies every table of the service to a folder here, which `restore=` starts from.

        With `force`, it replaces a snapshot that is there, all or nothing, and writes only what is
        new. Returns the bytes that it has written. `progress` is as for `export_to`.
        """
        from apex_replay._transfer.snapshot import snapshot

        deadline = self._begin()
        path = path_option("directory", directory)
        is_forced = flag("force", force)
        with self._backend_for_all_tables() as backend:
            _other_clients.store_held(backend, deadline, Urgency.SNAPSHOT)
            return snapshot(backend, path, deadline, progress or no_progress, is_forced)

    def state_dict(self) -> dict[str, Any]:
        """The episodes that `insert` has left open, as plain values, to save beside a snapshot."""
        return {
            "kind": "Client",
            "version": _STATE_VERSION,
            "episodes": self._inserter.state(),
            "episodes_ignoring_ratio": self._importer.state() if self._importer else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Lets `insert` go on with the episodes of that state, by their names."""
        self._guard.check()
        _states.check_header(state, "Client", _STATE_VERSION)
        ignoring_ratio = _states.entry(state, "episodes_ignoring_ratio")
        before = self._inserter.state()
        self._inserter.load(_states.entry(state, "episodes"))
        try:
            if ignoring_ratio is None:
                self._importer = None
            else:
                self._without_ratio().load(ignoring_ratio)
        except InvalidInput:
            self._inserter.load(before)
            raise

    def _begin(self) -> Deadline:
        """Begins a call: raises if the client is closed or has failed, and starts the timeout."""
        self._guard.check()
        return self._guard.deadline()

    def _checked_keys(self, batch_or_keys: Any) -> NDArray[np.int64]:
        keys = key_array(keys_in(batch_or_keys, self._backend.table))
        if isinstance(batch_or_keys, Batch):  # which may hold several
            return keys.reshape(-1)
        if keys.shape[1:] not in ((), (1,)):
            raise InvalidInput(
                f"keys has shape {keys.shape}, but must have one axis; for the steps of windows, "
                "pass step_key[step_key >= 0]"
            )
        return key_column(keys)

    @contextlib.contextmanager
    def _backend_for_all_tables(self) -> Iterator[Backend]:
        """A second connection, which works even if the service lacks this client's table."""
        guard = Guard(self._guard.kind, self._guard.timeout_s)
        backend = self._connect(guard, names.ANY_TABLE)
        try:
            yield backend
        finally:
            guard.close(guard.deadline())

    def _kept_open_for(self, results: Iterator[_Result]) -> Iterator[_Result]:
        """Keeps this client alive, since in `Client(address).scan()` nothing else refers to it."""
        yield from results

    def _without_ratio(self) -> Inserter:
        """A second Inserter, made when it is first needed, that never waits for the learners."""
        if self._importer is None:
            self._importer = Inserter(self._backend, keeps_ratio=False)
        return self._importer
