"""TorchRL's own buffers are the oracle."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import (
    Compose,
    GymEnv,
    InitTracker,
    ObservationNorm,
    RenameTransform,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)

import apex_replay as ar
from apex_replay_adapters.torchrl import ReplayBuffer
from support import assert_law

pytestmark = pytest.mark.slow


def cartpole():
    return TransformedEnv(GymEnv("CartPole-v1"), Compose(StepCounter(12), InitTracker()))


@functools.cache
def collected(envs, seed=0):
    """Batches of 5 steps of each environment, so most trajectories span several."""
    torch.manual_seed(seed)
    env = SerialEnv(envs, cartpole) if envs else cartpole()
    env.set_seed(seed)
    frames = 5 * (envs or 1)
    collector = Collector(env, None, frames_per_batch=frames, total_frames=8 * frames)
    return [batch.clone() for batch in collector]


def filled(buffer, batches):
    for batch in batches:
        buffer.extend(batch.clone())
    return buffer


def theirs_of(envs, **keywords):
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(400, ndim=2 if envs else 1), **keywords
    )
    return filled(buffer, collected(envs))


def distinct(sample, length=1):
    """Each step or slice once, in order of its first observation."""
    sample = sample.exclude("index", "priority_weight").reshape(-1, length)
    return sample[np.unique(sample["observation"][:, 0], axis=0, return_index=True)[1]]


def assert_same(ours, theirs):
    assert (ours.shape, {*ours.keys(True, True)}) == (theirs.shape, {*theirs.keys(True, True)})
    for key, column in theirs.items(True, True):
        torch.testing.assert_close(ours[key], column, rtol=0, atol=0, msg=str(key))


def numbered(steps, start=0):
    return TensorDict({"observation": torch.arange(start, start + steps)[:, None]}, [steps])


@pytest.mark.parametrize("envs", [0, 3])
def test_it_holds_what_their_buffer_holds(envs):
    ours, theirs = filled(ReplayBuffer(), collected(envs)), theirs_of(envs)
    assert len(ours) == len(theirs) == ours.write_count == 40 * (envs or 1)
    assert_same(distinct(ours.sample(5000)), distinct(theirs.sample(5000)))


@pytest.mark.parametrize(("has_ids", "flat"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("envs", [0, 3])
def test_slices_are_those_of_their_slice_sampler(envs, has_ids, flat):
    batches = [batch if has_ids else batch.exclude("collector") for batch in collected(envs)]
    ours = filled(
        ReplayBuffer(slice_len=4, alpha=0), [b.reshape(-1) if flat else b for b in batches]
    )
    sampler = SliceSampler(slice_len=4, traj_key=("collector", "traj_ids"))
    expected = theirs_of(envs, sampler=sampler).sample(20_000)
    expected = expected if has_ids else expected.exclude("collector")
    assert_same(distinct(ours.sample(20_000), 4), distinct(expected, 4))


def test_a_new_collector_does_not_go_on_with_the_last_ones_trajectory():
    buffer = filled(ReplayBuffer(slice_len=2), [collected(0, seed)[0] for seed in (0, 1)])
    slices = distinct(buffer.sample(2000), 2)
    assert (len(slices), slices["collector", "traj_ids"].max()) == (8, 0)
    assert torch.equal(slices["next", "observation"][:, 0], slices["observation"][:, 1])


def test_priorities_and_weights_follow_their_formulas():
    torch.manual_seed(0)
    buffer, data = ReplayBuffer(alpha=0.5, beta=0.8), numbered(4)
    data["td_error"] = torch.tensor([[1.0, 0], [2, 4], [9, 1], [0, 16]])
    assert torch.equal(buffer.extend(data), data["index"])
    sample, info = buffer.sample(4000, return_info=True)
    masses = 1 + sample["observation"][:, 0]
    assert_law(np.bincount(masses - 1), np.arange(1, 5) / 10)
    torch.testing.assert_close(sample["priority_weight"], masses**-0.8)
    assert torch.equal(info["index"], data["index"][masses - 1])
    assert {*buffer.client.info().fields} == {"observation"}

    buffer.update_tensordict_priority(sample.set("td_error", (5.0 - masses)[:, None]))
    buffer.update_priority(data["index"][0], 7.0)
    key = buffer.add(numbered(1, 9)[0])
    assert isinstance(key, int)
    assert next(buffer.client.scan()).priority == pytest.approx([7, 3, 2, 1, 7])
    assert buffer[key]["observation"].tolist() == [9]


def test_a_slice_takes_the_largest_priority_of_its_steps():
    buffer = filled(ReplayBuffer(slice_len=3), [numbered(3)])
    buffer.update_tensordict_priority(buffer.sample(3).set("td_error", torch.tensor([2.0, 5, 3])))
    assert next(buffer.client.scan()).priority == pytest.approx([5, 1, 1])


def test_capacity_empty_and_the_seed():
    def draws(seed):
        torch.manual_seed(seed)
        buffer = filled(ReplayBuffer(capacity=10, batch_size=20), [numbered(8), numbered(8, 8)])
        assert buffer[:]["observation"][:, 0].tolist() == [*range(6, 16)]
        found = next(iter(buffer))["observation"].tolist()
        buffer.empty(empty_write_count=False)
        assert (len(buffer), buffer.write_count) == (0, 16)
        return found

    assert draws(0) == draws(0) != draws(1)


def test_transforms_apply_as_in_theirs():
    def transformed(buffer):
        buffer.append_transform(ObservationNorm(1.0, 2.0, ["observation"], standard_normal=False))
        buffer.append_transform(lambda data: data.set("added", data["a"] * 2), invert=True)
        buffer.append_transform(RenameTransform(["a"], ["action"], ["a"], ["action"]))
        buffer.append_transform(lambda data: data.reshape(-1, 4))
        return filled(buffer, collected(0)).sample(4000)

    ours = transformed(ReplayBuffer())
    assert ours.shape == ours["index"].shape == (1000, 4)
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(400))
    theirs.sample = lambda size: theirs._sample(size)[0]  # its "index" cannot take a new shape
    assert_same(distinct(ours), distinct(transformed(theirs)))


def test_text_and_nested_batches_come_back():
    agents = TensorDict({"action": torch.arange(12).reshape(2, 2, 3)}, [2, 2, 3])
    task = NonTensorStack(NonTensorStack("lift", "öffnen"), NonTensorStack("", "push"))
    buffer = filled(ReplayBuffer(), [TensorDict({"agents": agents, "task": task}, [2, 2])])
    assert buffer[:]["task"] == ["lift", "öffnen", "", "push"]
    assert torch.equal(buffer[:]["agents", "action"], torch.arange(12).reshape(4, 3))
    loaded = copy.deepcopy(filled(ReplayBuffer(slice_len=2), [buffer[:], buffer[:]]))
    assert (buffer.sample(5)["agents"].shape, loaded.sample(6)["agents"].shape) == ((5, 3), (6, 3))


def test_a_transform_may_reduce_slices_and_leaves_the_callers_batch_alone():
    buffer, steps = (
        ReplayBuffer(slice_len=3, transform=lambda data: data.reshape(-1, 3)[:, -1]),
        numbered(3),
    )
    buffer.append_transform(
        lambda data: data.set("observation", data["observation"] * 2), invert=True
    )
    keys, sample = buffer.extend(steps), buffer.sample(6)
    assert steps["observation"].tolist() == [[0], [1], [2]]
    assert (sample["observation"].tolist(), sample["index"].tolist()) == ([[4]] * 2, [keys[0]] * 2)


def test_threads_that_use_it_first_at_once_share_one_table():
    for _ in range(10):
        buffer, together = ReplayBuffer(), threading.Barrier(2)
        with ThreadPoolExecutor(2) as pool:
            list(
                pool.map(
                    lambda b, t: (t.wait(), b.extend(numbered(1))), [buffer] * 2, [together] * 2
                )
            )
        assert len(buffer) == 2


def save_and_load(how, source, target):
    if how == "dumps":
        source.dumps("run/buffer")
        target.loads("run/buffer")
    else:
        torch.save(source.state_dict(), "buffer.pt")
        target.load_state_dict(torch.load("buffer.pt", weights_only=True))


@pytest.mark.parametrize("how", ["dumps", "state_dict"])
def test_a_checkpoint_holds_the_steps_their_order_priorities_and_transforms(how):
    def new(scale):
        transform = ObservationNorm(0.0, scale, ["observation"])
        return ReplayBuffer(capacity=100, slice_len=4, transform=transform)

    source, target = filled(new(3.0), collected(3)), filled(new(1.0), collected(0))
    source.update_tensordict_priority(source.sample(40).set("td_error", torch.rand(40) + 1))
    save_and_load(how, source, target)
    for each in (target, copy.deepcopy(source)):
        assert (len(each), each.write_count) == (100, 120)
        assert_same(distinct(each.sample(20_000), 4), distinct(source.sample(20_000), 4))
        assert each.client.info().mass == pytest.approx(source.client.info().mass)
    save_and_load(how, new(1.0), target)
    assert (len(target), target.write_count) == (0, 0)


@pytest.mark.parametrize("how", ["dumps", "state_dict"])
def test_a_load_fills_a_shared_table_only_if_it_is_empty(how, serve):
    source, shared = filled(ReplayBuffer(), [numbered(9)]), ReplayBuffer(serve(shards=2).address)
    save_and_load(how, source, shared)
    shared.extend(numbered(1))
    save_and_load(how, source, shared)
    assert len(shared) == shared.write_count == 10


def test_a_damaged_checkpoint_changes_nothing():
    buffer = filled(ReplayBuffer(), [numbered(9)])
    state = buffer.state_dict()
    with pytest.raises(ar.InvalidInput, match=r"checkpoint\.npz"):
        buffer.load_state_dict(state | {"items": state["items"][:-40]})
    with pytest.raises(ar.InvalidInput, match="not a folder that dumps"):
        buffer.loads(".")
    with pytest.raises(ar.InvalidInput, match="another buffer's"):
        buffer.load_state_dict(theirs_of(0).state_dict())
    assert len(buffer) == 9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ReplayBuffer(storage=None), "no option 'storage'"),
        (lambda: ReplayBuffer(slice_len=7).sample(), "256 is no multiple of slice_len 7"),
        (lambda: ReplayBuffer(batch_size=None).sample(), "give batch_size"),
        (lambda: ReplayBuffer()[0], "0 is a position"),
        (lambda: ReplayBuffer().extend([1]), "takes a TensorDict, not a list"),
        (lambda: ReplayBuffer().update_tensordict_priority(numbered(2)), "no 'td_error'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ar.InvalidInput, match=message):
        call()
