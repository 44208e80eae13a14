"""Every later release must open tests/fixtures/format-2, and import format-2.npz.

Never write them again. The folder is what a kill left of a service of one shard. Its table "replay"
took the first 20 steps of EPISODES in turns, and was trimmed and updated; the last episode is still
open. Its table "items" has no episodes. The .npz is an export of "replay".
"""

import shutil

import numpy as np

import apex_replay as ar
from apex_replay_server import Local, verify
from histories import assert_windows, make_episodes
from support import ROOT, assert_same, contents

FIXTURES = ROOT / "tests/fixtures"
TABLES = {"replay": {"capacity": 40, "alpha": 0}, "items": {}}
EPISODES = make_episodes([3, 17, 1, 9, 30], "stack")
WINDOWS = [None, ar.NStep(3, 0.9), ar.Sequence(5, 2), ar.Sequence(4, 3, whole=True)]


def assert_holds_the_steps(address):
    found = contents(address)
    assert len(found.keys) == 40
    assert_same(found.priorities, found.data["action"] + 0.5)
    assert_windows(address, EPISODES, WINDOWS, 120)


def test_it_opens_whole(serve, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2", tmp_path / "data")
    assert verify(folder).damage == []
    address = serve(data_dir=folder, tables=TABLES).address
    assert_holds_the_steps(address)
    with np.load(FIXTURES / "format-2.npz") as file:
        assert_same(contents(address).episodes.T, np.stack([file["episode"], file["episode_step"]]))
    with ar.Client(address, table="items") as items:
        assert (items.info().episodes, sorted(items.sample(5).x)) == (0, list(range(5)))


def test_its_export_imports_whole():
    with Local(tables=TABLES) as replay:
        ar.Client(replay).import_from(FIXTURES / "format-2.npz")
        assert_holds_the_steps(replay)
