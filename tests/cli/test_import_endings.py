"""How episodes end, and what pads them, in files as the programs really write them."""

import re

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._transfer import page
from offline_files import (
    Episode,
    assert_episodes,
    columns_of,
    ending,
    make_episodes,
    named,
    stops_of,
    without_last_obs,
)
from support import contents

pytestmark = pytest.mark.slow

NAMES = {"obs": "obs", "next_obs": "next_obs", "actions": "action", "rewards": "reward"}
MIXED = make_episodes([5, 2, 8, 4])


@pytest.fixture
def transport():
    return "local"


@pytest.fixture
def load(client, tmp_path, monkeypatch):
    """Imports one file for each dict of arrays, in pages that split the episodes."""
    monkeypatch.setattr(page, "_PAGE_ITEMS", 7)

    def run(files, **options):
        for index, arrays in enumerate(files):
            np.savez(tmp_path / f"{index}.npz", **arrays)
        return client.import_from(tmp_path, **options)

    return run


def joined(files):
    return [{name: np.concatenate([each[name] for each in files]) for name in files[0]}]


def with_done(layout, episodes):
    columns = columns_of(episodes)
    if layout == "files":
        return [named(columns_of([each]), **NAMES, done="last") for each in episodes]
    if layout == "groups":
        groups = enumerate(with_done("files", episodes))
        return [{f"demo_{i}/{name}": own[name] for i, own in groups for name in own}]
    if layout == "imitation":
        obs, terminal = np.concatenate([each.obs for each in episodes]), [True] * len(episodes)
        ends = {"obs": obs, "indices": stops_of(episodes)[:-1], "terminal": terminal}
        return [named(columns, acts="action", rews="reward") | ends]
    arrays = named(columns, **NAMES, done="last", episode_id="id")
    order = columns["step" if layout == "interleaved" else "id"].argsort(kind="stable")
    return [{name: array[order] for name, array in arrays.items()}]


LAYOUTS = ["files", "groups", "imitation", "ids", "interleaved"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lengths", [[25] * 3, [10] * 8], ids=["few", "short"])
@pytest.mark.parametrize("choice", [0, 1], ids=["truncated", "terminated"])
def test_a_time_limit_is_not_taken_for_termination(load, client, address, layout, lengths, choice):
    episodes = ending(make_episodes(lengths), bool(choice))
    files = with_done(layout, episodes)
    with pytest.raises(ar.InvalidInput, match=f"after exactly {lengths[0]} steps") as refusal:
        load(files)
    assert client.info().inserted == 0
    load(files, rename=[re.findall(r"--rename (\w+)=(\w+)", str(refusal.value))[choice]])
    assert_episodes(address, episodes)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_done_at_many_lengths_is_termination(load, address, layout):
    episodes = ending(make_episodes([25, 25, 25, 26]), True)
    load(with_done(layout, episodes))
    assert_episodes(address, episodes)


@pytest.mark.parametrize("layout", ["imitation", "ids"])
def test_time_limits_among_terminations_need_timeouts(load, address, layout):
    episodes = make_episodes([3, 25, 9, 25, 1, 25])
    (arrays,) = with_done(layout, episodes)
    with pytest.raises(ar.InvalidInput, match="Save an array `timeouts`"):
        load([arrays])
    load([arrays | {"timeouts": columns_of(episodes)["truncated"]}])
    assert_episodes(address, episodes)


def test_a_done_that_some_episodes_lack_at_the_limit_is_none(load, address):
    episodes = make_episodes([25] * 6)
    load([named(columns_of(episodes), **NAMES, done="terminated", episode_id="id")])
    assert_episodes(address, episodes)


@pytest.mark.parametrize("flag", [None, "terminated", "truncated"])
def test_a_done_that_lingers_ends_an_episode_once(load, address, flag):
    episodes = ending(make_episodes([29] * 3), flag != "truncated")
    columns = columns_of(episodes)
    arrays = named(columns, **NAMES, episode_id="id") | {"done": columns["step"] > 26}
    load([arrays], rename={"done": flag} if flag else {})
    assert_episodes(address, episodes)


def test_no_flag_lets_all_the_rewards_be_left_out(load):
    names = {"observations": "obs", "actions": "action", "rewards": "last", "timeouts": "last"}
    with pytest.raises(ar.InvalidInput, match="its only rewards are in its episodes' last rows"):
        load([named(columns_of(MIXED), **names)])


def test_python_callers_are_told_of_rows_that_are_left_out(load, client, caplog):
    names = {"observations": "obs", "actions": "action", "rewards": "reward"}
    count = load([named(columns_of(MIXED), **names, terminals="terminated", timeouts="truncated")])
    assert count == client.info().size == 17
    assert [message.partition(",")[0] for message in caplog.messages] == [
        "2 last steps are left out"
    ]


def rlds(episode, last_action=None, last_reward=0.0):
    """With no last action, the last row is a step, and the last observation is missing."""
    obs, action, reward, is_terminated = episode
    if last_action is None:
        obs = obs[:-1]
    else:
        action = np.concatenate([action, np.full_like(action[:1], last_action)])
        reward = np.append(reward, np.float32(last_reward))
    row = np.arange(len(obs))
    ends = {"is_last": row == row[-1], "is_terminal": (row == row[-1]) & is_terminated}
    return {"observation": obs, "action": action, "reward": reward, "is_first": row == 0} | ends


@pytest.mark.parametrize("padding", [(7, 0), (np.nan, np.nan)], ids=["any action", "NaN"])
def test_rlds_pads_with_any_value(load, address, padding):
    load(joined([rlds(episode, *padding) for episode in MIXED]))
    assert_episodes(address, MIXED)


def test_rlds_that_pads_only_terminated_episodes(load, address):
    """As TensorFlow Datasets converts D4RL's files."""
    load(joined([rlds(episode, 0 if episode.is_terminated else None) for episode in MIXED]))
    cut = [each if each.is_terminated else without_last_obs([each])[0] for each in MIXED]
    assert_episodes(address, cut)


@pytest.mark.parametrize(
    ("name", "action"),
    [("observation", [0.0, 1, 2, 3]), ("image", [0, 1, 2, 3]), ("image", [3, 2, 1, 0])],
    ids=["standing still", "first is 0", "last is 0"],
)
def test_a_real_action_of_0_is_not_taken_for_dreamers_padding(load, address, name, action):
    arrays = rlds(Episode(np.arange(5), np.array(action), np.array([0, 0, 0, 1]), True))
    arrays[name] = arrays.pop("observation")
    with pytest.raises(ar.InvalidInput, match="--rename reward=reward"):
        load([arrays])
    load([arrays], rename={"reward": "reward"})
    data = contents(address).data
    assert (data["action"].tolist(), data["reward"].tolist()) == (action, [0, 0, 0, 1])


def test_the_chunks_of_dreamer_v3(load, address, caplog):
    """Its stream is cut anywhere, its actions may be integers, and it saves its latents."""
    row = np.arange(8)
    stream = {"image": row, "action": np.int32([0, 1, 2, 3, 0, 0, 1, 0])}
    stream |= {"reward": np.float32([0, 5, 0, 6, 0, 0, 7, 0]), "is_terminal": row == 4}
    stream |= {"is_first": np.isin(row, [0, 5]), "is_last": np.isin(row, [4, 7])}
    stream |= {"stepid": np.ones((8, 20), np.uint8), "dyn/deter": np.ones((8, 2), np.float32)}
    load([{name: stream[name][rows] for name in stream} for rows in (row[:2], row[2:])])
    data = contents(address).data
    assert [data[name].tolist() for name in ("obs", "action", "reward", "next_obs")] == [
        [0, 2, 3, 5, 6],
        [0, 2, 3, 0, 1],
        [5, 6, 0, 7, 0],
        [1, 3, 4, 6, 7],
    ]
    assert data["terminated"].tolist() == [0, 0, 1, 0, 0]
    assert "1 last steps are left out" in caplog.text
