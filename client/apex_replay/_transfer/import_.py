"""Adds the items of files to a table, once all of them have been checked."""

import contextlib
import secrets
from collections.abc import Generator
from typing import Any

import numpy as np

from apex_replay._backend import Backend
from apex_replay._deadlines import deadline_in, log
from apex_replay._recording.inserter import Inserter
from apex_replay._transfer.dataset import summary
from apex_replay._transfer.dataset.dataset import Dataset
from apex_replay._transfer.import_options import ImportRequest, Progress
from apex_replay._transfer.page import Page
from apex_replay._transfer.rehearsal import Rehearsal
from apex_replay._transfer.room import Outcome, Room
from apex_replay._values.convert import finite_column, flag_column
from apex_replay._values.hidden_fields import RESERVED_NAMES
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.schema import RAGGED_ADVICE, listed
from apex_replay_core.errors import InvalidInput, ReplayError, ReplayTimeout, Unavailable
from apex_replay_core.windows import STEP_FIELDS
from apex_replay_proto.v1 import replay_pb2 as pb

# The numbers in a StepActor's steps: their dtypes, and the values of any that a file lacks.
_OF_STEP_ACTOR: dict[str, np.generic] = {
    "reward": np.float32(0),
    "terminated": np.bool_(False),
    "truncated": np.bool_(False),
    "step_discount": np.float32(1),
}
_NOTE_S = 5.0
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def import_from(
    backend: Backend,
    inserter: Inserter,
    request: ImportRequest,
    if_empty: bool,
    keep_newest: bool,
    progress: Progress,
) -> int:
    dataset = Dataset(request, progress)
    room = Room(backend)
    if if_empty and room.size:
        return 0
    target = _Target(backend, dataset)
    must_fit = not (keep_newest or backend.view.is_queue)  # a queue's inserts wait for its readers
    rehearsal = Rehearsal(backend, room if must_fit else None, dataset.rows, dataset.size_bytes)
    with contextlib.closing(_pages(dataset, "checking", progress)) as pages:
        for page, where in pages:
            target.insert(rehearsal, page, where)
            if must_fit:
                room.check_items(rehearsal.needs.items, dataset.rows)
    for line in summary.left_out(dataset):
        log.warning("%s", line)
    if if_empty and not _may_fill(backend):
        return 0
    room.refresh()
    if must_fit:
        room.check(rehearsal.needs, dataset.rows)
    outcome = Outcome(backend)
    page_bytes = iter(rehearsal.needs.page_bytes)
    in_flight = 0
    try:
        with contextlib.closing(_pages(dataset, "inserting", progress)) as pages:
            for page, where in pages:
                if must_fit:
                    room.check_page(page.items, next(page_bytes, 0))
                in_flight = page.items
                outcome.add(target.insert(inserter, page, where))
                in_flight = 0
        kept, pushed_out = outcome.settle(trims=keep_newest)
    except (InvalidInput, ReplayTimeout, Unavailable) as error:
        doubtful = f", and perhaps some of the next {in_flight:,}" if in_flight else ""
        done = f"The first {outcome.inserted:,} items are imported{doubtful}."
        raise type(error)(f"{str(error).removesuffix('.')}. {done}") from None
    if must_fit and kept < outcome.inserted:
        raise ReplayError(
            f"the table has only {kept:,} of the {outcome.inserted:,} imported items, since it was "
            "filled, cleared or restarted meanwhile"
        )
    progress("imported", 1.0, summary.summary(dataset, outcome.inserted, kept, pushed_out))
    _note_if_restored(backend, kept)
    return kept


def _pages(
    dataset: Dataset, phase: str, progress: Progress
) -> Generator[tuple[Page, str], None, None]:
    """One pass over the files. Its fraction reaches 1 only once all of them have been checked."""
    done = 0
    with contextlib.closing(dataset.pages()) as pages:
        for page, where in pages:
            yield page, where
            done += page.items
            if done < dataset.rows:
                progress(phase, done / dataset.rows, f"{done:,} items")
    progress(phase, 1.0, f"{done:,} items")


def _may_fill(backend: Backend) -> bool:
    """Whether every shard is empty, and no other importer has just been told so."""
    deadline = backend.guard.deadline()
    answers = backend.ask_each(pb.DescribeRequest(table=backend.table), deadline)
    if any(answer.stats.size for answer in answers):
        return False
    request = pb.DescribeRequest(table=backend.table, filler=secrets.randbits(64) | 1)
    (answer,) = backend.ask_each(request, deadline, shards=slice(1))  # the first shard decides
    return answer.may_fill


def _note_if_restored(backend: Backend, kept: int) -> None:
    """A table that holds just what an import has `kept` is restored, and has no loss to report."""
    shards = backend.view.shards
    if kept and kept == sum(shard.stats.size for shard in shards):
        request = pb.DescribeRequest(table=backend.table, is_restored=True)
        # The import has worked, whether or not every shard hears this.
        with contextlib.suppress(ReplayTimeout, Unavailable):
            backend.ask_each(request, deadline_in(_NOTE_S))


class _Target:
    """Owns the table's schema as it was at the start. One thread uses it."""

    def __init__(self, backend: Backend, dataset: Dataset) -> None:
        self._backend = backend
        self._schema = backend.view.schema
        if self._schema and dataset.fields:
            dataset.fields.follow(self._schema)

    def insert(self, inserter: Inserter, page: Page, where: str) -> Ints:
        """`where` starts any error that the page causes."""
        self._backend.guard.check()
        try:
            self._check(page)
            data = self._completed(page)
            deadline = self._backend.guard.deadline()
            steps = (page.episodes, page.positions, False if page.ends is None else page.ends)
            return inserter.insert(data, page.priorities, page.is_exported, deadline, *steps)
        except InvalidInput as error:
            cause = str(error).replace(RAGGED_ADVICE, "Import it into another table")
            raise InvalidInput(f"{where}{cause}") from None

    def _check(self, page: Page) -> None:
        """What an insert refuses too, but here with the way out that an import has."""
        is_steps = page.episodes is not None
        schema = self._schema
        if is_steps and self._backend.view.is_queue:
            way_out = "use another" if page.is_exported else "import with --no-episodes"
            raise InvalidInput(f"the table is a queue, which cannot hold episodes; {way_out}")
        if page.is_exported:
            return
        if schema and schema.has_episodes != is_steps:
            holds = "steps of episodes"
            flag = "if the rows are steps in order, add --episodes"
            if is_steps:
                holds = "items that are not in episodes"
                flag = "import with --no-episodes"
            raise InvalidInput(f"the table holds {holds}; use another table, or {flag}")
        if not schema and (taken := [name for name in RESERVED_NAMES if name in page.data]):
            flags = " ".join(f"--rename {name}=extras/{name}" for name in taken)
            raise InvalidInput(
                f"a field cannot be named {listed(taken)}, since a batch has its own; add {flags}"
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
