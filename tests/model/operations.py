"""What a user can do to items. Each function does it to the service, and the same to the model.

The run compares the table's contents with the model's after each.
"""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

import apex_replay as ar
from model import draws, rows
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
    delete_keys(world, _some_keys(world, world.rng.choice([1, 1, 2, 6])))


@operation(5, when=can_be_sampled)
def trim_and_delete_beside_the_cut(world):
    """Where episodes have just lost their first steps."""
    if takes_steps(world):
        insert_interleaved_steps(world)
    trim(world)
    delete_keys(world, world.rng.choices(_keys_by_age(world)[:6], k=2))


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


def delete_keys(world, keys):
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
    if way := way_to_sample(world):
        size, window, options = way
        checked_draw(
            world, lambda: world.client.sample(size, window=window, **options), window, options
        )


@operation(2, when=can_be_sampled)
def sample_and_update_with_a_learner(world):
    if way := way_to_sample(world):
        size, window, options = way
        more = {"table": world.name, "batch_size": size, "prefetch": 0, "window": window}
        with ar.Learner(world.service.address, **more, **options) as learner:
            batch = checked_draw(world, learner.sample, window, options)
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


def way_to_sample(world):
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


def checked_draw(world, draw, window, options):
    batch = draw()
    draws.check_data(world, batch, window)
    draws.check_law(world, batch, window, options)
    _accept_trim_after_a_draw(world)
    return batch


def _accept_trim_after_a_draw(world):
    """A draw may be the first to tell a shard that the others have passed the hard capacity."""
    may_trim = world.table.option("trim_every") > 0 or world.is_past("hard_capacity")
    world.accept_trim(may_trim)
