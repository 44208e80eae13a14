"""export and import, of tables of steps."""

import itertools
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import apex_replay as ar
from apex_replay._transfer import page
from histories import as_stored, assert_windows, insert_steps, live_parts, make_episodes
from support import assert_same, contents, map_nest, run_command
from waiting import wait_for_all_shards

WINDOWS = [None, ar.NStep(3, 0.9), ar.Sequence(4, burn_in=2), ar.Sequence(3, whole=True)]


@pytest.fixture(params=[3, 1000], autouse=True)
def page_items(request, monkeypatch):
    monkeypatch.setattr(page, "_PAGE_ITEMS", request.param)


def columns(steps):
    return map_nest(lambda *values: np.stack(values), *map(as_stored, steps))


def save(name, data):
    def flat(node, prefix):
        for key, value in node.items():
            if isinstance(value, dict):
                yield from flat(value, f"{prefix}{key}/")
            else:
                yield prefix + key, value

    np.savez(name, **dict(flat(data, "")))


def interleaved(episodes):
    rounds = itertools.zip_longest(*([(i, step) for step in e] for i, e in enumerate(episodes)))
    return zip(*(pair for pairs in rounds for pair in pairs if pair), strict=True)


def lengths(address):
    """Of what a Sequence gives from each step on, in the order of the steps' field `action`."""
    with ar.Client(address) as client:
        # With equal masses, a stratified draw of so many takes each step once.
        batch = client.sample(client.info().size, window=ar.Sequence(9))
    return batch.mask.sum(axis=1)[batch.action[:, 0].argsort()].tolist()


@pytest.mark.slow
def test_an_export_keeps_its_episodes(serve, address, run_import, tmp_path):
    source = serve(shards=2, capacity=60, trim_every=0).address
    episodes = make_episodes([1, 30, 7, 12, 2, 25], "goals")
    names, steps = interleaved(episodes)
    with ar.Client(source) as client:
        wait_for_all_shards(client)
        for start in range(0, len(steps), 9):
            insert_steps(client, steps[start : start + 9], list(names[start : start + 9]))
        assert client.trim() > 0
    parts = list({id(part): part for part, _ in live_parts(source, episodes).values()}.values())
    assert run_command("export", source, tmp_path / "steps.npz").returncode == 0
    with np.load("steps.npz") as file:
        assert json.loads(file["apex_replay_manifest"].tobytes())["version"] == 4
        assert len(set(file["episode"].tolist())) == len(parts)
        firsts = np.array([int(episode[0].action) for episode in episodes])
        own_firsts = firsts[firsts.searchsorted(file["action"], "right") - 1]
        assert_same(file["episode_step"], file["action"] - own_firsts)
    run_import("steps.npz")
    assert_windows(address, parts, WINDOWS)
    with ar.Client(address) as client:
        client.clear()
    run_import("steps.npz", "--skip", "apex_replay_manifest", "--episodes")
    assert_windows(address, parts, WINDOWS)


def test_end_flags_divide_one_file(address, run_import):
    episodes = make_episodes([4, 1, 9, 3], "goals")
    save("d.npz", columns(itertools.chain(*episodes)))
    output = run_import("d.npz", "--episodes")
    assert output.endswith("imported 17 steps of 4 episodes, with the highest priority\n")
    assert_windows(address, episodes, WINDOWS)


def test_each_file_ends_an_episode(address, run_import):
    Path("all").mkdir()
    for first, stop in [(0, 2), (2, 6), (6, 7)]:
        save(f"all/{first}.npz", {"action": np.arange(first, stop)})
    run_import("all", "--episodes")
    assert lengths(address) == [2, 1, 4, 3, 2, 1, 1]


@pytest.mark.parametrize("kind", ["vector", "goals"])
def test_obs_with_one_more_row_gives_next_obs(address, run_import, kind):
    episodes = make_episodes([3, 1, 7, 6], kind)
    for index, steps in enumerate(episodes):
        data = columns(steps)
        obs, next_obs = data.pop("obs"), data.pop("next_obs")
        data["states"] = map_nest(lambda a, b: np.concatenate([a, b[-1:]]), obs, next_obs)
        save(f"{index}.npz", data)
    run_import(".", "--episodes", "--rename", "states=obs")
    assert_windows(address, episodes, WINDOWS)


@pytest.mark.parametrize("marks", [{"truncated": np.arange(5) == 2}, {"episode": np.arange(5) % 2}])
def test_obs_with_one_more_row_cannot_hold_two_episodes(refused, marks):
    save("d.npz", {"obs": np.arange(6), **marks})
    refused("lacks its last observation", "d.npz", "--episodes")


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3])
def test_the_reset_rows_of_a_vector_environment_are_not_steps(
    serve, address, run_import, refused, count
):
    envs, other, rows = gym.make_vec("CartPole-v1", count), serve().address, []
    obs, _ = envs.reset(seed=0)
    with ar.StepActor.for_env(other, envs) as actor:
        for _ in range(40):
            next_obs, reward, *ends, info = envs.step(action := np.ones(count, int))
            actor.add(obs, action, reward, next_obs, *ends, info=info)
            rows.append([obs, action, next_obs, reward, *ends, np.arange(count)])
            obs = next_obs
    names = ["obs", "action", "next_obs", "reward", "terminated", "truncated", "episode"]
    save("d.npz", dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True)))
    refused("add --autoreset next_step", "d.npz", "--episodes")
    run_import("d.npz", "--episodes", "--autoreset", "next_step")

    def steps(where):
        found = contents(where)
        own = zip(found.data["obs"].tolist(), found.episodes[:, 1].tolist(), strict=True)
        return sorted(own), len(set(found.episodes[:, 0]))

    assert steps(address) == steps(other)
    assert f"imported {40 * count} steps" in run_import(
        "d.npz", "--episodes", "--autoreset=disabled"
    )


def test_next_step_is_refused_for_a_file_with_no_reset_rows(refused):
    save("d.npz", columns(itertools.chain(*make_episodes([4, 4]))))
    refused("leave out --autoreset", "d.npz", "--episodes", "--autoreset", "next_step")


@pytest.mark.parametrize(
    "flags", [[], ["--rename=dones=terminated", "--rename=timeouts=truncated"]]
)
def test_done_includes_time_limits(address, run_import, flags):
    save("d.npz", {"dones": [0.0, 1, 0, 1], "timeouts": [0.0, 1, 0, 0], "action": np.arange(4)})
    run_import("d.npz", "--episodes", *flags)
    assert contents(address).data["terminated"].tolist() == [0, 0, 0, 1]
    assert lengths(address) == [2, 1, 2, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_episode_ends_where_obs_does_not_follow_on(address, run_import, dtype):
    obs = np.array([0, np.nan, 2.1, 10, 11, 20, 21], dtype)
    next_obs = np.array([np.nan, 2.1, 3, 11, 12, 21, 22], np.float32)
    save("d.npz", {"obs": obs, "next_obs": next_obs, "action": np.arange(7)})
    assert "2 episodes end with no flag" in run_import("d.npz", "--episodes")
    assert lengths(address) == [3, 2, 1, 2, 1, 2, 1]


def test_another_programs_end_flag_is_never_passed_over(address, run_import):
    ends = {"Done": np.arange(6) == 2, "timeouts": np.arange(6.0)[:, None] == 3}
    save("d.npz", {"action": np.arange(6), **ends})
    assert "'timeouts' as 'truncated'" in run_import("d.npz", "--episodes")
    assert lengths(address) == [3, 2, 1, 1, 2, 1]


def test_an_array_named_episode_sorts_interleaved_rows(address, run_import):
    for name, first in [("a.npz", 0), ("b.npz", 5)]:
        save(name, {"action": np.arange(first, first + 5), "env": np.uint8([7, 0, 7, 0, 7])})
    run_import(".", "--episodes", "--rename", "env=episode")
    assert lengths(address) == [3, 2, 2, 1, 1] * 2


def test_a_step_actor_can_go_on_where_the_file_lacked_two_fields(address, run_import):
    steps = {"obs": [0.0, 1], "action": [0, 1], "reward": [[1.0], [2]], "next_obs": [1.0, 2]}
    save("d.npz", {**steps, "terminated": [0, 1]})
    run_import("d.npz", "--episodes")
    with ar.StepActor(address) as actor:
        actor.add(np.float64(5), 2, 4.0, np.float64(6), False, True)
    with ar.Client(address) as client:
        batch = client.sample(3, window=ar.NStep(2, 0.5))
    order = batch.action.argsort()
    assert batch.reward[order].tolist() == [2, 2, 4]
    assert batch.discount[order].tolist() == [0, 0, 0.5]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"episode": np.arange(5) / 2}, "one integer for each row"),
        ({"episode": np.zeros(5, int), "episode_step": 3 - np.arange(5)}, "must be 0 to"),
        ({"terminated": np.zeros((5, 2))}, "one value for each step"),
        ({"terminated": np.arange(5) // 4 * 0.5}, "terminated"),
    ],
)
def test_what_cannot_mark_episodes_is_refused(refused, data, message):
    save("d.npz", {"action": np.arange(5), **data})
    refused(message, "d.npz", "--episodes")


@pytest.mark.slow
def test_steps_and_other_items_are_not_mixed(serve, address, client, run_import, refused):
    for name, episode in [("items.npz", None), ("steps.npz", 0)]:
        client.insert({"action": np.arange(3)}, episode=episode)
        assert run_command("export", address, Path(name).resolve()).returncode == 0
        client.clear()
    refused("leave out --episodes", "items.npz", "--episodes")
    refused("only one has episodes", "items.npz", "steps.npz")
    run_import("steps.npz")
    with pytest.raises(ar.InvalidInput, match="holds steps of episodes"):
        run_import("items.npz")
    assert len(contents(address).keys) == 3
