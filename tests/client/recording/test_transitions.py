"""What an Actor of one environment stores."""

import itertools
import signal
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import apex_replay as ar
from reference import Step, assert_stored, episodes_of, transitions
from support import contents, emptied, eventually, no_timed_sealing, sealing_every

pytestmark = [pytest.mark.core, pytest.mark.both]


def cartpole_steps(limits):
    """An episode for each time limit."""
    rng, steps = np.random.default_rng(0), []
    for seed, limit in enumerate(limits):
        env = gym.make("CartPole-v1", max_episode_steps=limit)
        obs, has_ended = env.reset(seed=seed)[0], False
        while not has_ended:
            action, q_values = int(rng.integers(2)), rng.normal(size=2).astype(np.float32)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append(Step(obs, action, reward, next_obs, terminated, truncated, q_values))
            obs, has_ended = next_obs, terminated or truncated
    return steps


def count(actor, start, rewards, **each):
    """Adds steps whose observations count up. Keywords have a value for each step."""
    for i, reward in enumerate(rewards):
        options = {"terminated": False} | {name: values[i] for name, values in each.items()}
        actor.add(start + i, 0, reward, start + i + 1, **options)


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("n_step", [1, 3, 5])
def test_cartpole_equals_a_plain_reconstruction(address, n_step):
    steps = cartpole_steps([500, 1, 2, 14, 4, 500] * 100)
    ends = [(episode[-1].terminated, episode[-1].truncated) for episode in episodes_of(steps)]
    assert set(ends) == {(True, False), (False, True), (True, True)}
    assert len(steps) > 4096  # more than one block
    with ar.Actor(address, n_step=n_step, gamma=0.97) as actor:
        for step in steps:
            step.add_to(actor)
    assert_stored(address, [steps], transitions, n_step, 0.97)


# Rewards 1, 2, 4, 8 with gamma 1/2 and n 2; Q of the action taken is 10, 20, 30, 40.
@pytest.mark.parametrize(
    ("each", "reward", "discount", "priority"),
    [
        pytest.param(
            {"terminated": [0, 0, 0, 1]},
            [2, 4, 8, 8],
            [0.25, 0.25, 0, 0],
            [0.5, 6, 22, 32],
            id="terminated",
        ),
        pytest.param(
            {"truncated": [0, 0, 0, 1]},
            [2, 4, 8, 8],
            [0.25, 0.25, 0.25, 0.5],
            [0.5, 6, 12, 12],
            id="truncated, so the last Q stands in",
        ),
        pytest.param(
            {"next_q_values": [None, None, None, 100.0]},
            [2, 4, 8, 8],
            [0.25, 0.25, 0.25, 0.5],
            [0.5, 6, 3, 18],
            id="closed, with the next Q given",
        ),
        pytest.param(
            {"discount": [1, 0, 0.5, 1]},
            [2, 2, 6, 8],
            [0, 0, 0.125, 0.5],
            [8, 18, 19, 12],
            id="the environment's own discount",
        ),
        pytest.param(
            {"priority": [-7, None, 0, None], "terminated": [0, 1, 0, 1]},
            [2, 2, 8, 8],
            [0, 0, 0, 0],
            [7, 18, 0, 32],
            id="given priorities win",
        ),
        pytest.param(
            {"truncated": [0, 1, 0, 0]},
            [2, 2, 8, 8],
            [0.25, 0.5, 0.25, 0.5],
            [3, 8, 12, 12],
            id="no Q from the next episode",
        ),
    ],
)
def test_cases_worked_on_paper(address, each, reward, discount, priority):
    with ar.Actor(address, n_step=2, gamma=0.5) as actor:
        count(actor, 0, [1, 2, 4, 8], q_values=[10.0, 20.0, 30.0, 40.0], **each)
    stored = contents(address)
    assert stored.data["reward"].tolist() == reward
    assert stored.data["discount"].tolist() == discount
    assert stored.priorities.tolist() == priority


@pytest.mark.slow
@given(seed=st.integers(0, 2**32), n_step=st.integers(1, 6), seal_every=st.integers(1, 9))
def test_where_blocks_end_changes_nothing(shared_either, seed, n_step, seal_every):
    rng, steps, obs = np.random.default_rng(seed), [], np.zeros(20)
    address = emptied(shared_either)
    with sealing_every(seal_every), ar.Actor(address, n_step=n_step, gamma=0.9) as actor:
        for _ in range(50):
            if steps and rng.random() < 0.1:  # the caller resets, and may say so
                steps[-1].truncated |= not steps[-1].terminated
                obs = rng.random(20)
                if rng.random() < 0.5:
                    actor.end_episode()
            step = Step(
                *(obs, int(rng.integers(3)), rng.normal(), rng.random(20)),
                *(rng.random(2) < 0.1).tolist(),
                q_values=rng.normal(size=3) if rng.random() < 0.8 else None,
                next_q_values=rng.normal(size=3) if rng.random() < 0.2 else None,
                priority=rng.normal() if rng.random() < 0.2 else None,
                discount=rng.choice([1, 1, 0.5, 0]),
                extras={"life": rng.integers(3)},
            )
            step.add_to(actor)
            steps.append(step)
            obs = step.next_obs
    assert_stored(address, [steps], transitions, n_step, 0.9)


def test_flush_sends_finished_windows_only(client, address):
    with ar.Actor(address, n_step=3, gamma=0.5, keep_q_values=True) as actor:
        count(actor, 0, [0] * 4, q_values=[1.0, 2.0, 4.0, 8.0])
        actor.flush()
        assert client.info().size == 2
        count(actor, 4, [0], q_values=[16.0], terminated=[True])
        count(actor, 9, [0] * 2, q_values=[3.0, 5.0], next_q_values=[None, 7.0])
        count(actor, 20, [0], q_values=[6.0])
    stored = contents(address)
    assert stored.data["obs"].tolist() == [0, 1, 2, 3, 4, 9, 10, 20]
    assert stored.data["q_values"].tolist() == [1, 2, 4, 8, 16, 3, 5, 6]
    np.testing.assert_equal(stored.data["next_q_values"], [8, np.nan, 0, 0, 0, 7, 7, np.nan])
    assert stored.priorities[:2].tolist() == [0, 1]  # the second has 8 standing in for 16


@pytest.mark.service_only
def test_steps_arrive_with_no_flush(client, address):
    with ar.Actor(address, n_step=3) as actor:
        count(actor, 0, [1] * 5, terminated=[0, 0, 0, 0, 1])
        assert eventually(lambda: client.info().size) == 5
        count(actor, 0, [1] * 2)
        actor.end_episode()
        eventually(lambda: client.info().size == 7)


@no_timed_sealing()
def test_priority_fn_fills_in_once_a_block_in_the_callers_thread(address):
    calls = []

    def priority_fn(data):
        calls.append((len(data["obs"]), threading.current_thread()))
        return -10.0 * data["obs"][:, None]

    with ar.Actor(address, n_step=2, priority_fn=priority_fn) as actor:
        count(actor, 1, [0] * 4, priority=[None, 5, None, None])
    assert contents(address).priorities.tolist() == [10, 5, 30, 40]
    assert calls == [(4, threading.current_thread())]


def test_a_failing_priority_fn_loses_nothing(address):
    answers = [[2.0] * 3, [np.nan] * 3, [1.0]]
    with ar.Actor(address, priority_fn=lambda _: answers.pop()) as actor:
        count(actor, 0, [0] * 3, terminated=[0, 0, 1])
        for problem in ("must have 3 values", "must be finite"):
            with pytest.raises(ar.InvalidInput, match=f"priority_fn.*{problem}"):
                actor.flush()
    assert contents(address).priorities.tolist() == [2, 2, 2]


def test_with_no_priority_items_take_the_highest(client, address):
    with ar.Actor(address, n_step=1) as actor:
        for priority in (None, 9, None):
            count(actor, 0, [0], priority=[priority])
            actor.flush()
    assert contents(address).priorities.tolist() == [1, 9, 9]


def test_q_values_may_be_a_batch_of_one(address):
    with ar.Actor(address, n_step=1) as actor:
        actor.add(0, 1, 1, 1, True, q_values=np.array([[9.0, 4.0]]))
    assert contents(address).priorities.tolist() == [3]


@pytest.mark.slow
@no_timed_sealing()
def test_ctrl_c_at_any_moment_leaves_every_step_whole(shared_sharded_server):
    """Interrupts at each call in turn, which is where Python runs signal handlers."""
    for moment in itertools.count(1, 7):
        address, calls, taken = emptied(shared_sharded_server), itertools.count(), 0

        def interrupt(frame, event, _, calls=calls, moment=moment):
            if (
                event != "c_call"
                and "apex_replay" in frame.f_code.co_filename
                and next(calls) == moment
            ):
                signal.raise_signal(signal.SIGINT)

        with sealing_every(4), ar.Actor(address, gamma=1, timeout=20) as actor:
            try:
                for taken in range(7):
                    sys.setprofile(interrupt if taken else None)
                    actor.add(np.full(9, taken), taken, 1, np.full(9, taken + 1), False)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
        data = contents(address).data
        assert sorted(data["action"]) in (list(range(taken)), list(range(taken + 1)))
        assert (data["obs"] == data["action"][:, None]).all()
        assert (data["action"] + data["reward"] == data["next_obs"].T).all()
    assert moment > 300


def test_an_action_ruled_out_by_minus_infinity(address):
    with ar.Actor(address, n_step=1, gamma=0.5) as actor:
        actor.add(0, 1, 1, 1, False, q_values=[-np.inf, 2], next_q_values=[8, -np.inf])
    assert contents(address).priorities.tolist() == [3]
