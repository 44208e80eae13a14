"""A buffer that is saved and loaded draws as one that never stopped, as TorchRL's own does."""

import copy
import json
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import apex_replay as ar
from apex_replay_adapters.torchrl import ReplayBuffer
from apex_replay_server import Local
from torchrl_twin import filled, numbered, plain, their_buffer

# ruff: noqa: NPY002 - TorchRL's sampler draws from NumPy's global generator
pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("RESUME_SEEDS", "1")))
WAYS = ["dumps", "state_dict", "pickle"]


def reloaded(buffer, how, new):
    if how == "pickle":
        return pickle.loads(pickle.dumps(buffer))
    other = new()
    if how == "dumps":
        buffer.dumps("checkpoint")
        other.loads("checkpoint")
    elif how == "state_dict":
        torch.save(buffer.state_dict(), "checkpoint.pt")
        other.load_state_dict(torch.load("checkpoint.pt", weights_only=True))
    else:
        other.load_state_dict(buffer.state_dict())
    return other


def steps_of(turn, envs, has_ids):
    """Three steps of each environment, whose episodes have 7."""
    time = 3 * turn + torch.arange(3) + 1000 * torch.arange(envs)[:, None]
    following = {"observation": time[..., None] + 1.0, "done": time[..., None] % 7 == 6}
    steps = TensorDict({"observation": time[..., None] + 0.0, "next": following}, time.shape)
    if has_ids:
        steps["episode"] = time // 7
    return steps if envs > 1 else steps[0]


def samples_of_run(new, envs, has_ids, stops, at_stop):
    torch.manual_seed(0)
    np.random.seed(0)
    buffer, samples = new(), []
    for turn in range(14):
        if turn in stops:
            buffer = at_stop(buffer)
        buffer.extend(steps_of(turn, envs, has_ids))
        sample = buffer.sample()
        buffer.update_tensordict_priority(sample.set("td_error", 3 * torch.rand(sample.shape)))
        if hasattr(buffer.sampler, "alpha"):  # as schedulers do; alpha is 0 from turn 9 to 11
            buffer.sampler.alpha = max(abs(turn - 10) - 1, 0) / 10
            buffer.sampler.beta = 0.4 + turn / 30
        samples.append(plain(sample.exclude("index")))
    return samples


def assert_resumes(kind, how, options, envs, has_ids, seed):
    def new():
        return kind(capacity=25, batch_size=6, **options)

    def save(buffer):
        reloaded(buffer, how, new)
        return buffer

    stops = {0, 10, *random.Random(f"{how} {options} {seed}").sample(range(1, 14), 3)}
    expected = samples_of_run(new, envs, has_ids, (), None)
    assert samples_of_run(new, envs, has_ids, stops, save) == expected
    assert samples_of_run(new, envs, has_ids, stops, lambda b: reloaded(b, how, new)) == expected


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize(
    ("options", "envs", "has_ids"),
    [
        ({}, 1, False),
        ({"alpha": 0}, 2, False),
        ({"slice_len": 2}, 2, True),
        ({"slice_len": 3, "alpha": 0}, 1, False),
        ({"slice_len": 3}, 2, False),
    ],
)
def test_a_resumed_run_draws_as_one_that_never_stopped(options, envs, has_ids, how, seed):
    assert_resumes(ReplayBuffer, how, options, envs, has_ids, seed)


def test_their_buffer_does_too():
    assert_resumes(their_buffer, "in memory", {"slice_len": 3, "alpha": 0}, 1, True, 0)


def test_a_schedule_of_beta_goes_on():
    def new():
        return ReplayBuffer(batch_size=50, alpha=1, beta=lambda batches: batches)

    buffer = filled(new(), [numbered(2).set("td_error", torch.tensor([1.0, 2]))])
    buffer.sample(), buffer.sample()
    for how in ("dumps", "state_dict"):
        assert reloaded(buffer, how, new).sample()["priority_weight"].min() == pytest.approx(0.25)


def test_keys_outlast_a_load_and_copies_draw_differently():
    buffer = ReplayBuffer(batch_size=20, table="first")
    keys = buffer.extend(numbered(50))
    assert reloaded(buffer, "dumps", ReplayBuffer)[keys[7]]["observation"] == 7
    first, second = (copy.deepcopy(buffer).sample()["observation"] for _ in range(2))
    assert not torch.equal(first, second)


def test_a_folder_keeps_one_copy_of_the_steps_and_the_users_files():
    (folder := Path("checkpoint")).mkdir()
    (folder / "mine.txt").write_text("kept")
    own, shared = (
        filled(ReplayBuffer(), [numbered(2)]),
        filled(ReplayBuffer(Local()), [numbered(3)]),
    )
    for buffer, steps in [
        (own, {"steps-a"}),
        (own, {"steps-b"}),
        (shared, {"items.npz"}),
        (shared, {"items.npz"}),
        (own, {"steps-a"}),
        (ReplayBuffer(), set()),
    ]:
        assert len(reloaded(buffer, "dumps", ReplayBuffer)) == len(buffer)
        assert {path.name for path in folder.iterdir()} == {"mine.txt", "state.json", *steps}


def test_a_save_that_stops_before_its_end_leaves_the_earlier_checkpoint(monkeypatch):
    buffer = filled(ReplayBuffer(), [numbered(2)])
    buffer.dumps("checkpoint")
    buffer.extend(numbered(3))
    snapshot = ar.Client.snapshot

    def stop_after_it(*arguments, **keywords):
        snapshot(*arguments, **keywords)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ar.Client, "snapshot", stop_after_it)
        with pytest.raises(KeyboardInterrupt):
            buffer.dumps("checkpoint")
    (loaded := ReplayBuffer()).loads("checkpoint")
    assert (len(loaded), loaded.write_count) == (2, 2)
    assert len(reloaded(buffer, "dumps", ReplayBuffer)) == 5


def test_a_checkpoints_names_cannot_lead_out_of_its_folder():
    buffer = filled(ReplayBuffer(), [numbered(2)])
    buffer.dumps("other")
    buffer.dumps("checkpoint")
    file = Path("checkpoint/state.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"snapshot": "../other/steps-a"}))
    with pytest.raises(ar.InvalidInput, match=r"its snapshot is '\.\./other/steps-a'"):
        buffer.loads("checkpoint")
    buffer.dumps("checkpoint")
    buffer.loads("other")  # which that save has not taken for its own earlier steps

    state = buffer.state_dict()
    notes = json.loads(state["_storage"]["notes"])
    notes["file_bytes"][str(Path("outside").resolve())] = 0
    state["_storage"]["notes"] = json.dumps(notes)
    with pytest.raises(ar.InvalidInput, match="has a file named"):
        buffer.load_state_dict(state)
    assert (Path("outside").exists(), len(buffer)) == (False, 2)
