"""What a user meets who has not installed an adapter's extra."""

import importlib
import sys
import tomllib

import pytest
from click.testing import CliRunner

from apex_replay_cli.import_ import command
from support import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.fixture(autouse=True)
def no_frameworks(monkeypatch):
    for name in ("minari", "pettingzoo", "stable_baselines3", "torch", "torchrl"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize("name", ["minari", "pettingzoo", "sb3", "torchrl"])
def test_an_adapter_names_its_extra(name):
    assert name in EXTRAS
    with pytest.raises(ImportError, match=rf'pip install "apex-replay\[{name}\]"'):
        importlib.import_module(f"apex_replay_adapters.{name}")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--minari", "a/b-v0"], 1, "apex-replay[minari]"),
        (["--minari", "a/b-v0", "--episodes"], 2, "--minari takes no FILE"),
        ([], 2, "Missing argument"),
    ],
)
def test_import_says_what_is_missing(arguments, status, message):
    result = CliRunner().invoke(command, ["localhost:1", *arguments])
    assert (result.exit_code, message in result.output) == (status, True)
