"""The C path of a step into an actor's log against the Python path, on generated nests."""

import os
import random
from collections import OrderedDict, namedtuple
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._recording import kernels
from apex_replay._recording.autoreset import DeclaredMode
from apex_replay._recording.kernels import twin
from apex_replay._recording.recorder import Recorder
from apex_replay._recording.step_sender import StepSender
from apex_replay_server import Local
from support import map_nest, native

ODD = [None, np.nan, -np.inf, 1e39, 1e61, -1, 2, 7, 2**70, 0.5, True, "1", [1], np.float16(1), 0.1]
ODD += [np.datetime64(1, "s"), np.uint8(1), np.ones(2), np.ones((3, 1)), np.ones((3, 4, 1)), 1j]
ODD += [{}, (), {"a": 1}, (1, 2), np.array([None] * 3), [{}] * 3, b"x", np.bytes_(b"x"), 2**53 + 1]
ODD += [np.array(255, np.uint8).view(bool), np.full(3, 2, np.uint8).view(bool)]
DTYPES = ["f4", "f4", "f8", "f8", "i8", "i8", "i4", "u1", "u8", "?", "f2", "c8"]
SHAPES = [(), (), (1,), (3,), (2, 2), (0,)]
FINAL_NAMES = ["final_obs", "final_observation", "terminal_observation"]
Pair = namedtuple("Pair", "first second")


class Tensor:
    """As much of PyTorch's as is used. The slow tests have the real one."""

    def __init__(self, array, needs_grad):
        self._array, self._needs_grad, self.dtype = array, needs_grad, f"torch.{array.dtype}"

    def detach(self):
        raise NotImplementedError

    def numpy(self, force=False):
        if self._needs_grad and not force:
            raise RuntimeError("requires grad")
        return self._array


def template(rng, depth=0):
    """A nest with an array of zeros for each leaf."""
    if depth > 1 or rng.random() < 0.5:
        return np.zeros(rng.choice(SHAPES), rng.choice(DTYPES))
    children = [template(rng, depth + 1) for _ in range(rng.choice([0, 1, 2, 2, 3]))]
    return tuple(children) if rng.random() < 0.4 else dict(zip("cab", children, strict=False))


class Environment:
    """Gives mostly right steps, in many spellings, and with chance `oddness` a wrong argument."""

    def __init__(self, seed, kind, mode, envs, oddness):
        self.rng, self.values = random.Random(seed), np.random.default_rng(seed)
        self.kind, self.mode, self.envs, self.oddness = kind, mode, envs, oddness
        rng = self.rng
        self.obs_like = rng.choice(
            [np.zeros(4), (np.zeros(4), template(rng)), {"x": np.zeros(4), "a": template(rng)}]
        )
        self.likes = {"action": rng.choice([np.zeros((), "i8"), template(rng)])}
        for name in ("extras", "state") if kind is ar.SequenceActor else ("extras",):
            if rng.random() < 0.5:
                self.likes[name] = template(rng)
        self.q_shape = rng.choice(
            [(), (1,), (4,)] if _is_index(self.likes["action"]) else [(), (1,)]
        )
        self.keeps_q = kind is ar.Actor and rng.random() < 0.3
        self.reward_shape = () if self.keeps_q else rng.choice([(), (), (), (1,), (3,), (2, 2)])
        self.is_partial = bool(envs) and rng.random() < 0.4
        self.obs = [self.made(self.obs_like, ()) for _ in range(envs or 1)]
        self.ended, self.is_first = np.zeros(envs or 1, bool), True

    def made(self, like, rows):
        def leaf(zeros):
            high = 1000 if zeros.shape == (4,) else 4
            return np.asarray(self.values.integers(high, size=rows + zeros.shape), zeros.dtype)

        return map_nest(leaf, like)

    def spelled(self, nest):
        rng = self.rng
        if isinstance(nest, dict):
            items = [(name, self.spelled(child)) for name, child in nest.items()]
            return rng.choice([dict, dict, OrderedDict])(rng.sample(items, len(items)))
        if isinstance(nest, tuple):
            children = tuple(map(self.spelled, nest))
            return Pair(*children) if len(nest) == 2 and rng.random() < 0.3 else children
        nest = np.asarray(nest)
        strided = nest.repeat(2).reshape(*nest.shape, 2)[..., 0]
        ways = [nest, nest, nest[()], strided, Tensor(nest, False), Tensor(strided, True)]
        if nest.size and nest.dtype in (np.float64, np.int64, np.bool_):
            ways += [nest.tolist()] * 2
        return rng.choice(ways)

    def column(self, values, *dtypes):
        array = np.asarray(values, self.rng.choice(dtypes))
        shapes = [(-1,), (-1,), (-1, 1)] if self.envs else [(), (), (), (1,), (1, 1)]
        return self.spelled(array.reshape(self.rng.choice(shapes)))

    def step(self):
        rng, values = self.rng, self.values
        ids = list(range(self.envs or 1))
        if self.is_partial and not self.is_first:
            ids = rng.sample(ids, rng.randint(1, len(ids)))
        rows = (len(ids),) if self.envs else ()
        resets = self.ended[ids] & (self.mode == "next_step")
        flags = (values.random((2, len(ids))) < 0.1) & ~resets
        ends, obs = flags.any(axis=0), [self.obs[env] for env in ids]
        for row, env in enumerate(ids):
            if (
                self.ended[env] and self.mode in ("disabled", None)
            ) or rng.random() < self.oddness / 10:
                obs[row] = self.made(self.obs_like, ())
        next_obs = [self.made(self.obs_like, ()) for _ in ids]
        step = {name: self.spelled(self.made(like, rows)) for name, like in self.likes.items()}
        step |= {
            "obs": self.spelled(self.joined(obs)),
            "next_obs": self.spelled(self.joined(next_obs)),
            "reward": self.column(
                values.integers(3, size=len(ids)) * ~resets, "f8", "f4", "i8", "i4"
            ),
            "terminated": self.column(flags[0], bool, bool, "i8", "f4", "u1"),
            "truncated": self.column(flags[1], bool),
            "priority": rng.choice([None, 2.5, self.column(values.random(len(ids)), "f4")]),
            "info": self.info(ids, flags),
        }
        if self.kind is ar.Actor:
            choices = [*range(40), *[-np.inf] * bool(self.oddness)]
            q, next_q = map(
                self.spelled, values.choice(choices, (2, *rows, *self.q_shape)).astype(float)
            )
            step["q_values"] = q if self.keeps_q else rng.choice([None, q])
            step["next_q_values"] = rng.choice([None, next_q])
            step["discount"] = rng.choice([1.0, 1, self.column(values.random(len(ids)), "f8")])
        if shape := self.reward_shape:
            rewards = values.integers(3, size=(len(ids), *shape)).astype(
                rng.choice(["f4", "f8", "i8"])
            )
            rewards[resets] = 0
            step["reward"] = self.spelled(rewards.reshape(rows + shape) if rewards.any() else 0.0)
            step |= {name: None for name in step if name.endswith("q_values")}
        if rng.random() < self.oddness and not self.is_first:
            name = rng.choice([*step, "extras"])
            step[name] = self.spoiled(step.get(name))
        self._taken = ids, next_obs, ends
        return step

    def took(self):
        ids, next_obs, self.ended[self._taken[0]] = self._taken
        for env, own in zip(ids, next_obs, strict=True):
            self.obs[env] = own
        self.is_first = False

    def joined(self, observations):
        return (
            map_nest(lambda *rows: np.stack(rows), *observations) if self.envs else observations[0]
        )

    def info(self, ids, flags):
        rng, name = self.rng, self.rng.choice(FINAL_NAMES)
        ends = flags.any(axis=0) & (self.mode == "same_step" or rng.random() < self.oddness / 2)
        finals = [self.made(self.obs_like, ()) for _ in ids]
        each = [self.spelled(own) if end else None for own, end in zip(finals, ends, strict=True)]
        if not self.envs:
            return {name: each[0]} if ends[0] else rng.choice([None, {}, {"lives": 3}])
        if not self.is_partial and rng.random() < 0.3:
            is_timed_out = flags[1] & (~flags[0] | (rng.random() < self.oddness))
            return [
                {"TimeLimit.truncated": rng.choice([out, bool(out)])} | ({name: own} if end else {})
                for out, own, end in zip(is_timed_out, each, ends, strict=True)
            ]
        info = (
            {"env_id": self.spelled(np.array(ids, rng.choice(["i4", "i8"])))}
            if self.is_partial
            else {}
        )
        if ends.any():
            objects = np.empty(len(ids), object)
            for row, own in enumerate(each):
                objects[row] = own
            stacked = self.spelled(self.joined(finals))
            info[name] = rng.choice([objects, each, stacked])
        return info

    def spoiled(self, value):
        """With one part, at any depth, replaced, changed or left out."""
        rng = self.rng
        if isinstance(value, dict) and value and rng.random() < 0.8:
            name = rng.choice(list(value))
            others = {key: child for key, child in value.items() if key != name}
            return rng.choice(
                [others | {name: self.spoiled(value[name])}] * 4 + [others, others | {"_env_id": 1}]
            )
        if isinstance(value, tuple | list) and value and rng.random() < 0.8:
            at, kind = rng.randrange(len(value)), list if isinstance(value, list) else tuple
            return rng.choice(
                [kind([*value[:at], self.spoiled(value[at]), *value[at + 1 :]]), value[1:]]
            )
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and rng.random() < 0.6:
            return rng.choice(
                [
                    value.astype(">f4"),
                    value.astype("f8") + 0.1,
                    value[None],
                    value.T,
                    np.zeros_like(value),
                    value.reshape(-1)[:1].sum(),
                ]
            )
        return rng.choice(ODD)


def _is_index(action):
    return isinstance(action, np.ndarray) and (action.shape, action.dtype) == ((), np.int64)


def outcome(actor, step):
    """The error, or else all that is in the log."""
    try:
        actor.add(**step)
    except ar.InvalidInput as error:
        return str(error)
    log, autoreset = actor._sender._recorder.log, actor._sender.recipe.autoreset
    steps, observations, *others, counts = log.tables()
    return (
        str(steps[: counts[0]].tolist()),
        observations[: counts[1]].tobytes(),
        [table[: counts[0]].tobytes() for table in log.carried_tables.values()],
        [table.tolist() for table in (*others, counts)],
        [autoreset.has_ended.tolist(), autoreset.has_row.tolist()],
        sorted(actor._guard.warn._topics),
    )


def compare(monkeypatch, kind, mode, envs, seeds, oddness):
    """Returns whether the fast path took each of the steps that it was given."""
    adder, taken = native(kernels).adder, []
    monkeypatch.setattr(StepSender, "finish", lambda *_: None)

    def counting(*arguments):
        add = adder(*arguments)
        return lambda *step: taken.append(add(*step)) or taken[-1]

    for seed in seeds:
        env = Environment(seed, kind, getattr(mode, "name", mode), envs, oddness)
        options = {"num_envs": envs, "autoreset": mode, "reward_shape": env.reward_shape} | (
            {"keep_q_values": True} if env.keeps_q else {}
        )
        with (
            Local(capacity=10_000) as replay,
            kind(replay, **options) as fast,
            kind(replay, **options) as plain,
        ):
            for _ in range(25):
                step = env.step()
                with mock.patch.object(kernels.active, "adder", twin.adder):
                    wanted = outcome(plain, step)
                with mock.patch.object(kernels.active, "adder", counting):
                    assert outcome(fast, step) == wanted, (seed, step)
                if not isinstance(wanted, str):
                    env.took()
                assert oddness or not isinstance(wanted, str), (seed, step)
    return taken


CASES = [
    (kind, mode, envs)
    for kind in (ar.Actor, ar.SequenceActor)
    for mode in (None, "next_step", "same_step", "disabled", DeclaredMode("next_step"))
    for envs in ((None, 3) if mode else (None,))
]
SEEDS = int(os.environ.get("FAST_PATH_SEEDS", 6))


@pytest.mark.parametrize(("kind", "mode", "envs"), CASES)
def test_both_paths_give_the_same_log_or_the_same_error(kind, mode, envs, monkeypatch):
    first = 1000_000 * CASES.index((kind, mode, envs))
    taken = compare(monkeypatch, kind, mode, envs, range(first, first + SEEDS), oddness=0.35)
    assert any(taken)
    assert not all(taken)


@pytest.mark.parametrize(("kind", "mode", "envs"), CASES)
def test_the_fast_path_takes_every_right_step_after_the_first(kind, mode, envs, monkeypatch):
    first = 1000_000 * CASES.index((kind, mode, envs)) + SEEDS
    seeds = range(first, first + SEEDS // 2)
    # Until the mode is trusted, the rows that follow an end are checked in Python.
    monkeypatch.setattr(Recorder, "fast_path", property(lambda self: self._fast_paths[True]))
    assert compare(monkeypatch, kind, mode, envs, seeds, oddness=0) == [True] * 24 * len(seeds)


def test_an_interrupt_while_a_tensor_is_read_leaves_the_step_untaken():
    class Interrupting(Tensor):
        def numpy(self, force=False):
            raise KeyboardInterrupt

    with Local() as replay, ar.Client(replay) as client:
        with ar.Actor(replay, n_step=1) as actor:
            actor.add(0, 0, 0, 1, False)
            with pytest.raises(KeyboardInterrupt):
                actor.add(1, 0, 0, Interrupting(np.array(2), False), False)
        assert client.info().size == 1
