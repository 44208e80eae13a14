"""Each of a table's parts works alone."""

import numpy as np
import pytest

from apex_replay_core import keys
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table import evictors
from apex_replay_server.table.index import Index
from apex_replay_server.table.slot_columns import SlotColumn
from apex_replay_server.table.views import FilteredView, View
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


def test_keys_that_a_restart_has_jumped_over_are_not_live():
    index = Index(8, first_key=1)
    index.add(3, block=0)
    index.numbering.jump(3, 1 + 10 * keys.STEP)
    index.add(2, block=1)
    index.remove(range(1))
    slots, _ = index.live_slots(1 + keys.STEP * np.arange(-1, 13))
    assert slots.tolist() == [-1, -1, 1, 2, *[-1] * 7, 3, 4, -1]
    assert (index.items_at(np.arange(1, 5))[1] // keys.STEP).tolist() == [1, 2, 10, 11]


def test_a_copy_keeps_the_order_of_items_of_several_layouts():
    real = Driver(600)
    given = [real.insert(np.arange(start, start + 5), np.ones(5)) for start in range(0, 20, 5)]
    order = np.random.default_rng(0).permutation(20)
    found = real.table.get(np.concatenate(given)[order])
    assert len(set(found.items.layout_numbers)) > 1
    assert real.ids(found._replace(items=found.items.copied())) == order.tolist()


def drawn_counts(view, count):
    """One draw from each of `count` equal strata gives exactly the distribution's counts."""
    return np.bincount(view.select([count], False, False), minlength=4).tolist()


@pytest.mark.parametrize(
    ("sampler", "wanted_counts"),
    [
        ("proportional", [0, 2, 3, 4]),
        ("uniform", [0, 3, 3, 3]),
        ("rank", [0, 2, 3, 6]),  # masses of 1/3, 1/2 and 1
    ],
)
def test_a_view_and_its_sampler_need_only_an_index(sampler, wanted_counts):
    index = Index(8, 1)
    view = View(pb.TableSettings(sampler=sampler, alpha=1), index, np.random.default_rng(0))
    view.set_priorities(index.add(4, block=0), np.array([1.0, 2, 3, 4]))
    view.remove(range(1))
    index.remove(range(1))
    view.refresh_masses()
    assert drawn_counts(view, sum(wanted_counts)) == wanted_counts
    assert evictors.Oldest().victims(view, 2) == range(1, 3)


class IsOdd:
    def passes(self, numbers):
        return numbers % 2 == 1

    def joining(self, newest):
        return np.array(newest)[self.passes(np.array(newest))]

    def leaving(self, oldest):
        return iter(())


def test_a_filtered_view_draws_as_from_a_table_of_the_items_that_pass():
    index = Index(8, 1)
    settings = pb.TableSettings(sampler="proportional", alpha=1)
    index.add(2, block=0)
    view = FilteredView(IsOdd(), settings, index, np.random.default_rng(0))
    view.fill(np.arange(2), np.array([1.0, 2]))
    view.add(index.add(2, block=1), np.array([3.0, 4]))
    assert (view.size, view.reported_totals(), drawn_counts(view, 6)) == (2, (6, 2), [0, 2, 0, 4])
    view.remove(range(2))
    index.remove(range(2))
    assert (view.size, view.reported_totals(), drawn_counts(view, 6)) == (1, (4, 4), [0, 0, 0, 6])


def test_a_column_follows_its_items_to_other_slots():
    index = Index(4, 1)
    column = SlotColumn(index, np.int32)
    index.add(3, block=0)
    index.remove(range(3))
    column.set(index.add(3, block=1), np.array([30, 40, 50]))  # around the end of the ring
    column.resize(index.resize(10))
    assert column.get(index.slots_of(np.arange(3, 6))).tolist() == [30, 40, 50]
    column.move(np.array([3, 4]), np.array([4, 5]))
    assert column.get(np.array([4, 5])).tolist() == [30, 40]


def test_a_queue_and_a_clear_remove_items_with_no_evictor():
    real = Driver(sampler="fifo", capacity=8, hard_capacity=8, max_bytes=200)
    for start in (0, 5):
        real.insert(np.arange(start, start + 5), np.ones(5))
    assert real.table.trim() == 0
    assert real.ids(real.draw(7)) == list(range(7))
    assert real.ids(real.table.scan(0, 10)) == [7, 8, 9]
    real.table.clear()
    assert real.ids(real.table.scan(0, 10)) == []
