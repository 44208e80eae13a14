"""Adds the items of .npz files to a table, once all of them have been checked."""

import functools
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from apex_replay._base.core import Core
from apex_replay._connection.link import Link
from apex_replay._flow.deadlines import log
from apex_replay._inputs.convert import finite_column, flag_column
from apex_replay._transfer.npz.dataset import Dataset
from apex_replay._transfer.npz.page import Page
from apex_replay._transfer.progress import Progress
from apex_replay._transfer.rehearsal import Rehearsal
from apex_replay._transfer.request import Request
from apex_replay._transfer.room import Outcome, Room
from apex_replay._writing.inserter import Inserter
from apex_replay_proto.arrays import Ints
from apex_replay_proto.codec.schema import listed
from apex_replay_proto.errors import InvalidInput, ReplayError, ReplayTimeout, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.windows import STEP_FIELDS

# The numbers in a StepActor's steps: their dtypes, and the values of any that a file lacks.
_OF_STEP_ACTOR: dict[str, np.generic] = {
    "reward": np.float32(0),
    "terminated": np.bool_(False),
    "truncated": np.bool_(False),
    "step_discount": np.float32(1),
}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def import_from(
    core: Core,
    inserter: Inserter,
    request: Request | Dataset,
    if_empty: bool,
    keep_newest: bool,
    progress: Progress,
) -> int:
    if isinstance(request, Request):
        dataset = Dataset(*request[:4], bool(request.episodes), request.autoreset)
    else:
        dataset = request
    if dataset.without_rows:
        log.warning("left out, having no rows: %s", listed(dataset.without_rows))
    if dataset.skipped_by_prefix:
        log.warning("left out by --skip: %s", listed(dataset.skipped))
    cluster = core.cluster
    room = Room(core)
    if if_empty and room.size:
        return 0
    target = _Target(core)
    must_fit = not (keep_newest or cluster.is_queue)  # a queue's inserts wait for its readers
    rehearsal = Rehearsal(
        core, inserter, room if must_fit else None, dataset.items, dataset.size_bytes
    )
    check = functools.partial(target.insert, rehearsal)
    dataset.read(_Phase("checking", check, dataset.items, progress))
    if if_empty and not _may_fill(core):
        return 0
    room.refresh()
    if must_fit:
        room.check(rehearsal.needs, dataset.items)
    outcome, page_bytes = Outcome(core), iter(rehearsal.needs.page_bytes)

    def insert(page: Page) -> None:
        if must_fit:
            room.check_page(page.items, next(page_bytes, 0))
        inserting.in_flight = page.items
        outcome.add(target.insert(inserter, page))

    inserting = _Phase("inserting", insert, dataset.items, progress)
    try:
        dataset.read(inserting)
        kept, pushed_out = outcome.settle(trims=keep_newest)
    except (InvalidInput, ReplayTimeout, Unavailable) as error:
        raise type(error)(f"{str(error).removesuffix('.')}. {inserting.outcome()}") from None
    if dataset.breaks:
        log.warning(
            "%s episodes end with no flag, where obs is not the next_obs of the row before",
            f"{dataset.breaks:,}",
        )
    if must_fit and kept < outcome.inserted:
        raise ReplayError(
            f"the table has only {kept:,} of the {outcome.inserted:,} imported items, since it was "
            "filled, cleared or restarted meanwhile"
        )
    progress("imported", 1.0, _summary(dataset, outcome.inserted, kept, pushed_out))
    return kept


def _may_fill(core: Core) -> bool:
    """Whether every shard is empty, and no other importer has just been told so."""
    cluster, deadline = core.cluster, core.deadline()

    def describe(links: list[Link], filler: int) -> list[pb.DescribeResponse]:
        request = pb.DescribeRequest(table=cluster.table, filler=filler)
        return cluster.call_all(
            links, lambda link: link.transport.describe(request, deadline.remaining_s()), deadline
        )

    if any(answer.stats.size for answer in describe(list(cluster.shards), 0)):
        return False
    (answer,) = describe([cluster.shards[0]], secrets.randbits(64) | 1)
    if not answer.HasField("may_fill"):
        raise InvalidInput(f"if_empty needs a newer service than this one, of {answer.version}")
    return answer.may_fill


def _summary(dataset: Dataset, items: int, kept: int, pushed_out: int) -> str:
    sources = " or ".join(
        f"the priorities in {name!r}" if name else "the highest priority"
        for name in dataset.priorities or [None]
    )
    files = f" from {len(dataset.files):,} files" if len(dataset.files) > 1 else ""
    what = f"steps of {dataset.episodes:,} episodes" if dataset.episodes else "items"
    count = f"the newest {kept:,} of {items:,}" if kept < items else f"{items:,}"
    loss = f"; {pushed_out:,} older items were pushed out" if pushed_out else ""
    return f"{count} {what}{files}, with {sources}{loss}"


class _Phase:
    """One pass over the files. Call it with each page, which it gives to `take` and counts.

    It owns that count, and one thread uses it.
    """

    def __init__(
        self,
        name: str,
        take: Callable[[Page], object],
        total: int,
        progress: Progress,
    ) -> None:
        self._name, self._take, self._total, self._progress = name, take, total, progress
        self.done = self.in_flight = 0

    def __call__(self, page: Page) -> None:
        self._take(page)
        self.done, self.in_flight = self.done + page.items, 0
        self._progress(self._name, self.done / self._total, f"{self.done:,} items")

    def outcome(self) -> str:
        doubtful = f", and perhaps some of the next {self.in_flight:,}" if self.in_flight else ""
        return f"The first {self.done:,} items are imported{doubtful}."


class _Target:
    """Owns the table's schema as it was at the start. One thread uses it."""

    def __init__(self, core: Core) -> None:
        self._core, self._schema = core, core.cluster.schema

    def insert(self, inserter: Inserter, page: Page) -> Ints:
        self._core.check()
        if page.episodes is not None and self._core.cluster.is_queue:
            raise InvalidInput("the table is a queue, which cannot hold episodes; use another")
        data, deadline = self._completed(page), self._core.deadline()
        return inserter.insert(
            data, page.priorities, page.is_exported, deadline, page.episodes, page.positions
        )

    def _completed(self, page: Page) -> dict[str, Any]:
        """A user's steps with a StepActor's fields and dtypes, unless the table has others."""
        data = dict(page.data)
        is_own = page.episodes is not None and not page.is_exported
        if is_own and {*data, "truncated"}.issuperset(STEP_FIELDS):
            table = {field.path: field for field in self._schema.fields} if self._schema else {}
            for name, default in _OF_STEP_ACTOR.items():
                field = table.get((name,))
                if table and not (field and field.dtype == default.dtype):
                    continue
                array = data.get(name, np.full(page.items, default))
                if default.dtype == np.bool_:
                    data[name] = flag_column(name, array, page.items)
                elif isinstance(array, np.ndarray):
                    flat = finite_column(name, array.reshape(-1), array.size, _FLOAT32_MAX)
                    is_scalar = array.size == page.items and not (field and field.shape)
                    data[name] = flat.astype(np.float32).reshape(-1 if is_scalar else array.shape)
        return data
