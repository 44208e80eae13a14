"""An actor's state that is newer than its snapshot, with episodes cut in between."""

import itertools

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from support import assert_same, contents

ACTORS = {
    "3-step": lambda replay, **more: ar.Actor(replay, n_step=3, gamma=0.9, **more),
    "sequences": lambda replay, **more: ar.SequenceActor(
        replay, length=4, period=2, burn_in=1, **more
    ),
    "steps": ar.StepActor,
}


class Walk:
    """Environments whose observations count up, and never come again."""

    def __init__(self, envs):
        self.envs = envs
        self.obs = 1000 * np.arange(envs or 1)

    def act(self, actor, action):
        """a: add a step, e: end_episode, j: jump with no word, v: leave out the first row."""
        if action == "e":
            actor.end_episode()
        if action in "ej":
            self.obs = self.obs + 20
            return
        obs = self.obs if self.envs else self.obs[0]
        more = {"valid": obs != self.obs[0]} if action == "v" else {}
        actor.add(obs, obs % 2, 1.0 + 0 * obs, obs + 1, obs < 0, **more)
        self.obs = self.obs + 1


def outcome(replay, kind):
    """The items in order of their first observations; of steps, each whole episode."""
    data = contents(replay).data
    if kind == "steps":
        with ar.Client(replay) as client:
            count = client.info().episodes
            batch = client.sample(count, window=ar.Episode(), replace=False)
        return sorted(batch.obs.tolist()), sorted(data["obs"].tolist())
    order = np.argsort(data["obs"][:, 1] if kind == "sequences" else data["obs"])
    # An item that the snapshot holds was made before any later cut.
    return {name: data[name][order] for name in ("obs", "action", "reward")}


def cases():
    # s: snapshot, S: a later snapshot that is not the one restored.
    plans = ["se", "seaa", "sjaa", "svaa", "saeaa", "eaaasaeaea", "seSaaS", "aesaae", "ses"]
    for plan, kind, envs in itertools.product(plans, ACTORS, [None, 2]):
        is_quick = plan == "seaa" and not envs
        yield pytest.param(plan, kind, envs, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.filterwarnings("ignore:.*next_obs")
@pytest.mark.parametrize(("plan", "kind", "envs"), list(cases()))
def test_a_cut_after_the_snapshot_loses_no_item(plan, kind, envs, tmp_path):
    options = {"num_envs": envs, "autoreset": "disabled"}
    walk = Walk(envs)
    with Local() as replay:
        with ACTORS[kind](replay, **options) as actor, ar.Client(replay) as client:
            for action in "aaaaa" + plan:
                if action in "sS":
                    client.snapshot(tmp_path / ("kept" if action == "s" else "later"), force=True)
                else:
                    walk.act(actor, action)
            state = actor.state_dict()
            obs_at_state = walk.obs
            for action in "aaae":
                walk.act(actor, action)
        expected = outcome(replay, kind)
    walk.obs = obs_at_state
    with Local(restore=tmp_path / "kept") as replay:
        with ACTORS[kind](replay, **options) as actor:
            actor.load_state_dict(state)
            for action in "aaae":
                walk.act(actor, action)
        got = outcome(replay, kind)
    if kind == "steps":
        assert got == expected
    else:
        assert_same(got, expected)


def test_a_clear_after_the_snapshot_loses_no_later_step(tmp_path):
    walk = Walk(None)
    with Local() as replay, ar.Actor(replay, n_step=3) as actor, ar.Client(replay) as client:
        calls = {"s": lambda: client.snapshot(tmp_path), "c": client.clear}
        for action in "aaaaasaacaaaa":
            calls[action]() if action in calls else walk.act(actor, action)
        state = actor.state_dict()
    with Local(restore=tmp_path) as replay:
        with ar.Actor(replay, n_step=3) as actor:
            actor.load_state_dict(state)
        assert sorted(contents(replay).data["obs"]) == [0, 1, 2, 7, 8, 9, 10]
