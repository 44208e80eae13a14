"""Files of episodes as other programs lay them out need no flag, and give the right steps."""

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._transfer import page
from offline_files import (
    assert_episodes,
    columns_of,
    ending,
    make_episodes,
    named,
    stops_of,
    without_last_obs,
)
from support import contents

EPISODES = make_episodes([5, 2, 8, 1, 1, 4])
C, STOPS = columns_of(EPISODES), stops_of(EPISODES)
OURS = named(C, obs="obs", action="action", reward="reward", terminated="terminated")
D4RL = named(C, observations="obs", actions="action", rewards="reward", terminals="terminated")
MARKERS = {
    "episode_id": C["id"] * 7 + 3,
    "episode_index": C["id"][:, None].astype(np.float32),
    "traj_ids": np.array([f"run-{9 - each}" for each in C["id"]]),
    "is_first": C["first"],
    "episode_starts": C["first"].astype(np.float64),
    "is_last": C["last"],
    "episode_ends": STOPS,
    "Episode_Ends": STOPS - 1,
    "episode_end": C["last"],
    "episode_offsets": np.append(0, STOPS),
    "traj_starts": np.append(0, STOPS[:-1]).astype(np.uint16),
    "episode_lengths": np.diff(STOPS, prepend=0),
}


@pytest.fixture
def transport():
    return "local"


@pytest.fixture(params=[pytest.param(1, marks=pytest.mark.slow), 8], autouse=True)
def page_items(request, monkeypatch):
    monkeypatch.setattr(page, "_PAGE_ITEMS", request.param)


@pytest.fixture
def load(client, tmp_path, caplog):
    """Imports one file for each dict of arrays, and returns the summary and what was logged."""

    def run(*files, **options):
        for index, arrays in enumerate(files):
            np.savez(tmp_path / f"{index}.npz", **arrays)
        said = []
        count = client.import_from(tmp_path, progress=lambda *each: said.append(each), **options)
        assert count == client.info().size
        return "\n".join([said[-1][2], *caplog.messages])

    return run


@pytest.mark.parametrize("marker", MARKERS)
def test_each_marker_divides_a_file_with_no_next_obs(load, address, marker):
    summary = load(OURS | {marker: MARKERS[marker]})
    assert_episodes(address, without_last_obs(EPISODES))
    assert summary.startswith("18 steps of 5 episodes")
    assert "3 last steps are left out" in summary


def test_a_marker_divides_steps_of_any_fields(load, address):
    load({"x": C["reward"], "episode_ends": STOPS}, episodes=True)
    assert contents(address).episodes[:, 1].tolist() == C["step"].tolist()


def test_a_marker_alone_says_nothing_of_termination(load, address):
    names = {"states": "obs", "next_states": "next_obs", "acts": "action", "rews": "reward"}
    load(named(C, **names, episode_id="id"))
    assert_episodes(address, ending(EPISODES, False))


@pytest.mark.parametrize(
    ("names", "episodes"),
    [
        ({"timeouts": "truncated", "next_observations": "next_obs"}, EPISODES),
        ({"next_observations": "next_obs"}, EPISODES),
        ({"timeouts": "truncated"}, without_last_obs(EPISODES)),
    ],
    ids=["both", "jumps", "timeouts"],
)
def test_d4rl(load, address, names, episodes):
    load(D4RL | named(C, **names) | {"metadata/weights": np.ones((3, 3))})
    assert_episodes(address, episodes)
    with ar.StepActor(address) as actor:
        actor.add(C["obs"][0], C["action"][0], 1.0, C["obs"][1], True, False)


def test_stable_baselines_expert_files(load, address):
    arrays = named(C, obs="obs", actions="action", rewards="reward", episode_starts="first")
    load(arrays | {"episode_returns": np.ones(len(EPISODES))})
    assert_episodes(address, without_last_obs(ending(EPISODES, False)))


@pytest.mark.parametrize("episodes", [EPISODES, EPISODES[:1]], ids=["many", "one"])
def test_imitation(load, address, episodes):
    columns = columns_of(episodes)
    load(
        named(columns, acts="action", rews="reward")
        | {
            "obs": np.concatenate([episode.obs for episode in episodes]),
            "infos": np.array([{}] * len(columns["reward"])),
            "terminal": [episode.is_terminated for episode in episodes],
            "indices": stops_of(episodes)[:-1],
        }
    )
    assert_episodes(address, episodes)


def test_diffusion_policy_has_no_rewards_and_so_gives_sequences(load, address, client):
    summary = load({"data/state": C["obs"], "data/action": C["action"], "meta/episode_ends": STOPS})
    assert "NStep would also need reward, next_obs, terminated" in summary
    assert contents(address).episodes[:, 1].tolist() == C["step"].tolist()
    assert client.sample(1, window=ar.Sequence(3)).obs.shape == (1, 3, 3)


def by_observation(episode, action_led_here, reward_led_here):
    def padded(array, is_late):
        zero = np.zeros_like(array[:1])
        return np.concatenate([zero, array] if is_late else [array, zero])

    step = np.arange(len(episode.obs))
    is_terminal = (step == step[-1]) & episode.is_terminated
    return {
        "image": episode.obs,
        "speed": episode.obs[:, 0],
        "action": padded(episode.action, action_led_here),
        "reward": padded(episode.reward, reward_led_here),
        "discount": padded(1.0 - is_terminal[1:], reward_led_here),
        "is_first": step == 0,
        "is_last": step == step[-1],
        "is_terminal": is_terminal,
    }


@pytest.mark.parametrize("is_one_file", [True, False])
@pytest.mark.parametrize(
    "alignment", [(True, True), (False, True), (False, False)], ids=["V2", "V3", "RLDS"]
)
def test_dreamer_and_rlds(load, address, alignment, is_one_file):
    files = [by_observation(episode, *alignment) for episode in EPISODES]
    if is_one_file:
        files = [{name: np.concatenate([each[name] for each in files]) for name in files[0]}]
    load(*files)
    assert_episodes(address, EPISODES, lambda obs: obs["image"])
    data = contents(address).data
    assert list(data["obs"]) == ["image", "speed"]
    assert (data["step_discount"] == ~data["terminated"]).all()


@pytest.mark.parametrize("has_next_obs", [True, False])
@pytest.mark.parametrize("ids", [{"episode_id": "id"}, {"env_id": "env", "episode_id": "count"}])
def test_environments_that_take_turns(load, address, ids, has_next_obs):
    columns = C | {"env": C["id"] % 3, "count": C["id"] // 3}
    time = [np.count_nonzero(columns["env"][:row] == env) for row, env in enumerate(columns["env"])]
    arrays = OURS | named(columns, **ids) | ({"next_obs": C["next_obs"]} if has_next_obs else {})
    load({name: array[np.argsort(time, kind="stable")] for name, array in arrays.items()})
    assert_episodes(address, EPISODES if has_next_obs else without_last_obs(EPISODES))


def sb3_buffer(size, envs):
    """After 12 steps of each environment. Also the parts of episodes that it still holds."""
    streams = [
        make_episodes([5, 4, 3][env:] + [5, 4, 3][:env], 100 * env + 1) for env in range(envs)
    ]
    names = {"observations": "obs", "next_observations": "next_obs", "actions": "action"}
    names |= {"rewards": "reward", "dones": "last", "timeouts": "truncated"}
    arrays = {}
    for name, own in names.items():
        steps = np.stack([columns_of(stream)[own] for stream in streams], axis=1)
        arrays[name] = np.zeros((size, *steps.shape[1:]), np.float32)
        for t, step in enumerate(steps):
            arrays[name][t % size] = step
    lost = max(12 - size, 0)
    for stream in streams:
        obs, action, reward, is_terminated = stream[0]
        stream[0] = type(stream[0])(obs[lost:], action[lost:], reward[lost:], is_terminated)
    return arrays, [episode for stream in streams for episode in stream]


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize(
    ("size", "state"),
    [(40, {}), (40, {"pos": 12, "full": False}), (12, {}), (10, {"pos": 2, "full": True})],
    ids=["unfilled", "pos", "filled", "wrapped"],
)
def test_the_arrays_of_an_sb3_buffer(load, address, envs, size, state):
    arrays, episodes = sb3_buffer(size, envs)
    summary = load(arrays | state)
    assert_episodes(address, episodes)
    assert ("28 rows at the buffer's end are left out" in summary) == (size == 40)


def test_a_wrapped_sb3_buffer_with_no_pos_links_nothing_across_its_seam(load, address):
    load(sb3_buffer(10, 1)[0])
    stored = contents(address)
    assert stored.episodes[:, 1].tolist() == [0, 1, 0, 1, 2, 0, 1, 2, 3, 0]


def test_unfilled_rows_are_no_items_either(load, address):
    arrays = {name: array[:, 0] for name, array in sb3_buffer(40, 1)[0].items()}
    assert load(arrays, episodes=False).startswith("12 items")
    assert contents(address).data["rewards"].all()


def test_our_own_names_are_plain_items_unless_asked(load, address, client):
    arrays = OURS | {"next_obs": C["next_obs"], "episode": C["id"]}
    assert load(arrays) == "21 items, with the highest priority"
    assert list(contents(address).data) == list(arrays)
    client.clear()
    load(OURS, episodes=True)
    assert list(contents(address).data) == list(OURS)


def test_a_name_that_is_renamed_to_itself_stays(load, address):
    load(D4RL | {"episode_id": C["id"]}, rename={"rewards": "rewards"})
    assert list(contents(address).data) == ["obs", "action", "rewards", "terminated"]


def test_fields_that_a_window_would_clash_with_go_into_extras(load, address):
    load(D4RL | named(C, next_observations="next_obs", discount="reward", mask="last"))
    assert_episodes(address, EPISODES)
    assert list(contents(address).data["extras"]) == ["discount", "mask"]


def test_a_group_for_each_episode(load, address):
    arrays = {}
    for index, episode in enumerate(EPISODES):
        own = named(columns_of([episode]), action="action", reward="reward", terminal="terminated")
        arrays |= {f"episode_{index * 5}/{n}": a for n, a in (own | {"obs": episode.obs}).items()}
    load(arrays)
    assert_episodes(address, EPISODES)


def test_positions_alone_divide_a_file(load, address):
    load(D4RL | {"frame_index": C["step"]})
    assert_episodes(address, without_last_obs(EPISODES))


def test_observations_get_one_dtype(load, address):
    load(D4RL | {"next_observations": C["next_obs"].astype(np.float64)})
    assert_episodes(address, EPISODES, lambda obs: obs.astype(np.float32))
