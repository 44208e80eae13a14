"""One seeded run: a table, some clients and some faults, and what must hold of them."""

from collections import Counter

from apex_replay_core import keys
from apex_replay_core.codec.nest import ARRAY, Nest, dict_nest
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from simulation.clients import SimulatedReader, SimulatedWriter, clear
from simulation.shard import Shard
from simulation.world import World

OLD, NEW = (Schema(dict_nest({name: Nest(ARRAY, dtype="int64")})) for name in ("old", "new"))
FAULTS = (
    "lost replies",
    "restarts",
    "slow shard",
    "full disk",
    "stalled disk",
    "dead shard",
    "clear",
    "close",
)
_FAULTY_S = 0.6  # faults begin before this
_LIMIT_S = 120.0
_BATCH_SIZE, _LARGEST_BLOCK = 4, 6


class Run:
    def __init__(self, seed):
        self.world = world = World(seed)
        rng = self.rng = world.rng
        self.kind = rng.choice(["plain", "plain", "ratio", "queue"])
        self.faults = {fault for fault in FAULTS if rng.random() < 0.3}
        self.settings = settings = pb.TableSettings(capacity=10**6, min_size=rng.choice([1, 5]))
        count = 1 if self.kind == "queue" else rng.randint(1, 3)
        if self.kind == "queue":
            settings.sampler, settings.capacity, settings.min_size = "fifo", 8, 0
        elif self.kind == "ratio":
            settings.samples_per_insert, settings.ratio_tolerance = rng.choice([0.5, 2]), 8
        if count == 1 or "clear" in self.faults:  # see SHARD_RETURN_S
            self.faults.discard("dead shard")
        schemas = {schema.id: schema for schema in (OLD, NEW)}
        world.shards = [Shard(world, index, count, settings, schemas) for index in range(count)]
        self.writers = [
            SimulatedWriter(
                world,
                settings,
                NEW if number and "clear" in self.faults else OLD,
                list(range(100 * number, 100 * number + rng.randint(4, 16))),
                timeout_s=rng.choice([3.0, 30.0]),
                waits_while_paced=rng.random() < 0.7,
            )
            for number in range(rng.randint(1, 2) + ("clear" in self.faults))
        ]
        self.reader = SimulatedReader(world, settings, _BATCH_SIZE)
        for fault in sorted(self.faults):
            for _ in range(rng.randint(1, 2) if fault != "dead shard" else 1):
                begin = getattr(self, "_" + fault.replace(" ", "_"))
                world.after(_FAULTY_S * rng.random() ** 3, begin, rng.choice(world.shards))

    def finish(self):
        self.world.run_until(self._check_and_see_if_done, _LIMIT_S)
        assert all(writer.user.is_over for writer in self.writers), "a writer hangs"
        self.world.run_until(self._check_schemas, self.world.now + 0.6 * bool(self.world.loss))
        self._check_each_item_is_stored_once()
        for writer in self.writers:
            self._check_outcomes(writer)
        return self

    def _lost_replies(self, _):
        self.world.loss = 0.25
        self.world.after(self.rng.uniform(0.2, 3), setattr, self.world, "loss", 0.0)

    def _restarts(self, shard):
        longest_s = 0.3 if "clear" in self.faults else self.rng.choice([0.05, 6])
        if shard.is_up:
            shard.is_up = False
            self.world.after(self.rng.uniform(0, longest_s), self._restart, shard)

    def _restart(self, shard):
        if not shard.is_dead:
            shard.restart(has_data_dir=self.rng.random() < 0.5)

    def _slow_shard(self, shard):
        shard.slowness = 30

    def _full_disk(self, shard):
        shard.is_disk_full = True
        self.world.after(self.rng.uniform(0.1, 4), setattr, shard, "is_disk_full", False)

    def _stalled_disk(self, shard):
        shard.is_disk_stalled = True
        self.world.after(self.rng.uniform(0.1, 4), shard.end_stall)

    def _dead_shard(self, shard):
        shard.is_up, shard.is_dead = False, True

    def _clear(self, _):
        clear(self.world, self.settings)

    def _close(self, _):
        self.rng.choice(self.writers).close()

    def _check_and_see_if_done(self):
        self._check_schemas()
        if self.kind == "ratio" and self.faults <= {"slow shard"}:
            self._check_ratio()
        return all(writer.user.is_over for writer in self.writers)

    def _check_schemas(self):
        assert len({shard.schema_id for shard in self.world.shards} - {0}) <= 1, "two schemas"

    def _check_ratio(self):
        settings, shards = self.settings, self.world.shards
        inserted, sampled = sum(s.inserted for s in shards), sum(s.sampled for s in shards)
        ratio, tolerance = settings.samples_per_insert, settings.ratio_tolerance
        lead = ratio * (inserted - settings.min_size) - sampled
        # Each writer may fill the whole range, on counters that miss what the others send.
        in_flight = (len(self.writers) - 1) * (
            2 * tolerance + ratio * (settings.min_size + _LARGEST_BLOCK)
        )
        if self.faults:  # after half a second, it also stops waiting for what it has sent itself
            in_flight += len(self.writers) * (tolerance + ratio * _LARGEST_BLOCK)
        assert lead <= tolerance + in_flight, "the writers are too far ahead"
        assert not sampled or lead >= -tolerance, "the reader is too far ahead"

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
                stored = self.world.shards[block.first_key % keys.STEP - 1].keys
                found = [stored.get(block.first_key + keys.STEP * row) for row in range(len(items))]
                assert found == items, "acknowledged with the wrong keys"
            elif block.error:
                assert isinstance(block.error, InvalidInput), block.error
                assert "clear" in self.faults, block.error
            else:
                assert block.is_abandoned or writer.has_close_failed, "lost with no error"
        if not self.faults:
            assert not writer.timeouts


def run(seed):
    try:
        return Run(seed).finish()
    except Exception as error:
        error.add_note(f"in the simulation with seed {seed}")
        raise
