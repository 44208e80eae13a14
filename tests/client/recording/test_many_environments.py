"""Thousands of environments, whose episodes end at different steps."""

from unittest import mock

import numpy as np
import psutil
import pytest

import apex_replay as ar
from apex_replay._recording import kernels, steplog
from apex_replay._recording.kernels import twin
from apex_replay_core.codec import kernels as block_kernels
from apex_replay_server import Local
from reference import Step, expected, sequences, transitions
from support import assert_same, contents, native, rows, shard_pids

pytestmark = pytest.mark.both


def play(actor, envs, steps, width=12, with_q=True):
    """As a same-step simulator. Returns a function that gives one environment's steps."""
    rng = np.random.default_rng(0)
    obs = rng.standard_normal((steps + 1, envs, width), np.float32)
    final, q = -obs[1:], rng.standard_normal((steps, envs, 3))
    reward, flags = rng.standard_normal((steps, envs)), rng.random((2, steps, envs)) < 0.03
    action, has_q = rng.integers(3, size=(steps, envs)), with_q & (rng.random(steps) < 0.8)
    for t in range(steps):
        given = {"q_values": q[t]} if has_q[t] else {}
        step = (obs[t], action[t], reward[t], obs[t + 1], *flags[:, t])
        actor.add(*step, extras={"env": np.arange(envs)}, info={"final_obs": final[t]}, **given)

    def steps_of(env):
        return [
            Step(
                *(obs[t, env], action[t, env], reward[t, env]),
                *((final[t] if flags[:, t, env].any() else obs[t + 1])[env], *flags[:, t, env]),
                q_values=q[t, env] if has_q[t] else None,
                extras={"env": np.int64(env)},
            )
            for t in range(steps)
        ]

    return steps_of


def check(address, steps_of, envs, make, *settings):
    stored = contents(address)
    owners = stored.data["extras"]["env"].reshape(len(stored.keys), -1).max(axis=1)
    for env in envs:
        items, errors = expected(steps_of(env), make, *settings)
        assert_same(rows(stored.data, owners == env), items)
        is_known = ~np.isnan(errors)
        np.testing.assert_allclose(
            stored.priorities[owners == env][is_known], errors[is_known], 1e-12
        )
    return owners


@pytest.mark.slow
def test_4096_environments_give_each_one_its_own_items(address):
    with ar.Actor(address, gamma=0.9, num_envs=4096, autoreset="same_step") as actor:
        steps_of = play(actor, 4096, 40)
    owners = check(address, steps_of, [*range(0, 4096, 97), 4095], transitions, 3, 0.9)
    assert (np.bincount(owners) == 40).all()


@pytest.mark.core
@pytest.mark.parametrize("group_steps", [1, 50])
def test_the_groups_of_a_seal_leave_out_no_environment(address, monkeypatch, group_steps):
    monkeypatch.setattr(steplog, "_GROUP_STEPS", group_steps)
    options = {"length": 4, "period": 2, "burn_in": 1, "num_envs": 7, "autoreset": "same_step"}
    with ar.SequenceActor(address, **options) as actor:
        steps_of = play(actor, 7, 150, with_q=False)
    check(address, steps_of, range(7), sequences, 4, 2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [{}, {"samples_per_insert": 1, "ratio_tolerance": "1M"}], ids=str)
def test_a_table_smaller_than_a_seal_keeps_items_of_every_environment(serve, ratio):
    address = serve(capacity=8000, hard_capacity=8000, **ratio).address
    with ar.Actor(address, n_step=1, num_envs=1000, autoreset="same_step") as actor:
        play(actor, 1000, 30)
    assert np.bincount(contents(address).data["extras"]["env"], minlength=1000).min() >= 6


@pytest.mark.service_only
def test_a_small_table_does_not_shrink_what_an_actor_holds_while_its_shard_is_silent(serve):
    server = serve(capacity=1000)
    with ar.Actor(server.address, num_envs=20, autoreset="same_step", timeout=5) as actor:
        play(actor, 20, 1)
        (shard := psutil.Process(shard_pids(server)[0])).suspend()
        try:
            play(actor, 20, 200)
        finally:
            shard.resume()
    assert ar.Client(server.address).info().inserted == 20 * 201


def test_an_observation_is_stored_about_once():
    with Local() as replay, ar.Client(replay) as client:
        with ar.Actor(replay, num_envs=2048, autoreset="same_step") as actor:
            play(actor, 2048, 64, width=48)
        record_bytes, frame_bytes = 8 + 8 + 10 + 8, 12 + 192
        assert client.info().size_bytes / (2048 * 64) < record_bytes + 1.2 * frame_bytes


def test_c_and_numpy_make_the_same_items_and_priorities():
    results = []
    for own, of_blocks in ((native(kernels), native(block_kernels)), (twin, block_kernels.twin)):
        with (
            mock.patch.object(kernels, "active", own),
            mock.patch.object(block_kernels, "active", of_blocks),
            Local() as replay,
        ):
            with ar.Actor(replay, n_step=5, gamma=0.97, num_envs=9, autoreset="same_step") as actor:
                play(actor, 9, 200)
            with ar.Client(replay) as client:
                results.append((*contents(replay)[1:3], client.info().size_bytes))
    assert_same(results[0][:2], results[1][:2])
    assert results[0][2] == results[1][2]
