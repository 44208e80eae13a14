"""An ambiguous file is refused with the cause, and following the advice gives the right items."""

import re
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording import inserter
from offline_files import (
    assert_episodes,
    columns_of,
    ending,
    make_episodes,
    named,
    stops_of,
    without_last_obs,
)
from support import assert_same, contents

pytestmark = pytest.mark.slow

EPISODES = make_episodes()
C = columns_of(EPISODES)
D4RL = named(C, observations="obs", actions="action", rewards="reward", terminals="terminated")
WHOLE = D4RL | {"next_observations": C["next_obs"]}


@pytest.fixture
def advice(run_import, client):
    """Saves the arrays as d.npz, and returns the error of an import, which must insert nothing."""

    def refuse(arrays, *flags):
        if arrays is not None:
            np.savez("d.npz", **arrays)
        inserted = client.info().inserted
        with pytest.raises(ar.InvalidInput) as refusal:
            run_import("d.npz", *flags)
        assert client.info().inserted == inserted
        return str(refusal.value)

    return refuse


def flags_in(text):
    """All that the text names."""
    found = re.findall(r"--(?:rename|skip|autoreset) [\w/=]+|--(?:no-)?episodes", text)
    return shlex.split(" ".join(found))


def test_terminals_alone_may_hide_time_limits(advice, run_import, address):
    episodes = ending(EPISODES, True)
    error = advice(D4RL | {"terminals": C["last"]})
    assert "where an episode ended at a time limit" in error
    run_import("d.npz", *flags_in(error))
    assert_episodes(address, without_last_obs(episodes))


def test_shuffled_transitions_are_items(advice, run_import, address):
    shuffled = {name: array[::-1] for name, array in WHOLE.items()}
    error = advice(shuffled)
    assert "not the steps of episodes in order" in error
    run_import("d.npz", *flags_in(error.rpartition("If they are separate")[2]))
    assert_same(contents(address).data, shuffled)


def test_environments_that_take_turns_must_be_named(advice, run_import, address):
    order = np.lexsort([C["id"], C["step"]])
    error = advice({name: a[order] for name, a in (WHOLE | {"worker": C["id"]}).items()})
    flags = flags_in(error.partition("If they are separate")[0].replace("NAME", "worker"))
    run_import("d.npz", *flags)
    assert_episodes(address, EPISODES)


def test_an_id_that_comes_back(advice, run_import, address):
    order = np.lexsort([C["id"], C["step"] // 2])
    error = advice({name: a[order] for name, a in (D4RL | {"episode_id": C["id"]}).items()})
    assert "values of 'episode_id' come back" in error
    run_import("d.npz", *flags_in(error))
    assert_episodes(address, without_last_obs(EPISODES))


def test_two_names_for_one_field(advice, run_import, address):
    error = advice(WHOLE | {"act": C["action"] * 2})
    assert "each of 'actions', 'act' may be the steps' action" in error
    run_import("d.npz", *flags_in(error))
    assert_episodes(address, EPISODES)


def test_two_flags_that_disagree(advice, run_import, address):
    error = advice(WHOLE | {"terminated": np.zeros_like(C["last"])})
    assert "'terminals' is true in row 4, unlike 'terminated'" in error
    run_import("d.npz", "--skip", "terminated")
    assert_episodes(address, EPISODES)


@pytest.mark.parametrize(
    ("late", "part"),
    [
        ((), r"as in RLDS.*"),
        (("reward",), r"as in Dreamer.*?;"),
        (("reward", "action"), r"as in Dreamer.*?\. "),
    ],
)
def test_rewards_that_may_be_for_either_step(advice, run_import, address, late, part):
    """The one reward is in mid-episode, and the action 0 is a real one."""
    action, reward = [0, 1, 2, 0], [0, 5, 0, 0]
    rows = {
        name: [0, *values] if name in late else [*values, 0]
        for name, values in {"action": action, "reward": reward}.items()
    }
    ends = {"is_first": np.arange(5) == 0, "is_terminal": np.arange(5) == 4}
    error = advice({"image": np.arange(5), **rows, **ends})
    run_import("d.npz", *flags_in(re.search(part, error)[0]))
    data = contents(address).data
    assert (data["action"].tolist(), data["reward"].tolist()) == (action, reward)
    assert (data["obs"].tolist(), data["next_obs"].tolist()) == ([0, 1, 2, 3], [1, 2, 3, 4])
    assert data["terminated"].tolist() == [0, 0, 0, 1]


def test_rewards_that_are_all_in_rows_with_no_next_obs(advice, run_import, address):
    arrays = named(C, obs="obs", action="action", reward="last", episode_id="id")
    assert "its only rewards are in its episodes' last rows" in advice(arrays)
    np.savez("d.npz", **arrays, terminated=C["last"])
    run_import("d.npz")
    assert contents(address).data["reward"].sum() == len(EPISODES)


@pytest.mark.parametrize("has_next_obs", [True, False])
@pytest.mark.parametrize("marker", [{}, {"episode_id": "id"}])
def test_the_rows_of_resets(advice, run_import, address, marker, has_next_obs):
    after = stops_of(EPISODES)[:-1]
    resets = {"obs": C["next_obs"][after - 1], "next_obs": C["obs"][after], "id": C["id"][after]}
    columns = {name: np.insert(array, after, resets.get(name, 0), 0) for name, array in C.items()}
    names = {"observations": "obs", "actions": "action", "rewards": "reward"}
    arrays = named(columns, **names, **marker, terminations="terminated", truncations="truncated")
    error = advice(arrays | {"next_observations": columns["next_obs"]})
    skip = [] if has_next_obs else ["--skip", "next_observations"]
    output = run_import("d.npz", *flags_in(error.partition("If next_obs")[0]), *skip)
    assert "3 rows of resets are left out" in output
    last = EPISODES[-1:] if has_next_obs else without_last_obs(EPISODES[-1:])
    assert_episodes(address, EPISODES[:-1] + last)


def test_a_same_step_reset_is_not_mended_by_leaving_out_rows(advice):
    arrays = WHOLE | {"next_observations": np.roll(C["obs"], -1, 0), "timeouts": C["truncated"]}
    error = advice(arrays)
    assert "save the final observation there" in error
    assert "next_step" not in error
    assert "is no reset" in advice(arrays, "--autoreset", "next_step")


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": C["reward"], "episode_ends": stops_of(EPISODES)},
        {"obs": EPISODES[0].obs, "action": EPISODES[0].action},
    ],
)
def test_no_advice_is_to_skip_what_makes_the_episodes(advice, run_import, address, arrays):
    flags = flags_in(advice(arrays))
    assert flags == ["--episodes"]
    run_import("d.npz", *flags)
    positions = contents(address).episodes[:, 1].tolist()
    assert positions == C["step"][: len(positions)].tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"episode_ends": [5, 7, 15]}, "must rise, and end at the number of steps, 19"),
        ({"indices": [7, 5]}, "must rise, and stay within"),
        ({"episode_lengths": [5, 2]}, "add up to the number of steps"),
        ({"is_first": C["first"][1:]}, "has 18 rows for 19 steps"),
        ({"is_first": C["step"]}, "'is_first' is 2 in row 2"),
        ({"episode_id": np.float32(2**24 + C["id"])}, "save it as one integer for each row"),
        ({"timeouts": np.zeros((19, 2))}, "add an array env_id"),
        ({"observations": C["obs"][:-3]}, "'observations' has 16 rows, but 'actions' has 19"),
    ],
)
def test_a_marker_or_a_field_that_does_not_fit(advice, arrays, message):
    error = advice(WHOLE | arrays)
    assert message in error
    assert "--skip observations" not in error


def test_a_full_sb3_buffer_with_no_next_observations_needs_its_pos(advice, run_import, address):
    """With optimize_memory_usage, after the steps 1 to 6 of one episode in a ring of 4."""
    ring = {"observations": [5, 6, 7, 4], "actions": [5, 6, 3, 4], "rewards": [5, 6, 3, 4]}
    arrays = {name: np.reshape(values, (4, 1, 1)) for name, values in ring.items()}
    arrays |= {"rewards": arrays["rewards"][..., 0], "dones": np.zeros((4, 1))}
    arrays["timeouts"] = arrays["dones"]
    assert "also save the buffer's pos and full" in advice(arrays)
    np.savez("d.npz", **arrays, pos=2, full=True)
    run_import("d.npz")
    data = contents(address).data
    assert [data[name].ravel().tolist() for name in ("obs", "action", "next_obs")] == [
        [4, 5],
        [4, 5],
        [5, 6],
    ]


def test_a_table_of_the_other_kind(advice, run_import, client, address):
    client.insert(WHOLE)
    run_import("d.npz", *flags_in(advice(WHOLE)))
    assert client.info().size == 2 * len(C["obs"])
    client.clear()
    run_import("d.npz")
    ours = {name: C[name] for name in ("obs", "action", "reward", "next_obs", "terminated")}
    run_import("d.npz", *flags_in(advice(ours)))
    assert client.info().episodes == 2 * len(EPISODES)


def test_a_table_of_other_shapes(advice, client):
    client.insert({"x": [[1, 2]]})
    assert advice({"x": [[1]]}).endswith("(2,). Import it into another table")


def test_names_that_a_batch_has_go_into_extras(advice, run_import, client):
    arrays = {"weight": [7.0], "priority": [8.0], "td": [9.0]}
    error = advice(arrays, "--priority", "td")
    run_import("d.npz", "--priority", "td", *flags_in(error))
    batch = client.sample(1)
    assert_same(batch.data, {"extras": {"weight": [7.0], "priority": [8.0]}})
    assert batch.priority.tolist() == [9]


def test_an_export_of_an_older_table_keeps_such_names(run_import, client, address, monkeypatch):
    data = {"weight": [7.0], "priority": [8.0], "key": [5]}
    with monkeypatch.context() as older:
        older.setattr(inserter, "check_not_hidden", lambda _: None)
        client.insert(data, priorities=9)
    client.export_to("d.npz")
    client.clear()
    run_import("d.npz")
    assert_same(contents(address).data, data)
    assert contents(address).priorities.tolist() == [9]


def test_an_export_less_a_field_keeps_its_episodes(advice, run_import, client, address):
    np.savez("d.npz", **WHOLE, note=C["step"])
    run_import("d.npz")
    client.export_to("d.npz", force=True)
    client.clear()
    run_import("d.npz", "--skip", "note", *flags_in(advice(None, "--skip", "note")))
    assert_episodes(address, EPISODES)
    assert "note" not in contents(address).data


def test_an_export_with_text_is_not_to_be_read_as_plain_columns(advice, client):
    client.insert({"x": [1], "text": ["a"]})
    client.export_to("d.npz")
    assert flags_in(advice(None, "--skip", "x")) == []


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("d.jsonl", '{"x": 1, "say": "a"}\n{"x": 2, "say": "b"}\n', "JSON Lines"),
        ("d.CSV", "x,say\n1,a\n2,b\n", "CSV"),
        ("d.tsv", "x\tsay\n1\ta\n2\tb\n", "TSV"),
        ("d.feather", "new_file", "an Arrow file"),
        ("d.arrow", "new_stream", "an Arrow stream"),
    ],
)
def test_the_way_in_for_a_table_in_another_format(run_import, address, name, text, kind):
    import pyarrow as pa

    wanted = {"x": [1, 2], "say": ["a", "b"]}
    if "Arrow" in kind:
        with getattr(pa.ipc, text)(name, (table := pa.table(wanted)).schema) as file:
            file.write(table)
    else:
        Path(name).write_text(text)
    with pytest.raises(ar.InvalidInput, match=f"it is {kind}; convert") as refusal:
        run_import(name)
    exec(str(refusal.value).partition("with: ")[2], {"FILE": name})
    run_import("data.parquet")
    assert_same(contents(address).data, wanted)


def test_other_formats_are_named(refused):
    Path("store").mkdir()
    Path("store/.zgroup").touch()
    refused("a Zarr store", "store")
    with zipfile.ZipFile("store.zip", "w") as archive:
        archive.writestr("store/.zgroup", "")
    refused("a Zarr store", "store.zip")
    for name, data, message in [
        ("a.tfrecord-00000-of-00008", b"\x10\0", "a TFRecord file"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "run git lfs pull"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd", "compressed with zstd"),
        ("a.npz", b"", "it is empty"),
        ("a.bin", b"\1\2\3", "no .npz, HDF5 or Parquet file"),
    ]:
        Path(name).write_bytes(data)
        refused(message, name)


def test_a_done_that_looks_like_a_time_limit(advice, run_import, address):
    episodes = ending(make_episodes([25] * 3), False)
    names = {"observations": "obs", "next_observations": "next_obs", "actions": "action"}
    error = advice(named(columns_of(episodes), **names, rewards="reward", dones="last"))
    run_import("d.npz", *flags_in(error.partition("If they did")[0]))
    assert_episodes(address, episodes)


def test_a_done_that_mixes_time_limits_with_terminations(advice, run_import, address):
    episodes = make_episodes([3, 25, 9, 25, 1, 25])
    names = {"observations": "obs", "next_observations": "next_obs", "actions": "action"}
    arrays = named(columns := columns_of(episodes), **names, rewards="reward", dones="last")
    error = advice(arrays)
    assert "Save an array `timeouts`" in error
    assert "=truncated" not in error
    np.savez("d.npz", **arrays, timeouts=columns["truncated"])
    run_import("d.npz")
    assert_episodes(address, episodes)


@pytest.mark.parametrize("cause", ["reset", "arriving"])
def test_first_rows_that_never_have_a_reward(advice, run_import, address, cause):
    episodes, parts = make_episodes([3, 4] * 3), []
    for obs, action, reward, is_terminated in episodes:
        row = np.arange(len(obs))
        is_end = row == row[-2 if cause == "reset" else -1]
        parts.append(
            {
                "observations": obs,
                "actions": np.concatenate([action, action[:1]]),
                "rewards": np.insert(reward, len(reward) if cause == "reset" else 0, 0),
                "terminals": is_end & is_terminated,
                "timeouts": is_end & (not is_terminated),
            }
        )
    error = advice({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
    run_import("d.npz", *flags_in(re.search(rf"{cause}.*?\. ", error)[0]))
    assert_episodes(address, episodes)
