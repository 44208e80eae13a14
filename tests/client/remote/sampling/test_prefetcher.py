"""The Prefetcher's decisions, one event at a time. The simulation covers how they combine."""

import math

import numpy as np
import pytest

from apex_replay._remote.sampling.prefetcher import Prefetcher
from apex_replay._sampling.reader import Reader, Spec
from apex_replay._sampling.updates import Updates
from apex_replay._table_view import ShardView, TableView
from apex_replay._values.warn_once import never_warn
from apex_replay_core import filters, keys, limits
from apex_replay_proto.v1 import replay_pb2 as pb
from simulation.run import OLD

OWN = Spec(4, "batch", True, True)
OTHER = OWN._replace(batch_size=9)


def prefetcher_of(prefetch, shards=1, **settings):
    view = TableView("replay", pb.Sender())
    view.settings = pb.TableSettings(capacity=1000, **settings)
    view.schema = OLD
    view.shards = [ShardView(index) for index in range(shards)]
    for shard in view.shards:
        shard.is_up = True
        shard.stats = pb.Stats(size=100, mass=100, inserted=100)
    return Prefetcher(Reader([view], never_warn), OWN, prefetch), view


class AsBatch(Spec):
    place = None
    table = None


def answer(prefetcher, request, now):
    """Each batch is just its Spec."""
    prefetcher.note_heads(request, [], True, now)
    prefetcher.note_batches(request, [AsBatch(*request.spec)] * request.batches, now)


def answer_all(prefetcher, now):
    """Returns how many batches each request asked for."""
    asked = []
    while request := prefetcher.begin_request(now):
        asked.append(request.batches)
        answer(prefetcher, request, now)
    return asked


def updates_for(shard, count, value):
    own = keys.make(1 << 52, shard) + keys.STEP * np.arange(count)
    return Updates(own, np.full(count, float(value)))


def values_in(request):
    return {
        shard.index: np.frombuffer(own.td_errors).tolist() for shard, own in request.updates.items()
    }


def test_nothing_is_drawn_before_the_first_wait_and_then_half_the_depth_at_a_time():
    prefetcher, _ = prefetcher_of(6)
    assert prefetcher.wake_at() == math.inf
    assert prefetcher.wait_for(1, OWN, 0) is None
    assert answer_all(prefetcher, 0) == [3, 3]
    prefetcher.stop_waiting(1)
    for asked in ([], [], [3]):
        assert prefetcher.take(OWN, 0) == OWN
        assert answer_all(prefetcher, 0) == asked


@pytest.mark.parametrize(
    ("training_s", "settings", "depth"),
    [
        (0.1, {}, (2, 1, False)),
        (0.0011, {}, (9, 3, True)),
        (0.0001, {}, (64, 21, True)),
        (0.0001, {"samples_per_insert": 1000, "ratio_tolerance": 1000}, (64, 32, False)),
        (0.0001, {"sampler": "fifo"}, (64, 1, False)),
    ],
)
def test_the_depth_covers_ten_milliseconds_of_training(training_s, settings, depth):
    prefetcher, _ = prefetcher_of(None, **settings)
    prefetcher.wait_for(1, OWN, 0)
    prefetcher.stop_waiting(1)
    for now in training_s * np.arange(100):
        answer_all(prefetcher, now)
        assert prefetcher.take(OWN, now)
    assert prefetcher.depth == depth


def test_another_kind_of_batch_is_planned_from_new_stats_and_goes_only_to_its_caller():
    prefetcher, _ = prefetcher_of(1, shards=2)
    prefetcher.wait_for(1, OWN, 0)
    assert answer_all(prefetcher, 0) == [0, 1]
    assert prefetcher.take(OTHER, 0) is None
    assert prefetcher.wait_for(2, OTHER, 0) is None
    assert answer_all(prefetcher, 0) == [0, 1]
    assert prefetcher.wait_for(1, OWN, 0) == OWN
    assert prefetcher.wait_for(1, OWN, 0) is None
    assert prefetcher.wait_for(2, OTHER, 0) == OTHER


def test_a_table_that_is_held_is_asked_ever_more_rarely():
    prefetcher, _ = prefetcher_of(2, shards=2, min_size=500)
    prefetcher.wait_for(1, OWN, 0)
    times = [0]
    for _ in range(40):
        assert answer_all(prefetcher, times[-1]) == [0]
        times.append(prefetcher.wake_at())
    assert np.diff(times)[[0, -1]].tolist() == pytest.approx([0.001, 0.02])


def test_updates_for_a_shard_that_is_down_hold_up_no_others_and_keep_their_order():
    prefetcher, view = prefetcher_of(2, shards=2)
    down = view.shards[1]
    prefetcher.updates.put(updates_for(1, 1, 1), 0, now=5)
    assert prefetcher.wake_at() == 5.02
    request = prefetcher.begin_request(6)
    down.is_up = False
    prefetcher.note_heads(request, [down], False, 6)
    prefetcher.note_batches(request, [], 6)
    for shard in (0, 1):
        prefetcher.updates.put(updates_for(shard, 1, 2), 0, now=6)
    request = prefetcher.begin_request(7)
    assert values_in(request) == {0: [2]}
    answer(prefetcher, request, 7)
    assert (prefetcher.wake_at(), prefetcher.updates.absent_shards()) == (math.inf, [down])
    down.is_up = True
    assert values_in(prefetcher.begin_request(8)) == {1: [1, 2]}


def test_no_request_has_more_updates_than_a_shard_takes():
    prefetcher, _ = prefetcher_of(2)
    for value, count in enumerate([limits.REQUEST_ITEMS - 1, 2, limits.REQUEST_ITEMS - 2]):
        prefetcher.updates.put(updates_for(0, count, value), 0, now=0)
    sent = []
    while request := prefetcher.begin_request(1):
        sent.append(np.bincount(np.array(values_in(request)[0], int)).tolist())
        answer(prefetcher, request, 1)
    assert sent == [[limits.REQUEST_ITEMS - 1], [0, 2, limits.REQUEST_ITEMS - 2]]
    assert prefetcher.updates.is_empty()


def test_a_lost_report_of_a_batch_from_a_queue_is_made_again_at_once():
    """Until the queue has it, a learner that is killed or suspended has that batch drawn again."""
    prefetcher, view = prefetcher_of(0, sampler="fifo")
    prefetcher.wait_for(1, OWN, 0)
    answer_all(prefetcher, 0)
    assert prefetcher.wait_for(1, OWN, 0)
    prefetcher.stop_waiting(1)
    report = prefetcher.begin_request(0)
    prefetcher.note_heads(report, view.shards, False, 0.1)
    prefetcher.note_batches(report, [], 0.1)
    assert answer_all(prefetcher, 0.1) == [0]
    assert prefetcher.wake_at() == math.inf


def test_a_failed_draw_gives_its_uses_back_at_once_and_is_repeated_only_after_a_pause():
    prefetcher, _ = prefetcher_of(1, shards=2, max_uses=2)
    prefetcher.wait_for(1, OWN, 0)
    answer(prefetcher, prefetcher.begin_request(0), 0)
    draw = prefetcher.begin_request(0)
    prefetcher.note_heads(draw, [], False, 0)
    prefetcher.note_batches(draw, [], 0)
    assert answer_all(prefetcher, 0) == [0]
    assert answer_all(prefetcher, 0.1) == [1]


def filtered(low):
    return OWN._replace(where=filters.checked({"version": (low, None)}))


def sample(prefetcher, spec):
    """Returns whether the batch had been drawn ahead."""
    was_ready = (drawn := prefetcher.take(spec, 0)) is not None
    while not drawn:
        drawn = prefetcher.wait_for(1, spec, 0)
        answer_all(prefetcher, 0)
    prefetcher.stop_waiting(1)
    answer_all(prefetcher, 0)
    assert drawn == spec
    return was_ready


def test_a_filter_that_the_calls_keep_giving_is_drawn_ahead_until_it_moves():
    prefetcher, _ = prefetcher_of(8)
    for low in (1, 2, 1):
        assert [sample(prefetcher, filtered(low)) for _ in range(7)] == [False] * 4 + [True] * 3
        assert len(prefetcher._ahead.ready) == 3  # all that is wasted if it moves now
    assert [sample(prefetcher, OWN) for _ in range(2)] == [False, True]
    assert not any(sample(prefetcher, filtered(call % 2)) for call in range(9))
    assert sample(prefetcher, OWN)


@pytest.mark.parametrize(("prefetch", "settings"), [(0, {}), (8, {"max_uses": 2})])
def test_a_repeated_filter_is_drawn_on_demand_where_waste_would_count(prefetch, settings):
    prefetcher, _ = prefetcher_of(prefetch, **settings)
    assert not any(sample(prefetcher, filtered(1)) for _ in range(7))
