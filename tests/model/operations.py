"""What a user can do to items. Each function does it to the service, and the same to the model.

The run compares the table's contents with the model's after each.
"""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import apex_replay as ar
from model import draws, rows


class Operation(NamedTuple):
    run: object
    weight: float  # how often it is picked
    when: object  # says whether it makes sense in this world
    is_for_all_tables: bool


OPERATIONS = {}
INSERTS = ("insert_items", "insert_interleaved_steps")


def operation(weight, when=lambda world: True, is_for_all_tables=False):
    def add(function):
        OPERATIONS[function.__name__] = Operation(function, weight, when, is_for_all_tables)
        return function

    return add


def do_one_of(world, *names):
    """Runs another operation in the middle of this one, if any makes sense."""
    if names := [name for name in names if OPERATIONS[name].when(world)]:
        world.note(f"; {(name := world.rng.choice(names))}")
        OPERATIONS[name].run(world)


def has_a_disk(world):
    return world.service.has_disk


def has_items(world):
    return bool(world.table.items)


def takes_steps(world):
    table = world.table
    return not table.is_queue and table.has_steps is not False and table.option("evict") == "oldest"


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


@operation(3, when=takes_steps)
def insert_short_episodes(world):
    """As groups are: each is ended by `last`, whatever its fields are."""
    names = world.rng.choices(range(2, world.rng.choice([4, 12, 40])), k=world.rng.choice([6, 50]))
    _insert(world, world.new_values(len(names)), names, last=True)


@operation(3, when=takes_steps)
def add_an_episode_with_a_step_actor(world):
    """Its last step may have no ending. The end then comes late, after other operations."""
    rng, table = world.rng, world.table
    values = world.new_values(rng.randrange(12)) + world.new_values(1, end_chance=0.4)
    td_errors = world.td_errors(len(values))
    steps = world.new_items(values, map(table.priority_for, td_errors))
    world.note(f"{len(values)} up to {values[-1]}")
    with ar.StepActor(world.service.address, table=world.name) as actor:
        for step, td_error in zip(steps, td_errors, strict=True):
            own = world.fields(step.marks)
            actor.add(discount=own.pop("step_discount"), priority=td_error, **own)
            if rng.random() < 0.3:
                actor.flush()
        actor.flush()
        for earlier, later in itertools.pairwise(steps):
            later.follow(earlier)
        world.store_unkeyed(steps, has_steps=True, trimmed_past="hard_capacity")
        if steps[-1].is_last:
            return
        others = ["sample", "sample_with_fresh_first", "take_a_snapshot", "delete_a_few", *INSERTS]
        for _ in range(rng.randrange(3)):
            do_one_of(world, *others, *([] if world.service.is_local else ["kill"]))
        if rng.random() < 0.5:
            actor.end_episode()
    steps[-1].is_last = True
    if table.fresh and steps[-1].key in table.items:
        table.fresh.note_end(steps[-1])
    world.accept_trim(may_trim=world.is_past("hard_capacity"))


def _insert(world, values, names, last=False):
    table, rng = world.table, world.rng
    has_default = rng.random() < 0.2 and not world.may_hold_used_up_items()
    td_errors = None if has_default else world.td_errors(len(values))
    items = world.new_items(values, map(table.priority_for, td_errors or [None] * len(values)))
    if last:
        for step in dict(zip(names, items, strict=True)).values():
            step.is_last = True
    elif names and rng.random() < 0.2:
        last = [rng.random() < 0.15 for _ in items]
        for step, is_last in zip(items, last, strict=True):
            step.is_last |= is_last
    world.note(f"{len(values)} from {values[0]}" + (f" of {names}, last={last}" if names else ""))
    data = world.fields([item.marks for item in items])
    keys = world.client.insert(data, td_errors, episode=names, last=last)
    world.store(items, keys.tolist(), has_steps=bool(names))
    table.inserted += len(items)
    for name, step in zip(names or [], items, strict=False):
        table.continue_episode(name, step)
    if table.fresh:
        table.fresh.note_steps(items)
    world.accept_trim(may_trim=world.is_past("hard_capacity"), arriving=items)


def _room(world):
    """A full queue would make an insert wait."""
    table = world.table
    return table.option("capacity") - len(table.items) if table.is_queue else np.inf


# Updates and removals


@operation(4, when=has_items)
def update(world):
    keys = _some_keys(world, world.rng.choice([1, 5, 40]))
    td_errors = world.td_errors(len(keys))
    _check_count_of_live(world, keys, world.client.update(keys, td_errors))
    set_priorities(world, keys, td_errors)


@operation(5, when=has_items)
def delete_a_few(world):
    delete_keys(world, _some_keys(world, world.rng.choice([1, 1, 2, 6])))


@operation(5, when=can_be_sampled)
def trim_and_delete_beside_the_cut(world):
    """Where episodes have just lost their first steps."""
    if takes_steps(world):
        insert_interleaved_steps(world)
    trim(world)
    delete_keys(world, world.rng.choices(_keys_by_age(world)[:6], k=2))


@operation(1.5, when=lambda world: has_items(world) and world.table.has_steps)
def delete_episodes(world):
    keys = _some_keys(world, world.rng.choice([1, 3]))
    steps = dict.fromkeys(step for item in world.table.live(keys) for step in item.episode())
    assert world.client.delete(keys, episodes=True) == len(steps)
    world.table.delete(steps)


@operation(2.5, when=has_items)
def delete_a_stretch(world):
    """The newest items, the oldest, or some between."""
    keys = _keys_by_age(world)
    count = world.rng.randint(1, len(keys))
    start = world.rng.choice(
        [0, len(keys) - count, len(keys) - count, world.rng.randint(0, len(keys) - count)]
    )
    delete_keys(world, keys[start : start + count])


@operation(1.5, when=has_items)
def expire(world):
    below = world.rng.choice([1, 1, 2, 5])
    old = world.table.choices(None, {"extras.version": (None, below - 1)})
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
    if world.table.fresh:
        world.table.fresh.note_clear()


def _keys_by_age(world):
    return sorted(world.table.items, key=lambda key: (world.table.items[key].call, key))


def _some_keys(world, count):
    """Some may be repeated, or stale."""
    return world.rng.choices([*world.table.items, *world.table.stale_keys[-3:]], k=count)


def _check_count_of_live(world, keys, count):
    live = len(world.table.live(keys))
    assert live <= count <= (len(set(keys) - {-1}) if world.may_hold_used_up_items() else live)


def set_priorities(world, keys, td_errors):
    for key, td_error in zip(keys, td_errors, strict=True):
        if item := world.table.items.get(key):
            item.set_priority(world.table.priority_for(td_error))


def delete_keys(world, keys):
    live = world.table.live(keys)
    world.note(str([item.value for item in live[:8]]) + f" of {len(live)}")
    assert world.client.delete(keys) == len(live)
    world.table.delete(live)
    if world.table.has_steps and (steps := world.table.in_order()):  # a scan shows no wrong link
        window, fields = ar.Sequence(2, burn_in=1), ["action"]
        found = world.client.get([step.key for step in steps], window=window, fields=fields)
        draws.check_data(world, steps, found, window, fields)


# Writes


def can_be_written(world):
    return has_items(world) and bool(world.writable())


@operation(9, when=can_be_written)
def write(world):
    shape = world.rng.choice([(1,), (6,), (3, 4), (60,)])
    keys = np.reshape(_some_keys(world, math.prod(shape)), shape)
    keys[keys == world.rng.choice(keys.ravel()[1:].tolist() or [0])] = -1
    count = world.client.write(keys, write_to_the_model(world, keys))
    _check_count_of_live(world, keys.ravel().tolist(), count)
    world.accept_trim(may_trim=False)


@operation(1, when=can_be_written)
def write_what_does_not_fit(world):
    keys = np.array(_some_keys(world, 5))
    values, _, _ = _new_values(world, keys.shape)
    wrong = world.rng.choice(
        [{"action": keys}, {"rewards": keys}, {"extras.latent": keys[:, None]}]
    )
    with pytest.raises(ar.InvalidInput):
        world.client.write(keys, rows.flat(values) | wrong)


@operation(1, when=lambda world: can_be_written(world) and not world.may_lack_bytes())
def write_from_two_clients_at_once(world):
    """Each item gets one write after the other, and a reader meanwhile sees no half of either."""
    items = world.table.in_order()
    keys = np.array([item.key for item in items])
    (one, *first), (other, *second) = (_new_values(world, keys.shape) for _ in range(2))
    with ar.Client(world.service.address, table=world.name) as client, ThreadPoolExecutor() as pool:
        calls = [pool.submit(client.write, keys, one), pool.submit(world.client.write, keys, other)]
        meanwhile = world.client.get(keys)
        assert [call.result() for call in calls] == [len(keys)] * 2
    outcomes = []
    for row, item in enumerate(items):
        halfway = [_written(item.marks, names, marks[row]) for names, marks in (first, second)]
        outcomes.append([_written(halfway[0], second[0], second[1][row])])
        outcomes[-1].append(_written(halfway[1], first[0], first[1][row]))
        item.earlier_marks |= {item.marks, *halfway}
        world.marks_among([item.marks, *halfway, *outcomes[-1]], meanwhile, row)
    afterwards = world.client.get(keys)
    for row, item in enumerate(items):
        item.marks = world.marks_among(outcomes[row], afterwards, row)


def write_to_the_model(world, keys):
    """Returns the values, which the caller must write to the service."""
    values, names, marks = _new_values(world, keys.shape)
    world.note(f"{names} of {keys.size} keys")
    # Of repeated keys only the last counts, so a kill cannot bring back the others.
    for key, mark in dict(zip(keys.ravel().tolist(), marks, strict=True)).items():
        if item := world.table.items.get(key):
            item.set_marks(_written(item.marks, names, mark))
    return values if world.rng.random() < 0.7 else rows.flat(values)


def _new_values(world, shape):
    """For some writable fields: the values, the names of their marks, and each row's mark."""
    names = world.rng.sample(world.writable(), world.rng.randint(1, len(world.writable())))
    marks = world.new_values(math.prod(shape))
    data = world.fields(np.reshape(list(map(rows.first_marks, marks)), (*shape, -1)))
    return rows.only(data, [rows.WRITABLE[name] for name in names]), names, marks


def _written(marks, names, mark):
    return marks._replace(**dict.fromkeys(names, mark))
