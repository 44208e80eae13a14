"""The image, built once for the tests of the image, Compose and Kubernetes.

The base is the local image named in BASE_IMAGE, or else a stand-in made with debootstrap.
"""

import os
import secrets
import warnings

import pytest

from building import copy_sources
from containers import Engine, stand_in_base
from support import missing


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    return Engine(tmp_path_factory.mktemp("engine"))


@pytest.fixture(scope="session")
def base(engine):
    name = os.environ.get("BASE_IMAGE")
    if not name:
        warnings.warn(
            f"NOT TESTED: the official Python base image. {engine.name} builds on a stand-in; "
            "pull a base and name it in BASE_IMAGE to use that.",
            stacklevel=1,
        )
        name = stand_in_base(engine)
    if not engine.has(name):
        missing(f"the image {name}; pull it first")
    with engine.disposable(name) as tag:
        yield tag


@pytest.fixture(scope="session")
def image(engine, base, tmp_path_factory):
    tag = f"localhost/apex-replay-test:{secrets.token_hex(6)}"
    built = engine.build(copy_sources(tmp_path_factory.mktemp("sources")), base, tag)
    assert built.returncode == 0, built.stdout[-4000:] + built.stderr[-4000:]
    yield tag
    engine.run("rmi", tag)
