"""Random operations from a seed, compared with the model after each. See __init__.py."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from apex_replay_server.table import evictors, fresh, stored_columns, uses, whole_windows
from apex_replay_server.table.where.filtering import Filtering
from model import operations, plain, services, table_operations
from model.world import World

# A real service takes a second or two to start, so there such operations are picked less often.
_RESTART_WEIGHT_ON_SHARDS = 0.5
_IN_MEMORY = Path("/dev/shm")


def seeds(default_count):
    return range(*map(int, os.environ.get("MODEL_SEEDS", str(default_count)).split(":")))


def run(service, seed, count, restart_weight=1.0, options=None):
    known = dict(operations.OPERATIONS)
    for name in filter(None, os.environ.get("MODEL_WITHOUT", "").split(",")):
        del known[name]
    world = World(service, seed)
    options = options or table_operations.first_options(world)
    world.tables[world.name] = plain.Table(options)
    if seed % 6 == 0:
        queue = plain.Table({"sampler": "fifo", "capacity": 40})
        writable = table_operations.writable_fields(world)
        world.tables["queue"] = queue.with_options({"writable": writable})
    elif seed % 3 == 1:
        world.tables["other"] = plain.Table(table_operations.first_options(world))
    world.history.append(f"start with {options}, and {world.shape}")
    try:
        world.start()
        for _ in range(count):
            _run_one(world, known, restart_weight)
        world.check_table()
        world.stop()
    except BaseException as error:
        error.add_note("\n".join([f"Seed {seed}, after:", *world.history]))
        with contextlib.suppress(Exception):
            world.stop()
        raise
    finally:
        world.patches.undo()


def _run_one(world, known, restart_weight):
    if world.rng.random() < 0.15:
        world.name = world.rng.choice(list(world.tables))
    possible = {name: each for name, each in known.items() if each.when(world)}
    weights = [
        each.weight * (restart_weight if each.is_for_all_tables else 1)
        for each in possible.values()
    ]
    (name,) = world.rng.choices(list(possible), weights)
    world.history.append(f"{world.name} ({len(world.table.items)} items): {name}")
    possible[name].run(world)
    if possible[name].is_for_all_tables:
        for _ in world.each_table():
            world.check_table()
    elif world.rng.random() < 0.7:  # a check makes a table catch up with all that it has put off
        world.check_table()


@pytest.fixture
def folder(tmp_path):
    """In memory if there is room, since a run would spend half its time waiting for a disk."""
    has_room = _IN_MEMORY.is_dir() and shutil.disk_usage(_IN_MEMORY).free > 10**9
    with tempfile.TemporaryDirectory(dir=_IN_MEMORY if has_room else tmp_path) as path:
        yield Path(path)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.slow) if n in range(2, 6) else n for n in seeds(6)]
)
def test_a_local_does_as_the_model_does(seed, folder):
    run(services.InProcess(folder, seed), seed, 150)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(6))
def test_a_local_with_no_data_directory_does_as_the_model_does(seed, folder):
    run(services.InMemory(folder, seed), 1000 + seed, 150)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(3))
def test_shards_do_as_the_model_does(seed, folder):
    run(services.Sharded(folder, seed), seed, 150, _RESTART_WEIGHT_ON_SHARDS)


def _nothing(*_):
    return ()


def _no_windows(*_):
    return np.zeros(0, np.int64), np.zeros(0, np.int64)


def _forgetting_earlier_uses(own, slots, *others, take=uses.Uses.take):
    own._counts.set(slots, 0)
    return take(own, slots, *others)


_WRITABLE = {"writable": ["reward", "extras"]}
MISTAKES = [
    # The method, what replaces it, and the options of a table that it would harm.
    (uses.Uses, "take", _forgetting_earlier_uses, {"max_uses": 3}),
    (evictors.LowestPriority, "victims", evictors.Oldest.victims, {"evict": "priority"}),
    (Filtering, "_note_write", _nothing, _WRITABLE),
    (whole_windows.StartsWholeEpisode, "cut_off", _nothing, {}),
    (fresh._Cut, "cut_short_by", _no_windows, {}),
    (stored_columns.StoredColumns, "restore", _nothing, _WRITABLE),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "mistake", "options"), MISTAKES[: int(os.environ.get("MODEL_MISTAKES", 3))]
)
def test_the_model_finds_a_mistake(owner, name, mistake, options, folder, monkeypatch):
    def run_seeds():
        for seed in range(2, 120, 3):  # which start with one table
            (own := folder / str(seed)).mkdir()
            run(services.InMemory(own, seed), seed, 150, options=options | {"capacity": 70})

    monkeypatch.setattr(owner, name, mistake)
    with pytest.raises(AssertionError):
        run_seeds()
