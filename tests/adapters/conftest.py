"""These tests need the frameworks, so `make test-adapters` gives them their own environment."""

import os

import pytest
import torch

torch.set_num_threads(1)
# For child processes too, whose threads would spin against the other tests on the same cores.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path / "sb3-logs"))  # or each model leaves one in /tmp


def pytest_itemcollected(item):
    # pytest resets the filter that the SB3 adapter sets when it is imported.
    item.add_marker(pytest.mark.filterwarnings("ignore:`n_steps=.*` is ignored because"))
