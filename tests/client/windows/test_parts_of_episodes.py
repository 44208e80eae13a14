"""`Episode` must not take a part of an episode for a whole one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core import limits
from apex_replay_proto.v1.storage_pb2 import Items
from apex_replay_server import Local
from apex_replay_server.storage import records

# Release 0.2 wrote it. Episode e has the steps t = 10 e to 10 e + 3. The first is terminated, the
# second truncated, the third has lost its last two steps, and the fourth is unfinished.
CUT = Path(__file__).parents[2] / "fixtures" / "snapshot-2-cut"


def whole_episodes(client):
    found = set()
    for batch in client.epoch(8, window=ar.Episode()):
        found.update(tuple(t[mask].tolist()) for t, mask in zip(batch.t, batch.mask, strict=True))
    return found


def test_a_cut_in_a_snapshot_of_format_2_is_no_end(tmp_path):
    whole = {(0, 1, 2, 3), (10, 11, 12, 13)}
    with Local(restore=CUT) as replay, ar.Client(replay) as client:
        assert whole_episodes(client) == whole
        flags = {"terminated": [False], "truncated": [False]}
        client.insert({"t": [40], **flags}, episode=0, last=True)
        client.snapshot(tmp_path / "later")
    with Local(restore=tmp_path / "later") as replay, ar.Client(replay) as client:
        assert whole_episodes(client) == whole | {(40,)}
    shutil.copytree(CUT, tmp_path / "data")
    for _ in ("migrated", "opened again"):
        with Local(data_dir=tmp_path / "data") as replay, ar.Client(replay) as client:
            assert whole_episodes(client) == whole
            assert client.info().size == 14


@pytest.mark.slow
def test_a_cut_is_found_in_a_record_that_a_start_would_skim(tmp_path, monkeypatch):
    options = {"data_dir": tmp_path, "max_bytes": "2MB", "max_disk_bytes": "100MB"}
    noise = np.random.default_rng(0).integers(256, size=(2, 50_000), dtype=np.uint8)
    new_items = records.new_items

    def as_in_format_2(*arguments):
        items = Items()
        items.CopyFrom(new_items(*arguments))
        items.are_ends_exact = False
        return items

    with monkeypatch.context() as patch, Local(**options) as replay, ar.Client(replay) as client:
        patch.setattr(records, "new_items", as_in_format_2)
        for t in range(0, 100, 2):
            data = {"t": [t, t + 1], "noise": noise, "terminated": [False, t != 2]}
            keys = client.insert(data, episode=t, last=True)
        client.delete(keys)
    with Local(**options) as replay, ar.Client(replay) as client:
        assert client.info().cold_bytes
        assert whole_episodes(client) == {(t, t + 1) for t in range(0, 98, 2) if t != 2}


def insert(client, name, t, last=False):
    client.insert({"t": [t]}, episode=name, last=last)
    client.info()  # which has a Local store each row by itself


def test_the_later_steps_of_a_forgotten_episode_are_no_whole_one(monkeypatch):
    monkeypatch.setattr(limits, "OPEN_EPISODES_OF_CLIENT", 1)
    with Local() as replay, ar.Client(replay) as client, ar.Client(replay) as resumed:
        for t, name in enumerate("abc"):
            insert(client, name, t)
        insert(client, "c", 3, last=True)
        insert(client, "a", 4, last=True)
        resumed.load_state_dict(client.state_dict())
        insert(resumed, "b", 5, last=True)
        insert(resumed, "a", 6, last=True)
        insert(resumed, "b", 7, last=True)
        assert whole_episodes(client) == {(2, 3), (6,), (7,)}


def test_a_client_that_has_forgotten_too_many_says_so(monkeypatch, caplog):
    monkeypatch.setattr(limits, "OPEN_EPISODES_OF_CLIENT", 1)
    monkeypatch.setattr(limits, "BEGUN_EPISODES_OF_CLIENT", 1)
    with Local() as replay, ar.Client(replay) as client:
        for t, name in enumerate("abc"):
            insert(client, name, t)
        assert "over 2 episodes of table 'replay' unfinished" in caplog.text
        for t, name in enumerate("cab", 3):
            insert(client, name, t, last=True)
        assert whole_episodes(client) == {(2, 3)}
