"""export and import."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest

import apex_replay as ar
import images
from support import COMMAND, assert_same, contents, rows, run_command
from waiting import wait_for_all_shards


def succeed(*arguments):
    result = run_command(*arguments)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_an_export_imports_with_items_and_priorities_unchanged(serve, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "my table.npz"
    data = {
        "id": np.arange(900),
        "obs": (images.stacks(images.game(rng, 903), 4, np.stack), {"0": rng.random((900, 0))}),
        "../a/b": rng.random(900).astype(np.float16),
        "episode": rng.random((900, 2)),
    }
    source, target = serve(shards=3, epsilon=0.5).address, serve(epsilon=0.25).address
    with ar.Client(source) as client:
        wait_for_all_shards(client)
        for start in range(0, 900, 30):
            client.insert(rows(data, slice(start, start + 30)), np.arange(start, start + 30))
    result = succeed("export", source, path)
    assert "exported 900 items" in result.stdout
    assert "reading" in result.stderr
    with np.load(path) as file:
        order = file["id"]
        assert_same(file["obs/0"], data["obs"][0][order])
        assert not any(".." in name for name in file)
    assert np.abs(order - np.arange(900)).max() < 40  # oldest first, to within a few blocks
    assert path.stat().st_size < data["obs"][0].nbytes / 10

    succeed("import", target, path)
    stored = contents(target)
    assert_same(stored.data, rows(data, order))
    assert (stored.priorities == order + 0.5).all()
    assert "add --force" in run_command("export", target, path).stderr
    succeed("export", target, path, "--force")
    assert [each.name for each in tmp_path.iterdir()] == [path.name]


@pytest.mark.slow
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_users_own_columns_import(serve, tmp_path, save):
    address, obs = (
        serve(epsilon=0.5, samples_per_insert=1).address,
        np.arange(60_000.0).reshape(-1, 3, 4),
    )
    columns = {
        "obs/flat": obs.astype(">f8"),
        "obs/tall": np.asfortranarray(obs),
        "done": obs[:, 0, 0] > 9,
    }
    save(tmp_path / "d.npz", **columns, td=-np.arange(5000)[:, None], gamma=0.99)
    with zipfile.ZipFile(tmp_path / "d.npz", "a") as archive:
        archive.writestr("__MACOSX/._done.npy", "resource fork")
    result = succeed("import", address, tmp_path / "d.npz", "--priority", "td", "--skip", "gamma")
    assert result.stdout == "imported 5,000 items, with the priorities in 'td'\n"
    stored = contents(address)
    assert_same(stored.data, {"obs": {"flat": obs, "tall": obs}, "done": columns["done"]})
    assert (stored.priorities == np.arange(5000) + 0.5).all()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def damaged(change):
    def write(path):
        np.savez(path, x=np.arange(100_000))
        path.write_bytes(change(bytearray(path.read_bytes())))

    return write


def flip_late(data):
    data[-2000] ^= 1
    return data


LATE = np.append(np.zeros(99_999), np.nan)
FILES = {
    "has dtype object": lambda p: np.savez(p, x=np.array([Trap(p.with_name("sprung"))])),
    "x is text, but the table has int64": lambda p: np.savez(p, x=["a"]),
    "only single values": lambda p: np.savez(p, gamma=0.9),
    "'y' has 1 rows, but 'x' has 2": lambda p: np.savez(p, x=[1, 2], y=[1]),
    "counting from row 65,536, priorities[34463] is nan": lambda p: np.savez(
        p, x=np.zeros(100_000, int), priority=LATE
    ),
    "cannot hold its value nan": lambda p: np.savez(p, x=LATE),
    "x is missing; y is not a field": lambda p: np.savez(p, y=[1]),
    "which is an array itself": lambda p: np.savez(p, **{"x": [1], "x/y": [1]}),
    "an item has 0 arrays": lambda p: np.savez(p),
    "not those that its manifest lists": lambda p: np.savez(
        p, x=[1], apex_replay_manifest=np.uint8([1])
    ),
    "Bad CRC": damaged(flip_late),
    "damaged, or no .npz file": damaged(lambda data: data[:5000]),
    "No such file": lambda p: None,
}


@pytest.mark.slow
@pytest.mark.parametrize("message", FILES)
def test_a_bad_file_is_named_and_changes_nothing(client, address, tmp_path, message):
    client.insert({"x": [7]})
    FILES[message](tmp_path / "d.npz")
    result = run_command("import", address, tmp_path / "d.npz")
    assert result.returncode == 2
    assert f"cannot import {tmp_path / 'd.npz'}: " in result.stderr
    assert message in result.stderr
    assert client.info().inserted == 1
    assert not (tmp_path / "sprung").exists()


@pytest.mark.slow
def test_an_export_that_cannot_be_made_says_why(client, address, tmp_path):
    assert "nothing to export" in run_command("export", address, tmp_path / "d.npz").stderr
    client.insert({"x": [1]})
    assert "No such file" in run_command("export", address, tmp_path / "no/d.npz").stderr
    assert not list(tmp_path.iterdir())


def test_a_scan_or_an_export_is_of_the_items_at_its_start_or_fails(serve):
    with ar.Client(serve(capacity=100_000, hard_capacity=100_000).address) as client:
        client.insert({"id": np.arange(100_000)})
        pages = (items.data["id"] for items in client.scan(page=65_536))
        first = next(pages)
        client.insert({"id": np.full(70_000, -1)})
        assert [*first, *(i for page in pages for i in page)] == [
            *range(65_536),
            *range(70_000, 100_000),
        ]
        pages = client.scan()
        next(pages)
        client.clear()
        with pytest.raises(ar.ReplayError, match="cleared or restarted while it was read"):
            next(pages)


def peak_bytes(*arguments):
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, *COMMAND, *arguments], text=True
    )
    return int(output.split()[-1]) * (1 if sys.platform == "darwin" else 1024)


@pytest.mark.slow
def test_memory_is_bounded(serve, tmp_path):
    words, address = (
        np.random.default_rng(0).bit_generator.random_raw((8000, 10_000)),
        serve().address,
    )
    with ar.Client(address) as client:
        client.insert({"words": words})
        assert peak_bytes("export", address, tmp_path / "d.npz") < words.nbytes / 2
        client.clear()
        assert peak_bytes("import", address, tmp_path / "d.npz") < words.nbytes / 2
    assert_same(contents(address).data["words"], words)
