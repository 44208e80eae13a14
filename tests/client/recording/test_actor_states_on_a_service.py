"""With a snapshot of a service and its actors' states, each item counts once after a resume."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local, Server
from support import contents, eventually, free_port, run_command

pytestmark = pytest.mark.slow
ENVS, STEPS = 6, 20
OPTIONS = {"num_envs": ENVS, "autoreset": "disabled"}
EVERY_OBS = sorted(100 * env + t for env in range(ENVS) for t in range(STEPS))
# a: add some steps, w: wait until those are stored, s: snapshot, d: state_dict, f: flush, c: close
ORDERS = ["asd", "ads", "awsd", "awdfs", "awsfd", "adcs", "awsawd", "awsawafd", "awdsac"]


def make(kind, address, table, **more):
    if kind == "steps":
        return ar.StepActor(address, table=table, **OPTIONS, **more)
    return ar.Actor(address, n_step=3, table=table, **OPTIONS, **more)


def add(actor, start, stop):
    for t in range(start, stop):
        obs = 100 * np.arange(ENVS) + t
        actor.add(obs, obs % 2, 1.0, obs + 1, np.full(ENVS, t == STEPS - 1))


def snapshot_elsewhere(address, folder):
    """Another process knows nothing of this one's actors, so it has none of them flush."""
    done = run_command("snapshot", address, str(folder))
    assert done.returncode == 0, done.stderr


class Stopping:
    """An actor with a table of its own, which does its part of an order."""

    def __init__(self, kind, order, address):
        self.kind, self.order, self.table = kind, order, f"{kind}-{order}"
        self.actor = make(kind, address, self.table)
        self.client = ar.Client(address, table=self.table)
        self.steps = 0

    def do(self, actions):
        for action in actions:
            if action == "a":
                add(self.actor, self.steps, self.steps + 5)
                self.steps += 5
            elif action == "w":
                eventually(lambda: self.client.info().size >= ENVS * (self.steps - 3))
            elif action == "d":
                self.state = self.actor.state_dict()
                self.saved_steps = self.steps
            else:
                {"f": self.actor.flush, "c": self.actor.close}[action]()


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """One snapshot of two shards, and an actor for each order around it."""
    folder = tmp_path_factory.mktemp("stopped") / "replay"
    cases = [(kind, order) for kind in ("steps", "transitions") for order in ORDERS]
    tables = {f"{kind}-{order}": {} for kind, order in cases}
    with Server(port=0, shards=2, tables=tables) as server:
        actors = [Stopping(kind, order, server.address) for kind, order in cases]
        for each in actors:
            each.do(each.order.partition("s")[0])
        snapshot_elsewhere(server.address, folder)
        for each in actors:
            each.do(each.order.partition("s")[2])
            each.actor.close()
            each.client.close()
    return folder, actors


@pytest.mark.parametrize("shards", [2, 3])
def test_each_item_counts_once_and_episodes_go_on(stopped, shards):
    folder, actors = stopped
    with Server(port=0, shards=shards, restore=folder) as server:
        for each in actors:
            with make(each.kind, server.address, each.table) as actor:
                actor.load_state_dict(each.state)
                add(actor, each.saved_steps, STEPS)
            found = contents(server.address, table=each.table)
            obs = found.data["obs"]
            assert sorted(obs) == EVERY_OBS, each.table
            if each.kind == "steps":
                with ar.Client(server.address, table=each.table) as client:
                    episodes = client.info().episodes
                    windows = client.sample(200, window=ar.Sequence(3)).data
                assert episodes == ENVS if shards == 2 else ENVS <= episodes <= 3 * ENVS, each.table
                assert (np.diff(windows["obs"])[windows["mask"]] == 1).all()
            elif "cs" not in each.order:
                steps = np.minimum(STEPS - obs % 100, 3)
                assert (found.data["next_obs"] == obs + steps).all(), each.table


def test_an_actor_may_add_all_through_the_snapshot_and_a_data_directory_works_too(tmp_path):
    def add_endless(actor, t):
        obs = np.arange(ENVS) * 10**6 + t
        actor.add(obs, obs % 2, 1.0, obs + 1, np.zeros(ENVS, bool))

    steps = 0
    with Server(port=0, shards=2, data_dir=tmp_path / "data") as server:
        with make("transitions", server.address, "replay") as actor, ThreadPoolExecutor(1) as pool:
            snapshot = pool.submit(snapshot_elsewhere, server.address, tmp_path / "replay")
            while wait([snapshot], timeout=0.005).not_done or steps < 3:
                add_endless(actor, steps)
                steps += 1
            snapshot.result()
            actor.flush()
            state = actor.state_dict()
    for source in ({"restore": tmp_path / "replay"}, {"data_dir": tmp_path / "data"}):
        with Server(port=0, shards=2, **source) as server:
            with make("transitions", server.address, "replay") as actor:
                actor.load_state_dict(state)
                add_endless(actor, steps)
            obs = contents(server.address).data["obs"]
        assert sorted(obs) == [env * 10**6 + t for env in range(ENVS) for t in range(steps + 1)]


def test_a_state_waits_for_no_service_and_keeps_what_was_never_sent():
    for kind in ("steps", "transitions"):
        actor = make(kind, f"127.0.0.1:{free_port()}", "replay", timeout=0.1)
        add(actor, 0, 9)
        state = actor.state_dict()
        with pytest.raises(ar.Unavailable):
            actor.close()
        with Local() as replay:
            with make(kind, replay, "replay") as actor:
                actor.load_state_dict(state)
                add(actor, 9, STEPS)
            assert sorted(contents(replay).data["obs"]) == EVERY_OBS


def test_blocks_that_the_ratio_held_count_once_whether_or_not_they_arrived(tmp_path):
    with Server(port=0, shards=2, samples_per_insert=1, ratio_tolerance=30, min_size=1) as server:
        actor = make("transitions", server.address, "replay")
        client = ar.Client(server.address)
        add(actor, 0, 7)
        actor.flush()
        add(actor, 7, 9)
        state = actor.state_dict()
        eventually(lambda: actor._sender.writer.backlog.progress.is_held)
        before = client.info().inserted
        snapshot_elsewhere(server.address, tmp_path / "held")
        while actor._sender.writer.backlog.items():
            client.sample(1)
        assert client.info().inserted > before
        snapshot_elsewhere(server.address, tmp_path / "arrived")
        actor.close()
    for name in ("held", "arrived"):
        unpaced = {"samples_per_insert": None, "ratio_tolerance": None}
        with Server(port=0, shards=2, restore=tmp_path / name, **unpaced) as server:
            with make("transitions", server.address, "replay") as actor:
                actor.load_state_dict(state)
                add(actor, 9, STEPS)
            assert sorted(contents(server.address).data["obs"]) == EVERY_OBS, name
