"""Every later release must open the snapshots of 0.1 and 0.2, and import the export of 0.1.

Never write those fixtures again. Each release's own commands made them, from two shards.
"""

import shutil

import numpy as np
import pytest

import apex_replay as ar
from support import ROOT, assert_same, contents, rows

FIXTURES = ROOT / "tests/fixtures"
DATA = {"obs": (np.arange(60.0).reshape(20, 3), np.ones((20, 700), np.uint8))}


def assert_holds_the_items(address):
    found = contents(address)
    order = np.argsort(found.priorities)
    assert_same(rows(found.data, order), DATA)
    assert_same(found.priorities[order], np.arange(20) + 1e-6)


@pytest.mark.parametrize("name", ["snapshot-1", "snapshot-2"])
def test_a_snapshot_opens_whole(serve, tmp_path, name):
    address = serve(shards=2, data_dir=shutil.copytree(FIXTURES / name, tmp_path / name)).address
    assert_holds_the_items(address)
    with ar.Client(address) as client:
        assert_same(client.fetch_params().data, {"w": np.arange(3.0)})
    if name == "snapshot-2":
        with ar.Client(address, table="steps") as client:
            windows = client.sample(99, window=ar.Sequence(4, whole=True)).t
        assert set(map(tuple, windows.tolist())) == {(0, 1, 2, 3), (10, 11, 12, 13)}


@pytest.mark.both
def test_the_export_is_imported_whole(client, address):
    assert client.import_from(FIXTURES / "export-1.npz") == 20
    assert_holds_the_items(address)
