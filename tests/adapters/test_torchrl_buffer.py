"""TorchRL's own buffers are the oracle."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack
from torchrl.collectors import Collector
from torchrl.data import (
    LazyTensorStorage,
    MultiStep,
    PrioritizedSliceSampler,
    ReplayBufferEnsemble,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.data import ReplayBuffer as PlainBuffer
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl.envs import (
    CatFrames,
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
from apex_replay_server import Local
from support import assert_distribution
from torchrl_twin import filled, first_of_each, numbered, plain, priorities, their_buffer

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


@pytest.mark.parametrize("envs", [0, 3])
def test_it_holds_what_their_buffer_holds(envs):
    ours, theirs = filled(ReplayBuffer(), collected(envs)), theirs_of(envs)
    assert len(ours) == len(theirs) == ours.write_count == 40 * (envs or 1)
    assert_same(distinct(ours.sample(5000)), distinct(theirs.sample(5000)))


@pytest.mark.parametrize(("has_ids", "flat"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("envs", [0, 3])
def test_slices_are_those_of_their_slice_sampler(envs, has_ids, flat):
    batches = [batch if has_ids else batch.exclude("collector") for batch in collected(envs)]
    batches = [batch.reshape(-1) if flat else batch for batch in batches]
    ours = filled(ReplayBuffer(slice_len=4, alpha=0), batches)
    theirs = their_buffer(alpha=0, slice_len=4, ndim=batches[0].ndim)
    expected = filled(theirs, batches).sample(20_000)
    assert_same(distinct(ours.sample(20_000), 4), distinct(expected, 4))


def test_slices_cross_batches_though_a_transform_has_moved_next_ahead():
    batches = [MultiStep(0.9, 3)(batch.clone()) for batch in collected(0)]
    ours = filled(ReplayBuffer(slice_len=4, alpha=0), batches)
    theirs = filled(their_buffer(alpha=0, slice_len=4), batches)
    assert_same(distinct(ours.sample(4000), 4), distinct(theirs.sample(4000), 4))


def test_with_no_ids_a_rollout_that_was_cut_short_does_not_go_on_into_the_next():
    rollouts = [collected(0, seed)[0].exclude("collector") for seed in (0, 1)]
    slices = distinct(filled(ReplayBuffer(slice_len=2), rollouts).sample(2000), 2)
    assert len(slices) == 8
    assert torch.equal(slices["next", "observation"][:, 0], slices["observation"][:, 1])


@pytest.mark.parametrize("length", [1, 5])
def test_with_no_ids_slices_cross_batches_whose_observations_never_carry_over(length):
    steps = numbered(20).set("next", numbered(20, 3).set("done", torch.zeros(20, 1).bool()))
    ours = filled(ReplayBuffer(slice_len=4, alpha=0), steps.split(length))
    theirs = filled(their_buffer(alpha=0, slice_len=4), steps.split(length))
    assert_same(distinct(ours.sample(4000), 4), distinct(theirs.sample(4000), 4))


def test_with_no_ids_single_steps_do_not_go_on_across_a_reset():
    rollouts = [collected(0, seed)[0].exclude("collector") for seed in (0, 1)]
    buffer = filled(ReplayBuffer(slice_len=2), torch.cat(rollouts).split(1))
    assert len(distinct(buffer.sample(2000), 2)) == 8


def test_with_an_alpha_of_0_slices_come_as_often_as_from_their_prioritized_sampler():
    steps = numbered(8).set("episode", torch.tensor([0, 0, 1, 1, 1, 1, 1, 1]))
    sampler = PrioritizedSliceSampler(400, 0, 0.4, slice_len=2)
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(400), sampler=sampler)
    torch.manual_seed(0)
    theirs.set_rng(torch.Generator().manual_seed(0))
    for buffer in (ReplayBuffer(slice_len=2, alpha=0), theirs):
        starts = filled(buffer, [steps]).sample(4000)["observation"][::2]
        assert_distribution(starts.unique(return_counts=True)[1], np.full(6, 1 / 6))


def test_add_takes_a_rollout_as_extend_does():
    ours = ReplayBuffer(slice_len=4)
    for batch in collected(0):
        ours.add(batch.clone())
    expected = filled(ReplayBuffer(slice_len=4), collected(0))
    assert_same(distinct(ours.sample(4000), 4), distinct(expected.sample(4000), 4))


def test_other_keys_fit_once_another_client_has_cleared_the_table():
    buffer = filled(ReplayBuffer(), [numbered(1), numbered(1)])
    buffer.client.clear()
    assert filled(buffer, [TensorDict({"x": [3]}, [1])])["x"].tolist() == [3]


def test_a_slice_does_not_cross_a_batch_that_was_refused():
    buffer = filled(ReplayBuffer(slice_len=2), [numbered(2)])
    with pytest.raises(ar.InvalidInput, match="priorities"):
        buffer.extend(numbered(2, 2).set("td_error", torch.tensor([1, torch.nan])))
    slices = distinct(filled(buffer, [numbered(2, 4)]).sample(200), 2)
    assert slices["observation"].flatten().tolist() == [0, 1, 4, 5]


def test_priorities_and_weights_follow_their_formulas():
    torch.manual_seed(0)
    buffer, data = ReplayBuffer(alpha=0.5, beta=0.8), numbered(4)
    data["td_error"] = torch.tensor([[1.0, 0], [2, 4], [9, 1], [0, 16]])
    keys = buffer.extend(data)
    sample, info = buffer.sample(4000, return_info=True)
    masses = 1 + sample["observation"][:, 0]
    assert_distribution(np.bincount(masses - 1), np.arange(1, 5) / 10)
    torch.testing.assert_close(sample["priority_weight"], masses**-0.8)
    assert torch.equal(info["index"], keys[masses - 1])

    buffer.update_tensordict_priority(sample.set("td_error", (5.0 - masses)[:, None]))
    buffer.update_priority(keys[0], 7.0)
    key = buffer.add(numbered(1, 9)[0])
    assert isinstance(key, int)
    assert next(buffer.client.scan()).priority == pytest.approx([7, 3, 2, 1, 16])
    assert buffer[key]["observation"].tolist() == [9]


def test_errors_of_several_critics_are_refused_and_change_nothing():
    buffer = ReplayBuffer()
    keys = buffer.extend(numbered(4))
    for errors in (torch.rand(2, 4), torch.rand(4, 4), torch.rand(4, 2)):
        with pytest.raises(ar.InvalidInput, match=rf"shape \({len(errors)}, .\).*\(4,\)"):
            buffer.update_priority(keys, errors + 5)
    assert priorities(buffer) == pytest.approx([1] * 4)


def test_a_new_step_has_the_highest_priority_that_any_buffer_of_the_table_has_seen():
    with Local(alpha=0.6) as replay:
        writer, trainer = ReplayBuffer(replay), ReplayBuffer(replay)
        keys = writer.extend(numbered(1))
        trainer.update_priority(keys, 9.0)
        keys = torch.cat([keys, writer.extend(numbered(1))])
        trainer.update_priority(keys, 0.5)
        filled(trainer, [numbered(1)]), filled(writer, [numbered(1)])
        assert priorities(writer) == pytest.approx([0.5, 0.5, 9, 9], abs=1e-5)


def test_their_schedulers_set_alpha_and_beta():
    found = []
    for buffer in (ReplayBuffer(alpha=0.5, beta=0.5), their_buffer(alpha=0.5, beta=0.5)):
        buffer.extend(numbered(3).set("td_error", torch.tensor([1.0, 2, 4])))
        for name in ("alpha", "beta"):
            LinearScheduler(buffer, name, 1.0, 1).step()
        sample = buffer.sample(300)
        found.append(sample["priority_weight"][first_of_each(sample["observation"])].tolist())
    assert found == [pytest.approx([1, 1 / 2, 1 / 4])] * 2


def test_transforms_of_the_cat_frames_recipe_see_the_stored_flags():
    frames = CatFrames(3, -1, ["observation"], ["stack"], reset_key="_reset")
    transform, sampler = frames.make_rb_transform_and_sampler(1)
    ours = filled(ReplayBuffer(slice_len=3, transform=transform), collected(0))
    transform, _ = frames.make_rb_transform_and_sampler(1)
    theirs = PlainBuffer(storage=LazyTensorStorage(400), sampler=sampler, transform=transform)
    sample = ours.sample(3 * 1500)
    assert 0 < sample["next", "done"].sum() < 500
    assert_same(distinct(sample), distinct(filled(theirs, collected(0)).sample(1500)))


@pytest.mark.parametrize("slice_len", [None, 2])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_late_key_keeps_keys_priorities_trajectories_and_the_client(slice_len, is_shared):
    buffer = ReplayBuffer(Local(alpha=0.6) if is_shared else None, slice_len=slice_len)
    client, keys = buffer.client, buffer.extend(numbered(3))
    buffer.update_priority(keys[0], 3.0)
    buffer.extend(numbered(1, 3).set("gamma", torch.tensor([0.5])))
    buffer.extend(numbered(1, 4).set("note", NonTensorStack("late")))
    buffer.update_priority(keys[1], 2.0)
    assert buffer[keys]["observation"].flatten().tolist() == [0, 1, 2]
    assert (buffer["gamma"].tolist(), buffer["note"]) == ([0, 0, 0, 0.5, 0], [None] * 4 + ["late"])
    assert next(client.scan()).priority == pytest.approx([3, 2, 1, 3, 3], abs=1e-5)
    assert buffer.write_count == 5
    assert len(distinct(buffer.sample(400), slice_len or 1)) == (4 if slice_len else 5)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_refused_batch_leaves_no_late_key_behind(is_shared):
    buffer = filled(ReplayBuffer(Local() if is_shared else None), [numbered(2)])
    wrong = TensorDict({"observation": torch.zeros(1, 5).long(), "gamma": torch.ones(1)}, [1])
    with pytest.raises(ar.InvalidInput, match="observation"):
        buffer.extend(wrong)
    assert {*buffer[:].keys()} == {"observation", "index"}


def test_a_late_key_keeps_the_order_of_several_environments_steps():
    buffer, last = filled(ReplayBuffer(slice_len=2), collected(3)[:-1]), collected(3)[-1]
    buffer.extend(last.clone().set("gamma", torch.ones(last.shape)))
    added = torch.cat([batch.reshape(-1) for batch in collected(3)])
    assert torch.equal(buffer["observation"], added["observation"])


def test_ctrl_c_while_the_table_gets_a_new_field_loses_no_step(monkeypatch):
    buffer = filled(ReplayBuffer(), [numbered(5)])
    insert, calls = buffer.client.insert, []

    def interrupted(self, *arguments, original=ar.Client.insert, **keywords):
        if self is insert.__self__ and not calls:
            calls.append(arguments)
            raise KeyboardInterrupt
        return original(self, *arguments, **keywords)

    monkeypatch.setattr(ar.Client, "insert", interrupted)
    with pytest.raises(KeyboardInterrupt):
        buffer.extend(numbered(1, 5).set("gamma", torch.ones(1)))
    assert (buffer["observation"].flatten().tolist(), buffer.write_count) == ([*range(5)], 5)


def test_keys_that_only_some_steps_of_a_lazy_stack_have_are_kept():
    steps = [numbered(1)[0].set("goal", torch.tensor([7.0])), numbered(1, 1)[0]]
    buffer = filled(ReplayBuffer(), [lazy_stack(steps), numbered(1, 2)])
    assert buffer["goal"].tolist() == [[7], [0], [0]]


def test_episodes_may_have_nan_in_their_first_row():
    nan_first = torch.tensor([torch.nan, 0, 0])
    episode = TensorDict(
        {"obs": torch.arange(3), "reward": nan_first, "terminated": nan_first}, [3]
    )
    episodes = [episode.clone().set("episode", torch.full((3,), each)) for each in (0, 1)]
    sample = filled(ReplayBuffer(slice_len=3), episodes).sample(3)
    assert plain(sample.select(*episode.keys())) == plain(episode)


def test_slices_by_batch_and_time_are_those_of_their_sampler():
    ours = filled(ReplayBuffer(slice_len=4, alpha=0), collected(0))
    ours.sampler.output_layout = "batch_time"
    theirs = theirs_of(0, sampler=SliceSampler(slice_len=4, output_layout="batch_time"))
    samples = [each.sample(4000) for each in (ours, theirs)]
    assert [(each.shape, each.names) for each in samples] == [((1000, 4), [None, "time"])] * 2
    assert_same(*(distinct(each, 4) for each in samples))


def test_an_ensemble_draws_from_it():
    members = [filled(ReplayBuffer(), [numbered(1, start)]) for start in (3, 4)]
    sample = ReplayBufferEnsemble(*members, sample_from_all=True, batch_size=4).sample()
    assert sample["observation"].flatten().tolist() == [3, 3, 4, 4]


def test_a_draw_that_waits_lets_another_thread_add():
    buffer = ReplayBuffer(slice_len=2, batch_size=2)
    buffer.extend(numbered(1))
    assert not buffer.can_sample()
    with ThreadPoolExecutor(2) as pool:
        samples = [pool.submit(buffer.sample, wait=True)]
        buffer.extend(numbered(1, 1))
        assert samples[0].result(30)["observation"].tolist() == [[0], [1]]


def test_it_can_tell_whether_a_service_that_is_slow_to_reach_has_a_slice(serve, monkeypatch):
    buffer = filled(ReplayBuffer(serve().address, batch_size=2, slice_len=2), [numbered(1)])
    sample = ar.Client.sample

    def distant(client, *arguments, **keywords):
        if buffer._table.connection._patience_s < 0.2:
            raise ar.Unavailable("does not answer")
        return sample(client, *arguments, **keywords)

    monkeypatch.setattr(ar.Client, "sample", distant)
    assert not buffer.can_sample()
    assert filled(buffer, [numbered(1, 1)]).can_sample()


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


def test_it_is_a_buffer_of_torchrl():
    assert isinstance(ReplayBuffer(), PlainBuffer)


def one_step(**keywords):
    return filled(ReplayBuffer(**keywords), [numbered(1)])


def with_setting(name, value):
    buffer = one_step(slice_len=1)
    setattr(buffer.sampler, name, value)
    return buffer


def transposing():
    transform = lambda data: data.reshape(-1, 2).transpose(0, 1)  # noqa: E731
    return filled(ReplayBuffer(slice_len=2, transform=transform), [numbered(2)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ReplayBuffer(storage=None), "no option 'storage'"),
        (lambda: ReplayBuffer(device="gpu"), "device is 'gpu'"),
        (lambda: ReplayBuffer(slice_len=7).sample(), "256 is no multiple of slice_len 7"),
        (lambda: one_step()[0], "0 is a position"),
        (lambda: one_step()[-1], "-1 is a position"),
        (lambda: one_step().update_priority(torch.tensor([0]), 1.0), "is a position"),
        (lambda: ReplayBuffer().extend([1]), "takes a TensorDict, not a list"),
        (lambda: one_step().extend(TensorDict({"x": [1]}, [1])), "have no 'observation'"),
        (
            lambda: ReplayBuffer().extend(lazy_stack([TensorDict(x=[1]), TensorDict(x=[1, 2])])),
            r"\('x',\) is of shape \(1,\) and of shape \(2,\)",
        ),
        (lambda: one_step().set_("observation", torch.ones(1, 1)), "changing a stored step"),
        (lambda: one_step().__setitem__("observation", 1), "changing a stored step"),
        (lambda: one_step().write_all(numbered(1)), "changing a stored step"),
        (lambda: one_step().set_sampler(SliceSampler(slice_len=1)), "another sampler"),
        (lambda: one_step().set_rng(torch.Generator()), "torch.manual_seed"),
        (lambda: with_setting("strict_length", False).sample(), "sampler.strict_length=False"),
        (lambda: transposing().sample(6), "reordered its steps"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ar.InvalidInput, match=message):
        call()
