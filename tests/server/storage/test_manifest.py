"""Tables that add features to their shard's manifest at the same time."""

import itertools

import pytest

from apex_replay_core import names
from apex_replay_core.disk import manifest
from apex_replay_server.storage.features import Features
from apex_replay_server.storage.steps import run_now
from simulated_disk import Disk


@pytest.mark.parametrize("order", list(itertools.permutations(range(2))))
def test_neither_feature_is_lost_whichever_is_written_last(monkeypatch, order):
    monkeypatch.setattr(names, "FEATURES", ("episodes", "films"))
    folder = Disk().folder()
    features = Features(folder, manifest.Manifest("", ["a", "b"]))
    calls = [next(features.add([name])) for name in names.FEATURES]
    for index in order:
        calls[index]()
    assert manifest.read(folder) == manifest.Manifest("", ["a", "b"], names.FEATURES)
    folder.remove(manifest.NAME)
    run_now(features.add(["films"]))
    assert not folder.names()  # one that is listed costs no write
