"""import, of files as other programs save them. The command runs in this process."""

import gzip
import io
import pickle
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from apex_replay._recording.inserter import Inserter
from apex_replay._transfer import page
from apex_replay._transfer.files import npz
from support import assert_same, contents

SAVERS = [np.savez, np.savez_compressed]


def test_entries_with_no_rows_are_left_out_and_named(run_import, address):
    settings = {"gamma": 0.99, "metadata/algorithm": "SAC", "seed": None, "infos": []}
    np.savez("d.npz", **settings, obs=[[1, 2], [3, 4]], config={"lr": 0.1}, reward=[0.5, 1])
    left_out = "'gamma', 'metadata/algorithm', 'seed', 'infos', 'config'"
    assert f"left out, having no rows: {left_out}\n" in run_import("d.npz")
    assert_same(contents(address).data, {"obs": [[1, 2], [3, 4]], "reward": [0.5, 1]})


def test_a_pickled_dict_of_rows_is_not_taken_for_a_setting(refused):
    np.savez("d.npz", obs={"camera": np.zeros((500, 4))}, reward=np.zeros(500))
    refused("save a dict as the arrays obs/KEY", "d.npz")


def test_one_error_names_all_that_must_be_skipped(run_import, refused, address):
    np.savez("d.npz", low=[0.0], x=[1, 2], y=[3, 4], **{"env name": np.zeros(2, "datetime64[s]")})
    refused("with --skip low --skip 'env name'", "d.npz")
    run_import("d.npz", "--skip", "low", "--skip", "env name")
    assert_same(contents(address).data, {"x": [1, 2], "y": [3, 4]})


def test_skip_takes_a_prefix_but_a_whole_name_means_one_array(run_import, address):
    np.savez("d.npz", obs=[1], obs_next=[2], **{"infos/qpos": [3], "infos/qvel": [[4], [5]]})
    output = run_import("d.npz", "--skip", "infos/", "--skip", "obs")
    assert "left out by --skip: 'obs', 'infos/qpos', 'infos/qvel'" in output
    assert_same(contents(address).data, {"obs_next": [2]})


def test_rename_takes_arrays_and_groups(run_import, address):
    np.savez("d.npz", **{"state/x": [1], "state/y": [2], "states": [3]}, a=[4], b=[5], td=[6.0])
    renames = ["state=obs", "state/y=goal/y", "a=b", "b=a", "td=priority"]
    run_import("d.npz", *(f"--rename={each}" for each in renames))
    stored = contents(address)
    wanted = {"obs": {"x": [1]}, "goal": {"y": [2]}, "states": [3], "b": [4], "a": [5]}
    assert_same(stored.data, wanted)
    assert stored.priorities.tolist() == [6]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--skip z", "no array 'z' to skip, only 'x', 'y', 'gamma'"),
        ("--skip=", "no array '' to skip"),
        ("--skip x --skip y", "only single values"),
        ("--rename z=x", "no array 'z' to rename"),
        ("--rename x", "must be OLD=NEW"),
        ("--rename x=", "must be OLD=NEW"),
        ("--rename x=y", "makes 'y' of 'x' and 'y'"),
        ("--rename x=y/z", "'y/z' lies inside 'y'"),
        ("--rename x=a --rename x=b", "two names"),
        ("--priority gamma", "no array 'gamma' with a row for each item"),
        ("./d.npz", "given twice"),
        (".", "given twice"),
    ],
)
def test_a_wrong_argument_is_named(refused, flags, message):
    np.savez("d.npz", x=[1], y=[2], gamma=0.9)
    refused(message, "d.npz", *flags.split())


def test_files_go_in_as_given_and_a_folders_by_number(run_import, address):
    Path("episodes").mkdir()
    for number in (10, 2, 1):
        np.savez(f"episodes/episode_{number}.npz", id=[number] * 2, gamma=0.99)
    np.savez("episodes/episode_3.npz", id=[], gamma=0.99)
    Path("episodes/._episode_1.npz").write_text("resource fork")
    Path("episodes/README.md").touch()
    np.savez("z.npz", id=[0])
    assert "imported 7 items from 5 files" in run_import("z.npz", "episodes")
    assert_same(contents(address).data, {"id": [0, 1, 1, 2, 2, 10, 10]})


def test_files_whose_dtypes_differ_lose_no_value(run_import, refused, address):
    np.savez("a.npz", reward=[0, 0])
    np.savez("b.npz", reward=[0.1])
    np.savez("c.npz", reward=[2**53 + 1])
    refused("c.npz: reward has integers too large for float64", "b.npz", "c.npz")
    run_import("a.npz", "b.npz")
    assert_same(contents(address).data, {"reward": [0, 0, 0.1]})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [1], "y": [1]}, "y is not a field of a.npz"),
        ({"x": [[1, 2]]}, "x is int64 of shape (2,), but a.npz has int64 of shape ()"),
        ({"x": [1, 2], "priority": [1, np.nan]}, "priorities[1] is nan"),
    ],
)
def test_a_bad_last_file_keeps_the_first_out_too(refused, arrays, message):
    np.savez("a.npz", x=[1])
    np.savez("b.npz", **arrays)
    refused(f"cannot import b.npz: {message}", "a.npz", "b.npz")


def test_a_folder_with_no_npz_files_is_refused(refused):
    Path("data/run").mkdir(parents=True)
    np.savez("data/run/a.npz", x=[1])
    refused("folders within it are not searched", "data")


def test_dicts_reach_the_client_in_the_first_files_order(run_import, monkeypatch):
    names = ["reward", "obs/velocity", "action", "obs/arm/y", "obs/arm/x", "obs/height"]
    np.savez("a.npz", **{name: [1] for name in names})
    np.savez("b.npz", **{name: [2] for name in sorted(names)})
    orders, insert = [], Inserter.insert

    def spy(client, data, *rest):
        orders.append([list(data), list(data["obs"]), list(data["obs"]["arm"])])
        return insert(client, data, *rest)

    monkeypatch.setattr(Inserter, "insert", spy)
    run_import("a.npz", "b.npz")
    assert orders == 4 * [[["reward", "obs", "action"], ["velocity", "arm", "height"], ["y", "x"]]]


def saved(save, *arguments, **keywords):
    file = io.BytesIO()
    save(file, *arguments, **keywords)
    return file.getvalue()


def zipped(file, entries):
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


NPZ = saved(np.savez, x=[1])
CPPRB = {"safe": True, "version": 1, "data": {"x": [1]}, "Nstep": False}
TORCH_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
OTHER_FILES = {
    "buffer.get_all_transitions()": saved(np.savez_compressed, **CPPRB, cache=None, next_of=None),
    "a zip of .npz files": saved(zipped, {"run/a.npz": NPZ, "run/b.npz": NPZ}),
    "a torch.save file, which is pickled": saved(zipped, {"d/data.pkl": "", "d/data/0": ""}),
    "Load it with torch.load": pickle.dumps(TORCH_MAGIC_NUMBER, 2),
    "a Python object, which is pickled": pickle.dumps({"x": [1]}),
    "one .npy array": saved(np.save, [1]),
    "compressed with gzip": gzip.compress(NPZ),
    "other files than NumPy arrays, such as 'x.csv'": saved(zipped, {"x.csv": "1"}),
}


@pytest.mark.parametrize("message", OTHER_FILES)
def test_a_file_of_another_kind_is_named(refused, message):
    Path("d.npz").write_bytes(OTHER_FILES[message])
    refused(message, "d.npz")


@pytest.fixture
def no_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))


@pytest.fixture
def small_windows(monkeypatch):
    """Pages of 100 rows, with one of them in memory at a time."""
    monkeypatch.setattr(page, "_PAGE_ITEMS", 100)
    monkeypatch.setattr(npz, "_WINDOW_CHUNKS", 1)


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize(
    "conditions",
    [["no_temporary_directory"], ["small_windows"], ["no_temporary_directory", "small_windows"]],
    ids="+".join,
)
def test_fortran_order(run_import, address, request, save, conditions):
    for condition in conditions:
        request.getfixturevalue(condition)
    obs = np.arange(250 * 60.0).reshape(250, 3, 4, 5)
    wanted = {"obs": obs, "mask": obs[:, 0, 0] % 7 == 0, "id": np.arange(250)}
    arrays = wanted | {"obs": obs.astype(">f8")}
    save("d.npz", **{name: np.asfortranarray(array) for name, array in arrays.items()})
    run_import("d.npz")
    assert_same(contents(address).data, wanted)


@pytest.mark.usefixtures("no_temporary_directory")
@pytest.mark.parametrize("save", SAVERS)
def test_an_array_in_fortran_order_is_never_whole_in_memory(tmp_path, save):
    obs = np.ones((2000, 1000), order="F")
    save(tmp_path / "d.npz", obs=obs)
    tracemalloc.start()
    try:
        with npz.parts(tmp_path / "d.npz", {}) as (part,):
            total = sum(chunk.sum() for chunk in part.columns["obs"]().chunks(50))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (total, peak_bytes < obs.nbytes / 2) == (obs.size, True)


def test_a_flipped_bit_in_an_array_in_fortran_order_is_found(refused):
    data = bytearray(saved(np.savez, obs=np.zeros((10_000, 3), order="F")))
    data[-2000] ^= 1
    Path("d.npz").write_bytes(data)
    refused("Bad CRC", "d.npz")
