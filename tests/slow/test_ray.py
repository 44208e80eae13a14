"""Ray is no dependency, so it is tested in an environment of its own. See ray_checks.py."""

import importlib
import sys
import tempfile
from pathlib import Path

import pytest

from building import copy_sources, run
from installation import CONSTRAINTS, Installation
from isolation import isolated
from pages import script_of
from type_checking import assert_just_the_mistakes_are_errors, type_errors

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_the_launcher_and_its_example_on_a_ray_cluster(tmp_path):
    prefix = isolated()  # Ray calls the clouds' metadata services
    sources = copy_sources(tmp_path / "sources")
    needs = (f"{sources}[ray,demo]", "pytest", "pytest-timeout")
    installation = Installation(tmp_path, "-c", CONSTRAINTS, *needs)
    assert type_errors(installation, tmp_path, {"page": script_of("docs/cluster.md")}) == []
    assert_just_the_mistakes_are_errors(installation, tmp_path)  # with no PyTorch
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as home:
        settings = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        # With this file there, Ray does not try to learn which cloud it is in.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        checks = ["-m", "pytest", "--noconftest", "--tb=short", "tests/slow/ray_checks.py"]
        print(run(*prefix, tmp_path / "venv/bin/python", *checks, env=settings, cwd=sources))


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match="its `ray` extra"):
        importlib.import_module("apex_replay_server.ray")
