"""As operations.py, for whole tables: options, restarts, snapshots, export and import."""

import numpy as np
import pytest

import apex_replay as ar
import apex_replay_server
from model import plain, ways
from model.operations import (
    can_be_sampled,
    delete_keys,
    has_a_disk,
    has_items,
    operation,
    takes_steps,
)
from model.reading_operations import check_draw
from support import assert_same

# Options


def first_options(world):
    rng, options = world.rng, _other_limits(world) | _other_law(world) | {"trim_every": 0}
    options["evict"] = rng.choice([None] * 5 + ["priority", "priority", "reservoir"])
    options["max_uses"] = rng.choice([None] * 4 + [1, 2, 3])
    options["writable"] = writable_fields(world)
    if options.get("sampler") == "top":
        options["terminal_bias"] = None
    if world.shape.picture_bytes and has_a_disk(world) and rng.random() < 0.5:
        options["evict"] = None  # older items are then only on disk
        options |= {"max_bytes": 300_000, "max_disk_bytes": world.rng.choice([10**6, 10**9])}
    return {name: value for name, value in options.items() if value is not None}


def writable_fields(world):
    choices = [None, ["reward", "extras"], ["reward", "extras"], ["extras.latent"]]
    return world.rng.choice([*choices, ["reward", "extras.version"]])


def _other_limits(world, size=0):
    """Some are just enough for the `size` that the table has now, and less than it once had."""
    capacity = max(world.rng.choice([13, 25, 40, 40, 70, 120] + ([size] * 4 if size else [])), 6)
    return {"capacity": capacity, "hard_capacity": world.rng.choice([None, capacity, 3 * capacity])}


def _other_law(world):
    choices = {
        "sampler": [None, "proportional", "uniform", "rank", "top"],
        "alpha": [None, 0, 1, 0.8],
        "epsilon": [None, 0, 0.25],
        "priority_clip": [None, None, 1.5, 2.5],
        "terminal_bias": [None, 0, 3],
    }
    names = world.rng.sample(list(choices), world.rng.randint(1, 3))
    return {name: world.rng.choice(choices[name]) for name in names}


def _other_options(world):
    rng, limits = world.rng, _other_limits(world, len(world.table.items))
    choices = [limits, limits, limits, _other_law(world), _other_law(world)]
    choices.append({"trim_every": rng.choice([0, 0, 3, None])})
    choices.append({"evict": rng.choice([None, None, "priority", "reservoir"])})
    if not any(item.may_have_more_uses for item in world.table.items.values()):
        choices.append({"max_uses": rng.choice([None, None, 1, 2, 4])})
    if world.shape.picture_bytes:
        choices.append({"max_bytes": rng.choice([300_000, 10**6, 10**8])})
    world.note(changes := rng.choice(choices))
    return changes


def _take_options(world, changes):
    is_trimmed = world.table.is_trimmed_by(changes)
    world.table.take_options(changes)
    world.accept_trim(may_trim=is_trimmed, must_trim=is_trimmed)


@operation(5, when=lambda world: not world.table.is_queue)
def configure(world):
    changes = _other_options(world)
    if not world.table.can_take(changes):
        with pytest.raises(ar.InvalidInput):
            world.service.replay.configure(world.name, **changes)
        return
    world.service.replay.configure(world.name, **changes)
    _take_options(world, changes)
    if (
        has_a_disk(world) and world.rng.random() < 0.5
    ):  # while the log is still mostly from the old options
        world.check_table()
        world.note("and restart")
        restart(world)


@operation(0.3, when=lambda world: len(world.tables) < 3, is_for_all_tables=True)
def add_a_table(world):
    name, options = f"table{len(world.tables)}", first_options(world)
    world.note(options)
    world.service.replay.configure(name, **options)
    world.tables[name] = plain.Table(options)
    world.connect(name)


@operation(0.5, when=has_a_disk)
def leave_options_to_the_data_directory(world):
    world.names_options = False


# Thresholds that only a far larger table, or a longer run, would pass.
_SMALL_THRESHOLDS = {
    "shard.saves.EVERY_S": 0,
    "local.save_schedule._TIME_FRACTION": np.inf,
    "table.store.compaction.SLICE_BLOCKS": 2,
    "table.store.compaction.SLICE_ITEMS": 9,
    "table.store.tail.FEWEST_NEW": 2,
    "table.store.tail.FINAL_ITEMS": 30,
    "table.episodes.links._MOST_RUNS_WALKED": 2,
    "table.episodes.run_list._MIN_ROWS": 4,
    "table.episodes.run_list._SMALLEST_GROUP_ROWS": 2,
    "shard.removals.SLICE_ITEMS": 11,
    "storage.column_files.MIN_FILE_BYTES": 2000,
    "storage.snapshots.MIN_FILE_BYTES": 4000,
    "storage.snapshots.MIN_KEPT_BYTES": 0,
    "table.index._MANY_JUMPS": 2,
    "table.index._SLOTS_PER_JUMP": 10**9,
    "table.front._LEAST_SORTED": 2,
    "table.front._SPARE_LATE": 2,
    "table.where.bucket_layout._PLACED_AT_ONCE": 16,
    "table.fresh._MOST_STEPS_AT_ONCE": 7,
    "table.where.bucket_layout._LEVEL": 1,
    "table.where.tested_fields._SLICE_ITEMS": 5,
    "storage.journal.SPARE_BYTES": 1000,
    "storage.state_file.MIN_REWRITE_BYTES": 500,
}


@operation(1.5, when=lambda world: world.service.is_local and not world.is_patched)
def lower_the_thresholds(world):
    """No user can, but a small table then does all that a large one would."""
    for name, value in _SMALL_THRESHOLDS.items():
        world.patches.setattr(f"apex_replay_server.{name}", value)
    world.is_patched = True


# Restarts


@operation(1, when=has_a_disk, is_for_all_tables=True)
def restart(world):
    world.stop()
    world.start()


@operation(
    1.5, lambda world: has_a_disk(world) and not world.table.is_queue, is_for_all_tables=True
)
def restart_with_other_options(world):
    table, changes = world.table, _other_options(world)
    if not table.can_take(changes):
        return
    must_refuse = table.is_trimmed_by(changes) or table.is_clipped_by(changes)
    must_refuse |= bool(table.used_up_by(changes))
    # It may also refuse what would cost items at the next periodic trim, or for lack of bytes.
    may_refuse = "trim_every" in changes and world.is_past("capacity")
    may_refuse |= bool(table.option("max_bytes") or "max_bytes" in changes)
    world.stop()
    try:
        world.start(changes)
    except ar.InvalidInput as refusal:
        world.note("refused")
        if not (must_refuse or may_refuse) or "allow_drop" not in str(refusal).replace("-", "_"):
            raise
        if world.rng.random() < 0.5:
            world.start()
        else:
            world.start(changes, allow_drop=True)
            _take_options(world, changes)
    else:
        assert not must_refuse, "a start dropped items or lowered priorities without consent"
        table.take_options(changes)


@operation(2, when=has_a_disk, is_for_all_tables=True)
def kill(world):
    world.service.kill(world.rng, world.clients.values())
    if not world.service.replay:
        world.start()
    world.accept_kill()


@operation(1.5, is_for_all_tables=True)
def take_a_snapshot(world):
    """Always into one folder, so each reuses what it can of the one before."""
    world.client.snapshot(world.service.snapshot_path, force=True)
    world.snapshot = world.service.shards, {name: t.copy() for name, t in world.tables.items()}


@operation(1.2, is_for_all_tables=True)
def stop_and_resume(world):
    """A Local must then draw what it would have drawn."""
    take_a_snapshot(world)
    is_repeatable = world.service.is_local and world.service.seed is not None
    way = is_repeatable and can_be_sampled(world) and ways.way_to_sample(world)
    if not way:
        go_back_to_the_snapshot(world)
        return
    size, window, options = way

    def draw():
        return world.client.sample(size, window=window, **options)

    expected = draw()
    go_back_to_the_snapshot(world)
    check_draw(world, batch := draw(), window, options)
    for name in ("data", "key", "probability", "weight"):
        assert_same(getattr(batch, name), getattr(expected, name))


@operation(0.4, when=lambda world: world.snapshot, is_for_all_tables=True)
def go_back_to_the_snapshot(world):
    """Onto any number of shards, and into a new data directory or the one in use."""
    service, (old_shards, tables) = world.service, world.snapshot
    world.stop()
    may_keep_directory = has_a_disk(world) and world.tables.keys() == tables.keys()
    keeps_directory = may_keep_directory and world.rng.random() < 0.3
    if not keeps_directory:
        service.shards, service.data_dir = world.rng.choice(service.shard_counts), None
    world.tables = {name: table.copy() for name, table in tables.items()}
    world.name = world.name if world.name in tables else "replay"
    world.note(f"from {old_shards} to {service.shards} shards")
    may_be_in_memory = not any(table.option("max_disk_bytes") for table in tables.values())
    if not keeps_directory and may_be_in_memory and world.rng.random() < 0.4:
        world.note("by way of no data directory")
        _restore(world)
        take_a_snapshot(world)
        world.stop()
    service.data_dir = service.data_dir or service.new_path()
    _restore(world, allow_drop=keeps_directory)


def _restore(world, **options):
    service = world.service
    if service.shards == world.snapshot[0]:
        world.start(restore=service.snapshot_path, **options)
        return
    _start_with_enough_bytes(world, restore=service.snapshot_path, **options)
    for table in world.each_table():  # only the service's log tells of cuts
        _take_new_keys(world, table, may_cut_episodes=True)


@operation(0.8, when=has_a_disk, is_for_all_tables=True)
def reshard(world):
    """By way of another number of shards, which a Local could not serve."""
    service, shards = world.service, world.rng.choice(world.service.shard_counts)
    world.stop()
    between, service.shards = service.new_path(), shards
    notes = apex_replay_server.reshard(service.data_dir, between, 3).notes
    # The model could not see where an episode was cut there.
    source = service.data_dir if _has_cut_episodes(notes) else between
    service.data_dir = service.new_path()
    notes = apex_replay_server.reshard(source, service.data_dir, shards).notes
    world.note(f"to {shards} {notes}")
    _start_with_enough_bytes(world)
    for table in world.each_table():
        _take_new_keys(world, table, may_cut_episodes=_has_cut_episodes(notes))


def _start_with_enough_bytes(world, **options):
    """Items that are put into other blocks share fewer pictures, and so may need more bytes."""
    try:
        world.start(**options)
    except ar.InvalidInput as refusal:
        if "bytes" not in str(refusal):
            raise
        for table in world.each_table():
            if world.may_lack_bytes():
                limit = "max_disk_bytes" if table.option("max_disk_bytes") else "max_bytes"
                table.take_options({limit: 10**8})
        names_options, world.names_options = world.names_options, True
        world.start(**options)
        world.names_options = names_options


def _has_cut_episodes(notes):
    return any("episodes are cut" in note for note in notes)


def _take_new_keys(world, table, may_cut_episodes):
    page, by_value = world.scan(), {item.value: item for item in table.items.values()}
    values = page.data["action"].tolist()
    assert sorted(values) == sorted(by_value), "other items are live"
    table.items, table.stale_keys = {}, []
    if table.fresh:
        old_keys = [by_value[value].key for value in values]
        new_keys = dict(zip(old_keys, page.key.tolist(), strict=True))
        table.fresh.note_reshard(new_keys, may_go_by_time=not world.service.is_local)
    world.store([by_value[value] for value in values], page.key.tolist(), table.has_steps)
    ages = [(item.shard, item.call) for item in table.in_order()]
    assert ages == sorted(ages), "the order of age has changed"
    for item in table.items.values():
        if item.before and item.before.shard != item.shard:
            assert may_cut_episodes, "an episode was cut without a word"
            item.before.after = item.before = None


# Export and import


@operation(1, when=has_items)
def export(world):
    path = world.service.new_path().with_suffix(".npz")
    assert world.client.export_to(path) == len(world.table.items)
    world.exports.append((path, world.table.copy()))


@operation(1.5, when=lambda world: world.exports and not world.table.is_queue)
def import_(world):
    table, (path, exported) = world.table, world.rng.choice(world.exports)
    has_steps, items = exported.has_steps, exported.copy().in_order()
    if table.has_steps not in (None, has_steps) or (has_steps and not takes_steps(world)):
        with pytest.raises(ar.InvalidInput):
            world.client.import_from(path)
        return
    values = [item.value for item in items]
    # The model tells imported items apart by their values, so none may be there twice.
    delete_keys(world, [item.key for item in table.items.values() if item.value in values])
    world.note(f"then {len(values)}")
    try:
        imported = world.client.import_from(path)
    except ar.InvalidInput as refusal:
        may_refuse = world.is_past("capacity", len(values)) or world.may_lack_bytes(len(values))
        if not may_refuse or "keep_newest" not in str(refusal).replace("-", "_"):
            raise
        world.check_table()
        world.client.import_from(path, keep_newest=True)
        is_whole = False
    else:
        assert imported == len(values)
        is_whole = True
    call, size = next(world.calls), len(table.items)
    for item in items:  # an export has no counts of uses
        item.call, item.priority = call, table.clipped(item.priority)
        item.uses, item.may_have_more_uses = 0, False
    world.store_unkeyed(items, has_steps, trimmed_past="capacity")
    assert not is_whole or len(table.items) == size + len(items), "an import pushed items out"
