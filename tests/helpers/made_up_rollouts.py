"""Random rollouts of a vector environment in any mode, with the steps that an actor must store."""

from types import SimpleNamespace

import numpy as np

import apex_replay as ar
from histories import as_stored
from reference import Step, assert_stored, episodes_of, sequences, transitions
from support import assert_same, rows, stacked

MODES = {
    "next_step": {"autoreset": "next_step"},
    "same_step": {"autoreset": "same_step"},
    "no_final_obs": {"autoreset": "same_step", "final_obs": False},
    "disabled": {"autoreset": "disabled"},
}


def single_steps(episode):
    return ((as_stored(step), None) for step in episode)


# Each class, its options, and the reconstruction with its settings.
KINDS = {
    "Actor": (ar.Actor, {"n_step": 3, "gamma": 0.9}, (transitions, 3, 0.9)),
    "StepActor": (ar.StepActor, {}, (single_steps,)),
    "SequenceActor": (
        ar.SequenceActor,
        {"length": 3, "period": 2, "burn_in": 1},
        (sequences, 3, 2, 1),
    ),
}


def make_actor(address, kind, mode, envs, **options):
    actor_class, own, _ = KINDS[kind]
    return actor_class(address, num_envs=envs, **MODES[mode], **own, **options)


def made_up(seed, mode, envs, length=40, invalid=0.0, is_partial=False, has_q_values=False):
    """`steps` are the keywords of each `add`, and `tapes` each environment's steps to store.

    An invalid row is full of NaN. The observation after it may be the one before it, so only
    `valid` shows the gap. `envs` is None for a single environment.
    """
    rng = np.random.default_rng(seed)
    count = envs or 1
    obs = rng.random((count, 3))
    resets = np.zeros(count, bool)
    steps = []
    tapes = [[] for _ in range(count)]
    for _ in range(length):
        ids = np.arange(count)
        if is_partial:
            ids = rng.permutation(count)[: max(count - 1, 1)]
        size = len(ids)
        is_real = ~resets[ids]
        valid = rng.random(size) >= invalid
        step = {
            "obs": obs[ids],
            "action": rng.integers(3, size=size),
            "reward": rng.normal(size=size) * is_real,
            "next_obs": rng.random((size, 3)),
            "terminated": (rng.random(size) < 0.1) & is_real,
            "truncated": (rng.random(size) < 0.1) & is_real,
            "extras": {"env": ids},
        }
        if has_q_values:
            step["q_values"] = rng.normal(size=(size, 3))
        ended = step["terminated"] | step["truncated"]
        stays = ~valid & is_real & (rng.random(size) < 0.5)
        step["next_obs"][stays] = step["obs"][stays]
        obs[ids] = step["next_obs"]
        if mode == "next_step":
            resets[ids] = ended
        else:
            obs[ids[ended]] = rng.random((ended.sum(), 3))
        if mode == "no_final_obs":
            step["next_obs"] = obs[ids]
        is_stored = valid & ~(step["truncated"] & ~step["terminated"] & (mode == "no_final_obs"))
        for row in np.flatnonzero(is_real):
            tape = tapes[ids[row]]
            if is_stored[row]:
                tape.append(Step(**rows(step, row)))
            elif tape and not tape[-1].terminated:
                tape[-1].truncated = True
        for name in step.keys() & {"obs", "reward", "next_obs", "q_values"}:
            step[name][~valid] = np.nan
        step["info"] = {"env_id": ids} if is_partial else {}
        if mode == "same_step":
            step["info"]["final_obs"] = step["next_obs"]
            step["next_obs"] = obs[ids]
        if invalid:
            step["valid"] = valid
        steps.append(step if envs else rows(step, 0))
    return SimpleNamespace(steps=steps, tapes=tapes)


def assert_reconstructed(address, kind, tapes):
    if not any(tapes):
        assert ar.Client(address).info().size == 0
        return
    assert_stored(address, tapes, *KINDS[kind][2])
    if kind != "StepActor":
        return
    # The table's episodes are the tapes', so no window crosses a row that was left out.
    wanted = {episode[0].obs.tobytes(): episode for tape in tapes for episode in episodes_of(tape)}
    with ar.Client(address) as client:
        assert client.info().episodes == sum(len(episodes_of(tape)) for tape in tapes)
        batch = client.sample(8, window=ar.Episode())
    for row, mask in enumerate(batch.mask):
        episode = wanted[batch.obs[row, 0].tobytes()]
        assert_same(batch.action[row][mask], stacked([step.action for step in episode]))
