"""Drives our buffer and TorchRL's with the same generated calls, and compares them after each."""

import copy
import io
import random

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import ObservationNorm, RenameTransform

from apex_replay_adapters.torchrl import ReplayBuffer
from apex_replay_server import Local
from support import assert_distribution
from torchrl_twin import first_of_each, plain, their_buffer

pytestmark = pytest.mark.slow


def agents(step):
    """Two agents with different keys and shapes."""
    x = step[..., None].float()
    members = [{"view": x, "ammo": step}, {"view": x.expand(*step.shape, 3)}]
    return lazy_stack([TensorDict(each, step.shape) for each in members], step.ndim)


def texts(step):
    values = [None if each % 3 else f"step {each}" for each in step.reshape(-1).tolist()]
    return NonTensorStack(*values).reshape(step.shape)


# Entries that a case may have, each made from the steps' numbers.
EXTRAS = {
    "team": lambda step: TensorDict({"action": torch.stack([step, -step], -1)}, [*step.shape, 2]),
    "latent": lambda step: (step[..., None] / 7).bfloat16(),
    "reward_before": lambda step: torch.where(step % 4 == 0, torch.nan, step.double()),
    "weight": lambda step: step.short(),
    "mask": lambda step: step % 2 == 0,
    "terminated": lambda step: step[..., None] % 3 == 0,
    "is_init": lambda step: step[..., None] % 5 == 0,
}
LATE = {
    "steps_to_next_obs": lambda step: step % 3 + 1,
    "logits": lambda step: torch.stack([step / 3, step / 5], -1).bfloat16(),
}


def dropout():
    """A module with weights, which would give random results in training mode."""
    layers = nn.Sequential(nn.Linear(1, 2), nn.Dropout(0.5), nn.Threshold(0, 0))
    layers[0].weight.data = torch.randint(1, 9, (2, 1)).float()
    layers[0].bias.data.zero_()
    return TensorDictModule(layers.requires_grad_(False), ["observation"], ["embedding"])


# Each makes a transform, whose state is random, and says whether it is for what is added.
TRANSFORMS = [
    lambda: (ObservationNorm(float(torch.randint(9, ())), 2.0, ["observation"]), False),
    lambda: (ObservationNorm(0.0, 4.0, [("next", "reward")]), True),
    lambda: (RenameTransform(["stored"], ["state"], ["stored"], ["state"]), False),
    lambda: (dropout(), False),
    lambda: (copy_flag, False),
]


def copy_flag(data):
    """Shows which flags a transform sees."""
    return data.set("seen", data["next", "done"].clone())


class Case:
    """A random kind of data and of buffer, with both buffers."""

    def __init__(self, seed, address_for):
        torch.manual_seed(seed)
        np.random.seed(seed)  # noqa: NPY002 - which TorchRL's sampler draws from
        self.rng = rng = random.Random(seed)
        self.address_for = address_for
        self.slice_len, self.alpha = [None, 2, 3][seed % 3], rng.choice([0, 0.5, 0.5, 1])
        self.envs = rng.choice([0, 0, 2]) if self.slice_len else 0  # 0 gives flat batches
        self.capacity = 400 if self.envs else rng.choice([12, 25])
        self.id_key = rng.choice([("collector", "traj_ids"), "episode", None])
        self.extras = {name: EXTRAS[name] for name in rng.sample(sorted(EXTRAS), 4)}
        if not self.envs and seed % 4 == 0:  # TorchRL handles these row by row, so they are few
            self.capacity = 5
            self.extras |= [{"task": texts}, {"agents": agents}][seed // 4 % 2]
        self.transforms = rng.sample(TRANSFORMS, rng.randrange(4))
        self.ours = self.new_buffer()
        options = (self.capacity, self.alpha, 0.7, self.slice_len, 2 if self.envs else 1)
        self.theirs = self.with_transforms(their_buffer(*options))
        self.theirs.transform.load_state_dict(self.ours.transform.state_dict())
        self.written, self.times, self.ids = 0, *np.zeros((2, self.envs or 1), int)

    def new_buffer(self):
        address = self.address_for(self.capacity, self.alpha)
        buffer = ReplayBuffer(
            address, self.capacity, None, self.alpha, 0.7, "td_error", self.slice_len
        )
        return self.with_transforms(buffer)

    def with_transforms(self, buffer):
        for make in self.transforms:
            transform, invert = make()
            buffer.append_transform(transform, invert=invert)
        return buffer

    def batch(self, length, ends=False):
        """The next steps of each environment. Each environment counts its episodes from 0."""
        shape = (self.envs or 1, length)
        done = torch.rand(shape) < 0.15
        done[:, -1] |= ends
        ids = torch.from_numpy(self.ids)[:, None] + done.cumsum(1) - done.long()
        time = torch.from_numpy(self.times)[:, None] + torch.arange(length)
        step = self.written + torch.arange(done.numel()).reshape(shape)
        self.ids += done.sum(1).numpy()
        self.times += length
        self.written += done.numel()
        if not self.envs:
            done, ids, time, step = done[0], ids[0], time[0], step[0]
        observation = time[..., None].float()
        following = {
            "observation": observation + 1,
            "reward": observation / 2,
            "done": done[..., None],
        }
        # A recurrent policy overwrites "state", so it never equals the one under "next".
        data = {"step": step, "observation": observation, "state": step + 0.5}
        data["next"] = following | {"state": step + 0.25}
        data = TensorDict(data, step.shape)
        if self.id_key:
            data[self.id_key] = ids
        for name, make in self.extras.items():
            data[name] = make(step)
        return data

    def errors(self, *shape):
        return torch.rand(shape) * 3 + 1

    def both(self, call):
        for buffer in (self.ours, self.theirs):
            call(buffer)

    def extend(self, ends=False):
        length = self.rng.randrange(2 if self.envs else 1, 6)
        data, takes = self.batch(length, ends), self.rng.choice([None, False])
        if self.alpha and self.rng.random() < 0.4:
            data["td_error"] = self.errors(*data.shape)
        before = plain(data)
        self.both(lambda buffer: buffer.extend(data, update_priority=takes))
        assert plain(data) == before

    def add(self):
        if self.envs:  # TorchRL fails to add a single time step to a storage of two axes
            self.theirs.extend((data := self.batch(2)).clone())
            for step in data.unbind(1):
                self.ours.add(step.clone())
        else:
            data = self.batch(1)
            self.both(lambda buffer: buffer.add(data[0].clone()))

    def bring_a_late_key(self):
        name = self.rng.choice(sorted(LATE))
        self.extras[name] = LATE[name]
        self.extend()

    def update(self):
        """Through TensorDicts, or with plain tensors. A step may come twice."""
        if not len(self.theirs) or self.envs:
            return
        rows = torch.randint(len(self.theirs), (6,))
        how = self.rng.choice(["each", "one", "tensordict", "no key"] if self.alpha else ["no key"])
        errors = {"one": self.errors(), "tensordict": self.errors(6, 2)}.get(how, self.errors(6, 1))
        for buffer in (self.ours, self.theirs):
            index = by_step(buffer)["index"][rows]
            if how in ("each", "one"):
                buffer.update_priority(index, errors)
            else:
                entries = {"index": index} | ({} if how == "no key" else {"td_error": errors})
                buffer.update_tensordict_priority(TensorDict(entries, [6]))

    def learn(self):
        """Updates through samples of their own, with errors that depend only on the step."""
        errors = self.errors(self.written)
        for sample, buffer in self.samples():
            buffer.update_tensordict_priority(sample.set("td_error", errors[sample["step"], None]))

    def schedule(self):
        if self.alpha:
            beta = self.rng.random()
            self.both(lambda buffer: setattr(buffer.sampler, "beta", beta))

    def empty(self):
        if self.rng.random() < 0.5 and not self.envs:
            forgets = self.rng.random() < 0.5
            self.both(lambda buffer: buffer.empty(empty_write_count=forgets))

    def checkpoint(self):
        """Ours is saved and loaded, and must still be as theirs, which went on."""
        how, old = self.rng.choice(["state_dict", "dumps", "torch.save", "deepcopy"]), self.ours
        # A shared table's trajectories end at a load.
        self.extend(ends=self.address_for(self.capacity, self.alpha) is not None)
        if how in ("state_dict", "dumps"):
            self.ours = self.new_buffer()
        if how == "state_dict":
            self.ours.load_state_dict(through_a_file(old.state_dict(), weights_only=True))
        elif how == "dumps":
            old.dumps("checkpoint")
            self.ours.loads("checkpoint")
        else:
            self.ours = copy.deepcopy(old) if how == "deepcopy" else through_a_file(old)
        old.close()

    def samples(self):
        # Masses are within a factor of 4, so these draws are all but sure to find every step.
        size = 50 * max(len(self.theirs), 1) * (self.slice_len or 1)
        can_sample = self.theirs.can_sample(size)
        assert self.ours.can_sample(size) == can_sample
        return (
            [(each.sample(size), each) for each in (self.ours, self.theirs)] if can_sample else []
        )

    def compare(self):
        ours, theirs = self.ours, self.theirs
        assert len(ours) == len(theirs)
        if not self.envs:  # with two axes, TorchRL counts only along time
            assert ours.write_count == theirs.write_count
        if len(ours):
            assert plain(comparable(by_step(ours))) == plain(comparable(by_step(theirs)))
        if not (samples := self.samples()):
            return
        found = []
        for sample, _ in samples:
            draws = sample.reshape(-1, self.slice_len or 1)
            found.append(draws[first_of_each(draws["step"])])
        assert plain(comparable(found[0])) == plain(comparable(found[1]))
        weights = found[1].get("priority_weight", torch.ones(found[1].shape)).float()
        torch.testing.assert_close(found[0]["priority_weight"], weights, rtol=1e-4, atol=0)
        # Their weights tell their masses, and so how often each draw should come.
        masses = weights[:, 0].double().numpy() ** (-1 / theirs.sampler.beta if self.alpha else 1)
        counts = samples[0][0]["step"][:: self.slice_len or 1].unique(return_counts=True)[1]
        if len(counts) > 1:
            assert_distribution(counts, masses / masses.sum())


def by_step(buffer):
    steps = buffer.storage[:].reshape(-1)
    return steps[steps["step"].argsort()]


def comparable(data):
    """An index is a key or a position. In theirs, a missing "td_error" has an arbitrary value."""
    return data.exclude("index", "priority_weight", "td_error")


def through_a_file(value, weights_only=False):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def run(case, calls):
    choices = [case.extend] * 3 + [case.add, case.bring_a_late_key, case.update, case.learn]
    choices += [case.schedule, case.empty, case.checkpoint, case.checkpoint]
    for call in [case.extend, *case.rng.choices(choices, k=calls)]:
        call()
        case.compare()
    case.ours.close()


@pytest.mark.parametrize("seed", range(18))
def test_a_table_of_its_own(seed):
    run(Case(seed, lambda *_: None), 12)


def ring(capacity, alpha):
    law = {"alpha": alpha, "epsilon": 1e-8} if alpha else {"sampler": "uniform"}
    return {"capacity": capacity, "hard_capacity": capacity, **law}


@pytest.mark.parametrize("seed", range(100, 106))
def test_a_table_that_others_may_use(seed):
    run(Case(seed, lambda *options: Local(**ring(*options))), 12)


def test_a_table_that_is_shared_on_the_way():
    case = Case(7, lambda *_: None)
    for call in (case.extend, case.extend, case.learn, case.ours.share):
        call()
    run(case, 8)
