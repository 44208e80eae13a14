"""What the TorchRL buffer saves and loads, with the checkpoints of release 0.2."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.envs import ObservationNorm

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_adapters.torchrl import ReplayBuffer
from apex_replay_server import Local
from support import ROOT
from torchrl_twin import filled, numbered, plain, priorities, their_buffer

pytestmark = pytest.mark.slow

# Never write these again. Each has the steps of `released_steps`, and had 2 more before them.
RELEASED = ROOT / "tests/fixtures/checkpoints-1-torchrl"
EITHER_WAY = pytest.mark.parametrize("how", ["dumps", "state_dict"])


def save_and_load(how, source, target):
    if how == "dumps":
        source.dumps("run/buffer")
        target.loads("run/buffer")
    else:
        torch.save(source.state_dict(), "buffer.pt")
        target.load_state_dict(torch.load("buffer.pt", weights_only=True))


def observations(buffer):
    return sorted(buffer.storage[:]["observation"].flatten().tolist())


@EITHER_WAY
def test_it_restores_what_their_buffer_restores(how):
    def settings(buffer):
        sampler = buffer.sampler
        return sampler.alpha, sampler.beta, float(sampler.default_priority), buffer.batch_size

    found = []
    for new, way in (ReplayBuffer, how), (their_buffer, "in memory"):
        source, target = new(alpha=0.5, beta=0.25, batch_size=3), new(batch_size=7)
        index = source.extend(numbered(2).set("td_error", torch.tensor([8.0, 1])))
        source.update_priority(index, 2.0)
        if way == "in memory":
            target.load_state_dict(source.state_dict())
        else:
            save_and_load(way, source, target)
        found.append((*settings(target), target.write_count))
    assert found == [(0.5, 0.25, 8, 3, 2)] * 2


@EITHER_WAY
def test_it_replaces_the_steps_even_with_none(how):
    target = filled(ReplayBuffer(), [numbered(3)])
    save_and_load(how, filled(ReplayBuffer(), [numbered(1, 7)]), target)
    assert (observations(target), target.write_count) == ([7], 1)
    save_and_load(how, ReplayBuffer(), target)
    assert (len(target), target.write_count) == (0, 0)


@EITHER_WAY
def test_a_load_fills_a_shared_table_only_if_it_is_empty(how, serve):
    source, shared = filled(ReplayBuffer(), [numbered(9)]), ReplayBuffer(serve(shards=2).address)
    save_and_load(how, source, shared)
    shared.extend(numbered(1).set("late", torch.ones(1)))
    with pytest.raises(ar.InvalidInput, match="has 10 steps of its own"):
        save_and_load(how, source, shared)
    save_and_load(how, shared, ReplayBuffer(shared.address))  # as a trainer that has restarted
    assert (len(shared), shared.write_count, shared["late"].sum()) == (10, 10, 1)


def test_a_checkpoint_is_not_dropped_for_the_few_steps_of_a_restarted_service(monkeypatch):
    monkeypatch.setattr(_table, "_STILL_S", 0.1)
    norm = ObservationNorm(0.0, 1.0, ["observation"])
    filled(ReplayBuffer(Local(), transform=norm.clone()), [numbered(6)]).dumps("shared")
    restarted = filled(ReplayBuffer(Local(), transform=norm), [numbered(2, 50)])
    for folder in ("shared", RELEASED / "torchrl_steps"):
        with pytest.raises(ar.InvalidInput, match="2 steps of its own, so the checkpoint's 6"):
            restarted.loads(folder)
    with pytest.raises(ar.InvalidInput, match="the checkpoint's 0"):
        restarted.load_state_dict(ReplayBuffer(transform=norm.clone()).state_dict())
    assert (observations(restarted), restarted.write_count) == ([50, 51], 2)


@EITHER_WAY
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_smaller_buffer_refuses_the_checkpoint(how, is_shared):
    target = ReplayBuffer(Local(capacity=8, hard_capacity=8) if is_shared else None, 8)
    if not is_shared:
        target.extend(numbered(1, 20))
    with pytest.raises(ar.InvalidInput, match="has 9 steps, but the buffer's capacity is 8"):
        save_and_load(how, filled(ReplayBuffer(), [numbered(9)]), target)
    assert len(target) == (0 if is_shared else 1)


def test_a_shared_table_takes_back_its_own_checkpoint_from_between_two_trims():
    buffer = filled(ReplayBuffer(Local(capacity=8)), [numbered(10)])
    state = buffer.state_dict()
    buffer.empty()
    buffer.load_state_dict(state)
    assert observations(buffer) == [*range(2, 10)]


@pytest.mark.parametrize("is_export", [False, True])
def test_a_refused_checkpoint_changes_neither_steps_nor_transforms(is_export):
    def new(loc, **keywords):
        transform = ObservationNorm(loc, 1.0, ["observation"], standard_normal=False)
        return filled(ReplayBuffer(transform=transform, **keywords), [numbered(9)])

    def saved(**keywords):
        return new(5.0, address=Local() if is_export else None, **keywords).state_dict()

    buffer, state = new(1.0, slice_len=2), saved(slice_len=2)
    damaged = r"checkpoint\.npz" if is_export else "cannot be loaded"
    items = state["_storage"]["items"]
    flipped = items.clone()
    memory = items.numpy().tobytes()
    flipped[memory.index(b"observation.npy") + 60 if is_export else memory.rindex(b"observ")] ^= 1
    for wrong, message in [
        (state | {"_storage": state["_storage"] | {"items": items[:-40]}}, damaged),
        (state | {"_storage": state["_storage"] | {"items": flipped}}, damaged),
        (state | {"_transforms": {}}, "the checkpoint's transforms"),
        (saved(), "saved without slice_len"),
        ({}, "another buffer's"),
        (
            state | {"_storage": filled(their_buffer(), [numbered(1)]).storage.state_dict()},
            "another",
        ),
    ]:
        with pytest.raises(ar.InvalidInput, match=message):
            buffer.load_state_dict(wrong)
    with pytest.raises(ar.InvalidInput, match="not a folder that dumps"):
        buffer.loads(".")
    assert buffer["observation"].flatten().tolist() == [*range(1, 10)]


def test_no_file_has_the_token_and_a_pickle_has_a_shared_tables_steps(serve, tmp_path, monkeypatch):
    token = "a-secret-that-must-stay-out-of-files"
    (tmp_path / "token").write_text(token)
    server = serve(token_file=tmp_path / "token")
    buffer = filled(ReplayBuffer(server.address, token=token), [numbered(3)])
    buffer.dumps("saved")
    torch.save(buffer, "saved/buffer.pt")
    torch.save(buffer.state_dict(), "saved/state.pt")
    for saved in (pickle.dumps(buffer), *map(Path.read_bytes, Path("saved").iterdir())):
        assert token.encode() not in saved
    assert token not in repr(buffer)
    assert len(copy.deepcopy(buffer)) == 3
    with pytest.raises(ar.AccessDenied):
        len(torch.load("saved/buffer.pt", weights_only=False))

    buffer.empty()
    monkeypatch.setenv("APEX_REPLAY_TOKEN", token)
    assert observations(torch.load("saved/buffer.pt", weights_only=False)) == [0, 1, 2]
    assert len(buffer) == 3
    server.close()
    own = ReplayBuffer()
    own.load_state_dict(torch.load("saved/buffer.pt", weights_only=False).state_dict())
    assert observations(own) == [0, 1, 2]


def released_steps():
    n = torch.arange(6)
    x = n[:, None].float()
    steps = {
        "observation": x,
        "weight": n * 2,
        "agents": TensorDict({"action": torch.arange(12).reshape(6, 2)}, [6, 2]),
        "task": NonTensorStack(*"abcdef"),
        "note": NonTensorStack(None, 1, "x", None, 2.5, True),
        "collector": {"traj_ids": n // 3},
        "next": {"observation": x + 1, "reward": x, "done": (n == 2)[:, None]},
    }
    return TensorDict(steps, [6])


@pytest.mark.parametrize("how", ["dumps", "state_dict", "pickle"])
@pytest.mark.parametrize(("name", "slice_len"), [("steps", None), ("slices", 3)])
def test_a_released_checkpoint_loads_whole_and_goes_on(name, slice_len, how):
    transform = ObservationNorm(0.0, 1.0, ["observation"])
    buffer = ReplayBuffer(None, 6, 6, 0.5, 0.7, slice_len=slice_len, transform=transform)
    buffer.append_transform(torch.clone)
    if how == "dumps":
        buffer.loads(RELEASED / f"torchrl_{name}")
    elif how == "state_dict":
        buffer.load_state_dict(torch.load(RELEASED / f"torchrl_{name}_state_dict.pt"))
    else:
        buffer = pickle.loads((RELEASED / f"torchrl_{name}.pkl").read_bytes())
    assert plain(buffer.storage[:].exclude("index")) == plain(released_steps())
    assert (priorities(buffer), buffer.write_count) == (pytest.approx([1, 2, 3, 4, 5, 6]), 8)
    sample = buffer.sample(600).reshape(-1, slice_len or 1)[:, 0]
    assert {*sample["observation"].flatten().tolist()} == {*range(1, 19, 3 * (slice_len or 1))}
    expected = (sample["weight"] / 2 + 1) ** (-0.5 * 0.7)
    torch.testing.assert_close(sample["priority_weight"], expected)

    later = released_steps()[:1].update({"task": NonTensorStack(None), "late": torch.ones(1)})
    buffer.extend(later)
    assert (buffer["task"], buffer["late"].tolist()) == ([*"bcdef", None], [0] * 5 + [1])
    assert priorities(buffer) == pytest.approx([2, 3, 4, 5, 6, 6])


def test_released_checkpoints_with_an_inverted_transform_or_an_address():
    loaded = ReplayBuffer().append_transform(
        ObservationNorm(0.0, 1.0, ["observation"]), invert=True
    )
    loaded.load_state_dict(torch.load(RELEASED / "torchrl_inverted_state_dict.pt"))
    for buffer in (loaded, pickle.loads((RELEASED / "torchrl_inverted.pkl").read_bytes())):
        buffer.extend(released_steps()[5:])
        assert buffer["observation"].flatten().tolist()[-2:] == [10, 10]
    buffer = pickle.loads((RELEASED / "torchrl_with_address.pkl").read_bytes())
    assert (buffer.address, buffer.table, buffer.batch_size) == ("localhost:50051", "demos", 6)


@pytest.mark.parametrize("how", ["dumps", "state_dict", "pickle"])
def test_todays_format_loads_whole(how):
    """Never write these again. Their last 4 steps have a late key, in the spare field."""
    folder = ROOT / "tests/fixtures/checkpoints-2-torchrl"
    buffer = ReplayBuffer(slice_len=3, transform=ObservationNorm(0.0, 1.0, ["observation"]))
    if how == "dumps":
        buffer.loads(folder / "folder")
    elif how == "state_dict":
        buffer.load_state_dict(torch.load(folder / "state_dict.pt"))
    else:
        buffer = pickle.loads((folder / "buffer.pkl").read_bytes())
    extras = {"half": torch.arange(6).bfloat16(), "late": torch.tensor([0.0, 0, 1, 1, 1, 1])}
    assert plain(buffer.storage[:].exclude("index")) == plain(released_steps().update(extras))
    assert priorities(buffer) == pytest.approx([1, 2, 3, 4, 5, 6])
    assert (buffer.sampler.default_priority, buffer.sampler.alpha) == (9, 0.5)
    slices = buffer.sample(300)["observation"].reshape(-1, 3).unique(dim=0)
    assert slices.tolist() == [[1, 4, 7], [10, 13, 16]]


def test_a_shared_table_with_no_spare_field_says_how_to_get_one():
    ar.Client(replay := Local()).insert({"observation": [[0]]})
    buffer, later = ReplayBuffer(replay), numbered(1, 1).set("late", torch.ones(1))
    with pytest.raises(ar.InvalidInput, match=r"dumps\(\), empty\(\) and loads\(\)"):
        buffer.extend(later)
    buffer.dumps("saved"), buffer.empty(), buffer.loads("saved")
    assert filled(buffer, [later])["late"].tolist() == [0, 1]
