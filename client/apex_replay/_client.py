"""The plain client."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from apex_replay._access import TLS, File, Service, needs_of
from apex_replay._base import held
from apex_replay._base.client import BaseClient, TokenSource
from apex_replay._batch import Batch, keys_in, weighted
from apex_replay._deadlines import Deadline
from apex_replay._info import TableInfo, table_info
from apex_replay._items import Items
from apex_replay._local.cluster import LocalCluster
from apex_replay._local.sampler import LocalSampler
from apex_replay._local.writer import LocalWriter
from apex_replay._params import Params
from apex_replay._remote.pacing import Urgency
from apex_replay._remote.params import publisher
from apex_replay._remote.params.watcher import fetch_latest
from apex_replay._remote.sampling import lookup
from apex_replay._remote.sampling.on_demand import OnDemandSampler
from apex_replay._remote.sampling.reader import MAX_BETA, POLL_S, Normalization, Reader, Spec
from apex_replay._remote.sampling.updates import Updates, apply_now
from apex_replay._remote.waits import pause
from apex_replay._remote.writing.inserter import Inserter
from apex_replay._remote.writing.writer import Writer
from apex_replay._transfer import deletion
from apex_replay._transfer.progress import Progress, no_progress
from apex_replay._transfer.scan import Scan
from apex_replay._values.convert import (
    choice_option,
    flag,
    key_column,
    path_option,
    real_option,
    whole_option,
)
from apex_replay._watch import reports
from apex_replay._windows import Window, window_at
from apex_replay_core import limits, names
from apex_replay_proto.v1 import replay_pb2 as pb

_Result = TypeVar("_Result")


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
    `snapshot` first flush the actors and learners that this process has open. So does `scan`, as
    far as a ratio or a queue allows.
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
        core = self._core
        cluster = self._cluster
        self._inserter = self._new_inserter()
        self._importer: Inserter | None = None
        self._needs = needs_of(self._token, tls)
        self._sampler: OnDemandSampler
        reader = Reader(cluster, core.warn)
        if isinstance(cluster, LocalCluster):
            self._sampler = LocalSampler(cluster, cluster, reader, core.check_open)
        else:
            self._sampler = OnDemandSampler(cluster, reader, core.check_open)
        core.finishers.append(self._sampler.finish)
        core.after_fork.append(self._sampler.reader.reseed)

    def insert(
        self, data: Any, priorities: Any = None, episode: Any = None, *, ignore_ratio: bool = False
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
            ignore_ratio: does not wait for the learners of a table with samples_per_insert, as an
                import does not. An episode goes on only among calls that agree in this.
        """
        deadline = self._begin()
        inserter = self._without_ratio() if flag("ignore_ratio", ignore_ratio) else self._inserter
        return inserter.insert(data, priorities, False, deadline, episode)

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

    def scan(self, page: int = 4096, fields: str | Iterable[str] | None = None) -> Iterator[Items]:
        """The items that the table has now, oldest first on each shard. None counts as drawn.

        The table may be used meanwhile; items that go before their turn are left out.

        Args:
            page: the most items at a time. A page is from one shard, and ends early at 256 MiB.
            fields: the only ones to fetch, such as ["reward", "obs.state", "extras"].
        """
        page = whole_option("page", page, 1, limits.REQUEST_ITEMS)
        held.store(self._cluster, self._begin(), Urgency.PACED)
        return self._kept_open_for(Scan(self._core).items(page, fields))

    def delete(self, keys: Any) -> int:
        """Removes these items (or those of a Batch) for good. Returns how many were live.

        A deleted step ends its episode before it, and the next step starts a new one. Batches that
        a Learner has already drawn ahead may still hold them, if it is in another process or the
        table is a queue or has a ratio.
        """
        deadline, column = self._begin(), key_column(keys_in(keys, self._cluster.table))
        return self._after_deleting(deletion.delete(self._cluster, column, deadline), deadline)

    def expire(self, field: str, below: Any) -> int:
        """Deletes each item whose `field` is less than `below`, and returns how many.

        `field` has one number for each item, and is named as in `info().fields`: "extras.version".
        """
        deadline = self._begin()
        count = deletion.expire(self._cluster, field, below, deadline)
        return self._after_deleting(count, deadline)

    def trim(self) -> int:
        """Removes the oldest items down to the capacity, and returns their number."""
        return deletion.trim(self._cluster, self._begin())

    def clear(self) -> None:
        """Removes every item and the schema, and sets the counters to 0. Params stay.

        The steps that this process's actors hold go too, as do its learners' prefetched batches.
        """
        cluster, deadline = self._cluster, self._begin()
        held.discard_steps(cluster, deadline)
        request = pb.ClearRequest(table=cluster.table)
        cluster.call_all(
            cluster.shards,
            lambda link: link.transport.clear(request, deadline.remaining_s()),
            deadline,
        )
        cluster.schema = None
        held.discard_batches(cluster, deadline, is_cleared=True)

    def publish(self, params: Any) -> int:
        """As `Learner.publish`, but it waits until they are stored, and returns their version."""
        deadline, packed = self._begin(), publisher.pack(params)
        while not (sent := publisher.send(self._cluster, packed, deadline)):
            deadline.check(self._cluster.obstacle)
        return sent[1]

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

    def tables(self) -> list[str]:
        """The names of all the service's tables, sorted. This client's own need not be one."""
        deadline = self._begin()
        with contextlib.closing(self._connect(names.ANY_TABLE)) as cluster:
            return sorted(cluster.describe_live(deadline)[0].description.tables)

    def watch(self) -> Iterator[dict[str, Any]]:
        """Once a second, what `apex-replay status --json` prints. A Local has none of it.

        While the service is away, a report has only `table` and `error`.
        """
        return reports(self._cluster, self.info, self._needs)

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

        file, force = path_option("path", path), flag("force", force)
        held.store(self._cluster, self._begin(), Urgency.BACKUP)
        return export_to(self._core, file, force, progress or no_progress)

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
        from apex_replay._transfer.request import Request
        from apex_replay._transfer.snapshot import note_import

        self._core.check()
        paths = path if isinstance(path, Iterable) and not isinstance(path, str) else [path]
        request = Request(
            [path_option("path", each) for each in paths],
            priority,
            [skip] if isinstance(skip, str) else list(skip),
            list(rename.items() if isinstance(rename, Mapping) else rename),
            None if episodes is None else flag("episodes", episodes),
            autoreset and choice_option("autoreset", autoreset, ("next_step", "disabled")),
        )
        inserter, if_empty = self._without_ratio(), flag("if_empty", if_empty)
        keep_newest, progress = flag("keep_newest", keep_newest), progress or no_progress
        kept = import_from(self._core, inserter, request, if_empty, keep_newest, progress)
        note_import(self._cluster, kept, self._core.deadline())
        return kept

    def snapshot(self, directory: File, *, progress: Progress | None = None) -> int:
        """Copies every table of the service to a new folder here, which can be a `data_dir`.

        Returns the bytes that it has copied. `progress` is as for `export_to`.
        """
        from apex_replay._transfer.snapshot import snapshot

        deadline, path = self._begin(), path_option("directory", directory)
        with contextlib.closing(self._connect(names.ANY_TABLE)) as cluster:
            held.store(cluster, deadline, Urgency.BACKUP)
            return snapshot(cluster, path, deadline, progress or no_progress)

    def _after_deleting(self, count: int, deadline: Deadline) -> int:
        if count:
            held.discard_batches(self._cluster, deadline, is_cleared=False)
        return count

    def _new_inserter(self) -> Inserter:
        core, new_writer = self._core, LocalWriter if self._cluster.is_local else Writer
        return Inserter(self._cluster, core.timeout_s, core.warn, new_writer)

    def _kept_open_for(self, results: Iterator[_Result]) -> Iterator[_Result]:
        """It refers to this client, which in `Client(address).scan()` nothing else does."""
        yield from results

    def _without_ratio(self) -> Inserter:
        if self._importer is None:
            importer = self._new_inserter()
            importer.writer.ignore_ratio()
            self._importer = importer
        return self._importer

    def _begin(self) -> Deadline:
        self._core.check()
        return self._core.deadline()
