"""The C way of a step into an actor's log, against the Python way, for any arguments."""

import random
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay import _trajectory
from apex_replay._base.step_sender import StepSender
from apex_replay._inputs.autoreset import DeclaredMode
from apex_replay._trajectory import fast_path, recorder
from support import native

ODD = [None, np.nan, -np.inf, 1e39, 1e61, -1, 2, 7, 2**70, 0.5, True, "1", [1], np.float16(1)]
ODD += [np.datetime64(1, "s"), np.uint8(1), np.ones(2), np.ones((3, 1)), np.ones((3, 4, 1)), 1j]


def steps(rng, mode, envs):
    """Mostly what an environment would give, in many spellings, and now and then something else."""
    rows = (envs,) if envs else ()
    values = np.random.default_rng(rng.randrange(2**32))

    def spelled(array, *dtypes):
        array = np.asarray(array, rng.choice(dtypes))
        return array if rows else rng.choice([array, array[()], array.tolist()])

    obs, ended = np.zeros((*rows, 2), np.float32), np.zeros(rows, bool)
    while True:
        resets = ended & (mode == "next_step")
        if (ended.any() and mode == "disabled") or rng.random() < 0.02:
            obs = np.where(ended[..., None] | (rng.random() < 0.2), obs + 1, obs)
        next_obs = values.integers(3, size=obs.shape).astype(np.float32)
        flags = (values.random((2, *rows)) < 0.1) & ~resets
        q_values = values.choice([-np.inf, *range(40)], (2, *rows, *rng.choice([(), (1,), (4,)])))
        step = {
            "obs": obs,
            "action": spelled(values.integers(4, size=rows), "i8"),
            "reward": spelled(values.integers(3, size=rows) * ~resets, "f8", "f4", "i8", "i4"),
            "next_obs": next_obs,
            "terminated": spelled(flags[0], bool, bool, "i8", "f4"),
            "truncated": spelled(flags[1], bool),
            "q_values": rng.choice([None, q_values[0], q_values[0].astype(np.float32)]),
            "next_q_values": rng.choice([None, q_values[1]]),
            "priority": rng.choice([None, 2.5, spelled(values.random(rows), "f4")]),
            "discount": rng.choice([1.0, 1, spelled(values.random(rows), "f8")]),
            "info": {"final_obs": next_obs + 5} if mode == "same_step" and flags.any() else {},
        }
        if rng.random() < 0.25:
            name = rng.choice(list(step))
            like = np.asarray(step[name] if name != "info" and step[name] is not None else 0)
            others = [
                like.astype(">f4"),
                like.repeat(2).reshape(*like.shape, 2)[..., 0],
                like[None],
            ]
            step[name] = rng.choice(ODD + others * 3)
        if (yield step):
            obs, ended = next_obs, flags.any(axis=0)


def outcome(actor, step):
    try:
        actor.add(**step)
    except ar.InvalidInput as error:
        return str(error)
    log = actor._sender._recorder.log
    made = log.steps()
    return (
        str(made.rows.tolist()),
        made.observations(np.arange(made.zero_obs_at))[0].arrays().tolist(),
        made.carried("action", np.arange(len(made.rows)))[0].tolist(),
        [np.asarray(table).tolist() for table in log.tables()[3:]],
        actor._autoreset and np.array(actor._autoreset.flags).tolist(),
    )


@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled", DeclaredMode("next_step")])
def test_both_ways_give_the_same_log_or_the_same_error(mode, envs, monkeypatch):
    adder, taken = native(_trajectory).adder, []
    monkeypatch.setattr(StepSender, "_table_schema", lambda _: None)
    monkeypatch.setattr(StepSender, "_tick", lambda _: 60)
    monkeypatch.setattr(StepSender, "_finish", lambda *_: None)

    def counting(*arguments):
        add = adder(*arguments)
        return lambda *step: taken.append(add(*step)) or taken[-1]

    monkeypatch.setattr(fast_path.kernels, "choose", lambda *_: mock.Mock(adder=counting))
    for seed in range(25):
        options = {"num_envs": envs, "autoreset": mode}
        with (
            ar.Actor("127.0.0.1:1", **options) as fast,
            ar.Actor("127.0.0.1:1", **options) as plain,
        ):
            source, was_taken = steps(random.Random(seed), getattr(mode, "name", mode), envs), None
            for _ in range(50):
                step = source.send(was_taken)
                with mock.patch.object(recorder, "fast_path_into", return_value=fast_path.never):
                    wanted = outcome(plain, step)
                assert outcome(fast, step) == wanted, (seed, step)
                was_taken = not isinstance(wanted, str)
    assert sum(taken) > 200
    assert not all(taken)
