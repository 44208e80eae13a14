"""One seeded run: a table, some clients and some faults, and what must hold of them."""

from collections import Counter
from unittest import mock

from apex_replay._remote.sampling import demands
from apex_replay_core import keys
from apex_replay_core.codec.nest import ARRAY, Nest, dict_nest
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config.plan import TablePlan
from apex_replay_server.config.settings import TableSettings
from simulation.learners import SimulatedLearner
from simulation.shard import SimulatedShard
from simulation.world import World
from simulation.writers import SimulatedWriter, clear

OLD, NEW = (Schema(dict_nest({name: Nest(ARRAY, dtype="int64")})) for name in ("old", "new"))
KINDS = ("plain", "mix", "ratio", "queue")
FAULTS = (
    "lost replies",
    "restarts",
    "slow shard",
    "full disk",
    "stalled disk",
    "dead shard",
    "clear",
    "close",
    "suspended learner",
)
_FAULTY_S = 0.6  # faults begin before this
_LIMIT_S = 120.0
_LARGEST_BLOCK = 6
_POLL_S = 0.2  # learners that are held ask ten times less often than they really do, to save time


class Run:
    def __init__(self, seed, kind=None, faults=None):
        """The seed chooses the `kind` of table and the `faults`, unless they are given."""
        self.world = World(seed)
        self.rng = rng = self.world.rng
        self.kind = kind or KINDS[seed % len(KINDS)]
        self.faults = set(faults or (fault for fault in FAULTS if rng.random() < 0.3))
        count = self._shard_count()
        if self.kind == "mix":  # whose tables must keep one schema
            self.faults.discard("clear")
        if count == 1 or "clear" in self.faults:  # see SHARD_RETURN_S
            self.faults.discard("dead shard")
        self.tables = ["replay", "demos"] if self.kind == "mix" else ["replay"]
        self.settings = self._settings()
        plans = dict.fromkeys(self.tables, TablePlan(self.settings, 1 << 26))
        self.has_data_dir = bool(self.faults & {"full disk", "stalled disk"})
        self.has_data_dir |= "restarts" in self.faults and rng.random() < 0.5
        for index in range(count):
            shard = SimulatedShard(self.world, index, count, plans, self.has_data_dir)
            self.world.shards.append(shard)
        writers = max(rng.randint(1, 2) + ("clear" in self.faults), len(self.tables))
        self.writers = [self._writer(number) for number in range(writers)]
        self.shares = [0.75, 0.25] if self.kind == "mix" and rng.random() < 0.5 else None
        learners = rng.choice([1, 1, 2]) if "suspended learner" not in self.faults else 2
        self.learners = [self._learner(number, learners) for number in range(learners)]
        self._healed_at = _FAULTY_S  # when the last fault ends
        self._clears = 0  # those under way
        for fault in sorted(self.faults):
            for _ in range(rng.randint(1, 2) if fault != "dead shard" else 1):
                begin = getattr(self, "_" + fault.replace(" ", "_"))
                shard = rng.choice(self.world.shards)
                self.world.after(_FAULTY_S * rng.random() ** 3, begin, shard)

    def finish(self):
        self._run_until(lambda: all(w.user.is_over for w in self.writers), "a writer hangs")
        self._run_until(lambda: self.world.now > self._healed_at and not self._clears, "no end")
        may_sample = self._has_a_batch_for_each()
        for learner in self.learners:
            learner.stop(may_sample)
        self._run_until(lambda: all(x.closer.is_over for x in self.learners), "a learner hangs")
        self._check_each_item_is_stored_once()
        for writer in self.writers:
            self._check_outcomes(writer)
        if self.kind == "queue":
            self._check_each_item_is_handed_out_once()
        assert "clear" in self.faults or not any(learner.errors for learner in self.learners)
        return self

    def _shard_count(self):
        return 1 if self.kind == "queue" else self.rng.randint(1, 3)

    def _settings(self):
        options = {"capacity": 100, "min_size": self.rng.choice([1, 5]), "alpha": 1, "epsilon": 0}
        if self.kind == "queue":
            options = {"sampler": "fifo", "capacity": 8}
        elif self.kind == "ratio":
            options |= {"samples_per_insert": self.rng.choice([0.5, 2]), "ratio_tolerance": 8}
        return pb.TableSettings(**TableSettings(**options).resolved())

    def _writer(self, number):
        items = self.rng.randint(4, 40 if self.kind == "queue" else 16)
        return SimulatedWriter(
            self.world,
            self.tables[number % len(self.tables)],
            self._schema(number),
            list(range(100 * number, 100 * number + items)),
            timeout_s=self.rng.choice([3.0, 30.0]),
            waits_while_paced=self.rng.random() < 0.7,
        )

    def _schema(self, writer):
        return NEW if writer and "clear" in self.faults else OLD

    def _learner(self, number, count):
        has_threads = self.kind == "mix" or self.rng.random() < 0.8
        prefetch = self.rng.choice([None, None, 0, 1, 4]) if has_threads else 0
        return SimulatedLearner(
            self.world,
            self.tables,
            self.shares,
            prefetch,
            has_threads,
            owns=lambda item: item % count == number,
        )

    # The faults.

    def _lasting(self, shortest_s, longest_s):
        duration_s = self.rng.uniform(shortest_s, longest_s)
        self._healed_at = max(self._healed_at, self.world.now + duration_s + 0.6)
        return duration_s

    def _lost_replies(self, _):
        self.world.loss = 0.25
        self.world.after(self._lasting(0.2, 3), setattr, self.world, "loss", 0.0)

    def _restarts(self, shard):
        longest_s = 0.3 if "clear" in self.faults else self.rng.choice([0.05, 6])
        if shard.is_up:
            shard.kill()
            self.world.after(self._lasting(0.001, longest_s), self._restart, shard)

    def _restart(self, shard):
        if not shard.is_dead:
            shard.start()

    def _slow_shard(self, shard):
        shard.slowness = 30

    def _full_disk(self, shard):
        shard.disk.is_full = shard.is_up
        self.world.after(self._lasting(0.1, 4), setattr, shard.disk, "is_full", False)

    def _stalled_disk(self, shard):
        shard.disk_stalled_until = self.world.now + self._lasting(0.1, 3.5)

    def _dead_shard(self, shard):
        shard.kill()
        shard.is_dead = True

    def _clear(self, _):
        def when_done():
            self._clears -= 1
            for learner in self.learners:
                learner.discard()

        self._clears += 1
        clear(self.world, when_done)

    def _close(self, _):
        self.rng.choice(self.writers).close()

    def _suspended_learner(self, _):
        self.learners[0].suspend(self._lasting(5, 7))  # for longer than a lease

    # What must hold.

    def _run_until(self, is_done, finding):
        def check():
            if self.world.has_shard_changed:
                self.world.has_shard_changed = False
                self._check_shards()
            return is_done()

        self.world.run_until(check, self.world.now + _LIMIT_S)
        assert is_done(), finding

    def _check_shards(self):
        """After each change."""
        schemas = {schema.id for shard in self.world.shards if (schema := shard.schema())}
        assert len(schemas) <= 1, "two schemas"
        if self.kind == "ratio" and self.faults <= {"slow shard"}:
            self._check_ratio()

    def _has_a_batch_for_each(self):
        """Whether the table has enough for every learner, whatever the others draw."""
        if self.kind in ("ratio", "queue"):  # there, a learner that hangs makes the writers hang
            return False
        live = [shard for shard in self.world.shards if shard.is_up]
        sizes = [sum(shard.stats(table).size for shard in live) for table in self.tables]
        return (min(sizes) if self.shares else sum(sizes)) >= self.settings.min_size

    def _check_ratio(self):
        settings = self.settings
        stats = [shard.stats() for shard in self.world.shards]
        inserted = sum(each.inserted for each in stats)
        sampled = sum(each.sampled for each in stats)
        ratio = settings.samples_per_insert
        tolerance = settings.ratio_tolerance
        lead = ratio * (inserted - settings.min_size) - sampled
        # Each writer may fill the whole range, on counters that miss what the others send.
        in_flight = (len(self.writers) - 1) * (
            2 * tolerance + ratio * (settings.min_size + _LARGEST_BLOCK)
        )
        if self.faults:  # after half a second, it also stops waiting for what it has sent itself
            in_flight += len(self.writers) * (tolerance + ratio * _LARGEST_BLOCK)
        assert lead <= tolerance + in_flight, "the writers are too far ahead"
        # Likewise each further learner may draw all that the writers have earned.
        others = (len(self.learners) - 1) * (2 * tolerance + in_flight)
        assert not sampled or lead >= -tolerance - others, "the learners are too far ahead"

    def _check_each_item_is_handed_out_once(self):
        shard = self.world.shards[0]
        handed_out = Counter(item for learner in self.learners for item in learner.items)
        left = Counter(shard.items[key] for key in shard.priorities("replay"))
        stored = Counter(shard.items.values())
        assert handed_out + left <= stored, "handed out twice"
        if "clear" not in self.faults and (self.has_data_dir or "restarts" not in self.faults):
            assert handed_out.total() + shard.stats().size == stored.total(), "an item is lost"
            if len(self.learners) == 1:
                in_order = shard.stored[: handed_out.total()]
                assert self.learners[0].items == in_order, "handed out in another order"

    def _check_each_item_is_stored_once(self):
        copies = Counter(item for shard in self.world.shards for item in shard.stored)
        for number, writer in enumerate(self.writers):
            repeats = sum(count - 1 for item, count in copies.items() if item // 100 == number)
            assert repeats <= writer.backlog.progress.possible_duplicates, "stored twice"
            for shard in self.world.shards:
                own = [item for item in shard.stored if item // 100 == number]
                assert len(own) == len(set(own)) or repeats, "stored twice on one shard"
                if len(self.world.shards) == 1 or self.faults <= {"slow shard", "clear", "close"}:
                    assert own == sorted(own), "out of order"

    def _check_outcomes(self, writer):
        for block, items in writer.blocks:
            if block.first_key:
                stored = self.world.shards[block.first_key % keys.STEP - 1].items
                found = [stored.get(block.first_key + keys.STEP * row) for row in range(len(items))]
                assert found == items, "acknowledged with the wrong keys"
            elif block.error:
                assert isinstance(block.error, InvalidInput), block.error
                assert "clear" in self.faults, block.error
            else:
                assert block.is_abandoned or writer.has_close_failed, "lost with no error"
        if not self.faults:
            assert not writer.timeouts


def run(seed, kind=None, faults=None, run_class=Run):
    try:
        with mock.patch.object(demands, "_POLL_S", _POLL_S):
            return run_class(seed, kind, faults).finish()
    except Exception as error:
        error.add_note(f"in the simulation with seed {seed}")
        raise
