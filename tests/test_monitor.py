"""The figures and the verdict that watchers get, against their formulas, with no service."""

import math
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from apex_replay_proto.v1 import monitor_pb2, replay_pb2
from apex_replay_server._settings import TableSettings
from apex_replay_server.monitor import bins, health, survey
from apex_replay_server.monitor.history import POINTS, Change, History, Look
from apex_replay_server.monitor.report import effective_sample_size, report_of
from apex_replay_server.monitor.traffic import Traffic
from apex_replay_server.web import pictures
from test_table import Driver

NOW_S = 1_800_000_000
CLOCK = "apex_replay_server.monitor.traffic.time"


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
    traffic.tell(seen)
    ages_s = np.concatenate(draws).clip(0) / 1e6
    assert dict(seen.age_bins) == Counter(map(bin_of, ages_s))
    assert seen.age_sum_s == pytest.approx(ages_s.sum())
    for share in (0.5, 0.99):
        assert bins.quantile(dict(seen.age_bins), share) == pytest.approx(
            np.quantile(ages_s, share), rel=2**0.25 - 1
        )


def test_actors_are_bounded_and_the_silent_forgotten():
    traffic, before, after = Traffic(), monitor_pb2.Observation(), monitor_pb2.Observation()
    with mock.patch(CLOCK, SimpleNamespace(monotonic=lambda: 0)):
        for actor in range(1, 70_000):
            traffic.note_actor(replay_pb2.Sender(id=actor, name="x" * 200))
        traffic.tell(before)
    with mock.patch(CLOCK, SimpleNamespace(monotonic=lambda: 61)):
        traffic.tell(after)
    assert (before.actor_count, len(before.actors), after.actor_count) == (65_536, 1024, 0)
    assert before.actors[0].sender == replay_pb2.Sender(id=69_999, name="x" * 80)


def look(second, inserted=0, sampled=0, era=0, stats=(), **seen):
    counts = {"size": 5000, "inserted": inserted, "sampled": sampled, **dict(stats)}
    seen = {"since_insert_s": 0, "since_sample_s": 0.1} | seen
    observation = monitor_pb2.Observation(
        stats=replay_pb2.Stats(next_key=256 * (era + inserted), **counts), **seen
    )
    return Look("host:1", monitor_pb2.ObserveResponse(time_s=NOW_S + second), observation)


DOWN = Look.of("host:2", "the connection was refused", "replay")


def watched(looks_at, seconds=70, **options):
    history = History(replay_pb2.TableSettings(**TableSettings(**options).resolved()))
    for second in range(seconds + 1):
        history.add(looks_at(second), NOW_S + second)
    return history


def test_rates_pass_over_a_clear_an_outage_and_a_restart():
    def looks_at(t):
        cleared = look(t, 10 * t, 40 * t) if t < 65 else look(t, 10 * (t - 64), 40 * (t - 64), 999)
        restarted = DOWN if t == 67 else look(t, 3 * t, stats={"instance_id": int(t > 67)})
        return [cleared, restarted]

    report = report_of(watched(looks_at))
    assert (report.inserted_per_s, report.sampled_per_s) == (10 + 3 * 8 / 10, 40)
    assert (report.recent.seconds, report.recent.shard_down_s) == (60, 1)


def test_history_is_bounded_and_loses_no_count():
    history = watched(lambda t: [look(t, 7 * t, age_bins={1: t, 9: min(t, 900)})], seconds=1000)
    assert (len(history.recent), len(history.points[300])) == (60, POINTS)
    assert sum((change for _, change in history.points[3600]), Change()).inserted == 7000
    assert report_of(history).age_bins == {1: 60}


def actor(second, age_s):
    return {"sender": {"id": age_s, "params_version": (NOW_S + second - age_s) * 10**6}}


def publishing(second, *ages_s):
    latest = {"params_version": (NOW_S + second) * 10**6}
    return look(second, stats=latest, actors=[actor(second, age_s) for age_s in ages_s])


def skewed(effective):
    return {"item_bins": {0: 5000}, "mass_bins": {0: 1}, "squared_mass": 1 / effective}


WAITING, HELD = {"readers_wait": True}, {"writers_wait": True}
VERDICTS = [
    ("healthy", "Healthy", lambda t: [look(t, t, t)], {}),
    ("healthy", "Healthy", lambda t: [look(t, since_insert_s=None)], {}),
    ("healthy", "Healthy", lambda t: [look(t, since_insert_s=29, survey=skewed(51))], {}),
    ("healthy", "Healthy", lambda t: [look(t, survey=skewed(5))], {"sampler": "rank"}),
    ("healthy", "Healthy", lambda t: [look(t, t, 100 * t, stats={"stale_updates": 9 * t})], {}),
    ("healthy", "Healthy", lambda t: [publishing(t, 1, 59)], {}),
    ("idle", "No items yet", lambda t: [look(t, stats={"size": 0}, since_insert_s=None)], {}),
    ("idle", "Filling", lambda t: [look(t, t, since_sample_s=None)], {"min_size": 9000}),
    ("idle", "No learner yet", lambda t: [look(t, t, since_sample_s=None)], {}),
    ("idle", "Idle", lambda t: [look(t, since_insert_s=99, since_sample_s=99)], {}),
    ("warning", "Nothing inserted for 31 s", lambda t: [look(t, since_insert_s=31)], {}),
    (
        "warning",
        "Nothing inserted for 3 min",
        lambda t: [look(t, stats=WAITING, since_insert_s=180, since_sample_s=None)],
        {"min_size": 9000},
    ),
    ("warning", "Nothing sampled for 31 s", lambda t: [look(t, since_sample_s=31)], {}),
    (
        "warning",
        "Nothing sampled for 40 s",
        lambda t: [look(t, 9, stats=HELD, since_insert_s=40, since_sample_s=None)],
        {"samples_per_insert": 1},
    ),
    ("warning", "1 of 2 actors on old params", lambda t: [publishing(t, 1, 62)], {}),
    ("warning", "1 request refused", lambda t: [look(t, stats={"refusals": int(t > 20)})], {}),
    ("healthy", "Healthy", lambda t: [look(t, stats={"refusals": int(t > 5)})], {}),
    (
        "warning",
        "Many updates come too late",
        lambda t: [look(t, t, 100 * t, stats={"stale_updates": 11 * t})],
        {},
    ),
    ("warning", "Memory is full", lambda t: [look(t, dropped_for_bytes=t)], {}),
    ("warning", "A few items get most", lambda t: [look(t, survey=skewed(49))], {}),
    ("warning", "The shards are uneven", lambda t: [look(t), look(t, stats={"size": 20_000})], {}),
    ("warning", "Shard 0 restarted 9 s", lambda t: [look(t, stats={"instance_id": t // 61})], {}),
    ("failing", "Shard 0 cannot write", lambda t: [look(t, stats={"disk_problem": "full"})], {}),
    ("failing", "Shard 1 is down", lambda t: [look(t, since_sample_s=31), DOWN], {}),
    ("failing", "2 of 2 shards are down", lambda t: [DOWN, DOWN], {}),
]


@pytest.mark.parametrize(("level", "title", "looks_at", "options"), VERDICTS)
def test_the_verdict(level, title, looks_at, options):
    history = watched(looks_at, **options)
    verdict = health.findings(history, report_of(history))[0]
    assert (verdict.level, verdict.title[: len(title)]) == (level, title)


@pytest.mark.parametrize(
    ("shape", "dtype", "frames", "last"),
    [
        ((84, 84), "u1", 1, lambda a: a[..., None]),
        ((4, 84, 80), "u1", 4, lambda a: a[-1, ..., None]),
        ((84, 80, 4), "u1", 4, lambda a: a[..., -1:]),
        ((210, 160, 3), "u1", 1, lambda a: a[::2, ::2]),
        ((9, 20, 30), "u1", 3, lambda a: a[-3:].transpose(1, 2, 0)),
        ((2, 20, 30, 3), "u1", 2, lambda a: a[-1]),
        ((81, 4, 20, 30, 1), "u1", 4, lambda a: a[-1, -1]),
        ((20, 30, 3), "f4", 1, lambda a: a),
        ((81, 376), "f4", 0, None),
        ((4, 128), "u1", 0, None),
        ((0, 20, 20), "u1", 0, None),
        ((84, 84), "i8", 0, None),
    ],
)
def test_frames_are_found_in_any_layout(shape, dtype, frames, last):
    pixels = np.random.default_rng(0).integers(256, size=shape)
    found = pictures.frames_of((pixels / 255 if dtype == "f4" else pixels).astype(dtype))
    assert len(found) == frames
    if frames:
        np.testing.assert_array_equal(found[-1], last(pixels))
