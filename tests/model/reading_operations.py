"""As operations.py, for reads and draws."""

import contextlib
from collections import Counter

import numpy as np
import pytest

import apex_replay as ar
from model import arrivals, draws, operations, rows, ways
from model.operations import can_be_sampled, has_items, operation
from support import assert_same

# Reads


@operation(3, when=has_items)
def get(world):
    window = ways.window(world, for_a_draw=False)
    fields = ways.fields(world, window)
    world.note(f"{window} {fields}")
    steps = world.rng.choices(list(world.table.items.values()), k=12)
    is_episode = isinstance(window, ar.Episode)
    lacking = [s for s in steps if not (s.episode()[0] if is_episode else s).has_window(window)]
    if steps := [step for step in steps if step not in lacking]:
        found = world.client.get([step.key for step in steps], window=window, fields=fields)
        draws.check_data(world, steps, found, window, fields)
    for step in lacking[:2]:
        with pytest.raises(ar.InvalidInput):
            world.client.get([step.key], window=window)
    for key in world.table.stale_keys[-1:]:
        with pytest.raises(ar.InvalidInput, match="gone"):
            world.client.get([key], window=window)


@operation(1.5, when=has_items)
def scan_some(world):
    where, fields = ways.where(world), ways.fields(world, None)
    world.note(f"{where} {fields}")
    page, items = world.scan(where=where, fields=fields), world.table.choices(None, where)
    assert page.key.tolist() == [item.key for item in items]
    assert_same(page.data, rows.only(world.fields([item.marks for item in items]), fields))
    world.accept_trim(may_trim=False)


@operation(2, when=has_items)
def go_through_an_epoch(world):
    """Each rank in step with the others, while the table changes."""
    rng, table = world.rng, world.table
    window = ways.window(world, for_a_draw=False)
    options = {"window": window, "where": ways.where(world), "fields": ways.fields(world, window)}
    ranks, size = rng.choice([1, 1, 2, 3]), max(len(table.items) // rng.choice([1, 3, 7]), 1)
    world.note(f"{ranks} ranks of {size}, {options}")
    options |= {"seed": rng.randrange(9), "world_size": ranks}
    epochs = [world.client.epoch(size, rank=rank, **options) for rank in range(ranks)]
    unseen = set(table.choices(window, options["where"]))
    owed = set(unseen)
    for batches in zip(*epochs, strict=True):
        choices = set(table.choices(window, options["where"]))
        for batch in filter(len, batches):
            items = draws.drawn_items(world, batch)
            assert len(set(items)) == len(items) <= size
            assert set(items) <= unseen & choices, "an item came twice, or was not to come"
            assert batch.priority.tolist() == [item.priority for item in items]
            assert set(batch.weight) == {1}
            draws.check_batch(world, batch, window, options["fields"])
            unseen -= set(items)
        if rng.random() < 0.3:
            operations.do_one_of(world, "delete_a_few", "write", "update", *operations.INSERTS)
            owed &= set(table.choices(window, options["where"]))
    assert not owed & unseen, "an epoch left items out"


# Draws


@operation(14, when=can_be_sampled)
def sample(world):
    if way := ways.way_to_sample(world):
        size, window, options = way
        check_draw(world, world.client.sample(size, window=window, **options), window, options)


@operation(3, when=can_be_sampled)
def sample_update_and_write_with_a_learner(world):
    if not (way := ways.way_to_sample(world)):
        return
    size, window, options = way
    with world.learner(batch_size=size, prefetch=0, window=window, **options) as learner:
        for _ in range(2):  # the second batch must have what was sent after the first
            batch = learner.sample()
            check_draw(world, batch, window, options)
            _update_and_write(world, learner, batch)
            if world.may_lack_bytes() or size > _largest_batch(world, window, options):
                break
    world.accept_trim(may_trim=False)


def _tables_to_mix(world):
    """The other tables that have items of the same kind."""
    own = world.table
    return [
        name
        for name, table in world.tables.items()
        if table is not own and table.items and not table.is_queue
        if table.has_steps == own.has_steps
    ]


@operation(8, when=lambda world: can_be_sampled(world) and _tables_to_mix(world))
def sample_a_mix_and_write_to_it(world):
    """With equal shares. Each table's rows must be those that it would give alone."""
    names = [world.name, world.rng.choice(_tables_to_mix(world))]
    tables, window = [world.tables[name] for name in names], ways.window(world)
    options = ways.options(world, window)
    if isinstance(window, ar.Episode) or (tables[1].has_steps and tables[1].option("max_uses")):
        return  # the model would pad an Episode to its own table's longest
    sizes = [table.largest_batch(window, options["where"], options["replace"]) for table in tables]
    world.note(f"{names} {sizes} of {window} {options}")
    if not (size := min(*sizes, 10)):
        return
    more = {"table": dict.fromkeys(names, 1), "prefetch": 0, "window": window}
    with ar.Learner(world.service.address, batch_size=2 * size, **more, **options) as learner:
        batch = learner.sample()
        for index, world.name in enumerate(names):
            own = batch[batch.table == index]
            own = own[np.lexsort([own.key, own.priority])[::-1]]  # a mix keeps no order for `top`
            assert len(own) == size
            check_draw(world, own, window, options)
            if world.writable() and not world.may_lack_bytes():
                keys = getattr(own, "step_key", own.key)
                learner.write(keys, operations.write_to_the_model(world, keys))
    for _ in world.each_table():
        world.check_table()


@operation(8, when=lambda world: world.table.is_queue and has_items(world))
def take_from_a_queue(world):
    oldest = world.table.in_order()[: world.rng.choice([1, 3, 10])]
    fields = ways.fields(world, None)
    batch = world.client.sample(len(oldest), fields=fields)
    assert batch.key.tolist() == [item.key for item in oldest]
    draws.check_batch(world, batch, None, fields)
    world.table.remove(oldest)


@operation(1, when=can_be_sampled)
def start_a_learner_with_fresh_first(world):
    world.close_fresh_learner()
    window = ways.window(world)
    world.table.fresh = arrivals.FreshReader(window, ways.options(world, window))
    world.note(world.table.fresh)
    sample_with_fresh_first(world)


def _has_a_fresh_learner(world):
    table = world.table
    if not (table.fresh and table.items) or (table.fresh.window and not table.has_steps):
        return False
    needs_episodes = table.has_steps and table.option("max_uses")
    return not needs_episodes or isinstance(table.fresh.window, ar.Episode)


@operation(12, when=_has_a_fresh_learner)
def sample_with_fresh_first(world):
    """The learner stays open through other operations, or is resumed from its state."""
    reader, learner = world.table.fresh, world.fresh_learner()
    own_where = world.rng.choice([None, None, None, {}, ways.where(world)])
    options = reader.options if own_where is None else reader.options | {"where": own_where}
    if not (size := ways.batch_size(world, reader.window, options)):
        return
    batch = learner.sample(size, where=own_where)
    fresh = int(batch.fresh.sum())
    world.note(f"{fresh} of {size} where {options['where']}, owing {len(reader.owed)}")
    assert batch.fresh[:fresh].all(), "fresh rows must lead the batch"
    reader.check(world.table, options["where"], batch.key[:fresh].tolist(), fresh == size)
    reader.state = learner.state_dict()
    learner.flush()
    check_draw(world, batch, reader.window, options, fresh)


def check_draw(world, batch, window, options, fresh=0):
    draws.check_batch(world, batch, window, options["fields"])
    draws.check_law(world, batch, window, options, fresh)
    draws.count_uses(world, batch)
    world.accept_trim_after_a_draw()


def _largest_batch(world, window, options):
    return world.table.largest_batch(window, options["where"], options["replace"])


def _update_and_write(world, learner, batch):
    keys = getattr(batch, "step_key", batch.key) if world.rng.random() < 0.7 else batch.key
    if world.writable():
        learner.write(keys, operations.write_to_the_model(world, keys))
    td_errors = world.td_errors(keys.size)
    learner.update(keys, np.reshape(td_errors, keys.shape))
    operations.set_priorities(world, keys.ravel().tolist(), td_errors)


# Prefetching


def _can_prefetch_uses(world):
    """With no trim or lack of bytes, since which items those take depends on what is fetched."""
    table = world.table
    if world.service.is_local or not table.option("max_uses") or not table.items:
        return False
    return not (world.is_past("capacity") or world.may_lack_bytes())


@operation(8, when=_can_prefetch_uses)
def share_uses_between_prefetching_learners(world):
    """Once they have closed, only the batches that they handed out have counted."""
    rng, table, window = world.rng, world.table, ways.window(world)
    learners, handed_out, is_killed = [], Counter(), False
    with contextlib.ExitStack() as stack:
        # They hand out 3 batches in all, and each holds at most 3 more.
        size = rng.choice([1, 2])
        room = _largest_batch(world, window, {"where": None, "replace": False}) // size - 3
        for _ in range(min(rng.randint(1, 3), room // 3)):
            options = ways.options(world, window) | {"fields": None, "where": None}
            learner = world.learner(batch_size=size, prefetch=2, window=window, **options)
            learners.append(stack.enter_context(learner))
        for learner in rng.choices(learners, k=3) if learners else []:
            handed_out.update(draws.drawn_items(world, learner.sample()))
        items = rng.sample(list(table.items.values()), min(len(table.items), 20))
        _update_and_write_held_items(world, [item.key for item in items])
        if learners and (is_killed := rng.random() < 0.3):
            world.service.kill(rng, world.clients.values())
    world.note(f"{len(learners)} learners" + " and a kill" * is_killed)
    for item, count in handed_out.items():
        item.uses += count
        assert item.uses <= table.option("max_uses"), "an item was drawn too often"
    table.use_up(table.used_up_by({}))
    if is_killed:
        live = set(world.scan().key.tolist())
        choices = table.choices(window, None)
        lost = [item for item in choices if item.key not in live]
        assert len(lost) <= 3 * size * len(learners), (
            "more items are used up than were fetched ahead"
        )
        for item in choices:
            item.may_have_more_uses = True
        table.use_up(lost)
        world.accept_kill()


def _update_and_write_held_items(world, keys):
    """Both reach an item whose last use a learner holds, and may yet give back."""
    td_errors = world.td_errors(len(keys))
    world.client.update(keys, td_errors)
    operations.set_priorities(world, keys, td_errors)
    if world.writable():
        world.client.write(keys, operations.write_to_the_model(world, np.array(keys)))
