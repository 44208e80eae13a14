"""The rest of the server uses a table through its public methods alone."""

import re
from pathlib import Path

import pytest

import apex_replay_server
from table_driver import Driver

pytestmark = pytest.mark.core

SERVER = Path(apex_replay_server.__file__).parent
PACKAGE = "apex_replay_server.table."
INNER_MODULES = {
    *("parts", "views", "whole_windows", "tree", "slot_columns", "evictors", "drawing"),
    *("byte_limits", "capacity", "counters", "index", "numbering"),
}


def test_nothing_outside_the_package_reaches_into_a_table():
    assert all((SERVER / "table" / f"{name}.py").exists() for name in INNER_MODULES)
    private = "|".join(
        name for name in dir(Driver(sampler="fifo").table) if re.match("_[^_]", name)
    )
    inner = "|".join(INNER_MODULES)
    reaches_in = re.compile(
        rf"\.(?<!\bself\.)({private})\b|apex_replay_server\.table(\.| import .*\b)({inner})\b"
    )
    assert reaches_in.search("served.table._parts")
    assert reaches_in.search("from apex_replay_server.table.views import View")
    assert reaches_in.search("from apex_replay_server.table import saving, views")
    outside = [path for path in SERVER.rglob("*.py") if SERVER / "table" not in path.parents]
    found = [(path, line) for path in outside if (line := reaches_in.search(path.read_text()))]
    assert outside
    assert not found


@pytest.mark.parametrize("sampler", ["proportional", "fifo"])
def test_a_table_hands_out_none_of_its_parts(sampler):
    table = Driver(sampler=sampler).table
    kinds = {type(getattr(table, name)) for name in dir(table) if not name.startswith("_")}
    own = {kind.__name__ for kind in kinds if kind.__module__.startswith(PACKAGE)}
    assert own == {"PendingItems", "ShardPosition", "TableOptions"}
