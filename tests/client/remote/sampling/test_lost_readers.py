"""A queue whose learner is killed, suspended or cut off; and updates for a shard that is away."""

import math
import signal
import sys

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._remote.sampling import update_queue
from apex_replay._remote.sampling.queue_lease import QueueLease
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server import Local
from support import contents, eventually, kill_shard, running, shard_of
from waiting import assert_times_out

READER = """if True:
    import sys, apex_replay as ar
    ar._remote.sampling.queue_lease._FIRST_LENGTH_S = 3
    learner = ar.Learner(sys.argv[1], batch_size=4, prefetch=int(sys.argv[2]))
    for _ in sys.stdin:
        batch = learner.sample()
        while learner._feed._prefetcher._lease.due_at(learner._feed.reader.progress) == 0:
            pass
        print(*batch.id, flush=True)
"""


def next_batch(reader):
    print(file=reader.stdin, flush=True)
    return [int(word) for word in reader.stdout.readline().split()]


def reading(address, prefetch=4):
    return running([sys.executable, "-c", READER, address, prefetch], stdin=-1)


@pytest.mark.slow
@pytest.mark.parametrize("also", [None, "a data directory and a killed shard"])
def test_a_killed_learner_s_prefetched_items_come_back_and_no_others(serve, tmp_path, also):
    server = serve(sampler="fifo", capacity=100, data_dir=also and tmp_path)
    with ar.Client(server.address) as client:
        client.insert({"id": np.arange(100)})
        with reading(server.address) as reader, reading(server.address, prefetch=0) as on_demand:
            assert next_batch(on_demand) == [0, 1, 2, 3]
            assert next_batch(reader) + next_batch(reader) == list(range(4, 12))
            eventually(lambda: client.info().size == 100 - 12 - 16)
            if also:
                client.trim()  # which waits for the disk
        if also:
            kill_shard(server)
        eventually(lambda: client.info().size >= 88)
        assert client.sample(88).id.tolist() == list(range(12, 100))
        assert client.info().size == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it cannot suspend a process")
def test_a_suspended_learner_hands_out_none_of_the_items_that_went_to_another(serve):
    address = serve(sampler="fifo", capacity=100).address
    with ar.Client(address) as client, reading(address) as reader:
        client.insert({"id": np.arange(100)})
        assert next_batch(reader) == [0, 1, 2, 3]
        eventually(lambda: client.info().size == 80)
        reader.send_signal(signal.SIGSTOP)
        eventually(lambda: client.info().size == 96)
        assert client.sample(6).id.tolist() == list(range(4, 10))
        reader.send_signal(signal.SIGCONT)
        assert next_batch(reader) + next_batch(reader) == list(range(10, 18))


class Queue:
    """A queue of 20 items, whose time passes only when a test says so."""

    def __init__(self, replay):
        self.client, self._shard = ar.Client(replay), replay._shard
        self._keys = self.client.insert({"id": np.arange(20)})

    def ask(self, count, reader_id=1, lease_s=5, **progress):
        reader = pb.Reader(id=reader_id, lease_s=lease_s, **progress)
        request = pb.SampleRequest(counts=[count] if count else [], reader=reader)
        keys = np.frombuffer(self._shard.sample(request)[0].keys, np.int64)
        return self._keys.searchsorted(keys).tolist()

    def wait(self, seconds):
        self._shard._shard.lapse_leases(seconds)
        info = self.client.info()
        assert info.size + info.sampled == 20
        return info.size


@pytest.fixture
def queue():
    with Local(sampler="fifo", capacity=20) as replay:
        yield Queue(replay)


def test_each_request_renews_a_lease_and_one_with_no_length_lasts(queue):
    queue.ask(2, reader_id=2, lease_s=0)
    queue.ask(6)
    assert queue.wait(4) == 12
    queue.ask(0, used=2, kept=6)
    assert (queue.wait(4), queue.wait(1), queue.wait(1000)) == (12, 16, 16)
    assert queue.ask(5, reader_id=3) == [4, 5, 6, 7, 8]


def test_what_a_reader_used_while_it_was_cut_off_is_not_drawn_again(queue):
    queue.ask(6)
    assert queue.wait(5) == 20
    assert queue.ask(3, used=4, kept=4) == [4, 5, 6]
    assert queue.wait(0) == 13


def test_many_other_readers_do_not_make_a_queue_forget_a_lease_that_is_to_lapse(queue):
    queue.ask(6)
    for other in range(2, 300):
        queue.ask(0, reader_id=other)
    assert queue.wait(5) == 20


def test_a_learner_reports_each_batch_at_once_and_renews_only_while_it_holds_some():
    lease, progress = QueueLease(), pb.Reader()
    assert lease.due_at(progress) == math.inf
    lease.begin_request(progress, 10)
    lease.note_answer(10.1)
    progress.kept = 4
    assert (lease.due_at(progress), lease.lapses_at, progress.lease_s) == (11, 14, 5)
    progress.used = 4
    assert lease.due_at(progress) == 0
    lease.begin_request(progress, 12)
    assert lease.due_at(progress) == 13  # in case it gets no answer
    lease.note_answer(12.1)
    assert lease.due_at(progress) == math.inf


def test_a_late_answer_renews_no_lease_and_makes_the_next_one_longer():
    lease, progress = QueueLease(), pb.Reader()
    lease.begin_request(progress, 0)
    lease.note_answer(0)
    progress.kept = 4
    lease.begin_request(progress, 3)
    lease.note_answer(6)
    assert lease.lapses_at == 4
    progress.kept = 0
    lease.begin_request(progress, 7)
    assert (lease.lapses_at, progress.lease_s) == (16, 10)


@pytest.mark.slow
def test_flush_applies_the_updates_of_a_shard_that_restarts_in_their_order(serve, tmp_path):
    server = serve(shards=2, data_dir=tmp_path, alpha=1, epsilon=0)
    with ar.Client(server.address) as client, ar.Learner(server.address) as learner:
        keys = client.insert({"id": np.arange(40)})
        learner.sample()
        kill_shard(server, 1)
        for priority in range(1, 31):
            learner.update(keys, np.full(40, priority))
            learner.sample()
        learner.flush()
        assert learner.dropped_updates == 0
        assert contents(server.address).priorities.tolist() == [30] * 40


@pytest.mark.slow
def test_flush_raises_once_for_updates_that_a_dead_shard_never_gets(peers, monkeypatch):
    addresses, start = peers
    servers = [start(index) for index in range(3)]
    with ar.Client(addresses[0]) as client, ar.Learner(addresses[0], batch_size=4) as learner:
        keys = client.insert({"id": np.arange(30)})
        learner.sample()
        servers[2].close()
        learner.update(keys, np.full(30, 5))
        eventually(lambda: client.info().mass == 5 * 20)
        assert_times_out(learner, learner.flush, "10 priority updates were dropped", ar.Unavailable)
        learner.flush()

        monkeypatch.setattr(update_queue, "_BACKLOG_KEYS", 4)
        learner.update(keys[shard_of(keys) == 2], np.ones(10))
        with pytest.raises(ar.Unavailable, match="10 priority updates were dropped"):
            learner.flush()
        assert learner.dropped_updates == 20
        learner.update(keys[shard_of(keys) == 2][:1], [1])  # which must not hold up the close
