"""Storage under seeded runs that are crashed at every write, sync and rename.

At each such step the disk is copied twice, as a kill and as a loss of power would leave it, and a
shard is started from each copy. Now and then the run itself goes on from one, so that starts are
crashed too. CRASH_SEEDS sets the number of runs.
"""

import collections
import contextlib
import os

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard import draws
from changing_run import ChangingRun
from crashing import Crashes, use_small_files
from simulated_disk import Disk
from stored_shard import StoredShard, insert_request

SEEDS = range(int(os.environ.get("CRASH_SEEDS", 2)))
RING, SOFT = {"capacity": 12, "hard_capacity": 12}, {"capacity": 12, "hard_capacity": 18}
# Only the last few items are in memory, and a start skims the log.
COLD = {"max_disk_bytes": 2**30, "max_bytes": 4000}


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    use_small_files(monkeypatch)


class TableRun(Crashes):
    deletions = 0  # how often, beside the other changes

    def __init__(self, seed, options):
        self.items = {}  # as acknowledged
        self.given_keys = {}
        self.saved = set()  # the ids that were live at the start of the last whole save
        self.allowed = {}  # by id: its priority at that time, and every one since
        self.version = self.saved_version = 0
        self.deleted, self.saved_deleted = set(), set()
        super().__init__(seed, options)
        self.check()

    def check(self, request=None):
        before, after = self.items, self.shard.items()
        for each, (key, priority) in after.items():
            assert self.given_keys.setdefault(each, key) == key
            self.allowed.setdefault(each, set()).add(priority)
        if request and request[0][-1] in after:
            # Those that it trimmed at once come back if a loss of power takes that trim.
            for place, each in enumerate(reversed(request[0])):
                self.given_keys[each] = after[request[0][-1]][0] - 256 * place
                self.allowed.setdefault(each, set()).add(each)
        highest_key = max(self.given_keys.values(), default=0)
        unseen = set(request[0]) if request else set()  # even those trimmed at once
        for killed, unpowered in self.restarts():
            found = self.sound_items(killed, unseen)
            assert before.keys() & after.keys() <= found.keys() <= {*before, *after, *unseen}
            assert killed.table.next_key > highest_key
            if request and not self.disk.is_full:  # its writer had no answer, and sends it again
                assert killed.insert(request[1]).first_key
                assert after.keys() <= killed.items().keys()
                assert (
                    killed.table._parts.index.span.stop == self.shard.table._parts.index.span.stop
                )
            found = self.sound_items(unpowered, unseen)
            # Trims may be lost too, and a later one then falls elsewhere beyond the capacity.
            newest = set(list(after)[-self.options["capacity"] :])
            # And a deletion that is lost leaves less room.
            newest = set() if self.deleted - self.saved_deleted else newest
            assert self.saved & newest <= found.keys() <= self.allowed.keys() | unseen
            assert not found.keys() & self.saved_deleted
            assert unpowered.table.next_key > highest_key
        self.items = after
        self.counts["compacted"] += self.shard.journal._log.compacted is not None
        self.counts[f"size {len(after)}"] += 1

    def sound_items(self, shard, unseen):
        found = shard.items()
        assert list(found) == sorted(found)
        for each, (key, priority) in found.items():
            assert each in unseen or key == self.given_keys[each]
            assert each in unseen or priority in self.allowed[each]
        assert shard.table.stats().mass == sum(priority for _, priority in found.values())
        assert self.saved_version <= shard.served.contents.params.latest.version <= self.version
        return found

    def change(self):
        rng, shard, request = self.rng, self.shard, None
        match rng.choices(range(7), [10, 4, 2, 2, 0.6, 1, self.deletions])[0]:
            case 0:
                request = self.new_request(rng.choice([2, 5, 5, 15]), rng.randint(1, 3))
                assert bool(shard.insert(request[1]).unwritten) == self.disk.is_full
                if self.disk.is_full:
                    assert shard.items() == self.items
            case 1:
                some = np.array([key for key, _ in self.items.values()][:: rng.randint(1, 5)], int)
                draws.set_priorities(
                    shard.served, some, np.array([float(rng.randint(0, 99)) for _ in some])
                )
            case 2:
                shard.trim()
            case 3:
                shard.draw(2)
            case 4:
                shard.clear()
            case 5:
                self.version = shard.publish()
            case 6:
                # The oldest mostly stays, so that no file of the log can simply go.
                doomed = [
                    each for each in list(self.items)[rng.random() < 0.9 :] if rng.random() < 0.7
                ]
                with (
                    contextlib.suppress(ar.Unavailable)
                    if self.disk.is_full
                    else contextlib.nullcontext()
                ):
                    assert shard.delete([self.items[each][0] for each in doomed]) == len(doomed)
                    self.deleted.update(doomed)
        self.check(request)

    def save(self):
        deleted = set(self.deleted)
        at_start, version, since = self.items, self.version, collections.defaultdict(set)

        def meanwhile(is_exclusive):
            self.check()
            if not is_exclusive and self.rng.random() < 0.15:
                self.change()
                for each, (_, priority) in self.items.items():
                    since[each].add(priority)

        with contextlib.suppress(OSError) if self.disk.is_full else contextlib.nullcontext():
            self.shard.save(meanwhile)
        self.check()
        if not self.disk.is_full:
            self.saved, self.saved_version, self.saved_deleted = set(at_start), version, deleted
            self.allowed = {each: {priority} for each, (_, priority) in at_start.items()}
            for each, priorities in since.items():
                self.allowed.setdefault(each, set()).update(priorities)
            self.check()

    def crash(self):
        is_kill = self.rng.random() < 0.5
        self.start(self.disk.killed() if is_kill else self.disk.unpowered(self.rng))
        self.items = self.shard.items()
        self.saved &= self.items.keys()
        self.deleted -= self.items.keys()
        self.version = self.shard.served.contents.params.latest.version
        self.check()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [RING, SOFT | {"trim_every": 2}, SOFT | COLD], ids=["ring", "soft", "cold"]
)
@pytest.mark.parametrize("seed", SEEDS)
def test_what_was_acknowledged_is_there_exactly_once(seed, options):
    run = TableRun(seed, options)
    # Every run passes the fill levels that matter: empty, exactly full, and wrapped.
    for size in (12, 1):
        ids = [next(run.ids) for _ in range(size)]
        run.shard.insert(request := insert_request(ids, ids, 1, ids[0]))
        run.check((ids, request))
    for turn in range(60):
        run.disk.is_full = turn % 20 >= 17
        run.rng.choices([run.change, run.save, run.crash], [10, 3, not run.disk.is_full])[0]()
    assert all(run.counts[what] for what in ("write", "sync", "rename", "size 0", "size 12"))
    print(f"\ncrash points: {run.points}")


class StepRun(TableRun):
    """Three interleaved streams of episodes. A writer goes on after steps that were lost."""

    def __init__(self, seed, options):
        self.labels = {}  # by id
        self.streams = [(name, 0) for name in range(3)]  # the episode's name, and its next position
        super().__init__(seed, options)

    def new_request(self, most, writer_id):
        ids, stream = [next(self.ids) for _ in range(self.rng.randint(1, most))], 0
        for each in ids:
            stream = self.rng.randrange(3) if self.rng.random() < 0.4 else stream
            (name, position), ends = self.streams[stream], self.rng.random() < 0.15
            self.labels[each] = (name, position, ends)
            self.streams[stream] = (name + 3, 0) if ends else (name, position + 1)
        labels = [self.labels[each] for each in ids]
        return ids, insert_request(ids, ids, writer_id, ids[0], labels)

    def restarts(self):
        for killed, unpowered in super().restarts():
            self.check_links(unpowered)
            yield killed, unpowered
            self.check_links(killed)  # which has been sent the unanswered request again
        self.check_links(self.shard)

    def check_links(self, shard):
        """Two live steps are linked if one follows the other in its episode, and only then."""
        found = shard.neighbours()
        ids = {self.labels[each][:2]: each for each in found}
        wanted = {
            each: (ids.get((name, at - 1)), ids.get((name, at + 1)))
            for (name, at), each in ids.items()
        }
        assert found == wanted
        assert shard.table.stats().episodes == sum(not before for before, _ in wanted.values())
        self.counts["links"] += sum(bool(before) for before, _ in wanted.values())


@pytest.mark.parametrize(
    ("seed", "options", "turns"),
    [
        pytest.param(0, SOFT | {"trim_every": 2}, 20, id="short"),
        *(
            pytest.param(seed, options, 60, marks=pytest.mark.slow, id=f"{seed}-{name}")
            for seed in SEEDS[1:]
            for name, options in {"ring": RING, "soft": SOFT | {"trim_every": 2}}.items()
        ),
    ],
)
def test_steps_keep_their_links_and_gain_no_others(seed, options, turns):
    run = StepRun(seed, options)
    for run.disk.is_full in (True, False, False):
        request = run.new_request(15, 1)
        assert bool(run.shard.insert(request[1]).unwritten) == run.disk.is_full
        run.check(request)
    for turn in range(turns):
        run.disk.is_full = turn % 20 >= 17
        run.rng.choices([run.change, run.save, run.crash], [10, 3, not run.disk.is_full])[0]()
    assert run.counts["links"] > 100
    print(f"\ncrash points: {run.points}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "seed", "turns"),
    [
        (TableRun, {}, 0, 25),
        *(
            pytest.param(kind, options, seed + 1, 70, marks=pytest.mark.slow)
            for seed in SEEDS
            for kind, options in ((TableRun, {}), (StepRun, {}), (StepRun, COLD))
        ),
    ],
)
def test_deleted_items_stay_gone_and_the_others_stay(kind, options, seed, turns):
    run = kind(seed, {"capacity": 40, "hard_capacity": 40} | options)
    run.deletions = 12
    for turn in range(turns):
        run.disk.is_full = turn % 30 >= 27
        run.rng.choices([run.change, run.save, run.crash], [10, 4, not run.disk.is_full])[0]()
    assert run.deleted
    assert run.counts["compacted"] or seed > 2  # not every run of a long series needs one
    print(f"\ncrash points: {run.points}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "has_steps", "must_happen"),
    [
        pytest.param(RING, False, "cleaned", id="writes"),
        pytest.param(RING | COLD | {"max_bytes": 6000}, True, "ended", id="cold steps"),
        pytest.param(RING | {"max_uses": 3}, False, "used", id="uses"),
        pytest.param(RING | {"evict": "priority", "max_uses": 4}, False, "used", id="priority"),
        pytest.param(RING | {"evict": "reservoir"}, False, "compacted", id="reservoir"),
    ],
)
@pytest.mark.parametrize("seed", SEEDS[1:])
def test_what_changes_about_items_lasts_and_is_never_torn(seed, options, has_steps, must_happen):
    run = ChangingRun(seed, options, has_steps, share=0.1 if seed == 1 else 0.6)
    for turn in range(60):
        run.disk.is_full = turn % 30 >= 27
        run.rng.choices([run.change, run.save, run.crash], [10, 4, not run.disk.is_full])[0]()
    assert run.counts[must_happen] or seed > 1
    print(f"\ncrash points: {run.points}")


class QueueRun(Crashes):
    """Two readers fetch ahead, use some of it, and give some back."""

    def __init__(self, seed, options):
        super().__init__(seed, {"sampler": "fifo", "capacity": 1000} | options)
        self.readers = [pb.Reader(id=1), pb.Reader(id=2)]
        self.held = [[], []]
        self.unused, self.doomed = set(), set()  # the second may be there until it is answered

    def check(self, request=None):
        for killed, unpowered in self.restarts():
            if request:
                killed.insert(request)
            found = [each for each in self.drained(killed) if each not in self.doomed]
            assert sorted(found) == sorted(self.unused)
            # Items may be delivered again or be lost, but never twice from now on, nor changed.
            left = self.drained(unpowered)
            assert len(set(left)) == len(left)

    def drained(self, shard):
        for reader in self.readers:
            shard.draw(0, pb.Reader(id=reader.id, used=reader.used, kept=reader.used))
        return shard.draw(shard.table.stats().size)

    def change(self):
        # The second reader is seldom heard, so that it holds items from far back.
        number, request = int(self.rng.random() < 0.1), None
        reader, held = self.readers[number], self.held[number]
        match self.rng.choices(range(5), [4, 5, 4, 1, 1])[0]:
            case 0:
                ids, request = self.new_request(8, 1)
                self.shard.insert(request)
                self.unused |= set(ids)
            case 1:
                held += self.shard.draw(3, reader)
                reader.kept = reader.used + len(held)
            case 2:
                self.unused -= set(held[:4])
                reader.used += len(held[:4])
                del held[:4]
            case 3:
                reader.kept = reader.used
                self.shard.draw(0, reader)
                held.clear()
            case 4:
                live = self.shard.items()
                self.doomed = {each for each in live if self.rng.random() < 0.3}
                assert self.shard.delete([live[each][0] for each in self.doomed]) == len(
                    self.doomed
                )
                self.unused -= self.doomed
        self.check(request)
        self.doomed = set()
        self.check()


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("options", [{}, COLD], ids=["in memory", "cold"])
def test_a_queue_delivers_each_item_once_whenever_it_is_killed(seed, options):
    run = QueueRun(seed, options)
    for turn in range(100):
        run.change()
        if turn % 7 == 0:
            run.shard.save()
            run.check()
        if turn % 31 == 30:
            run.start(run.disk.killed())
    assert run.counts["remove"]
    print(f"\ncrash points: {run.points}")


def test_a_reader_that_never_returns_does_not_keep_the_log_from_shrinking():
    shard = StoredShard(disk := Disk(), sampler="fifo", capacity=100)
    shard.insert(insert_request([1, 2, 3], [1, 1, 1], 1, 1))
    assert shard.draw(3, pb.Reader(id=9)) == [1, 2, 3]
    for each in range(10, 400):
        shard.insert(insert_request([each], [1], 1, each))
        shard.draw(1)
        shard.save()
    assert disk.root.size() < 6000
    shard = StoredShard(disk.killed(), sampler="fifo", capacity=100)
    assert shard.draw(3, pb.Reader(id=9)) == [1, 2, 3]


@pytest.mark.parametrize("frees_reserve", [True, False])
def test_a_queue_on_a_full_disk_neither_repeats_nor_loses(frees_reserve):
    options, reader, seen = {"sampler": "fifo", "capacity": 100}, pb.Reader(id=1), []
    shard = StoredShard(disk := Disk(), **options)
    shard.insert(insert_request(range(1, 10), range(9), 1, 1))
    disk.is_full, disk.frees_reserve = True, frees_reserve
    for _ in range(2):
        with contextlib.suppress(ar.Unavailable):
            seen += shard.draw(3, reader)
        reader.used = reader.kept = len(seen)
        with contextlib.suppress(OSError):
            shard.save()
    assert len(seen) == 6 * frees_reserve
    shard = StoredShard(disk.killed(), **options)
    assert seen + shard.draw(9 - len(seen), reader) == list(range(1, 10))


def test_after_a_failed_sync_nothing_more_is_acknowledged():
    shard = StoredShard(disk := Disk(), **RING)
    shard.insert(insert_request([1], [1]))
    disk.failing_syncs = True
    with pytest.raises(OSError, match="Input/output"):
        shard.save()
    disk.failing_syncs = False
    assert "Input/output error in a sync" in shard.insert(insert_request([2], [1])).unwritten
    assert shard.draw(2) == [1, 1]
