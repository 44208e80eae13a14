"""How a start's options combine with those that its data directory has stored."""

import re

import pytest

import apex_replay as ar
from apex_replay_core.net.address import Address
from apex_replay_server import Local
from apex_replay_server.config import changing, scatter, stored
from apex_replay_server.config.options import gather, load, resolve
from support import COMMAND, running

STORED = {
    "replay": {"capacity": 9000, "hard_capacity": 9500, "sampler": "uniform"},
    "demos": {"capacity": 70, "alpha": 0.25},
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Loads the options of a start on a directory that has stored STORED."""
    monkeypatch.setattr(stored, "read", lambda *_: STORED)

    def start(file=None, environment=(), **keywords):
        if file is not None:
            keywords["config"] = tmp_path / "replay.toml"
            keywords["config"].write_text(file)
        return load({"data_dir": tmp_path, **keywords}, dict(environment))

    return start


def given(options):
    tables = options.tables.items()
    return {name: {each: getattr(table, each) for each in table.given()} for name, table in tables}


def test_what_a_start_leaves_out_keeps_its_stored_value(start):
    assert given(start()) == STORED
    assert given(start(capacity=9100, environment={"APEX_REPLAY_MIN_SIZE": "80"})) == {
        "replay": STORED["replay"] | {"capacity": 9100, "min_size": 80},
        "demos": STORED["demos"],  # which this start does not name
    }
    assert given(start(epsilon=1, tables={"demos": {"capacity": 80}, "new": {}})) == {
        "demos": {"capacity": 80, "alpha": 0.25, "epsilon": 1},
        "new": {"epsilon": 1},
        "replay": STORED["replay"],
    }


@pytest.mark.parametrize(
    "reset",
    [
        {"sampler": None},
        {"Sampler": " Default "},
        {"tables": {"replay": {"sampler": None}}, "sampler": "rank"},
        {"environment": {"APEX_REPLAY_SAMPLER": "default"}},
        {"environment": {"APEX_REPLAY_SAMPLER": "rank"}, "sampler": "default"},
    ],
)
def test_none_or_default_resets_an_option(start, reset):
    assert given(start(**reset))["replay"] == {"capacity": 9000, "hard_capacity": 9500}


def test_a_file_is_the_whole_truth_for_the_tables_that_it_names(start):
    assert given(start("min_size = 5")) == {"replay": {"min_size": 5}, "demos": STORED["demos"]}
    assert given(start("min_size = 5\n[tables.demos]")) == {"demos": {"min_size": 5}}
    assert given(start("min_size = 5\n[tables.demos]\nmin_size = 'default'")) == {"demos": {}}
    assert given(start("[tables.replay]", tables={"demos": {}})) == {
        "replay": {},
        "demos": STORED["demos"],
    }


def test_a_stored_table_that_cannot_be_served_does_not_stop_a_start_that_leaves_it_out(
    start, monkeypatch
):
    monkeypatch.setattr(stored, "read", lambda *_: {"Replay": {}, "queue": {"sampler": "fifo"}})
    assert list(start().tables) == ["replay", "queue"]
    assert list(start(shards=2).tables) == ["replay", "queue"]


def test_a_reload_cannot_lose_a_table_that_only_the_directory_names(start):
    options = start("alpha = 1\n")
    assert given(changing.with_file(options, "alpha = 2\n"))["demos"] == STORED["demos"]
    with pytest.raises(ar.InvalidInput, match="table 'demos' is left out"):
        changing.with_file(options, "[tables.replay]\n")


def test_configure_builds_on_the_stored_options(start):
    source = start(min_size=100).source.with_configured("demos", {"alpha": None, "epsilon": 1})
    assert given(resolve(source.with_configured("new", {}))) == {
        "replay": STORED["replay"] | {"min_size": 100},
        "demos": {"capacity": 70, "epsilon": 1},
        "new": {"min_size": 100},
    }


@pytest.mark.parametrize(
    ("keywords", "blamed"),
    [
        ({"capacity": 10_000}, "hard_capacity 9500"),
        ({"capacity": None}, "hard_capacity 9500"),
        ({"min_size": 9001}, "capacity 9000"),
        ({"shards": 71}, "capacity 70"),
    ],
)
def test_an_error_says_which_option_is_stored_and_how_to_reset_it(start, keywords, blamed):
    with pytest.raises(ar.InvalidInput) as caught:
        start(**keywords)
    assert re.findall(r"has (\w+ \d+) stored", str(caught.value)) == [blamed]
    assert f"--{blamed.split()[0].replace('_', '-')} default" in str(caught.value)


def test_a_shard_under_ray_reads_its_own_directory_and_only_its_first_start_may_drop(
    start, tmp_path
):
    keywords = {"data_dir": tmp_path, "Shards": 2, "hard_capacity": None, "allow_drop": True}
    options = resolve(gather(keywords, {"APEX_REPLAY_TOKEN": "the driver's"}))
    assert given(options) == {"replay": {}}
    source = scatter.source(options, [Address("a", 1), Address("b", 2)], 1)
    first, later = (scatter.own_options(source, is_restart) for is_restart in (False, True))
    assert given(first) == STORED | {"replay": {"capacity": 9000, "sampler": "uniform"}}
    assert (first.service.allow_drop, later.service.allow_drop) == (True, False)
    assert later.source.token.get_secret_value() == "the driver's"


@pytest.mark.slow
def test_flags_that_are_left_out_keep_what_a_local_stored(tmp_path):
    with Local(data_dir=tmp_path, sampler="uniform", capacity=50, min_size=5) as replay:
        replay.configure("demos", capacity=70)
    flags = ["--port", 0, "--data-dir", tmp_path, "--min-size", "default"]
    with running([*COMMAND, "serve", *flags]) as service:
        address = service.stdout.readline().split()[-1]
        with ar.Client(address) as client, ar.Client(address, table="demos") as demos:
            info = client.info()
            assert (info.options["sampler"], info.capacity, info.min_size) == ("uniform", 50, 1)
            assert (demos.info().capacity, demos.info().min_size) == (70, 5)
        service.terminate()
        assert service.wait(30) == 0
