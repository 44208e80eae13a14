"""Every later release must open tests/fixtures/format-2-outlines, and read its cold items.

Never write it again. It is a table larger than memory, whose inserts have outlines. It took four
inserts of 25 of these items, with the priorities id + 1, and then item 7 was deleted.
"""

import hashlib
import shutil

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local, verify
from support import ROOT, assert_same, contents

COLD = {"capacity": 100, "max_bytes": "120k", "max_disk_bytes": "1G"}


def items(ids):
    noise = b"".join(hashlib.shake_128(bytes([each])).digest(3000) for each in ids)
    return {"id": np.array(ids), "obs": np.frombuffer(noise, np.uint8).reshape(len(ids), -1)}


@pytest.mark.parametrize("options", [COLD, {}], ids=["cold", "in memory"])
def test_it_opens_whole(tmp_path, options):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-2-outlines", tmp_path / "data")
    assert verify(folder).items == {"replay": 99}
    with Local(data_dir=folder, **options) as replay:
        found = contents(replay)
        assert (ar.Client(replay).info().cold_bytes > 200_000) == bool(options)
    assert_same(found.data, items([each for each in range(100) if each != 7]))
    np.testing.assert_allclose(found.priorities, found.data["id"] + 1, rtol=1e-5)
