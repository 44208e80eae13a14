"""Runs `import` in this process."""

import re

import pytest
from click.testing import CliRunner

import apex_replay as ar
from apex_replay_cli import import_


@pytest.fixture
def run_import(address, tmp_path, monkeypatch):
    """Imports into an empty table, from the test's folder, and returns the output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        result = CliRunner().invoke(import_.command, [address, *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


@pytest.fixture
def refused(run_import, client):
    """Asserts that an import is refused with this text, and inserts nothing."""

    def check(message, *arguments):
        with pytest.raises(ar.InvalidInput, match=re.escape(message)):
            run_import(*arguments)
        assert client.info().inserted == 0

    return check
