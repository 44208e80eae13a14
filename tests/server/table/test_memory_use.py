"""A table's memory follows its live items, and stays near max_bytes."""

import gc
import os
import sys

import numpy as np
import psutil
import pytest

from apex_replay_core import keys
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.nest import ARRAY, Nest, dict_nest
from apex_replay_core.codec.schema import Schema
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Chosen
from apex_replay_server.config.settings import TableSettings
from apex_replay_server.table.items import Incoming, Wanted
from apex_replay_server.table.queue import new_table
from apex_replay_server.table.store.block_list import ROW_BYTES
from apex_replay_server.table.table_options import ShardPosition, TableOptions
from table_driver import Driver

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="measures Linux's resident memory")
MB = 10**6


def resident_bytes():
    """Of mappings, which is where tables lie. The heap's size depends on earlier tests."""
    gc.collect()
    return sum(each.rss for each in psutil.Process().memory_maps() if each.path == "[anon]")


def insert_noise(driver, count):
    driver.table.register(driver.schema)
    block = Block(count, os.urandom(count * (8 + driver.width)))  # which no merge can shrink
    driver.table.insert(Incoming([block], np.ones(count), np.ones(count, bool)), 0)


def draw(table, count, **reader):
    return table.draw(Wanted(np.array([count]), reader=pb.Reader(**reader)), 0).parts


@pytest.mark.slow
@on_linux
def test_memory_does_not_grow_with_the_items_that_have_come_and_gone():
    before, real = resident_bytes(), Driver(capacity="100M", max_bytes=2 * MB)
    for _ in range(500):
        insert_noise(real, 10_000)
    assert real.table.stats().inserted == 5_000_000  # which at 20 B each would be 100 MB
    assert resident_bytes() - before < 20 * MB


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("sampler", ["proportional", "rank", "fifo"])
def test_a_nearly_empty_table_takes_next_to_no_memory(sampler):
    before = resident_bytes()
    tables = [Driver(sampler=sampler) for _ in range(20)]
    for real in tables:
        real.insert(np.arange(10), np.ones(10))
    assert resident_bytes() - before < len(tables) * MB / 2


@on_linux
def test_a_clear_returns_the_memory():
    real = Driver()
    for _ in range(150):
        insert_noise(real, 10_000)
    full = resident_bytes()
    real.table.clear()
    assert full - resident_bytes() > 1_500_000 * (11 + 20)


@pytest.mark.parametrize("live", [3000, 300_000])
def test_returning_pages_leaves_the_live_items_as_they_are_around_the_ring(live):
    real = Driver(capacity=live, hard_capacity=700_001, alpha=1, epsilon=0)
    for start in range(0, 1_600_000, 40_000):
        ids = np.arange(start, start + 40_000)
        real.insert(ids, ids + 1.0)
        real.table.trim()
        kept, stats = real.table._parts.index.span, real.table.stats()
        assert stats.mass == (kept.start + 1 + kept.stop) * len(kept) / 2
        assert (stats.min_mass, stats.max_priority) == (kept.start + 1, kept.stop)
        (drawn,) = real.table.draw(Wanted(np.array([200])), 0).parts
        assert real.ids(drawn) == (drawn.priorities - 1).tolist()


@pytest.mark.parametrize(("sampler", "item_bytes"), [("proportional", 11 + 24), ("rank", 11 + 64)])
def test_max_bytes_counts_what_the_sampler_keeps_for_each_item(sampler, item_bytes):
    real = Driver(sampler=sampler, max_bytes=1000 * item_bytes + 10 * ROW_BYTES + 100)
    for _ in range(30):
        insert_noise(real, 100)
    assert real.table.stats().size == 1000


@pytest.mark.slow
@on_linux
def test_killed_readers_of_a_queue_hold_only_their_own_items():
    before, real = resident_bytes(), Driver(10_000, 20 * MB, sampler="fifo")
    table, first_ids = real.table, []
    for reader in range(1, 16):
        real.insert(np.arange(reader, reader + 2), np.ones(2))
        (leased,) = draw(table, 2, id=reader)  # and the reader is never heard again
        first_ids += real.ids(leased)
        del leased
        while table.has_room():
            insert_noise(real, 100)
        table.draw(Wanted(np.array([table.stats().size])), 0)
    assert resident_bytes() - before < 40 * MB
    for reader in range(1, 16):
        draw(table, 0, id=reader)
    assert [each for part in draw(table, 30, id=99) for each in real.ids(part)] == first_ids


def test_items_that_silent_readers_hold_count_against_up_to_half_of_max_bytes():
    real = Driver(10_000, 10 * MB, sampler="fifo")
    table, sizes = real.table, []
    for reader in range(1, 13):
        while table.has_room():
            insert_noise(real, 10)
        sizes.append(table.stats().size)
        draw(table, 100, id=reader)  # 1 MB
        while table.stats().size:
            table.draw(Wanted(np.array([10])), 0)
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-1]) == (1000, 500)


def test_returning_pages_leaves_the_terminal_bias_of_the_live_items():
    settings = TableSettings(
        capacity=100_000, hard_capacity=300_000, alpha=1, epsilon=0, terminal_bias=1
    )
    options = TableOptions(pb.TableSettings(**settings.resolved()), 2**40, Chosen())
    serial, rng = keys.first_serial("replay", 0), np.random.default_rng(0)
    table = new_table(options, ShardPosition(0, 1), serial, rng)
    table.register(Schema(dict_nest({"terminated": Nest(ARRAY, dtype="bool")})))
    ones = np.ones(40_000)
    for _ in range(20):
        table.insert(Incoming([Block(40_000, bytes([0, 1]) * 20_000)], ones, ones > 0), 0)
        table.trim()
        size = table.size
        table.update(table.first_key + keys.STEP * np.arange(size), np.ones(size))
        assert table.stats().mass == 1.5 * size
