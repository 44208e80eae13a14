"""import, of Parquet files."""

import datetime
import decimal
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from apex_replay._transfer import page
from offline_files import assert_episodes, columns_of, ending, make_episodes, without_last_obs
from support import assert_same, contents

pytestmark = pytest.mark.slow


def save(name, columns, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), name, **options)


def as_lists(column):
    return [row.tolist() if isinstance(row, np.ndarray) else row for row in column]


@pytest.mark.parametrize("episodes_a_file", [1, 2])
def test_lerobot(run_import, address, episodes_a_file):
    episodes = make_episodes([5, 3, 8, 4])
    for first in range(0, 4, episodes_a_file):
        c = columns_of(episodes[first : first + episodes_a_file])
        columns = {
            "observation.state": pa.array(list(c["obs"]), pa.list_(pa.float32(), 3)),
            "observation.images.wrist": [{"bytes": b"png", "path": None}] * len(c["obs"]),
            "action": list(c["action"]),
            "episode_index": c["id"] + first,
            "frame_index": c["step"],
            "next.reward": c["reward"],
            "next.done": c["last"] | np.roll(c["last"], -1),
            "next.success": c["terminated"],
        }
        save(f"pusht/data/chunk-{first // 2:03}/file-{first:03}.parquet", columns, row_group_size=4)
    save("pusht/meta/tasks.parquet", {"task": ["push"]})
    features = {"observation.images.top": {"dtype": "video"}, "action": {"dtype": "float32"}}
    Path("pusht/meta/info.json").write_text(json.dumps({"features": features}))
    assert "being in video files: 'observation.images.top'" in run_import("pusht")
    assert_episodes(address, without_last_obs(ending(episodes, True)), lambda obs: obs["state"])
    assert set(contents(address).data["obs"]["images"]["wrist"]["bytes"]) == {b"png"}


@pytest.mark.parametrize("items", [2, 1000])
def test_a_table_of_rollouts(run_import, address, monkeypatch, items):
    monkeypatch.setattr(page, "_PAGE_ITEMS", items)
    chat = [{"role": "user", "content": "hi"}]
    variable = {
        "prompt": ["é", "", "a\nb"],
        "tokens": [[1, 2, 3], [], [4]],
        "boxes": [[[1.0, 2.0]], [], [[3.0, 4.0], [5.0, 6.0]]],
        "messages": [chat, [], chat * 2],
        "tags": [["a"], None, ["b", "c"]],
        "uneven": [[[1], [2, 3]], [], []],
        "error": [None, "timeout", None],
        "image": [b"\0\1", b"", b"\xff"],
    }
    others = {
        "source": pa.array(["x", "y", "x"]).dictionary_encode(),
        "logprobs": pa.array([[0.5], None, [1.0, 2.0]], pa.large_list(pa.float16())),
        "options": pa.array([[("a", 1)], [], []], pa.map_(pa.string(), pa.int8())),
        "at": [datetime.datetime(2026, 1, 2, 3, 4, 5)] * 3,
        "score": [1.0, None, 3.0],
        "meta": [{"id": i, "judge": {"ok": i > 0}} for i in range(3)],
        "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(18).reshape(3, 2, 3)),
        "mask": [[True, False]] * 3,
        "priority": [1, 2, 3],
    }
    save("d.parquet", variable | others, row_group_size=2)
    assert "imported 3 items, with the priorities in 'priority'" in run_import("d.parquet")
    data = contents(address).data
    variable |= {
        "source": ["x", "y", "x"],
        "logprobs": [[0.5], [], [1, 2]],
        "options": [{"a": 1}, {}, {}],
        "at": ["2026-01-02 03:04:05.000000"] * 3,
    }
    assert {name: as_lists(data.pop(name)) for name in variable} == variable
    meta = {"id": [0, 1, 2], "judge": {"ok": [False, True, True]}}
    fixed = {"score": [1, np.nan, 3], "meta": meta, "mask": others["mask"]}
    assert_same(data, fixed | {"grid": np.arange(18).reshape(3, 2, 3)})


@pytest.mark.parametrize("order", ["abc", "cba", "ac"])
def test_files_agree_on_what_is_ragged_or_may_be_null(run_import, address, order):
    files = {
        "a": {"tokens": pa.array([[1, 2], [3, 4]], pa.list_(pa.int16())), "note": ["x", "y"]},
        "b": {"tokens": [[5], [6, 7, 70_000]], "note": [None, "z"]},
        "c": {"tokens": [[8]], "note": ["w"]},
    }
    for name, columns in files.items():
        save(f"{name}.parquet", columns)
    save("empty.parquet", pa.table(files["a"]).slice(0, 0))
    run_import(*(f"{name}.parquet" for name in order), "empty.parquet")
    run_import("a.parquet")  # into a table that has them so
    wanted = pa.concat_tables(
        (pa.table(files[n]) for n in order + "a"), promote_options="permissive"
    )
    data = contents(address).data
    assert {name: as_lists(column) for name, column in data.items()} == wanted.to_pydict()


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1, None], "'y' has nulls"),
        ([decimal.Decimal("1.5")] * 2, "--skip y"),
        (pa.array([b"\xff", b""]).view(pa.string()), "damaged"),
    ],
)
def test_what_cannot_be_a_field(refused, column, message):
    save("d.parquet", {"x": [1, 2], "y": column})
    refused(message, "d.parquet")


def test_a_damaged_file(refused):
    save("d.parquet", {"x": np.arange(10_000)}, write_page_checksum=True, compression="none")
    data = bytearray(Path("d.parquet").read_bytes())
    Path("d.parquet").write_bytes(data[:5000])
    refused("damaged, or no Parquet file", "d.parquet")
    data[5000] ^= 1
    Path("d.parquet").write_bytes(data)
    refused("CRC", "d.parquet")


def test_one_large_row_group_is_never_whole_in_memory(client, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PAGE_BYTES", 1 << 20)
    tokens = np.random.default_rng(0).integers(2**31, size=10_000_000, dtype=np.int32)
    lists = pa.ListArray.from_arrays(np.arange(0, len(tokens) + 1, 500), tokens)
    save(tmp_path / "d.parquet", {"tokens": lists}, row_group_size=len(lists))
    before, taken = pa.total_allocated_bytes(), []
    client.import_from(tmp_path, progress=lambda *_: taken.append(pa.total_allocated_bytes()))
    assert 0 < max(taken) - before < tokens.nbytes / 4
    assert client.info().size == len(lists)
