"""import, of HDF5 files."""

import re
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

from apex_replay._transfer import page
from offline_files import assert_episodes, columns_of, ending, make_episodes, named
from support import assert_same, contents

pytestmark = pytest.mark.slow

EPISODES = make_episodes([5, 3, 8, 4] * 3)
C = columns_of(EPISODES)


def save(name="d.h5", **arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)


def save_demos(name):
    with h5py.File(name, "w") as file:
        for index, episode in enumerate(EPISODES):
            demo, steps = file.create_group(f"data/demo_{index}"), len(episode.reward)
            for group, obs in {"obs": episode.obs[:-1], "next_obs": episode.obs[1:]}.items():
                demo[f"{group}/robot0_eef_pos"], demo[f"{group}/object"] = obs, obs[:, :1]
            demo.update(actions=episode.action, rewards=episode.reward, states=episode.obs[1:])
            demo["dones"] = (np.arange(steps) >= steps - 2).astype(int)
            demo.attrs["num_samples"] = steps
        file["mask/train"] = np.array(["demo_0"], "S")


@pytest.mark.parametrize("items", [4, 1000])
def test_d4rl(run_import, address, monkeypatch, items):
    monkeypatch.setattr(page, "_PAGE_ITEMS", items)
    names = {"observations": "obs", "actions": "action", "rewards": "reward", "infos/qpos": "obs"}
    with h5py.File("hopper.hdf5", "w") as file:
        ends = {"terminals": "terminated", "timeouts": "truncated"}
        for name, array in named(C, **names, **ends, next_observations="next_obs").items():
            file.create_dataset(name, data=array, compression="gzip", chunks=(7, *array.shape[1:]))
        file["metadata/algorithm"], file["metadata/policy/fc0/weight"] = "SAC", np.ones((256, 3))
    output = run_import("hopper.hdf5")
    assert "imported 60 steps of 12 episodes" in output
    assert "being no part of a step: 'metadata/algorithm', 'metadata/policy/fc0/weight'" in output
    assert_episodes(address, EPISODES)
    assert_same(contents(address).data["infos"], {"qpos": C["obs"]})


def test_robomimic(run_import, address):
    save_demos("lift.hdf5")
    assert "being no part of a step: 'mask'" in run_import("lift.hdf5", "--skip", "states")
    assert_episodes(address, ending(EPISODES, True), lambda obs: obs["robot0_eef_pos"])
    assert_same(contents(address).data["reward"], C["reward"])  # demo_2 is before demo_10


def test_a_bad_demonstration_is_named(refused):
    save_demos("d.h5")
    with h5py.File("d.h5", "a") as file:
        file["data/demo_11/rewards"][0] = np.nan
    refused("cannot import d.h5: in data/demo_11, reward", "d.h5")
    with h5py.File("d.h5", "a") as file:
        del file["data/demo_3/states"]
    refused("in data/demo_3, states is missing", "d.h5")


def test_groups_with_one_more_observation(run_import, address):
    with h5py.File("d.h5", "w") as file:
        for index, episode in enumerate(EPISODES):
            own = named(columns_of([episode]), terminations="terminated", truncations="truncated")
            own |= {"observations": episode.obs, "actions": episode.action}
            file.create_group(f"episode_{index}").update(own, rewards=episode.reward)
    run_import("d.h5")
    assert_episodes(address, EPISODES)


def test_text_ragged_and_other_kinds_of_array(run_import, address):
    with h5py.File("d.h5", "w", userblock_size=512) as file:
        file.update(say=["é", ""], code=np.array([b"ab", b"c"]), big=np.array([1, 2], ">i2"))
        tokens = file.create_dataset("tokens", (2,), h5py.vlen_dtype(np.int32))
        tokens[0] = [1, 2, 3]
        file["group/same"], file["empty"] = h5py.SoftLink("/big"), h5py.Empty("f4")
    run_import("d.h5")
    data = contents(address).data
    assert [row.tolist() for row in data.pop("tokens")] == [[1, 2, 3], []]
    numbers = np.int16([1, 2])
    wanted = {"say": ["é", ""], "code": [b"ab", b"c"], "big": numbers, "group": {"same": numbers}}
    assert_same(data, wanted)


def add_virtual(file):
    layout = h5py.VirtualLayout((2,), int)
    layout[:] = h5py.VirtualSource("other.h5", "secret", (2,))
    file.create_virtual_dataset("y", layout)


OUTSIDE = {
    "link": lambda file: file.update(y=h5py.ExternalLink("other.h5", "secret")),
    "virtual": add_virtual,
    "storage": lambda file: file.create_dataset("y", (2,), "u1", external=[("other.h5", 0, 2)]),
    "soft link": lambda file: file.update(
        {"y/z": h5py.ExternalLink("other.h5", "/"), "y/a": h5py.SoftLink("/y/z/secret")}
    ),
}


@pytest.mark.parametrize("kind", OUTSIDE)
def test_no_other_file_is_read(run_import, refused, address, kind):
    save("other.h5", secret=[8, 9])
    with h5py.File("d.h5", "w") as file:
        file["x"] = [1, 2]
        OUTSIDE[kind](file)
    name = "y/a" if kind == "soft link" else "y"
    refused(f"'{name}' refers to other files", "d.h5")
    run_import("d.h5", "--skip", "y")
    assert_same(contents(address).data, {"x": [1, 2]})


def test_a_demonstration_in_another_file_is_refused(refused):
    save_demos("other.h5")
    save(**{"data/demo_0": h5py.ExternalLink("other.h5", "data/demo_0")})
    refused("'data/demo_0' refers to other files", "d.h5")


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda file: file.update(y=file["/"]), "levels deep"),
        (lambda file: file.update(y=h5py.SoftLink("/y")), "'y' is a link that leads nowhere"),
        (lambda file: file.update(y=np.zeros(2, "i4,f4")), "--skip y"),
        (lambda file: file.create_dataset("y", (2, 10**6, 10**6), "u1", chunks=True), "bytes"),
        (lambda f: f.create_dataset("y", data=[b"\xff"] * 2, dtype=h5py.string_dtype()), "UTF-8"),
        (
            lambda f: f.create_dataset("y", (2,), "u1", compression=399, allow_unknown_filter=True),
            "needs HDF5's filter 399",
        ),
    ],
)
def test_what_cannot_be_a_field(refused, add, message):
    with h5py.File("d.h5", "w") as file:
        file["x"] = [1, 2]
        add(file)
    refused(message, "d.h5")


def test_a_file_that_is_cut_short(refused):
    save(x=np.arange(10_000))
    Path("d.h5").write_bytes(Path("d.h5").read_bytes()[:5000])
    refused("damaged, or no HDF5 file", "d.h5")


@pytest.mark.parametrize("chunks", [None, (3,)])
def test_a_damaged_length_is_refused_before_it_is_allocated(run_import, refused, address, chunks):
    with h5py.File("whole.h5", "w", userblock_size=512) as file:
        file.create_dataset("say", data=["x" * 77] * 4, dtype=h5py.string_dtype(), chunks=chunks)
    data = bytearray(Path("whole.h5").read_bytes())
    # Such a length is followed by an address. The heap's copy has 8 bytes.
    data[re.search(rb"M\0\0\0(?!\0{4})", data).start() + 3] = 0x10
    Path("d.h5").write_bytes(data)
    refused("a value of 'say' claims a length of 268,435,533", "d.h5")
    run_import("whole.h5")
    assert_same(contents(address).data, {"say": ["x" * 77] * 4})


def test_without_h5py_the_extra_is_named(refused, monkeypatch):
    save(x=[1])
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "apex_replay._transfer.files.hdf5", raising=False)
    refused('pip install "apex-replay[hdf5]"', "d.h5")


def test_a_large_file_is_never_whole_in_memory(client, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PAGE_BYTES", 1 << 20)
    obs, steps = np.ones((20_000, 1000), np.float32), np.arange(20_000)
    save(
        tmp_path / "d.h5", observations=obs, actions=steps, rewards=steps, timeouts=steps % 99 == 0
    )
    fractions = []
    tracemalloc.start()
    try:
        client.import_from(tmp_path, progress=lambda *said: fractions.append(said[:2]))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < obs.nbytes / 4
    checking = [fraction for phase, fraction in fractions if phase == "checking"]
    assert (checking, len(checking) > 50, checking[-1]) == (sorted(checking), True, 1)
