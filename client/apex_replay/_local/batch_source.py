"""Draws from a Local and updates it, in the caller's thread.

Most draws need no message, and decode straight from the table's memory. A queue, a mix, episodes,
fresh_first and a draw that has to wait go by the same `Round` as a service's.
"""

import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from apex_replay._deadlines import Deadline, deadline_in
from apex_replay._guard import Urgency
from apex_replay._local.joined_draws import can_join, joined
from apex_replay._other_clients import DeadlockCheck
from apex_replay._sampling.batch_fields import add_fields
from apex_replay._sampling.columns import data_of
from apex_replay._sampling.place import Marks
from apex_replay._sampling.reader import Reader, Spec
from apex_replay._sampling.rounds import Drawn, Round
from apex_replay._sampling.updates import Updates
from apex_replay._sampling.writes import Write
from apex_replay_core import limits
from apex_replay_core.arrays import Array
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import select
from apex_replay_core.errors import InvalidInput, ReplayError, ReplayTimeout
from apex_replay_core.in_process import BatchSpec, DirectDraw
from apex_replay_core.windows import Episode, Hindsight

if TYPE_CHECKING:
    from apex_replay._local.backend import LocalBackend

# An actor's `add` wakes nobody, so a draw that waits looks for new items this often.
_POLL_S = 0.01
# A flush costs an item its bootstrap value, so a draw that goes on waiting flushes only this often.
_FLUSH_EVERY_S = 0.25
_USES = 3  # the row of a direct draw's values that has them, under max_uses


class LocalBatchSource:
    """Both a Client's BatchSource and a Learner's Feed. Any thread may use it.

    Where each batch goes on from the one before, as on a queue, threads take `_turn` to draw.
    """

    dropped_updates = 0

    def __init__(
        self, backend: "LocalBackend", reader: Reader, deadlock_check: DeadlockCheck
    ) -> None:
        self.reader = reader
        self._backend = backend
        self._guard = backend.guard
        self._shard = backend.shard
        self._tail = backend.tail
        self._table = backend.table
        self.try_update = backend.try_update  # a method that called it would slow every update
        self._deadlock_check = deadlock_check
        self._needs_rounds = reader.is_queue or reader.is_mix
        self._turn = threading.RLock()  # a signal handler may close it during a request
        self._may_hold_lease = False
        self._leasing_thread: int | None = None  # whose batches are leased, but not counted
        self._generator: np.random.Generator | None = None  # only a mix needs one
        # Kept from the last batch, to save time. Each is replaced whole, so they need no lock.
        self._last_direct: tuple[Spec | None, BatchSpec | None] = (None, None)
        self._known_fields: object = None  # the window and the fields that a shard last accepted
        self._allocator: tuple[Schema | None, int, Callable[[], list[Array]]] = (None, 0, list)

    # Drawing

    def draw(self, spec: Spec, deadline: Deadline) -> Drawn:
        self._deadlock_check.note_use()
        return self._draw_directly(spec) or self._wait_to_draw(spec, deadline)

    def take(self, spec: Spec, waits_while_paced: bool) -> Drawn:
        self._deadlock_check.note_use()
        if drawn := self._draw_directly(spec):
            return drawn
        deadline = deadline_in(None) if waits_while_paced else self._guard.deadline()
        return self._wait_to_draw(spec, deadline)

    def take_several(self, specs: Sequence[Spec]) -> list[Drawn]:
        self._deadlock_check.note_use()
        deadline = self._guard.deadline()
        reader = self.reader
        for table, view in enumerate(reader.views):  # a direct draw brings no news of options
            if self._shard.settings(view.table) != view.settings:
                self._backend.describe_table(table, deadline)
        if reader.keeps_order(specs[0]):
            return self._take_in_order(specs, deadline)
        return self._draw_each(specs, deadline)

    def _take_in_order(self, specs: Sequence[Spec], deadline: Deadline) -> list[Drawn]:
        """The batches stay leased until the last is drawn, so that all can be given back."""
        reader = self.reader
        progress = reader.progress
        with self._turn:
            self._may_hold_lease |= reader.is_queue or reader.holds_uses
            try:
                self._leasing_thread = threading.get_ident()
                draws = self._draw_each(specs, deadline)
                self._guard.check_open()  # or `finish` has given them back already
                progress.used = progress.kept
                reader.used = reader.kept
                return draws
            finally:
                self._leasing_thread = None
                is_cut_short = progress.kept != progress.used
                progress.kept = progress.used
                reader.kept = reader.used
                if reader.is_queue:
                    must_give_back = is_cut_short or self._guard.is_closing
                else:
                    must_give_back = reader.holds_uses and not self._guard.is_closed
                if must_give_back:
                    self._give_back()

    def _draw_each(self, specs: Sequence[Spec], deadline: Deadline) -> list[Drawn]:
        draws: list[Drawn] = []
        try:
            for spec, equal_specs in itertools.groupby(specs):
                rows = spec.batch_size * len([*equal_specs])
                while rows:
                    found = self._draw_some(spec, rows // spec.batch_size, deadline)
                    draws += found
                    rows -= sum(len(drawn.key) for drawn in found)
        except BaseException:
            for drawn in draws:  # so that a ratio makes up for them
                self.reader.note_wasted(len(drawn.key), drawn.table)
            raise
        return draws

    def _draw_some(self, spec: Spec, most: int, deadline: Deadline) -> list[Drawn]:
        """At least one batch. If order matters, they are kept but not yet used."""
        reader = self.reader
        keeps_order = reader.keeps_order(spec)
        if not (keeps_order or reader.is_mix):
            return [self._draw_directly(spec, most) or self._wait_to_draw(spec, deadline)]
        batches = min(most, limits.REQUEST_ITEMS // spec.batch_size)
        if reader.is_queue or spec.window:  # whose requests have limits of their own
            batches = 1

        def attempt(spec: Spec, held_s: float) -> list[Drawn]:
            self._store()
            with self._turn:
                if not reader.is_queue:
                    self._run_round(spec, None)
                draws = self._run_round(spec, held_s, batches)
                if draws and keeps_order:
                    reader.progress.kept += len(draws) * spec.batch_size
                    reader.kept = draws[-1].place or reader.kept
                return draws

        return self._wait_for(attempt, spec, deadline)

    def _draw_directly(self, spec: Spec, most: int = 1) -> Drawn | None:
        """The rows of up to `most` batches.

        Returns None, with nothing changed, if the first must wait or needs a round.
        """
        last_spec, batch_spec = self._last_direct
        if spec is not last_spec:
            batch_spec = self._for_direct_draw(spec)
        if not (batch_spec and (drawn := self._tail.draw(self._table, batch_spec))):
            return None
        if most > 1:
            drawn = self._with_more_draws(drawn, batch_spec, most)
        keys, values, groups, schema, step_keys = drawn
        if spec.fields and (names := self.reader.stored_names(spec)):
            selection = select(schema, names)
            groups = [group.only(selection) for group in groups]
            schema = selection.schema
        known_schema, known_size, allocate = self._allocator
        if schema is not known_schema or len(keys) != known_size:
            allocate = self.reader.recycler.allocator(schema, len(keys))
            self._allocator = (schema, len(keys), allocate)
        columns = allocate()
        for group in groups:
            group.decode(columns)
        if schema.variable:
            data = data_of(schema, columns, slice(None), self.reader.recycler)
        else:
            data = schema.build(columns)
        left_out = None
        if len(values) > _USES:
            left_out = add_fields(data, {"uses": values[_USES].astype(np.int64)}, spec.fields)
        return Drawn(
            keys, values[2], values[1], values[0], data, spec.window, None, step_keys, left_out
        )

    def _with_more_draws(self, first: DirectDraw, spec: BatchSpec, most: int) -> DirectDraw:
        draws = [first]
        while len(draws) < most and (drawn := self._tail.draw(self._table, spec)):
            if not can_join(draws[0], drawn):
                draws = []  # another thread has cleared the table, or set max_uses
            draws.append(drawn)
        return joined(draws)

    def _for_direct_draw(self, spec: Spec) -> BatchSpec | None:
        """Checks the Spec, and returns None if it needs a round."""
        window = spec.window
        if self._needs_rounds or spec.fresh_first or isinstance(window, Episode):
            return None
        # A round goes first with new fields, as it refuses a wrong name before it counts the draw.
        are_known = (window, spec.fields) == self._known_fields
        if spec.fields and (isinstance(window, Hindsight) or not are_known):
            return None
        last_spec, _ = self._last_direct
        if not last_spec or spec.batch_size != last_spec.batch_size or not spec.replace:
            self._check(spec)
        batch_spec = spec[:6]
        self._last_direct = (spec, batch_spec)
        return batch_spec

    def _check(self, spec: Spec) -> None:
        try:
            self.reader.check(spec)
        except InvalidInput:
            # A direct draw brings no news of the table, whose options may have changed.
            self._backend.describe_all(self._guard.deadline())
            self.reader.check(spec)

    def _wait_to_draw(self, spec: Spec, deadline: Deadline) -> Drawn:
        return self._wait_for(self._try_to_draw, spec, deadline)[0]

    def _wait_for(
        self, attempt: Callable[[Spec, float], list[Drawn]], spec: Spec, deadline: Deadline
    ) -> list[Drawn]:
        """Until `attempt(spec, held_s)` gives batches."""
        drawn: list[Drawn] = []
        flush_at = 0.0
        began_at = time.monotonic()

        def has_drawn() -> bool:
            nonlocal drawn, flush_at
            self._guard.check_open()
            held_s = time.monotonic() - began_at if flush_at else 0.0
            drawn = attempt(spec, held_s)
            is_last_try = threading.active_count() == 1 or not deadline.remaining_s()
            if not drawn and (is_last_try or time.monotonic() >= flush_at):
                for table in self._backend.tables:
                    self._tail.flush(table)
                flush_at = time.monotonic() + _FLUSH_EVERY_S
                drawn = attempt(spec, held_s)
            return bool(drawn)

        self._backend.wait_for_change(has_drawn, lambda: self._obstacle(spec), deadline, _POLL_S)
        return drawn

    def _store(self) -> None:
        for table in self._backend.tables:
            self._tail.store(table)

    def _try_to_draw(self, spec: Spec, held_s: float) -> list[Drawn]:
        """One batch, or none."""
        self._store()
        if self.reader.is_queue and not self.reader.is_mix:
            return self._draw_from_queue(spec, held_s)
        if drawn := self._draw_directly(spec):
            return [drawn]
        # Even a round for no batch would give back the uses that another thread is drawing.
        with self._turn:
            # It brings the counts: to split a mix by, or to say why a batch waits.
            self._run_round(spec, None)
            if self.reader.keeps_order(spec):
                return self._draw_in_order(spec, held_s)
            return self._run_round(spec, held_s)

    def _draw_in_order(self, spec: Spec, held_s: float) -> list[Drawn]:
        """For fresh_first and max_uses, with `_turn`. No lease outlasts the call."""
        reader = self.reader
        try:
            drawn = self._run_round(spec, held_s)
            if drawn and (place := drawn[0].place):
                reader.used = place
                reader.kept = place
            return drawn
        finally:
            if reader.holds_uses and not self._guard.is_closed:
                self._give_back()

    def _draw_from_queue(self, spec: Spec, held_s: float) -> list[Drawn]:
        """The shard leases the items until the next request, so Ctrl-C loses no batch."""
        with self._turn:
            self._may_hold_lease = True
            try:
                self._leasing_thread = threading.get_ident()
                self._guard.check_open()  # or `finish` may have run already
                drawn = self._run_round(spec, held_s)
                if not drawn or self._guard.is_closing:
                    return []
                progress = self.reader.progress
                progress.used += spec.batch_size
                progress.kept = progress.used
                return drawn
            finally:
                self._leasing_thread = None
                # A signal handler's close() may have come before the request.
                if self._guard.is_closing:
                    self._give_back()

    def _run_round(self, spec: Spec, held_s: float | None, wanted: int = 1) -> list[Drawn]:
        """Asks for batches, if the counts allow it. With no `held_s`, it only brings those."""
        reader = self.reader
        is_waiting = held_s is not None
        shards = reader.live()
        batches = reader.batches(shards, spec, wanted, is_fresh=True) if is_waiting else 0
        if batches and reader.is_mix and self._generator is None:
            # From the table, and only now, so that a snapshot or a loaded state decides it.
            self.resume(np.random.default_rng(self._shard.new_seed(self._table)), None)
        round_ = Round(reader, shards, spec, batches, is_waiting, held_s or 0.0)
        answers = [self._shard.sample(request) for request in round_.requests()]
        heads = [head for head, _ in answers]
        for view, head in zip(reader.views, heads, strict=True):
            if head.arrived.born_us:
                # A mix's tables take turns, as going by the clock would make seeded runs differ.
                head.arrived.born_us = np.arange(len(head.arrived.born_us) // 8).tobytes()
            round_.note_head(view.shards[0], head)
            self._backend.note_stats(view, head.stats)
        if not (batches and round_.was_kept(heads)):
            return []
        self._known_fields = (spec.window, spec.fields)
        return round_.assemble(heads, [blocks for _, blocks in answers])

    def _obstacle(self, spec: Spec) -> ReplayError:
        obstacle = self.reader.obstacle(spec)
        if self.reader.waits_for_writers(spec):
            return self._deadlock_check.explain(obstacle)
        return obstacle

    def generator(self) -> np.random.Generator | None:
        return self._generator

    def resume(self, generator: np.random.Generator | None, marks: Marks | None) -> None:
        if marks is not None:
            with self._turn:
                self.reader.used = self.reader.used._replace(marks=marks)
                self.reader.kept = self.reader.used
        self._generator = generator
        if generator is not None:
            self.reader.rng = generator

    # Updating

    def update(self, updates: Updates, table: int) -> None:
        self._tail.update(self._backend.tables[table], updates.keys, updates.td_errors)

    def write(self, writes: Mapping[int, Write], deadline: Deadline) -> None:
        for table, write in writes.items():
            self._backend.write(write, table, deadline)

    # Nothing is drawn ahead and no update waits, so only a lease is ever held.

    def refill(self) -> None:
        pass

    def flush(self, deadline: Deadline) -> None:
        pass

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None:
        """Keeps a lease out of a snapshot, unless a signal handler takes that during a draw."""
        if urgency is Urgency.SNAPSHOT and self._leasing_thread != threading.get_ident():
            self._end_lease(deadline)

    def discard_held(self, deadline: Deadline) -> None:
        pass

    def finish(self, deadline: Deadline) -> None:
        self._end_lease(deadline)

    def _end_lease(self, deadline: Deadline) -> None:
        if not self._may_hold_lease:
            return
        if not self._turn.acquire(timeout=deadline.remaining_s(threading.TIMEOUT_MAX)):
            raise ReplayTimeout("gave up waiting for another thread's draw to end")
        try:
            self._give_back()
        finally:
            self._turn.release()

    def _give_back(self) -> None:
        """Ends the leases: a table forgets what the user has had, and gets the rest back."""
        progress = self.reader.progress
        progress.kept = progress.used
        for view in self.reader.views:
            self._shard.sample(self.reader.giving_back(view, view.shards[0]))
