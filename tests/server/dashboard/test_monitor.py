"""The figures that watchers get, against their formulas, with no service."""

import math
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from apex_replay_core.health import bins
from apex_replay_core.health.history import POINTS, Change
from apex_replay_core.health.rates import Rate
from apex_replay_core.health.report import effective_sample_size
from apex_replay_proto.v1 import monitor_pb2, replay_pb2
from apex_replay_server.shard import survey
from apex_replay_server.shard.observer import RecentCounts
from apex_replay_server.shard.traffic import Traffic
from made_up_polls import DOWN, NOW_S, poll, watched
from table_driver import Driver


def bin_of(value):
    return max(math.ceil(4 * math.log2(value)), -800) if value else -800


@pytest.fixture
def wrapped():
    """A table whose ring has wrapped, with ids 1,500 to 2,199, and their priorities."""
    driver, rng = (
        Driver(capacity=700, hard_capacity=900, alpha=0.5, epsilon=0),
        np.random.default_rng(0),
    )
    priorities = rng.lognormal(0, 3, 2200) * (rng.random(2200) > 0.1)
    priorities[[100, 1600, 1601, 1602]] = 1e60, 4, 0.5, 1e-300
    for start in range(0, 2200, 100):
        driver.insert(np.arange(start, start + 100), priorities[start : start + 100])
    driver.table.trim()
    with mock.patch.object(survey, "SLICE_ITEMS", 64):
        yield driver, priorities[1500:]


def test_a_survey_counts_every_live_item_once_in_bounded_slices(wrapped):
    driver, priorities = wrapped
    *pauses, result = survey.in_slices(driver.table)
    assert len(pauses) >= 700 // 64
    assert dict(result.item_bins) == Counter(map(bin_of, priorities))
    masses = Counter()
    for priority in priorities[priorities > 0]:
        masses[bin_of(priority)] += priority**0.5
    assert dict(result.mass_bins) == pytest.approx(masses)
    probabilities = priorities**0.5 / (priorities**0.5).sum()
    assert effective_sample_size([result]) == pytest.approx(1 / (probabilities**2).sum())


def test_a_survey_leaves_out_what_is_trimmed_or_cleared_under_it(wrapped):
    driver, priorities = wrapped
    slices = survey.in_slices(driver.table)
    next(slices)
    driver.insert(np.arange(2200, 2500), np.full(300, 1e50))
    assert dict(list(slices)[-1].item_bins) == Counter(map(bin_of, priorities[300:]))
    slices = survey.in_slices(driver.table)
    next(slices)
    driver.table.clear()
    assert sum(list(slices)[-1].item_bins.values()) <= 64


@pytest.mark.parametrize("count", [1, 8, 16, 700])
def test_the_highest_priorities(wrapped, count):
    driver, priorities = wrapped
    wanted = [row for row in (-priorities).argsort()[:count] if priorities[row]]
    assert driver.ids(driver.table.highest(count)) == [1500 + row for row in wanted]


def test_every_age_is_counted_whatever_the_size_of_the_draw():
    traffic, rng, seen = Traffic(), np.random.default_rng(0), monitor_pb2.Observation()
    draws = [rng.lognormal(14, 3, size).astype(np.int64) for size in (5, 9000, 9000, 20_000, 7)]
    draws[0][:3] = -5, 0, 2_000_000
    for ages_us in draws:
        traffic.note_draw(NOW_S * 10**6 - ages_us, NOW_S)
    traffic.fill_in_counts(seen)
    ages_s = np.concatenate(draws).clip(0) / 1e6
    assert dict(seen.age_bins) == Counter(map(bin_of, ages_s))
    assert seen.age_sum_s == pytest.approx(ages_s.sum())
    for share in (0.5, 0.99):
        assert bins.quantile(dict(seen.age_bins), share) == pytest.approx(
            np.quantile(ages_s, share), rel=2**0.25 - 1
        )


def test_actors_are_bounded_and_the_silent_forgotten():
    now_s, before, after = 0, monitor_pb2.Observation(), monitor_pb2.Observation()
    traffic = Traffic(clock=lambda: now_s)
    for actor in range(1, 70_000):
        traffic.note_actor(replay_pb2.Sender(id=actor, name="x" * 200))
    traffic.fill_in_activity(before)
    now_s = 61
    traffic.fill_in_activity(after)
    assert (before.actor_count, len(before.actors), after.actor_count) == (65_536, 1024, 0)
    assert before.actors[0].sender == replay_pb2.Sender(id=69_999, name="x" * 80)


def rates_read(arrivals, times):
    """The rate at each of `times`, from `arrivals`, which are pairs of a time and a count."""
    rate, found = Rate(0), []
    for at, items in sorted([*arrivals, *((at, math.inf) for at in times)]):
        if items == math.inf:
            found.append(rate.per_s(at))
        else:
            rate.note(items, at)
    return found


@pytest.mark.parametrize("block", [1, 50, 150, 450, 900])
def test_a_steady_rate_reads_the_same_whatever_the_size_of_its_blocks(block):
    arrivals = [(at, block) for at in np.arange(1, 6000 // block) * block / 100]
    times = np.arange(20, 50, 0.37)
    assert rates_read(arrivals, times) == pytest.approx([100] * len(times))


def test_a_rate_falls_to_0_within_10_s_and_does_not_average_over_a_pause():
    arrivals = [(at, 100) for at in [*range(1, 21), *range(100, 120)]]
    # At 26 s the window has the 4 blocks after the one at 16 s, and the next was due at 21 s.
    assert rates_read(arrivals, [20, 26, 29.9, 30, 99, 104, 110]) == pytest.approx(
        [100, 400 / 9, 100 / 9.9, 0, 0, 500 / 10, 100]
    )


def test_a_young_shard_s_rate_is_over_its_life():
    assert rates_read([(0.1, 30), (4, 50)], [0.2, 4, 8]) == [30, 20, 10]


def test_the_totals_leave_out_what_was_restored_and_outlast_a_clear():
    def stats(count):
        return replay_pb2.Stats(inserted=count, trimmed=count, stale_updates=count, refusals=count)

    traffic, seen = Traffic(), monitor_pb2.Observation(stats=stats(3))
    traffic.note_start(stats(100))
    traffic.note_clear(stats(120))
    traffic.fill_in_counts(seen)
    assert [value for _, value in seen.totals.ListFields()] == [23] * 4


def test_recent_counts_pass_over_a_clear_an_outage_and_a_restart():
    def polls_at(t):
        cleared = poll(t, 10 * t, 40 * t) if t < 65 else poll(t, 10 * (t - 64), 40 * (t - 64), 999)
        restarted = DOWN if t == 67 else poll(t, 3 * t, stats={"instance_id": int(t > 67)})
        return [cleared, restarted]

    history = watched(polls_at)
    first, second = (sum((step.shards[i] for step in history.recent), Change()) for i in (0, 1))
    assert (first.per_s(first.inserted), first.per_s(first.sampled)) == (10, 40)
    assert second.per_s(second.inserted) == 3 * 8 / 10
    assert sum(step.total.shard_down_s for step in history.recent) == 1


def test_history_is_bounded_and_loses_no_count():
    history = watched(lambda t: [poll(t, 7 * t)], seconds=1000)
    assert (len(history.recent), len(history.points[300])) == (10, POINTS)
    assert sum((change for _, change in history.points[3600]), Change()).inserted == 7000


def test_a_shard_counts_the_last_minute_by_itself():
    def counts(second):
        return monitor_pb2.Observation(
            stats={"params_version": 1 + second},
            totals={"stale_updates": 2 * second, "refusals": min(second, 20)},
            dropped_for_bytes=3 * second,
            age_bins={1: second, 9: min(second, 20)},
        )

    last_minute, found = RecentCounts(), {}
    for second in range(0, 101, 5):
        last_minute.mark(counts(second))
        found[second + 2] = last_minute.until(counts(second + 2))
    assert found[32] == monitor_pb2.Recent(
        stale_updates=64, refusals=20, dropped_for_bytes=96, age_bins={1: 32, 9: 20}
    )
    assert found[102] == monitor_pb2.Recent(
        stale_updates=124, dropped_for_bytes=186, age_bins={1: 62}, params_version=41
    )
