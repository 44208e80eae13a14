"""What a user can do. Each function does one thing to the service, and the same to the model.

The run compares the table's contents with the model's after each.
"""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

import apex_replay as ar
import apex_replay_server
from model import draws, plain, rows
from support import assert_same


class Operation(NamedTuple):
    run: object
    weight: float  # how often it is picked
    when: object  # says whether it makes sense in this world
    is_for_all_tables: bool


OPERATIONS = {}


def operation(weight, when=lambda world: True, is_for_all_tables=False):
    def add(function):
        OPERATIONS[function.__name__] = Operation(function, weight, when, is_for_all_tables)
        return function

    return add


def has_items(world):
    return bool(world.table.items)


def takes_steps(world):
    return not world.table.is_queue and world.table.has_steps is not False


def takes_plain_items(world):
    return not world.table.has_steps and _room(world) > 0


def can_be_sampled(world):
    return has_items(world) and not world.table.is_queue


# Inserts


@operation(10, when=lambda world: takes_plain_items(world) and world.table.has_steps is False)
def insert_items(world):
    count = min(world.rng.choice([1, 2, 7, 30, 90]), _room(world))
    _insert(world, world.new_values(count, end_chance=0.2), None)


@operation(3, when=lambda world: takes_plain_items(world) and world.table.has_steps is None)
def insert_the_first_plain_items(world):
    insert_items(world)


@operation(6, when=takes_steps)
def insert_steps_of_one_episode(world):
    count = world.rng.choice([1, 2, 5, 12, 40])
    _insert(world, world.new_values(count, end_chance=0.03), [world.rng.randrange(4)] * count)


@operation(6, when=takes_steps)
def insert_interleaved_steps(world):
    names = world.rng.choices(range(4), k=world.rng.choice([4, 12, 30]))
    _insert(world, world.new_values(len(names), end_chance=0.06), names)


@operation(2, when=takes_steps)
def insert_a_step_at_a_time(world):
    names = world.rng.sample(range(4), world.rng.randint(1, 3))
    for _ in range(world.rng.choice([2, 5, 12])):
        _insert(world, world.new_values(len(names), end_chance=0.02), names)


@operation(1, when=takes_steps)
def add_an_episode_with_a_step_actor(world):
    values = world.new_values(world.rng.randrange(15)) + world.new_values(1, end_chance=1)
    td_errors = world.td_errors(len(values))
    steps = world.new_items(values, map(world.table.priority_for, td_errors))
    with ar.StepActor(world.service.address, table=world.name) as actor:
        for value, td_error in zip(values, td_errors, strict=True):
            step = world.fields(value)
            actor.add(discount=step.pop("step_discount"), priority=td_error, **step)
            if world.rng.random() < 0.3:
                actor.flush()
    for earlier, later in itertools.pairwise(steps):
        later.follow(earlier)
    world.store_unkeyed(steps, has_steps=True, trimmed_past="hard_capacity")


def _insert(world, values, names):
    table = world.table
    td_errors = world.td_errors(len(values)) if world.rng.random() < 0.8 else None
    items = world.new_items(values, map(table.priority_for, td_errors or [None] * len(values)))
    world.note(f"{len(values)} from {values[0]}" + (f" of {names}" if names else ""))
    keys = world.client.insert(world.fields(values), td_errors, episode=names)
    world.store(items, keys.tolist(), has_steps=bool(names))
    table.inserted += len(items)
    for name, step in zip(names or [], items, strict=False):
        table.continue_episode(name, step)
    world.accept_trim(may_trim=world.is_past("hard_capacity"))


def _room(world):
    """A full queue would make an insert wait."""
    table = world.table
    return table.option("capacity") - len(table.items) if table.is_queue else np.inf


# Updates and removals


@operation(4, when=has_items)
def update(world):
    keys = _some_keys(world, world.rng.choice([1, 5, 40]))
    td_errors = world.td_errors(len(keys))
    assert world.client.update(keys, td_errors) == len(world.table.items.keys() & keys)
    _set_priorities(world, keys, td_errors)


@operation(5, when=has_items)
def delete_a_few(world):
    _delete(world, _some_keys(world, world.rng.choice([1, 1, 2, 6])))


@operation(5, when=can_be_sampled)
def trim_and_delete_beside_the_cut(world):
    """Where episodes have just lost their first steps."""
    if takes_steps(world):
        insert_interleaved_steps(world)
    trim(world)
    _delete(world, world.rng.choices(_keys_by_age(world)[:6], k=2))


@operation(2.5, when=has_items)
def delete_a_stretch(world):
    """The newest items, the oldest, or some between."""
    keys = _keys_by_age(world)
    count = world.rng.randint(1, len(keys))
    start = world.rng.choice(
        [0, len(keys) - count, len(keys) - count, world.rng.randint(0, len(keys) - count)]
    )
    _delete(world, keys[start : start + count])


@operation(1.5, when=has_items)
def expire(world):
    below = world.rng.choice([1, 1, 2, 5])
    old = [item for item in world.table.items.values() if rows.version(item.value) < below]
    world.note(f"below {below}")
    assert world.client.expire("extras.version", below) == len(old)
    world.table.delete(old)


@operation(2, when=can_be_sampled)
def trim(world):
    before, removed = len(world.table.items), world.client.trim()
    world.accept_trim(may_trim=True, must_trim=True)
    assert removed == before - len(world.table.items)


@operation(0.3)
def clear(world):
    world.client.clear()
    world.table.clear()


def _keys_by_age(world):
    return sorted(world.table.items, key=lambda key: (world.table.items[key].call, key))


def _some_keys(world, count):
    """Some may be repeated, or stale."""
    return world.rng.choices([*world.table.items, *world.table.stale_keys[-3:]], k=count)


def _set_priorities(world, keys, td_errors):
    for key, td_error in zip(keys, td_errors, strict=True):
        if item := world.table.items.get(key):
            item.set_priority(world.table.priority_for(td_error))


def _delete(world, keys):
    live = [item for key in sorted(set(keys)) if (item := world.table.items.get(key))]
    world.note(str([item.value for item in live[:8]]) + f" of {len(live)}")
    assert world.client.delete(keys) == len(live)
    world.table.delete(live)
    if world.table.has_steps and world.table.items:  # a scan would not show a wrong link
        window, size = ar.Sequence(2, burn_in=1), 2 * len(world.table.items)
        draws.check_data(world, world.client.sample(size, window=window), window)
        _accept_trim_after_a_draw(world)


# Reads and draws


@operation(1, when=has_items)
def get(world):
    items = world.rng.choices(list(world.table.items.values()), k=5)
    found = world.client.get([item.key for item in items])
    assert_same(found, world.fields([item.value for item in items]))
    for key in world.table.stale_keys[-1:]:
        with pytest.raises(ar.InvalidInput, match="gone"):
            world.client.get([key])


@operation(12, when=can_be_sampled)
def sample(world):
    if way := _way_to_sample(world):
        size, window, options = way
        _draw(world, lambda: world.client.sample(size, window=window, **options), window, options)


@operation(2, when=can_be_sampled)
def sample_and_update_with_a_learner(world):
    if way := _way_to_sample(world):
        size, window, options = way
        more = {"table": world.name, "batch_size": size, "prefetch": 0, "window": window}
        with ar.Learner(world.service.address, **more, **options) as learner:
            batch = _draw(world, learner.sample, window, options)
            learner.update(batch, np.array(td_errors := world.td_errors(size)))
        _set_priorities(world, batch.key.tolist(), td_errors)


@operation(8, when=lambda world: world.table.is_queue and has_items(world))
def take_from_a_queue(world):
    oldest = world.table.in_order()[: world.rng.choice([1, 3, 10])]
    batch = world.client.sample(len(oldest))
    assert batch.key.tolist() == [item.key for item in oldest]
    draws.check_data(world, batch, None)
    world.table.remove(oldest)


def _window(rng):
    return rng.choice(
        [
            None,
            ar.NStep(rng.randint(1, 5), gamma=0.5),
            ar.Sequence(rng.randint(1, 5), burn_in=rng.randint(0, 3)),
            ar.Sequence(rng.randint(1, 5), burn_in=rng.randint(0, 3)),
            # Few shapes, so that each one's index has to follow many changes.
            ar.Sequence(*rng.choice([(3, 0), (2, 2), (1, 1)]), whole=True),
            ar.Sequence(*rng.choice([(3, 0), (2, 2), (1, 1)]), whole=True),
            ar.Hindsight(draws.goal_reward, 0.5, rng.choice(["future", "final"])),
            ar.Hindsight(draws.goal_reward, 0.5, "episode", share=1),
        ]
    )


def _way_to_sample(world):
    """A batch size that reaches most items, a window, and options. None if the draw would wait."""
    table, rng = world.table, world.rng
    window = _window(rng) if table.has_steps else None
    if not (count := len(table.probabilities(window))):
        return None
    has_equal_masses = table.option("sampler") == "uniform" and not table.option("terminal_bias")
    options = {
        "beta": draws.BETA,
        "normalize": rng.choice(["batch", "memory", "none"]),
        "stratified": rng.random() < 0.8,
        "replace": not has_equal_masses or rng.random() < 0.5,
    }
    world.note(f"{window} {options}")
    size = 2 * count if options["replace"] else min(count, table.option("capacity"))
    return size, window, options


def _draw(world, draw, window, options):
    batch = draw()
    draws.check_data(world, batch, window)
    draws.check_law(world, batch, window, options)
    _accept_trim_after_a_draw(world)
    return batch


def _accept_trim_after_a_draw(world):
    """A draw may be the first to tell a shard that the others have passed the hard capacity."""
    may_trim = world.table.option("trim_every") > 0 or world.is_past("hard_capacity")
    world.accept_trim(may_trim)


# Options


def first_options(world):
    options = _other_limits(world) | _other_law(world) | {"trim_every": 0}
    if world.picture_bytes and world.rng.random() < 0.5:  # older items are then only on disk
        options |= {"max_bytes": 300_000, "max_disk_bytes": world.rng.choice([10**6, 10**9])}
    return {name: value for name, value in options.items() if value is not None}


def _other_limits(world, size=0):
    """Some are just enough for the `size` that the table has now, and less than it once had."""
    capacity = max(world.rng.choice([13, 25, 40, 40, 70, 120] + ([size] * 4 if size else [])), 6)
    return {"capacity": capacity, "hard_capacity": world.rng.choice([None, capacity, 3 * capacity])}


def _other_law(world):
    choices = {
        "sampler": [None, "proportional", "uniform", "rank"],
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
    if world.picture_bytes:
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
    world.service.replay.configure(world.name, **changes)
    _take_options(world, changes)
    if world.rng.random() < 0.5:  # while the log is still mostly from the old options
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


@operation(0.5)
def leave_options_to_the_data_directory(world):
    world.names_options = False


# Thresholds that only a far larger table, or a longer run, would pass.
_SMALL_THRESHOLDS = {
    "local.saving._EVERY_S": 0,
    "local.saving._TIME_FRACTION": np.inf,
    "memory.compaction.SLICE_BLOCKS": 2,
    "memory.compaction.SLICE_ITEMS": 9,
    "memory.episodes._MOST_RUNS_WALKED": 2,
    "memory.run_list._MIN_ROWS": 4,
    "memory.run_list._SMALLEST_GROUP_ROWS": 2,
    "shard.deletion.SLICE_ITEMS": 11,
    "storage.journal.SPARE_BYTES": 1000,
    "storage.state.MIN_REWRITE_BYTES": 500,
}


@operation(1, when=lambda world: world.service.is_local and not world.is_patched)
def lower_the_thresholds(world):
    """No user can, but a small table then does all that a large one would."""
    for name, value in _SMALL_THRESHOLDS.items():
        world.patches.setattr(f"apex_replay_server.{name}", value)
    world.is_patched = True


# Restarts


@operation(1, is_for_all_tables=True)
def restart(world):
    world.stop()
    world.start()


@operation(1.5, when=lambda world: not world.table.is_queue, is_for_all_tables=True)
def restart_with_other_options(world):
    table, changes = world.table, _other_options(world)
    must_refuse = table.is_trimmed_by(changes) or table.is_clipped_by(changes)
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


@operation(2, is_for_all_tables=True)
def kill(world):
    world.service.kill(world.rng, world.clients.values())
    if not world.service.replay:
        world.start()
    for table in world.each_table():
        page = world.scan()
        for key, priority in zip(page.key.tolist(), page.priority.tolist(), strict=True):
            item = table.items.get(key)
            if item and priority in map(table.clipped, item.earlier_priorities):
                item.set_priority(priority)


@operation(0.7, is_for_all_tables=True)
def go_on_from_a_snapshot(world):
    world.client.snapshot(path := world.service.new_path())
    world.stop()
    world.service.data_dir = path
    world.start()


@operation(0.5, is_for_all_tables=True)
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
    world.start()
    for table in world.each_table():
        _take_new_keys(world, table)
        for item in table.items.values():
            if item.before and item.before.shard != item.shard:
                assert _has_cut_episodes(notes), "an episode was cut without a word"
                item.before.after = item.before = None


def _has_cut_episodes(notes):
    return any("episodes are cut" in note for note in notes)


def _take_new_keys(world, table):
    page, by_value = world.scan(), {item.value: item for item in table.items.values()}
    values = page.data["action"].tolist()
    assert sorted(values) == sorted(by_value), "other items are live"
    table.items, table.stale_keys = {}, []
    world.store([by_value[value] for value in values], page.key.tolist(), table.has_steps)
    ages = [(item.shard, item.call) for item in table.in_order()]
    assert ages == sorted(ages), "the order of age has changed"


# Export and import


@operation(1, when=has_items)
def export(world):
    path = world.service.new_path().with_suffix(".npz")
    assert world.client.export_to(path) == len(world.table.items)
    items = world.table.in_order()
    places = {item: place for place, item in enumerate(items)}
    copies = [(item.value, item.priority, places.get(item.before)) for item in items]
    world.exports.append((path, world.table.has_steps, copies))


@operation(1.5, when=lambda world: world.exports and not world.table.is_queue)
def import_(world):
    table, (path, has_steps, copies) = world.table, world.rng.choice(world.exports)
    if table.has_steps not in (None, has_steps):
        with pytest.raises(ar.InvalidInput):
            world.client.import_from(path)
        return
    values, priorities, places_before = zip(*copies, strict=True)
    _delete(world, [item.key for item in table.items.values() if item.value in values])  # so unique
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
    items, size = world.new_items(values, map(table.clipped, priorities)), len(table.items)
    for item, place in zip(items, places_before, strict=True):
        if place is not None:
            item.follow(items[place])
    world.store_unkeyed(items, has_steps, trimmed_past="capacity")
    assert not is_whole or len(table.items) == size + len(items), "an import pushed items out"
