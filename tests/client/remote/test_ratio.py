"""The samples-per-insert ratio."""

import json
import pickle
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import apex_replay as ar
from apex_replay import _deadlines as deadlines
from apex_replay._sampling import pacing
from apex_replay._sampling.pacing import Totals
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.replay_pb2_grpc import ReplayStub
from apex_replay_server.shard.arbitration import WriterFairness
from apex_replay_server.table.table_options import ShardPosition
from support import add_counting, contents, eventually, run_command, running, shard_of
from waiting import assert_times_out

pytestmark = pytest.mark.both


class Simulation:
    """Clients that read the shards' counters one at a time, in any order of events."""

    def __init__(self, rng, table, shards):
        self.rng, self.table = rng, table
        self.inserted, self.sampled = np.zeros(shards, int), np.zeros(shards, int)
        self.shares = rng.dirichlet(np.full(shards, 0.1))  # nearly all mass is on one shard

    def totals(self):
        return Totals(self.inserted.sum(), self.inserted.sum(), self.sampled.sum())

    def may_go(self, is_writer, totals, items):
        if is_writer:
            return pacing.may_insert(self.table, totals, items)
        is_ready = totals.size >= max(self.table.min_size, 1)
        return is_ready and pacing.batches_allowed(self.table, totals, items) > 0

    def client(self, is_writer, items):
        while True:
            inserted = sampled = 0
            for shard in self.rng.permutation(len(self.shares)):
                inserted, sampled = inserted + self.inserted[shard], sampled + self.sampled[shard]
                yield
            if not self.may_go(is_writer, Totals(inserted, inserted, sampled), items):
                continue
            if is_writer:
                self.inserted[self.rng.integers(len(self.shares))] += items
            else:
                for shard, count in enumerate(self.rng.multinomial(items, self.shares)):
                    self.sampled[shard] += count
                    yield


@pytest.mark.slow
@settings(max_examples=80)
@given(
    seed=st.integers(0, 2**32),
    ratio=st.sampled_from([0.1, 1, 2.5, 8, 64]),
    slack=st.sampled_from([1, 5, 100]),
    min_size=st.sampled_from([0, 1, 100]),
    shards=st.integers(1, 5),
    blocks=st.lists(st.integers(1, 40), min_size=1, max_size=4),
    batches=st.lists(st.integers(1, 64), min_size=1, max_size=3),
)
def test_in_simulation_it_holds_and_never_deadlocks(
    seed, ratio, slack, min_size, shards, blocks, batches
):
    rng, tolerance = np.random.default_rng(seed), int(np.ceil(max(ratio, 1) * slack))
    table = pb.TableSettings(samples_per_insert=ratio, ratio_tolerance=tolerance, min_size=min_size)
    world = Simulation(rng, table, shards)
    roles = [(True, items) for items in blocks] + [(False, items) for items in batches]
    clients = [world.client(*role) for role in roles]
    for _ in range(6):  # at first one side is much the faster, then another
        for index in rng.choice(len(clients), 400, p=rng.dirichlet(np.full(len(clients), 0.5))):
            next(clients[index])
            totals = world.totals()
            lead = pacing.lead(table, totals)
            assert lead <= tolerance + ratio * sum(blocks)
            assert not totals.sampled or lead >= -tolerance - sum(batches)
            assert any(world.may_go(is_writer, totals, items) for is_writer, items in roles)
    before = world.totals()
    for client in clients * (3 * shards + 1):
        next(client)
    assert world.totals() != before


@pytest.mark.slow
@pytest.mark.parametrize("slow_side", ["actors", "learners"])
def test_it_holds_over_shards_of_very_unequal_mass(serve, slow_side):
    address = serve(
        shards=3, min_size=300, samples_per_insert=4, ratio_tolerance=400, alpha=1
    ).address
    is_over, is_paused, leads = threading.Event(), threading.Event(), []

    def pause(side, seconds):
        return is_over.wait(None if is_paused.is_set() else seconds) if side == slow_side else False

    def act(_):
        with ar.Actor(address, n_step=1) as actor:
            for start in range(0, 10**6, 10):
                add_counting(actor, 10, start=start, priority=lambda _: 1e-3)
                if pause("actors", 0.05) or is_over.is_set():
                    return

    def learn(_):
        with ar.Learner(address, batch_size=50, prefetch=2, timeout=1) as learner:
            while not all(actor.done() for actor in actors):
                try:
                    batch = learner.sample()
                except ar.ReplayTimeout:
                    continue
                learner.update(batch, np.where(shard_of(batch.key) == 0, 1e3, 1e-3))
                pause("learners", 0.02)

    def has_run_long():
        # Counters only rise, so between two readings the lead lay between these bounds.
        first, second = client.info(), client.info()
        if first.sampled:
            leads.append(
                [4 * (a.inserted - 300) - b.sampled for a, b in ((first, second), (second, first))]
            )
        return second.sampled > 8000 and second

    with ThreadPoolExecutor(5) as pool, ar.Client(address) as client:
        actors = [pool.submit(act, number) for number in range(3)]
        learners = pool.map(learn, range(2))
        try:
            info = eventually(has_run_long, 100)
            is_paused.set()
            eventually(lambda: client.info().waiting not in (None, slow_side))
        finally:
            is_over.set()
        list(learners), [actor.result() for actor in actors]
    assert info.shards[0].sampled > 0.95 * info.sampled
    # In flight: for an actor, the 100 items that take the lead from 0 to the tolerance, or a batch.
    assert max(low for low, _ in leads) <= 400 + 3 * 4 * 100
    assert min(high for _, high in leads) >= -400 - 2 * 50


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("priority_fn", [None, lambda data: data["reward"]])
def test_one_loop_in_proportion_runs_even_at_the_tightest_tolerance(serve, priority_fn):
    address = serve(min_size=4, samples_per_insert=8, ratio_tolerance=8).address
    with (
        ar.Actor(address, n_step=1, priority_fn=priority_fn) as actor,
        ar.Learner(address, batch_size=8) as learner,
    ):
        add_counting(actor, 4)
        for t in range(4, 104):
            add_counting(actor, 1, start=t)
            assert learner.sample().obs.max() <= t
    assert len(contents(address).keys) == 104


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adds", "message"),
    [(1, "waiting for actors.*waiting thread adds"), (50, "for learners.*waiting thread samples")],
)
def test_one_loop_out_of_proportion_is_warned_that_its_wait_may_never_end(
    serve, monkeypatch, caplog, adds, message
):
    monkeypatch.setattr(deadlines, "_FIRST_NOTICE_S", 0.3)
    monkeypatch.setattr(deadlines, "_QUIET_S", 0)
    address = serve(shards=2, min_size=10, samples_per_insert=2, ratio_tolerance=40).address
    taken = 0

    def loop():
        nonlocal taken
        for turn in range(1000):
            for _ in range(adds if turn else 20):
                add_counting(actor, 1, start=taken)
                taken += 1
            next(learner)

    with ThreadPoolExecutor(1) as pool:
        with ar.Actor(address, timeout=None) as actor, ar.Learner(address, batch_size=8) as learner:
            looping = pool.submit(loop)
            eventually(lambda: re.search(f"{message}.*can never end", caplog.text))
            assert not looping.done()
        assert "closed" in str(looping.exception())
    assert sorted(contents(address).data["obs"]) == list(range(taken))


def test_a_learner_that_has_inserted_demonstrations_waits_for_actors_that_start_late(
    serve, monkeypatch, caplog
):
    monkeypatch.setattr(deadlines, "_FIRST_NOTICE_S", 0.1)
    address = serve(samples_per_insert=1, ratio_tolerance=10).address

    def learn():
        with (
            ar.Client(address) as client,
            ar.Learner(address, batch_size=10, timeout=None) as learner,
        ):
            client.insert({"x": np.arange(10)})
            return [next(learner) for _ in range(5)]

    with ThreadPoolExecutor(1) as pool, ar.Client(address) as late:
        learning = pool.submit(learn)
        eventually(lambda: "this wait can never end" in caplog.text or learning.done())
        late.insert({"x": np.arange(40)})
        assert len(learning.result()) == 5


@pytest.mark.slow
@pytest.mark.service_only
def test_a_wait_that_another_process_can_end_is_no_error(serve):
    address = serve(samples_per_insert=1, ratio_tolerance=8).address
    script = f"""if True:
        import time, apex_replay as ar
        with ar.Actor({address!r}, n_step=1) as actor:
            for t in range(4):
                actor.add(t, 0, 0, t + 1, True)
                actor.flush()
                print(flush=True)
                time.sleep(0.1)
    """
    with (
        ar.Actor(address, n_step=1) as actor,
        ar.Learner(address, batch_size=1, prefetch=0) as learner,
    ):
        add_counting(actor, 1, episode=1)
        actor.flush()
        with running([sys.executable, "-c", script]) as other:
            other.stdout.readline()
            assert sum(len(learner.sample()) for _ in range(12)) == 12


@pytest.mark.slow
@pytest.mark.service_only
def test_status_says_which_side_waits_and_a_held_actor_outlasts_its_timeout(serve):
    address = serve(samples_per_insert=1, ratio_tolerance=20).address
    with ar.Actor(address, timeout=0.3) as actor, ThreadPoolExecutor(1) as pool:
        adding = pool.submit(add_counting, actor, 200, episode=200)
        assert (
            "keeping 1 samples per insert; actors are waiting"
            in run_command("status", address).stdout
        )
        with ar.Learner(address, batch_size=10) as learner:
            for _ in range(21):
                learner.sample()
            adding.result()
            waiting = pool.submit(next, learner)
            report = json.loads(run_command("status", address, "--json").stdout)
            assert (report["waiting"], report["inserted"], report["sampled"]) == (
                "learners",
                200,
                210,
            )
            actor._guard.timeout_s = 20
            add_counting(actor, 5, episode=5)
            assert len(waiting.result()) == 10


@pytest.mark.slow
def test_a_client_that_is_held_times_out_with_the_reason(serve):
    with ar.Client(serve(samples_per_insert=1, ratio_tolerance=4).address) as client:
        assert_times_out(
            client,
            lambda: client.insert({"x": np.arange(50)}),
            r"waiting for learners.*ratio_tolerance 4",
        )
        with pytest.raises(ar.InvalidInput, match="both sides could wait"):
            client.sample(8)
        client.sample(4)
        assert_times_out(client, lambda: [client.sample(4) for _ in range(3)], "waiting for actors")
        assert client.info().inserted <= 5


@pytest.mark.slow
@pytest.mark.parametrize("hand_over", ["thread", "process"])
@pytest.mark.service_only
def test_an_actor_made_here_for_a_worker_is_waited_for(serve, hand_over):
    address = serve(samples_per_insert=1).address
    with ar.Actor(address) as actor, ar.Learner(address, timeout=0.3) as learner:
        worker = threading.Timer(60, actor.flush)
        worker.start() if hand_over == "thread" else pickle.dumps(actor)
        with pytest.raises(ar.ReplayTimeout, match=r"^gave up after 0.3 s"):
            learner.sample()
        worker.cancel()
        if worker.is_alive():
            worker.join()


def test_the_turn_goes_to_the_longest_wait_until_it_gets_on_or_goes():
    fairness = WriterFairness()
    asks = [  # the writer, its wait, the time, and whether it must yield
        (1, 0.0, 10.0, False),
        (2, 0.1, 10.1, False),
        (1, 0.0, 10.2, True),
        (1, 0.1, 10.3, True),
        (3, 5.0, 10.4, False),
        (2, 0.5, 10.5, True),
        (2, 1.5, 11.5, False),  # 3 has been silent for over a second
        (1, 1.4, 11.6, True),
    ]
    assert [fairness.must_yield(*ask[:3]) for ask in asks] == [ask[3] for ask in asks]
    fairness.note_insert(1)
    assert fairness.must_yield(1, 1.5, 11.7)
    fairness.note_insert(2)
    assert not fairness.must_yield(1, 1.6, 11.8)


@pytest.mark.service_only
def test_a_writer_leaves_room_for_one_that_has_waited_longer_and_then_has_its_own_turn(serve):
    address = serve(samples_per_insert=1, ratio_tolerance=20).address  # so blocks have 10 items
    with (
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(1) as pool,
        ar.Client(address) as writer,
    ):

        def other_asks(waited_s):
            request = pb.SampleRequest(sender=pb.Sender(id=1), writer_waited_s=waited_s)
            (response,) = ReplayStub(channel).Sample(request)
            return response

        assert not other_asks(100).writer_yields
        inserting = pool.submit(writer.insert, {"id": np.arange(30)})
        eventually(lambda: other_asks(100).stats.writers_wait)
        assert other_asks(100).stats.inserted == 10  # though the tolerance has room for 20

        eventually(lambda: other_asks(0).stats.inserted == 20)
        eventually(lambda: other_asks(0).writer_yields)
        writer.sample(30)
        assert len(inserting.result(20)) == 30


@pytest.mark.slow
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), shards=st.integers(2, 5), ratio=st.sampled_from([0.5, 4]))
def test_in_simulation_no_shard_takes_much_of_the_lead_away_or_brings_it(seed, shards, ratio):
    rng = np.random.default_rng(seed)
    table = pb.TableSettings(samples_per_insert=ratio, ratio_tolerance=40, min_size=1001)
    stats = [pb.Stats() for _ in range(shards)]
    shares = [ShardPosition(index, shards).portion(1001) for index in range(shards)]

    def totals(live):
        return Totals.of(table, [stats[index] for index in live])

    def run(live):
        masses, before = rng.dirichlet(np.full(len(live), 0.2)), totals(live)
        for turn in range(600):
            if pacing.may_insert(table, totals(live), 10):
                stats[live[turn % len(live)]].inserted += 10
                stats[live[turn % len(live)]].size += 10
            if totals(live).size < 1001 or not pacing.batches_allowed(table, totals(live), 16):
                continue
            lead, charges = (
                pacing.lead(table, totals(live)),
                pacing.charges(table, [stats[i] for i in live], 16),
            )
            for index, count, charge in zip(
                live, rng.multinomial(16, masses), charges, strict=True
            ):
                shard = stats[index]  # as replay.proto says
                shard.sampled += count
                shard.lead_offset += count - charge.charged
                if not shard.HasField("min_size_share"):
                    shard.min_size_share = shares[index]
                    shard.lead_offset += ratio * (shares[index] - charge.warm_up)
            assert pacing.lead(table, totals(live)) == lead - 16
        assert totals(live).sampled > before.sampled + 1000

    live = list(range(rng.integers(2), shards))  # one may be away from the start
    run(live)
    for _ in range(3):
        away = int(rng.integers(shards))
        run(list(range(shards)))
        live = list({*range(shards)} - {away})
        assert abs(pacing.lead(table, totals(live))) <= 3 * 40
        run(live)
        if rng.random() < 0.5:
            stats[away] = pb.Stats()
        assert abs(pacing.lead(table, totals(range(shards)))) <= 3 * 40
