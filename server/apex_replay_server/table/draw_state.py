"""All that a table's later draws depend on, beside its items, their priorities and its Head.

A draw picks a slot by the sums of a tree, and sums of floats depend on their order. So a table that
is to go on exactly must have each item in its old slot, with the old holes between them. How the
store has encoded or merged blocks does not matter, as long as no limit on bytes acts.

The state is an .npz file. Its entry "fields" is JSON, and "N/NAME" is an array of view number N.
The names of the filters' arrays start with "where/".
"""

import io
import json
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from apex_replay_core import keys, settings_ids, windows
from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import COUNT, ENDS, NAME, POSITION, RUN_COLUMNS, Block
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.items import Stored
from apex_replay_server.table.store.store import Waste
from apex_replay_server.table.table import Table
from apex_replay_server.table.trackers import state_under


class _Fields(NamedTuple):
    generator: dict[str, object]
    seed: list[int] | None
    masses_id: int
    slot_count: int
    first_number: int
    next_number: int
    waste: list[float]
    windows: list[str]  # of the filtered views, each a serialized Window in hex
    min_size_share: int | None
    has_deleted: bool


def capture(table: Table) -> Callable[[], bytes]:
    """The state at this call, which changes nothing. Any thread may call the result."""
    parts = table._parts
    index = parts.index
    fields = _Fields(
        generator=dict(parts.rng.bit_generator.state),
        seed=parts.seed,
        masses_id=settings_ids.of_masses(table.settings),
        slot_count=index.slot_count,
        first_number=index.span.start,
        next_number=index.span.stop,
        waste=list(parts.store.waste),
        windows=[
            windows.to_proto(predicate.window()).SerializeToString().hex()
            for predicate in parts.views.filtered
        ],
        min_size_share=parts.counters.min_size_share,
        has_deleted=parts.counters.has_deleted,
    )
    text = json.dumps(fields._asdict())
    arrays: dict[str, Any] = {"fields": np.frombuffer(text.encode(), np.uint8)}
    if index.holes:
        arrays["holes"] = np.packbits(index.holes_among(index.span))
    for number, view in enumerate(parts.views):
        arrays |= {f"{number}/{name}": array for name, array in view.state().items()}
    arrays |= {f"where/{name}": array for name, array in table._filtering.state().items()}

    def serialized() -> bytes:
        file = io.BytesIO()
        np.savez(file, **arrays)
        return file.getvalue()

    return serialized


class Resuming:
    """Fills an empty table, and puts each item where `capture` found it.

    With no state, or one that is of other items or sampling options, items get the next slots.
    """

    def __init__(self, table: Table, state: bytes | None) -> None:
        self._parts = parts = table._parts
        self._filtering = table._filtering
        self._fields: _Fields | None = None
        self._arrays: dict[str, Array] = {}
        # The numbers of the items that are still to come, and then that of the next new item.
        self._numbers = np.zeros(0, np.int64)
        if state is None:
            return
        fields, self._arrays = _parsed(state)
        if parts.seed in (None, fields.seed):  # another seed starts a run of its own
            parts.rng.bit_generator.state = fields.generator
            parts.seed = fields.seed
        is_alike = fields.masses_id == settings_ids.of_masses(table.settings)
        if not is_alike or fields.slot_count < parts.index.slot_count:
            return
        self._fields = fields
        parts.grow(fields.slot_count)
        if "holes" in self._arrays:
            count = fields.next_number - fields.first_number
            is_hole = np.unpackbits(self._arrays["holes"], count=count)
            self._numbers = fields.first_number + np.append(np.flatnonzero(is_hole == 0), count)

    def append(self, stored: Stored) -> None:
        """Takes checked blocks, oldest first. One with no records is in the log alone."""
        parts = self._parts
        count = stored.block.items
        numbers = self._next_numbers(stored)
        first = stored.first_number if numbers is None else numbers.item(0)
        parts.store.continue_at(first, stored.first_key)
        if numbers is None:
            parts.append(stored.block, stored.priorities, stored.born_s, item_keys=stored.keys)
            numbers = np.arange(parts.index.span.stop - count, parts.index.span.stop)
        else:
            self._append_with_holes(stored, numbers)
        if stored.item_born_s is not None:
            born_us = np.rint(stored.item_born_s * 1e6).astype(np.int64)
            parts.store.times.keep(numbers[:count], born_us)

    def finish(self) -> None:
        """Call it once the items have their priorities, and the table has its Head's counters."""
        parts = self._parts
        parts.store.merge_tail()
        fields = self._fields
        if fields is None or parts.index.span != range(fields.first_number, fields.next_number):
            parts.views.of_all.refresh_masses()
            return
        parts.store.waste = Waste(*fields.waste)
        parts.counters.min_size_share = fields.min_size_share
        parts.counters.has_deleted = fields.has_deleted
        for window in fields.windows:
            parts.views.view_for(windows.from_proto(pb.Window.FromString(bytes.fromhex(window))))
        for number, view in enumerate(parts.views):
            view.take_state(state_under(f"{number}/", self._arrays))
        if parts.schema:  # which is stored only with items
            self._filtering.take_state(state_under("where/", self._arrays))

    def _next_numbers(self, stored: Stored) -> Ints | None:
        """Those of the block's items and of the next item, if there are holes to put back."""
        numbers = self._numbers
        count = stored.block.items
        is_first = not self._parts.index.span.stop
        # A Stored is numbered as if there were no holes, and the same item came next.
        if len(numbers) <= count or (
            is_first and stored.first_number + len(numbers) - 1 != numbers.item(-1)
        ):
            self._numbers = numbers[:0]
            return None
        self._numbers = numbers[count:]
        return numbers[: count + 1]

    def _append_with_holes(self, stored: Stored, numbers: Ints) -> None:
        """Each hole goes in as a copy of the item before it, and is then deleted."""
        parts = self._parts
        item_keys = stored.keys
        if item_keys is None:
            item_keys = stored.first_key + keys.STEP * np.arange(stored.block.items)
        copies = np.diff(numbers)
        rows = np.arange(len(copies)).repeat(copies)
        past_item = np.arange(numbers[0], numbers[-1]) - numbers[rows]
        slots = parts.append_in_free_slots(
            _with_copies(stored.block, copies),
            stored.priorities[rows],
            stored.born_s,
            item_keys=item_keys[rows] + keys.STEP * past_item,
        )
        if len(holes := slots[past_item > 0]):
            parts.delete(holes)


def _parsed(state: bytes) -> tuple[_Fields, dict[str, Array]]:
    try:
        with np.load(io.BytesIO(state), allow_pickle=False) as file:
            arrays = dict(file)
        return _Fields(**json.loads(arrays.pop("fields").tobytes())), arrays
    except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InvalidInput(f"the state of its draws is malformed: {error!r}") from None


def _with_copies(block: Block, copies: Ints) -> Block:
    """Item i comes copies[i] times. A step's further copies are an episode by themselves."""
    if copies.max() == 1:
        return block
    records = np.frombuffer(block.records, np.uint8).reshape(block.items, -1).repeat(copies, axis=0)
    runs = _runs_with_copies(blocks.runs_of(block), copies).tobytes() if block.runs else b""
    return block._replace(items=len(records), records=records.reshape(-1).data, runs=runs)


def _runs_with_copies(runs: Ints, copies: Ints) -> Ints:
    stops = runs[:, COUNT].cumsum()
    starts = stops - runs[:, COUNT]
    # A piece is a part of a run that no copy interrupts.
    piece_stops = np.union1d(stops, np.flatnonzero(copies > 1) + 1)
    piece_starts = np.append(0, piece_stops[:-1])
    of_run = stops.searchsorted(piece_stops)
    pairs = np.zeros((len(of_run), 2, RUN_COLUMNS), np.int64)
    pieces, of_copies = pairs.swapaxes(0, 1)
    pieces[:, NAME] = runs[of_run, NAME]
    pieces[:, POSITION] = runs[of_run, POSITION] + piece_starts - starts[of_run]
    pieces[:, COUNT] = piece_stops - piece_starts
    pieces[:, ENDS] = runs[of_run, ENDS] * (piece_stops == stops[of_run])
    of_copies[:, COUNT] = copies[piece_stops - 1] - 1
    of_copies[:, ENDS] = 1
    joined: Ints = pairs[pairs[:, :, COUNT] > 0]
    return joined
