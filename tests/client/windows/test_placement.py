"""An episode stays on one shard, the shards fill evenly, and a lost shard links no wrong steps."""

import itertools
import threading

import numpy as np
import pytest

import apex_replay as ar
from histories import assert_windows, make_episodes
from support import add_counting, eventually, free_port, kill_shard, sealing_every

WINDOWS = [ar.NStep(4, 0.9), ar.Sequence(6, 3), ar.Sequence(3, 1, whole=True)]


def sizes(client):
    return np.array([shard.size for shard in client.info().shards])


def test_one_writer_fills_the_shards_to_within_an_episode(sharded_address, sharded_client):
    lengths = np.random.default_rng(0).integers(1, 120, 60).tolist()
    with sealing_every(50), ar.StepActor(sharded_address) as actor:
        for step in itertools.chain(*make_episodes(lengths)):
            step.add_to(actor)
    assert np.ptp(sizes(sharded_client)) <= max(lengths)
    assert sharded_client.info().episodes == len(lengths)


def test_clients_that_each_insert_one_episode_take_turns(sharded_address, sharded_client):
    for _ in range(12):
        with ar.Client(sharded_address) as client:
            client.insert({"x": np.arange(10)}, episode=0)
    assert sizes(sharded_client).tolist() == [40, 40, 40]


@pytest.mark.parametrize("length", [50, 10**9])
def test_environments_whose_episodes_start_together_are_spread(
    sharded_address, sharded_client, length
):
    envs = np.arange(32)
    with (
        sealing_every(320),
        ar.StepActor(sharded_address, num_envs=32, autoreset="disabled") as actor,
    ):
        for t in range(600):
            obs = envs + t % length
            actor.add(obs, envs, 0.0, obs + 1, t % length == length - 1)
    assert np.ptp(sizes(sharded_client)) <= min(length, 600)
    assert sharded_client.info().episodes == 32 * -(-600 // length)


def test_an_actor_that_starts_before_its_service_spreads_its_episodes(serve):
    port = free_port()
    with ar.StepActor(f"127.0.0.1:{port}", timeout=30) as actor, sealing_every(40):
        adding = threading.Thread(target=add_counting, args=(actor, 120, 0, 10))
        adding.start()
        eventually(lambda: actor._sender._recorder)
        with ar.Client(serve(port=port, shards=2).address) as client:
            adding.join()
            actor.flush()
            assert sizes(client).tolist() == [60, 60]


@pytest.mark.slow
def test_an_episode_goes_on_elsewhere_while_its_shard_is_down(peers):
    addresses, start = peers
    servers, address = [start(index) for index in range(3)], ",".join(addresses)
    (episode,) = make_episodes([90], "stack")
    with sealing_every(7), ar.StepActor(address, timeout=2) as actor, ar.Client(address) as client:
        for step in episode[:40]:
            step.add_to(actor)
        actor.flush()
        servers[lost := int(sizes(client).argmax())].close()
        actor._backend.cluster.describe(actor._backend.cluster.shards, actor._guard.deadline())
        for step in episode[40:65]:
            step.add_to(actor)
        actor.flush()
        start(lost)
        eventually(lambda: len(actor._backend.cluster.live()) == 3)
        for step in episode[65:]:
            step.add_to(actor)
    with ar.Client(address) as client:
        assert sorted(sizes(client)) == [0, 0, 50]
    assert_windows(address, [episode], WINDOWS)


@pytest.mark.slow
@pytest.mark.parametrize("is_stored", [True, False])
def test_an_episode_goes_on_through_a_kill(serve, tmp_path, is_stored):
    server = serve(**({"data_dir": tmp_path} if is_stored else {}))
    episodes = make_episodes([30, 50], "vector")
    with sealing_every(7), ar.StepActor(server.address) as actor:
        for index, step in enumerate(itertools.chain(*episodes)):
            if index in (11, 45):
                actor.flush()
                kill_shard(server)
            step.add_to(actor)
    with ar.Client(server.address) as client:
        assert client.info().size == (80 if is_stored else 35)
    assert_windows(server.address, episodes, WINDOWS)
