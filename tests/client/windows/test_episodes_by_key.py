"""get(window=), insert(last=), delete(episodes=True) and Items.episode."""

from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from apex_replay_server.shard import removals
from support import add_counting, assert_same

NAMES = np.array([0, 1, 2] * 4 + [3, 3, 0, 4])


def fill(client):
    return client.insert({"id": np.arange(len(NAMES))}, episode=NAMES, last=True)


def episodes_in(client, **options):
    """The ids of each episode of a scan."""
    found = {}
    for page in client.scan(**options):
        for number, own in zip(page.episode.tolist(), page.data["id"].tolist(), strict=True):
            found.setdefault(number, []).append(own)
    assert list(found) == list(range(len(found)))
    return sorted(found.values())


@pytest.fixture(params=["local", pytest.param("three shards", marks=pytest.mark.slow)])
def service(request):
    if request.param != "local":
        yield request.getfixturevalue("sharded_address")
        return
    with Local() as replay:
        yield replay


@pytest.fixture
def anywhere(service):
    with ar.Client(service) as client:
        yield client


def test_get_gives_the_windows_that_a_draw_gave(service, anywhere):
    with ar.StepActor(service) as actor:
        add_counting(actor, 30, episode=7)
    for window in (ar.NStep(3, 0.5), ar.Sequence(3, 2), ar.Sequence(3, whole=True), ar.Episode()):
        batch = anywhere.sample(20, window=window)
        assert_same(anywhere.get(batch, window=window), batch.data)
        assert_same(anywhere.get(batch, window=window, fields="obs"), {"obs": batch.obs})
        assert len(anywhere.get([], window=window)["obs"]) == 0


def test_get_relabels_and_changes_no_later_draw():
    def observe(place):
        return {"achieved_goal": np.array([place]), "desired_goal": np.array([100])}

    window = ar.Hindsight(lambda achieved, goal, _: goal - achieved, strategy="final", share=1)
    draws = []
    for reads in (False, True):
        with Local(seed=1) as replay, ar.Client(replay) as client:
            with ar.StepActor(replay) as actor:
                for place in range(4):
                    actor.add(observe(place), place, -1.0, observe(place + 1), False)
            if reads:
                got = client.get(next(client.scan()), window=window, fields=["reward"])
                assert_same(got, {"reward": np.array([3, 2, 1, 0], np.float32)})
            draws.append(client.sample(30).action)
    assert_same(*draws)


def test_get_refuses_a_step_that_has_no_such_window(anywhere):
    keys = fill(anywhere)
    anywhere.delete(keys[10])
    for window in (ar.Episode(), ar.Sequence(3, whole=True)):
        with pytest.raises(ar.InvalidInput, match=f"step with key {keys[4]} has no such window"):
            anywhere.get(keys[[0, 4]], window=window)
    with pytest.raises(ar.InvalidInput, match="at most 4 steps"):
        anywhere.get(keys[:1], window=ar.Episode(4))


def test_last_ends_episodes_and_a_scan_numbers_them(anywhere):
    anywhere.insert({"id": [0, 1, 2]}, episode="a", last=[False, True, False])
    anywhere.insert({"id": [3, 4, 5]}, episode=["b", "a", "b"], last=np.True_)
    anywhere.insert({"id": [6, 7]}, episode=["a", "b"], last=False)
    anywhere.insert({"id": [8]}, episode="a")
    for page in (1, 2, 100):
        assert episodes_in(anywhere, page=page) == [[0, 1], [2, 4], [3, 5], [6, 8], [7]]


def test_a_deletion_splits_an_episode_but_a_filter_does_not(anywhere):
    ids = np.arange(6)
    keys = anywhere.insert({"id": ids, "odd": ids % 2}, episode=0)
    assert episodes_in(anywhere, page=2, where={"odd": 1}) == [[1, 3, 5]]
    anywhere.delete(keys[2])
    for page in (2, 100):
        assert episodes_in(anywhere, page=page) == [[0, 1], [3, 4, 5]]
    assert anywhere.delete(keys[4], episodes=True) == 3
    assert episodes_in(anywhere) == [[0, 1]]


def test_delete_takes_whole_episodes_and_skips_stale_keys(anywhere):
    keys = fill(anywhere)
    assert anywhere.delete(keys[[3, 9, 13]], episodes=True) == 7
    assert anywhere.delete(keys[[3, 15]], episodes=True) == 1
    assert episodes_in(anywhere) == [[1, 4, 7, 10], [2, 5, 8, 11]]


def test_a_deletion_that_stopped_half_way_can_be_repeated():
    delete = removals._delete
    calls = []

    def stop_at_third(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return delete(*arguments)

    with Local() as replay, ar.Client(replay) as client:
        keys = client.insert({"id": np.arange(20)}, episode=0)
        slices = mock.patch.multiple(removals, SLICE_ITEMS=4, _delete=stop_at_third)
        with slices, pytest.raises(KeyboardInterrupt):
            client.delete(keys[2], episodes=True)
        assert client.delete(keys[2], episodes=True) == 12


def test_items_that_are_no_steps_have_no_episodes():
    with Local() as replay, ar.Client(replay) as client:
        with pytest.raises(ar.InvalidInput, match="name theirs with episode="):
            client.insert({"id": [0]}, last=True)
        keys = client.insert({"id": [0]})
        with pytest.raises(
            ar.InvalidInput, match="episodes=True needs a table that holds episodes"
        ):
            client.delete(keys, episodes=True)
        with pytest.raises(ar.InvalidInput, match="Episode needs a table that holds episodes"):
            client.get(keys, window=ar.Episode())
        assert next(client.scan()).episode is None
