"""One run: a service, a client and a model of each of its tables, and the checks of contents."""

import itertools
import random

import numpy as np
import pytest

import apex_replay as ar
from model import plain, rows
from support import assert_same, joined, map_nest, shard_of

# No step takes more than this, beside its pictures, in memory or on disk. That allows for a block
# of its own, an open episode, every index, and the holes that wait for a compaction.
_MOST_STEP_BYTES = 3500


class World:
    def __init__(self, service, seed):
        self.service, self.rng = service, random.Random(seed)
        self.shape = rows.Shape(self.rng.choice([0, 0, 6000]), has_tokens=self.rng.random() < 0.4)
        self.tables, self.clients, self._fresh_learners = {}, {}, {}
        self.name = "replay"  # of the table that the next operation is for
        self.names_options = True  # at a start, rather than leave them to the data directory
        self.exports = []
        self.snapshot = None  # the last one's number of shards, and its model of each table
        self.history = []
        self.patches, self.is_patched = pytest.MonkeyPatch(), False
        self._serials, self.calls, self._keys_seen = itertools.count(1), itertools.count(), {}

    @property
    def table(self):
        return self.tables[self.name]

    @property
    def client(self):
        return self.clients[self.name]

    def note(self, text):
        """Says more of this operation, for the report of a failure."""
        self.history[-1] += f" {text}"

    # Starts and stops

    def start(self, changes=None, **service_options):
        """`changes` are for this table's options. The caller tells the model of them."""
        tables = {
            name: dict(table.given) if self.names_options else {}
            for name, table in self.tables.items()
        }
        tables[self.name] |= changes or {}
        self.service.start(tables=tables, **service_options)
        for name in self.tables:
            self.connect(name)

    def connect(self, name):
        self.clients[name] = ar.Client(self.service.address, table=name, timeout=30)
        self.tables[name].open_episodes = {}
        self.close_fresh_learner(name)

    def learner(self, **options):
        return ar.Learner(self.service.address, table=self.name, timeout=20, **options)

    def fresh_learner(self):
        if self.name not in self._fresh_learners:
            reader = self.table.fresh
            options = {"fresh_first": True, "prefetch": 0, "batch_size": 3, "window": reader.window}
            self._fresh_learners[self.name] = learner = self.learner(**options, **reader.options)
            if reader.state:
                learner.load_state_dict(reader.state)
        return self._fresh_learners[self.name]

    def close_fresh_learner(self, name=None):
        if learner := self._fresh_learners.pop(name or self.name, None):
            learner.close()

    def stop(self):
        try:
            for clients in self._fresh_learners, self.clients:
                while clients:
                    clients.popitem()[1].close()
        finally:
            self.service.stop()
        for table in self.tables.values():
            for item in table.items.values():
                item.earlier_priorities.clear()
                item.earlier_marks.clear()

    def accept_kill(self):
        """Takes into the model any earlier priorities and values that the kill has brought back."""
        for table in self.each_table():
            page = self.scan()
            for row, key in enumerate(page.key.tolist()):
                item, priority = table.items.get(key), page.priority.item(row)
                if item and priority in map(table.clipped, item.earlier_priorities):
                    item.set_priority(priority)
                if item and item.earlier_marks:
                    candidates = [item.marks, *sorted(item.earlier_marks)]
                    item.set_marks(self.marks_among(candidates, page.data, row))

    # New items

    def new_values(self, count, end_chance=0.0):
        endings = [rows.TERMINATED, rows.TRUNCATED]
        return [
            rows.ENDINGS * next(self._serials)
            + (self.rng.choice(endings) if self.rng.random() < end_chance else 0)
            for _ in range(count)
        ]

    def td_errors(self, count):
        """Many are equal, which ranks must order by age, and some are 0."""
        choices = [0.0, 1.0, -1.0, 2.0, self.rng.uniform(-3, 3), self.rng.uniform(0.5, 4)]
        return self.rng.choices(choices, k=count)

    def fields(self, marks):
        return rows.fields(marks, self.shape)

    def writable(self):
        """The names of the marks that a write to this table may change."""
        branches = self.table.option("writable") or []
        names = [name for name, field in rows.WRITABLE.items() if rows.is_under(field, branches)]
        return [name for name in names if name != "tokens" or self.shape.has_tokens]

    def new_items(self, values, priorities):
        call = next(self.calls)
        return [
            plain.Item(rows.first_marks(value), priority, call, is_last=rows.ends_episode(value))
            for value, priority in zip(values, priorities, strict=True)
        ]

    def store(self, items, keys, has_steps):
        """Adds items to the model, under the keys that the service gave them."""
        newest = {shard_of(key): key for key in sorted(self.table.items)}
        seen = self._keys_seen.setdefault(self.name, set())
        for item, key in zip(items, keys, strict=True):
            assert key not in seen, "a key was given out twice"
            assert key > newest.get(shard_of(key), 0), "a new key is below an older one"
            seen.add(key)
            item.key, self.table.items[key] = key, item
        self.table.has_steps = has_steps

    def store_unkeyed(self, items, has_steps, trimmed_past):
        """As `store`, for a call that returns no keys. The oldest items may be gone already."""
        page = self.scan()
        keys = dict(zip(page.data["action"].tolist(), page.key.tolist(), strict=True))
        kept = [item for item in items if item.value in keys]
        lost = [item for item in items if item.value not in keys]
        self.store(kept, [keys[item.value] for item in kept], has_steps)
        self.table.inserted += len(items)
        for item in lost:
            assert not item.before or item.before in lost, "a step went before an older one"
            if item.after:
                item.after.before = None
        if self.table.fresh:
            self.table.fresh.note_steps(kept)
        self.accept_trim(self.is_past(trimmed_past, len(lost)), lost=len(lost), arriving=kept)

    # Removals that the model does not predict to the item

    def is_past(self, limit, more_items=0):
        return len(self.table.items) + more_items > self.table.option(limit)

    def may_lack_bytes(self, more_items=0):
        limit = self.table.option("max_disk_bytes") or self.table.option("max_bytes")
        item_bytes = _MOST_STEP_BYTES + 4 * self.shape.picture_bytes
        # Deleted items stay in the log until that is written anew.
        items = len(self.table.items) + more_items + self.table.deleted + self.table.used_up
        return bool(limit) and items * item_bytes > limit // self.service.shards

    def may_hold_used_up_items(self):
        """A shard keeps one until its reader's next request.

        Meanwhile it counts as live for an update, a write, the default priority and `episodes`.
        """
        return bool(self.table.used_up) and not self.service.is_local

    def accept_trim(self, may_trim, must_trim=False, lost=0, arriving=()):
        """Removes from the model as many items of each shard as the service has, by `evict`.

        That depends on how items fall into blocks and on what the shards know of each other. But
        only a limit on bytes may leave fewer items than the capacity.
        """
        table, may_lack_bytes = self.table, self.may_lack_bytes(lost)
        if not (may_trim or may_lack_bytes or lost):
            return  # and make no call, which would have a Local store the rows that it holds
        before = len(table.items) + lost
        for shard, info in enumerate(self.client.info().shards):
            if len(own := table.on_shard(shard)) > info.size:
                table.remove(self._victims(own, len(own) - info.size, arriving))
        size, capacity = len(table.items), table.option("capacity")
        if size < before:
            self.note(f"({before} -> {size})")
        if not may_lack_bytes:
            assert size >= (min(before, capacity) if may_trim else before), "items were lost"
        if must_trim:
            assert size <= capacity, "a trim left more than the capacity"
        elif self.service.shards == 1 and not table.is_queue:
            assert size <= table.option("hard_capacity")

    def accept_trim_after_a_draw(self):
        """A draw may be the first to tell a shard that the others have passed the hard capacity."""
        self.accept_trim(self.table.option("trim_every") > 0 or self.is_past("hard_capacity"))

    def _victims(self, items, count, arriving):
        table = self.table
        if table.option("evict") == "oldest":
            return items[:count]
        live = set(self.scan(fields=["action"]).key.tolist())
        victims = [item for item in items if item.key not in live]
        if table.option("evict") == "priority":
            # A trim may come before the rest of an insert does.
            known = [i for i in items if i.key <= victims[-1].key or i not in arriving]
            last = table.in_order_of_leaving(victims)[-1]
            order = table.in_order_of_leaving(known)
            spared = [item for item in order[: order.index(last)] if item not in victims]
            assert all(i in arriving and i.key > last.key for i in spared), f"{last} left too soon"
        return victims

    # Checks

    def marks_among(self, candidates, data, row):
        """The first of these that gives a row's writable fields."""
        names = list(rows.WRITABLE.values())
        got, wanted = (rows.flat(rows.only(own, names)) for own in (data, self.fields(candidates)))
        for index, marks in enumerate(candidates):
            if all(np.array_equal(got[name][row], wanted[name][index]) for name in wanted):
                return marks
        raise AssertionError(f"an item has values that it never had together: {candidates}")

    def scan(self, fields=None, where=None):
        """All of the table, in the order of the model's `in_order`."""
        pages = list(self.client.scan(17 if self.rng.random() < 0.1 else 4096, fields, where=where))
        if not pages:
            return ar.Items(np.zeros(0, np.int64), np.zeros(0), rows.only(self.fields([]), fields))
        pages.sort(key=lambda page: shard_of(page.key[0]))
        return ar.Items(*map_nest(joined, *[(p.key, p.priority, p.data, p.episode) for p in pages]))

    def each_table(self):
        """Makes each table in turn the one that `table` and `client` are of."""
        chosen = self.name
        for self.name in list(self.tables):  # noqa: B020
            yield self.table
        self.name = chosen

    def check_table(self):
        table, page, info = self.table, self.scan(), self.client.info()
        items = table.in_order()
        if not items and not info.fields:  # a schema is stored only with items
            table.has_steps = None
        assert page.key.tolist() == [item.key for item in items], "other items are live"
        assert page.priority.tolist() == [item.priority for item in items]
        assert_same(page.data, self.fields([item.marks for item in items]))
        if items and table.has_steps:
            numbers = dict(zip(items, page.episode.tolist(), strict=True))
            assert all(numbers[item] == numbers[item.before or item] for item in items)
            assert set(numbers.values()) == set(range(table.count_episodes()))
        assert info.size == len(items)
        held = table.used_up if self.may_hold_used_up_items() else 0
        assert 0 <= info.episodes - table.count_episodes() <= held
        assert (info.inserted, info.deleted) == (table.inserted, table.deleted)
        assert info.used_up == table.used_up
        assert info.mass == pytest.approx(sum(table.masses(items).values()), rel=1e-9)
        for name in (*plain.DEFAULTS, "hard_capacity", "max_disk_bytes"):
            assert info.options[name] == table.option(name), name
