"""`extend`, `valid` and final_obs=False give the items of a plain reconstruction."""

import collections
import itertools
import os
import sys

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from made_up_rollouts import KINDS, MODES, assert_reconstructed, made_up, make_actor
from support import assert_same, contents, emptied, no_timed_sealing, sealing_every, stacked

pytestmark = pytest.mark.core

SEEDS = int(os.environ.get("APEX_ROLLOUT_SEEDS", "1"))
CASES = list(itertools.product(KINDS, MODES))


def feed(actor, steps, rng):
    """In pieces: by `add`, by `extend` with arrays, and by `extend` with lists."""
    while steps:
        size = rng.integers(1, 12)
        piece, steps = steps[:size], steps[size:]
        way = rng.integers(3)
        if way == 0:
            for step in piece:
                actor.add(**step)
        elif way == 1:
            actor.extend(**stacked(piece))
        else:
            actor.extend(**{name: [step[name] for step in piece] for name in piece[0]})


@pytest.mark.parametrize(("kind", "mode"), CASES)
@pytest.mark.parametrize("envs", [None, 4])
def test_random_rollouts_equal_a_reconstruction(shared_either, kind, mode, envs):
    for repeat in range(SEEDS):
        seed = [CASES.index((kind, mode)), envs or 0, repeat]
        rng = np.random.default_rng(seed)
        address = emptied(shared_either)
        invalid = rng.choice([0, 0.1, 0.1, 0.4]) if repeat else 0.15
        is_partial = bool(envs) and rng.random() < 0.3
        run = made_up(seed, mode, envs, 40, invalid, is_partial, has_q_values=kind == "Actor")
        with no_timed_sealing(), sealing_every(rng.integers(1, 60)):
            with make_actor(address, kind, mode, envs) as actor:
                feed(actor, run.steps, rng)
        assert_reconstructed(address, kind, run.tapes)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "mode"), CASES)
def test_an_actor_goes_on_from_its_state_after_any_step(kind, mode):
    run = made_up(1, mode, 3, 12, invalid=0.25)
    with Local() as replay:
        state = None
        for step in run.steps:
            actor = make_actor(replay, kind, mode, 3)
            if state:
                actor.load_state_dict(state)
            actor.extend(**stacked([step]))
            state = actor.state_dict()
            if step is not run.steps[-1]:
                actor._sender._recorder = None  # as if the process were killed
            actor.close()
        assert_reconstructed(replay, kind, run.tapes)


def test_a_state_is_refused_by_an_actor_that_expects_last_observations():
    with Local() as replay:
        state = make_actor(replay, "Actor", "no_final_obs", 2).state_dict()
        with pytest.raises(ar.InvalidInput, match="final_obs is True, but the state"):
            make_actor(replay, "Actor", "same_step", 2).load_state_dict(state)


@pytest.mark.parametrize("mode", ["next_step", "no_final_obs"])
@pytest.mark.parametrize("envs", [None, 3])
def test_draws_are_the_same_whether_items_are_pending_or_stored(mode, envs):
    def batches(stores):
        with Local(seed=0, min_size=1) as replay, ar.Client(replay) as client:
            with make_actor(replay, "Actor", mode, envs) as actor:
                actor.extend(**stacked(run.steps[:10]))
                learner = ar.Learner(replay, batch_size=16)
                for step in run.steps[10:]:
                    actor.add(**step)
                    if stores:
                        client.info()
                    yield learner.sample().data
            yield contents(replay).data

    run = made_up(2, mode, envs, 30, invalid=0.08)
    for pending, stored in zip(batches(False), batches(True), strict=True):
        assert_same(pending, stored)


def interrupt_at(call_number, function):
    """Raises KeyboardInterrupt where Python could: as a call begins, or as one into C returns."""
    calls = itertools.count()

    def hook(frame, event, _):
        is_ours = "apex_replay" in frame.f_code.co_filename
        if is_ours and event in ("call", "c_return") and next(calls) == call_number:
            raise KeyboardInterrupt

    sys.setprofile(hook)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["next_step", "no_final_obs"])
def test_ctrl_c_anywhere_leaves_whole_steps(mode):
    run = made_up(3, mode, 6, 7, invalid=0.3)
    with Local() as replay:
        # The actor's rows before each step, by which the test finds out how far it had got.
        with make_actor(replay, "Actor", mode, 6) as actor:
            totals = [0] + [actor.add(**s) or actor._sender.recorder.log.total for s in run.steps]
        assert len(set(totals)) == len(totals)
        rollout = stacked(run.steps[4:])
        for call_number in itertools.count():
            ar.Client(replay).clear()
            with make_actor(replay, "Actor", mode, 6) as actor:
                actor.extend(**stacked(run.steps[:4]))
                was_cut = interrupt_at(call_number, lambda: actor.extend(**rollout))
                for step in run.steps[totals.index(actor._sender.recorder.log.total) :]:
                    actor.add(**step)
            assert_reconstructed(replay, "Actor", run.tapes)
            if not was_cut:
                break
    assert call_number > 100


def counting(length, envs=2):
    obs = np.arange(length + 1, dtype=np.float32)[:, None] + 100 * np.arange(envs)
    ones = np.ones((length, envs))
    return {"obs": obs[:-1], "action": 0, "reward": ones, "next_obs": obs[1:], "terminated": False}


def test_a_truncated_step_is_left_out_and_a_terminated_one_has_no_discount():
    rollout = counting(4)
    rollout["terminated"] = np.array([[0, 0], [0, 0], [1, 0], [0, 0]])
    rollout["truncated"] = np.array([[0, 0], [0, 0], [1, 1], [0, 0]])
    options = {"n_step": 2, "gamma": 0.5, "autoreset": "same_step", "final_obs": False}
    with Local() as replay:
        with ar.Actor(replay, num_envs=2, **options) as actor:
            actor.extend(**rollout)
        data = contents(replay).data
    assert data["obs"].tolist() == [0, 1, 2, 3, 100, 101, 103]
    assert data["next_obs"].tolist() == [2, 3, 3, 4, 102, 102, 104]
    assert data["reward"].tolist() == [1.5, 1.5, 1, 1, 1.5, 1, 1]
    assert data["discount"].tolist() == [0.25, 0, 0, 0.5, 0.25, 0.5, 0.5]


def with_nan(*place):
    reward = np.ones((4, 2))
    reward[place] = np.nan
    return reward


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": with_nan(2, 1)}, r"reward\[2, 1\] is nan.*valid="),
        ({"reward": with_nan(3), "valid": ~np.isnan(with_nan(3, 0))}, r"reward\[3, 1\] is nan"),
        ({"discount": np.array([1, 1, 1, 1.5])}, r"discount\[3\] is 1.5"),
        ({"reward": np.ones((3, 2))}, "reward has 3 steps, but obs has 4"),
        ({"extras": {"a": np.ones((5, 2))}}, "extras.a has 5 steps"),
        ({"valid": np.ones((4, 3))}, r"step 0, and took none: valid has shape \(3,\)"),
        ({"valid": np.full((4, 2), 2)}, "valid is .*, but must be true or false"),
        ({"extras": ar.Objects(range(4))}, "a list with one for each step"),
        ({"obs": 0, "next_obs": 1, "reward": 1}, "give one step to add"),
    ],
)
def test_a_refused_rollout_is_not_taken(changes, message):
    with Local() as replay, make_actor(replay, "StepActor", "disabled", 2) as actor:
        with pytest.raises(ar.InvalidInput, match=message):
            actor.extend(**counting(4) | changes)
        actor.extend(**counting(0))
        assert ar.Client(replay).info().size == 0


@pytest.mark.parametrize(
    "flags",
    [
        {"terminated": np.zeros((4, 2)), "truncated": np.zeros((4, 2, 1))},
        {"terminated": np.zeros((4, 2)), "valid": np.ones(4)},
        {"valid": np.ones((4, 2, 1))},
        {"valid": [np.ones(2)] * 4, "truncated": [False] * 4},
    ],
)
def test_a_bad_reward_is_refused_before_any_step_whatever_form_the_flags_have(flags):
    reward = np.ones((4, 2))
    reward[2, 1] = np.nan
    with Local() as replay:
        with make_actor(replay, "StepActor", "no_final_obs", 2) as actor:
            with pytest.raises(ar.InvalidInput, match=r"^reward\[2, 1\] is nan"):
                actor.extend(**counting(4) | flags | {"reward": reward})
            with pytest.raises(ar.InvalidInput, match=r"^valid is"):
                actor.extend(**counting(4) | flags | {"valid": reward})
        assert ar.Client(replay).info().size == 0


def test_the_tuples_of_zip_do_not_pass_for_nests():
    steps = [(np.array([t, 0.0]), t, 1.0, np.array([t + 1, 0.0]), False) for t in range(2)]
    obs, action, reward, next_obs, ended = zip(*steps, strict=True)
    with Local() as replay:
        with ar.StepActor(replay) as actor:
            with pytest.raises(ar.InvalidInput, match="obs is a tuple of 2 values"):
                actor.extend(obs, np.array(action), reward, next_obs, ended)
            with pytest.raises(ar.InvalidInput, match="action is a tuple of 2 values"):
                actor.extend(np.stack(obs), action, np.array(reward), np.stack(next_obs), False)
            actor.extend(*map(list, zip(*steps, strict=True)))
        assert contents(replay).data["action"].tolist() == [0, 1]


def test_a_step_that_contradicts_the_mode_says_how_many_were_taken():
    ends = np.array([False, False, True, False])
    with Local() as replay, make_actor(replay, "StepActor", "same_step", 2) as actor:
        with pytest.raises(ar.InvalidInput, match=r"step 2, and took the 2 before.*final_obs=Fal"):
            actor.extend(**counting(4) | {"terminated": ends})
        assert contents(replay).data["obs"].tolist() == [0, 1, 100, 101]


def test_a_refused_step_ends_no_episode_and_names_the_callers_row():
    with Local() as replay:
        with make_actor(replay, "StepActor", "disabled", 3) as actor:
            actor.add([0, 10, 20], 0, 1, [1, 11, 21], False)
            second = {"obs": [1, 11, 21], "action": 0, "next_obs": [2, 12, 22], "terminated": False}
            with pytest.raises(ar.InvalidInput, match=r"reward\[2\] is nan"):
                actor.add(**second, reward=np.array([np.nan, 1, np.nan]), valid=[0, 1, 1])
            actor.add(**second, reward=1)
        assert ar.Client(replay).info().episodes == 3


def test_an_overwritten_obs_is_noticed_though_rows_are_left_out():
    shared = np.zeros((3, 2))
    with Local() as replay, ar.Actor(replay, n_step=1, num_envs=3, autoreset="disabled") as actor:
        actor.add(shared, 0, 1, shared, False, valid=[0, 1, 1])
        shared += 1
        with pytest.raises(ar.InvalidInput, match="one array, which the environment overwrites"):
            actor.add(shared, 0, 1, shared, False, valid=[0, 1, 1])


def test_final_obs_needs_same_step():
    with Local() as replay, pytest.raises(ar.InvalidInput, match="Only with 'same_step'"):
        ar.Actor(replay, num_envs=2, autoreset="next_step", final_obs=False)


Pair = collections.namedtuple("Pair", ["number", "word"])


def test_nests_and_variable_fields_lose_the_same_rows():
    def extras(time):
        ragged = ar.Ragged([np.full(time + env, env) for env in (1, 2, 3)])
        pair = Pair(np.arange(3) + time, ["a", None, f"c{time}"])
        return {"ragged": ragged, "pair": pair, "notes": ar.Objects([{"at": time}, object(), 3])}

    with Local() as replay:
        with make_actor(replay, "StepActor", "disabled", 3) as actor:
            valid = np.array([[1, 0, 1]] * 2)
            actor.extend(**counting(2, 3), extras=[extras(0), extras(1)], valid=valid)
        found = contents(replay).data["extras"]
    assert [row.tolist() for row in found["ragged"]] == [[1], [1, 1], [3] * 3, [3] * 4]
    assert [part.tolist() for part in found["pair"]] == [[0, 1, 2, 3], ["a", "a", "c0", "c1"]]
    assert found["notes"].tolist() == [{"at": 0}, {"at": 1}, 3, 3]


def test_a_single_environments_variable_fields_have_a_row_for_each_step():
    extras = {
        "ragged": ar.Ragged([[1], [2, 3]]),
        "notes": ar.Objects([None, {"a": 1}]),
        "word": np.array(["a", "bc"]),
        "task": "push",
    }
    with Local() as replay:
        with ar.StepActor(replay, reward_shape=2) as actor:
            actor.extend([0, 1], 0, np.eye(2), [1, 2], (False, True), extras=extras)
        data = contents(replay).data
    assert data["reward"].tolist() == [[1, 0], [0, 1]]
    assert data["terminated"].tolist() == [False, True]
    assert {name: list(map(str, column)) for name, column in data["extras"].items()} == {
        "ragged": ["[1]", "[2 3]"],
        "notes": ["None", "{'a': 1}"],
        "word": ["a", "bc"],
        "task": ["push", "push"],
    }
