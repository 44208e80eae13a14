"""A table's index, block store and selectors each work alone, and items leave by one way."""

import numpy as np
import pytest

from apex_replay_core import keys
from apex_replay_core.codec import blocks
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.index import Index
from apex_replay_server.table.items import Wanted
from apex_replay_server.table.samplers.selectors import SELECTORS
from apex_replay_server.table.store.block_store import BlockStore
from apex_replay_server.table.store.located import Scratch
from stored_shard import SCHEMA
from table_driver import Driver

pytestmark = pytest.mark.core


def test_the_index_follows_a_dict_around_its_ring():
    rng, index, blocks_by_key = np.random.default_rng(0), Index(13, first_key=1), {}
    for block in range(200):
        gone = int(rng.integers(len(index) + 1))
        index.remove(index.span[:gone])
        blocks_by_key = dict(list(blocks_by_key.items())[gone:])
        count, first_key = int(rng.integers(13 - len(index) + 1)), index.next_key
        index.add(count, block)
        blocks_by_key |= dict.fromkeys(range(first_key, index.next_key, keys.STEP), block)
        asked = np.arange(1, index.next_key + 3 * keys.STEP, keys.STEP)
        slots, live_count = index.live_slots(asked)
        slots = slots[live := slots >= 0]
        numbers, found, in_blocks = index.items_at(slots)
        assert dict(zip(asked[live], in_blocks, strict=True)) == blocks_by_key
        assert (numbers.tolist(), found.tolist()) == (list(index.span), list(blocks_by_key))
        assert live_count == len(index)
        assert [slot for run in index.slot_runs(index.span) for slot in run] == slots.tolist()
        assert index.oldest_block == min(blocks_by_key.values(), default=None)


def test_the_store_gives_back_an_items_bytes_even_after_its_block_is_dropped():
    store, layout = BlockStore(), blocks.layout_of(SCHEMA, ())
    records = [bytes([number]) * layout.record_bytes for number in range(6)]
    old, new = (
        store.append(blocks.Block(3, b"".join(records[at : at + 3])), layout, at, 0)
        for at in (0, 3)
    )
    located = store.locate(np.array([new, old], np.uint32), np.array([4, 2]))
    store.drop_before(new)
    assert store.size_bytes == 3 * layout.record_bytes
    for items in (located, located.copied()):
        assert [bytes(block.records) for block in items.blocks(Scratch())] == [
            records[4] + records[2]
        ]


def test_a_copy_keeps_the_order_of_items_of_several_layouts():
    real = Driver(600)
    given = [real.insert(np.arange(start, start + 5), np.ones(5)) for start in range(0, 20, 5)]
    order = np.random.default_rng(0).permutation(20)
    found = real.table.get(np.concatenate(given)[order])
    assert len(set(found.items.layout_numbers)) > 1
    assert real.ids(found._replace(items=found.items.copied())) == order.tolist()


@pytest.mark.parametrize(
    ("sampler", "count", "wanted_counts"),
    [
        # One draw from each of `count` equal strata gives exactly the law's counts.
        ("proportional", 9, [0, 2, 3, 4]),
        ("uniform", 9, [0, 3, 3, 3]),
        ("rank", 11, [0, 2, 3, 6]),  # masses of 1/3, 1/2 and 1
        ("fifo", 2, [0, 1, 1, 0]),
    ],
)
def test_a_selector_needs_only_an_index(sampler, count, wanted_counts):
    settings, index = pb.TableSettings(sampler=sampler, alpha=1, capacity=8), Index(8, 1)
    selector = SELECTORS[sampler](settings, index, np.random.default_rng(0))
    selector.add(index.add(4, block=0), np.array([1.0, 2, 3, 4]))
    selector.remove(range(1))
    index.remove(range(1))
    selector.catch_up()
    slots = selector.select(Wanted(np.array([count])), is_only_shard=True)
    assert np.bincount(slots, minlength=4).tolist() == wanted_counts


@pytest.mark.parametrize(
    ("options", "act", "left"),
    [
        ({"capacity": 4, "hard_capacity": 20}, lambda table: table.trim(), 4),
        ({"capacity": 6, "hard_capacity": 8}, lambda table: None, 6),
        ({"max_bytes": 200}, lambda table: None, 5),
        ({}, lambda table: table.clear(), 0),
        ({"sampler": "fifo"}, lambda table: table.draw(Wanted(np.array([7])), 0), 3),
    ],
    ids=["trim", "hard_capacity", "max_bytes", "clear", "queue"],
)
def test_every_item_leaves_through_remove(options, act, left):
    real, removed = Driver(**options), []
    remove = real.table.remove
    real.table.remove = lambda numbers, **how: (removed.extend(numbers), remove(numbers, **how))
    for start in (0, 5):
        real.insert(np.arange(start, start + 5), np.ones(5))
    act(real.table)
    assert removed == list(range(10 - left))
    assert real.ids(real.table.scan(0, 10)) == list(range(10 - left, 10))


def test_a_dropped_segment_is_used_again_unless_located_items_lie_in_it():
    store, layout, held = BlockStore(), blocks.layout_of(SCHEMA, ()), {}
    count = (1 << 18) // layout.record_bytes
    for turn in range(200):
        records = bytes([turn]) * (count * layout.record_bytes)
        number = store.append(blocks.Block(count, records), layout, turn * count, 0)
        store.drop_before(number, will_refill=True)
        if turn in (5, 40):
            held[turn] = store.locate(np.array([number], np.uint32), np.array([turn * count]))
    for turn, items in held.items():
        assert set(next(items.blocks(Scratch())).records) == {turn}
    assert np.frombuffer(store.segments[-1], np.uint8)[20 * len(records)] != 0  # not fresh


def test_keys_that_a_restart_has_jumped_over_are_not_live():
    index = Index(8, first_key=1)
    index.add(3, block=0)
    index.numbering.jump(3, 1 + 10 * keys.STEP)
    index.add(2, block=1)
    index.remove(range(1))
    slots, _ = index.live_slots(1 + keys.STEP * np.arange(-1, 13))
    assert slots.tolist() == [-1, -1, 1, 2, *[-1] * 7, 3, 4, -1]
    assert (index.items_at(np.arange(1, 5))[1] // keys.STEP).tolist() == [1, 2, 10, 11]
