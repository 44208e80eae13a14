"""The verdict that the page and `status` lead with, with no service."""

import pytest

from apex_replay_core.health import verdict
from apex_replay_core.health.report import report_of
from made_up_polls import DOWN, NOW_S, poll, watched


def shard(second, *counts, since_insert_s=0, since_sample_s=0.1, **others):
    """As on a real shard, a side's rate is 0 once it has been quiet for 10 s."""
    quiet = {"since_insert_s": since_insert_s, "since_sample_s": since_sample_s}
    inserts, samples = (100 * (each is not None and each < 10) for each in quiet.values())
    rates = {"inserted_per_s": inserts, "sampled_per_s": samples}
    return poll(second, *counts, rates=rates, **quiet, **others)


def findings(polls_at, **options):
    history = watched(polls_at, **options)
    return verdict.findings(history, report_of(history))


def words(polls_at, **options):
    return [f"{each.title}. {each.detail}" for each in findings(polls_at, **options)]


def actor(second, age_s):
    return {"sender": {"id": age_s, "params_version": (NOW_S + second - age_s) * 10**6}}


def publishing(second, *ages_s):
    latest = {"params_version": (NOW_S + second) * 10**6}
    earlier = {"params_version": (NOW_S + second - 60) * 10**6}
    actors = [actor(second, age_s) for age_s in ages_s]
    return shard(second, stats=latest, last_minute=earlier, actors=actors)


def stale(updates):
    return {"stale_updates": updates, "age_bins": {0: 6000}}


def skewed(effective):
    return {"item_bins": {0: 5000}, "mass_bins": {0: 1}, "squared_mass": 1 / effective}


def waits(waited_s, reason="a match", reader_id=1):
    return [{"reader_id": reader_id, "reason": reason, "waited_s": waited_s}]


def late_writes(count, **others):
    return {"stale_writes": count, "written": 9000, **others}


WAITING, HELD = {"readers_wait": True}, {"writers_wait": True}
VERDICTS = [
    ("healthy", "Healthy", lambda t: [shard(t, t, t)], {}),
    ("healthy", "Healthy", lambda t: [shard(t, since_insert_s=None)], {}),
    ("healthy", "Healthy", lambda t: [shard(t, since_insert_s=29, survey=skewed(51))], {}),
    (
        "healthy",
        "Healthy",
        lambda t: [shard(t, survey=skewed(5), stats={"has_fixed_masses": True})],
        {"sampler": "rank"},
    ),
    ("healthy", "Healthy", lambda t: [shard(t, last_minute=stale(600))], {}),
    ("healthy", "Healthy", lambda t: [publishing(t, 1, 59)], {}),
    ("idle", "No items yet", lambda t: [shard(t, stats={"size": 0}, since_insert_s=None)], {}),
    ("idle", "Filling", lambda t: [shard(t, t, since_sample_s=None)], {"min_size": 9000}),
    ("idle", "Filling", lambda t: [shard(t, t, stats=WAITING, since_sample_s=None)], {}),
    ("idle", "No learner yet", lambda t: [shard(t, t, since_sample_s=None)], {}),
    ("idle", "Idle", lambda t: [shard(t, since_insert_s=99, since_sample_s=99)], {}),
    ("warning", "Nothing inserted for 31 s", lambda t: [shard(t, since_insert_s=31)], {}),
    (
        "warning",
        "Nothing inserted for 3 min",
        lambda t: [shard(t, stats=WAITING, since_insert_s=180, since_sample_s=None)],
        {"min_size": 9000},
    ),
    ("warning", "Nothing sampled for 31 s", lambda t: [shard(t, since_sample_s=31)], {}),
    (
        "warning",
        "Nothing sampled for 40 s",
        lambda t: [shard(t, 9, stats=HELD, since_insert_s=40, since_sample_s=None)],
        {"samples_per_insert": 1},
    ),
    ("warning", "1 of 2 actors on old params", lambda t: [publishing(t, 1, 62)], {}),
    ("warning", "1 request refused", lambda t: [shard(t, last_minute={"refusals": 1})], {}),
    ("healthy", "Healthy", lambda t: [shard(t, stats={"refusals": 1})], {}),
    ("warning", "Many updates come too late", lambda t: [shard(t, last_minute=stale(601))], {}),
    ("warning", "Memory is full", lambda t: [shard(t, last_minute={"dropped_for_bytes": 1})], {}),
    ("warning", "A few items get most", lambda t: [shard(t, survey=skewed(49))], {}),
    (
        "warning",
        "The shards are uneven",
        lambda t: [shard(t), shard(t, stats={"size": 20_000})],
        {},
    ),
    (
        "healthy",
        "Healthy",
        lambda t: [shard(t, stats={"size": 20_000}), shard(t, stats={"size": 0})],
        {"sampler": "fifo"},
    ),
    ("healthy", "Healthy", lambda t: [shard(t, waits=waits(29))], {}),
    ("warning", "A learner has had no batch for 31 s", lambda t: [shard(t, waits=waits(31))], {}),
    (
        "idle",
        "Filling",
        lambda t: [shard(t, t, stats=WAITING, since_sample_s=None, waits=waits(99))],
        {"min_size": 9000},
    ),
    ("healthy", "Healthy", lambda t: [shard(t, t, t)], {"min_size": 9000, "max_uses": 2}),
    (
        "healthy",
        "Healthy",
        lambda t: [shard(t, last_minute=stale(3000) | late_writes(3000, used_up=3000))],
        {"max_uses": 2},
    ),
    (
        "warning",
        "Many updates come too late",
        lambda t: [shard(t, last_minute=stale(3000) | {"used_up": 10})],
        {"max_uses": 2},
    ),
    ("healthy", "Healthy", lambda t: [shard(t, last_minute=late_writes(1000))], {}),
    ("warning", "Many writes come", lambda t: [shard(t, last_minute=late_writes(1001))], {}),
    ("failing", "Shard 0 cannot write", lambda t: [shard(t, stats={"disk_problem": "full"})], {}),
    ("failing", "Shard 1 is down", lambda t: [shard(t, since_sample_s=31), DOWN], {}),
    ("failing", "2 of 2 shards are down", lambda t: [DOWN, DOWN], {}),
]


@pytest.mark.parametrize(("level", "title", "polls_at", "options"), VERDICTS)
def test_the_verdict(level, title, polls_at, options):
    verdict = findings(polls_at, **options)[0]
    assert (verdict.level, verdict.title[: len(title)]) == (level, title)


@pytest.mark.parametrize(
    ("no_insert_s", "no_sample_s", "expected"),
    [
        (9, 9, "Healthy. Items are flowing in and out. Neither side waits."),
        (11, 9, "Healthy. Learners are drawing stored items. The last insert was 11 s ago."),
        (9, 12, "Healthy. Items are arriving. The last draw was 12 s ago."),
        (
            11,
            12,
            "Idle. Nothing is being inserted or sampled. The last insert was 11 s ago. The last "
            "draw was 12 s ago.",
        ),
    ],
)
def test_a_side_whose_rate_is_0_is_not_said_to_work(no_insert_s, no_sample_s, expected):
    quiet = {"since_insert_s": no_insert_s, "since_sample_s": no_sample_s}
    assert words(lambda t: [shard(t, **quiet)]) == [expected]


def test_learners_that_wait_are_not_taken_for_absent():
    never = {"since_insert_s": None, "since_sample_s": None}
    assert words(lambda t: [shard(t, stats=WAITING, **never)], min_size=9000) == [
        "Idle. Nothing is being inserted or sampled. The learners are waiting. Draws start at "
        "9,000 items."
    ]
    assert words(lambda t: [shard(t, stats=WAITING, since_sample_s=31)]) == [
        "Nothing sampled for 31 s. The actors keep inserting, but the learners still wait for a "
        "batch."
    ]


def test_a_silent_shard_is_told_with_what_it_held():
    assert words(lambda t: [shard(t), DOWN if t > 60 else shard(t, stats={"size": 4321})]) == [
        "Shard 1 is down. No answer from host:2: the connection was refused. Shard 1 held 4,321 "
        "items when last heard from. The figures are of the shards that answer."
    ]


def test_an_empty_table_is_said_to_be_so_under_a_warning_but_not_while_a_shard_is_down():
    def empty(t):
        return shard(t, stats={"size": 0}, since_insert_s=None, last_minute={"refusals": 1})

    assert [each.title for each in findings(lambda t: [empty(t)])] == [
        "1 request refused in the last minute",
        "No items yet",
    ]
    assert "No items yet" not in [each.title for each in findings(lambda t: [empty(t), DOWN])]


def test_a_queue_gets_advice_that_fits_a_queue():
    def polls_at(t):
        return [shard(t, last_minute=stale(6000), since_insert_s=31)]

    stalled, updated = words(polls_at, sampler="fifo")
    assert stalled.endswith("the learners are emptying the queue.")
    assert updated.startswith("Updates to a queue have no effect")
    assert "capacity" not in updated


def test_learners_under_max_uses_do_not_draw_the_same_items():
    (said,) = words(lambda t: [shard(t, since_insert_s=31)], max_uses=1)
    assert said.endswith("the learners are using up the items.")


def test_a_learner_and_the_actors_may_wait_for_each_other():
    quiet = {"since_insert_s": 40, "since_sample_s": 40}
    said = words(
        lambda t: [shard(t, 9, stats=HELD, waits=waits(40), **quiet)], samples_per_insert=1
    )
    assert said == [
        "A learner has had no batch for 40 s. It is waiting for a match. The actors are waiting "
        "too, for learners to draw."
    ]


def test_each_reader_and_each_reason_is_listed_once():
    first = waits(5, "9 of 10") + waits(7, "an episode", 2) + waits(0.5, "a moment", 3)
    second = waits(4, "8 of 10") + waits(6, "an episode", 4)
    report = report_of(watched(lambda t: [shard(t, waits=first), shard(t, waits=second)]))
    assert [(wait.reason, wait.waited_s) for wait in report.waits] == [
        ("an episode", 7),
        ("9 of 10", 5),
    ]
    assert report.waiting == "learners"
