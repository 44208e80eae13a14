"""The loop of "docs/checkpoints.md" resumes as that page says."""

import sys
from pathlib import Path
from types import SimpleNamespace

import msgpack
import pytest

from pages import script_of

SCRIPT = script_of("docs/checkpoints.md")


class Preempted(Exception):
    pass


@pytest.fixture
def torch(monkeypatch):
    """The real one in an environment that has it, or else a stand-in for its two functions."""
    try:
        import torch
    except ImportError:
        torch = SimpleNamespace(
            save=lambda values, path: Path(path).write_bytes(msgpack.packb(values)),
            load=lambda path, weights_only: msgpack.unpackb(Path(path).read_bytes()),
        )
        monkeypatch.setitem(sys.modules, "torch", torch)
    return torch


def run(stop_at=None):
    def steps(start, stop):
        for step in range(start, stop):
            if step == stop_at:
                raise Preempted
            yield step

    names = {"range": steps}
    try:
        exec(SCRIPT, names)
        names["save"](7)
    finally:
        names["replay"].close()


@pytest.mark.slow
def test_a_run_that_is_stopped_twice_prints_the_same(torch, tmp_path, monkeypatch, capsys):
    for name, stops in {"whole": [], "stopped": [700, 2100]}.items():
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        for stop_at in stops:
            with pytest.raises(Preempted):
                run(stop_at)
        run()
    lines = capsys.readouterr().out.split()
    assert lines == [lines[0], "3000"] * 2
    assert torch.load("run/latest.pt", weights_only=True)[1] == "run/replay-1"
