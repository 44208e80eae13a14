"""Stacks of frames, which overlap in an actor's log, are stored as if they did not."""

import functools
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording import kernels, step_tables
from apex_replay_server import Local
from support import assert_same, contents, native

FRAME = (32, 33)
ACTORS = [
    functools.partial(ar.Actor, n_step=3),
    functools.partial(ar.Actor, priority_fn=lambda data: 1 + data["next_obs"].sum((1, 2, 3))),
    functools.partial(ar.SequenceActor, length=6, period=4),
    ar.StepActor,
]


def play(actor, seed, depth):
    """Mostly a stack that moves on by a frame; but also blank screens, jumps, ends and breaks."""
    rng = np.random.default_rng(seed)

    def frames(count):
        return rng.integers(256, size=(count, *FRAME), dtype=np.uint8) * (rng.random() < 0.8)

    def reset():
        return rng.choice([frames(1).repeat(depth, axis=0), frames(depth)])

    obs = reset()
    for time in range(400):
        next_obs = np.concatenate([obs[1:], frames(1)])
        if rng.random() < 0.1:
            next_obs[tuple(rng.integers(next_obs.shape))] ^= 1
        terminated, is_broken, is_flushed, needs_cast = rng.random(4) < 0.04
        given = (
            next_obs.astype(np.int64) if needs_cast and time else next_obs
        )  # for the Python path
        actor.add(obs, time, 1.0, given, bool(terminated))
        obs = reset() if terminated or is_broken else next_obs
        if is_flushed and time > 200:
            actor.flush()


def stored(make, seed, depth):
    with Local() as replay:
        with make(replay) as actor:
            play(actor, seed, depth)
        return contents(replay)


@pytest.mark.core
@pytest.mark.parametrize("depth", [2, 4])
@pytest.mark.parametrize("seed", range(len(ACTORS)))
def test_items_are_those_of_a_log_with_a_row_for_each_stack(seed, depth):
    found = stored(ACTORS[seed], seed, depth)
    with mock.patch.object(step_tables, "_MAX_STACKED_FRAMES", 1):
        wanted = stored(ACTORS[seed], seed, depth)
    assert_same(found.data, wanted.data)
    assert_same(found.priorities, wanted.priorities)


def test_a_stack_that_moves_on_adds_one_frame_to_the_log():
    frames = np.random.default_rng(0).integers(256, size=(24, *FRAME), dtype=np.uint8)
    with mock.patch.object(kernels, "active", native(kernels)), Local() as replay:
        with ar.Actor(replay) as actor:
            for time in range(20):
                actor.add(frames[time : time + 4], 0, 0, frames[time + 1 : time + 5], False)
            rows = actor._sender._recorder.log.tables()[-1][1]
    assert rows == 3 * 4 + 19  # the stack of zeros, and both of the first step
