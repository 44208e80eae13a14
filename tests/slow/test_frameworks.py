"""PyTorch and JAX are no dependencies, so they are tested in an environment of their own."""

from pathlib import Path

import pytest

from building import copy_sources
from installation import CONSTRAINTS, Installation

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_tensors_of_the_real_frameworks(tmp_path):
    sources = copy_sources(tmp_path / "sources")
    installed = Installation(tmp_path, "-c", CONSTRAINTS, sources, "torch==2.13.0", "jax==0.10.2")
    assert installed.python(Path(__file__).with_name("framework_job.py")) == "all checks passed"
