"""TorchRL's collectors, losses and trainer run on the buffer unchanged."""

import pickle

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import collectors
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import DQNLoss, SACLoss, SoftUpdate
from torchrl.trainers import ReplayBufferTrainer, Trainer
from torchrl.trainers.algorithms import DQNTrainer

from apex_replay_adapters.torchrl import ReplayBuffer

pytestmark = pytest.mark.slow


def cartpole():
    return GymEnv("CartPole-v1")


def dqn():
    env = cartpole()
    policy = QValueActor(MLP(4, 2, num_cells=[16]), spec=env.action_spec)
    return env, policy, DQNLoss(policy, action_space=env.action_spec, delay_value=True)


def sac():
    env, network = (
        GymEnv("Pendulum-v1"),
        nn.Sequential(MLP(3, 2, num_cells=[16]), NormalParamExtractor()),
    )
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    policy = ProbabilisticActor(
        module, ["loc", "scale"], spec=env.action_spec, distribution_class=TanhNormal
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"])
    return env, policy, SACLoss(policy, critic)


@pytest.mark.parametrize("agent", [dqn, sac])
def test_the_trainer_draws_and_sets_priorities(agent):
    (env, policy, loss), buffer = agent(), ReplayBuffer(batch_size=32)
    SoftUpdate(loss, eps=0.9)
    trainer = Trainer(
        collector=collectors.Collector(env, policy, frames_per_batch=20, total_frames=100),
        total_frames=100,
        frame_skip=1,
        optim_steps_per_batch=3,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        progress_bar=False,
    )
    hook = ReplayBufferTrainer(buffer, flatten_tensordicts=True)
    hook.register(trainer)
    trainer.train()
    assert (len(buffer), buffer.client.info().sampled) == (100, 15 * 32)
    assert len({*next(buffer.client.scan()).priority}) > 50
    other = ReplayBufferTrainer(ReplayBuffer())
    other.load_state_dict(hook.state_dict())
    assert len(other.replay_buffer) == 100


@pytest.mark.parametrize("agent", [dqn, sac])
def test_the_losses_apply_the_weights(agent):
    (env, policy, loss), buffer = agent(), ReplayBuffer(batch_size=32, alpha=1, beta=1)
    SoftUpdate(loss, eps=0.9)
    steps = env.rollout(40, policy, break_when_any_done=False).detach()
    steps["next", "reward"] = torch.arange(40.0)[:, None]
    buffer.extend(steps.set("td_error", torch.arange(1.0, 41)))
    sample, name = buffer.sample(), "loss" if agent is dqn else "loss_qvalue"
    found = []
    for each in (sample.clone(), sample.exclude("priority_weight")):
        torch.manual_seed(0)
        found.append(loss(each)[name].item())
    assert found[0] != pytest.approx(found[1], 1e-3)


@pytest.mark.parametrize("extends", [True, False])
def test_a_collector_writes_into_it(extends, caplog):
    buffer = ReplayBuffer(slice_len=4)
    sizes = {"frames_per_batch": 10, "total_frames": 30, "init_random_frames": 10}
    own = {"replay_buffer": buffer, "extend_buffer": extends}
    assert [*collectors.Collector(cartpole(), dqn()[1], **sizes, **own)] == [None] * 3
    slices = buffer.sample(400).reshape(-1, 4)
    assert len(buffer) == 30
    assert caplog.text.count("no such keys: ['action_value', 'chosen_action_value']") == 1
    assert torch.equal(slices["next", "observation"][:, :-1], slices["observation"][:, 1:])


@pytest.mark.parametrize(
    ("kind", "has_address"),
    [(collectors.MultiSyncCollector, False), (collectors.MultiAsyncCollector, True)],
)
def test_workers_write_into_one_table_and_do_not_empty_it(kind, has_address, serve, monkeypatch):
    buffer = ReplayBuffer(serve(shards=2).address if has_address else None, slice_len=4)
    monkeypatch.setenv("APEX_REPLAY_MIN_SIZE", "1M")  # which is for the user's own service
    first = next(iter(collectors.Collector(cartpole(), None, frames_per_batch=7)))
    buffer.extend(first)
    collector = kind(
        [cartpole] * 2, None, frames_per_batch=20, total_frames=80, replay_buffer=buffer
    )
    try:
        assert all(each is None for each in collector)
    finally:
        collector.shutdown()
    assert len(buffer) == buffer.write_count >= 87
    assert (buffer[:]["observation"] == first["observation"][0]).all(1).any()
    slices = buffer.sample(4000).reshape(-1, 4)
    assert torch.equal(slices["next", "observation"][:, :-1], slices["observation"][:, 1:])
    size, saved = len(buffer), pickle.dumps(buffer)
    buffer.close()
    assert len(pickle.loads(saved)) == size


def test_their_dqn_trainer():
    (env, policy, loss), buffer = dqn(), ReplayBuffer(batch_size=32)
    DQNTrainer(
        collector=collectors.Collector(env, policy, frames_per_batch=20, total_frames=60),
        total_frames=60,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        replay_buffer=buffer,
        enable_logging=False,
        target_net_updater=SoftUpdate(loss, eps=0.9),
        progress_bar=False,
    ).train()
    assert (len(buffer), buffer.client.info().sampled) == (60, 6 * 32)
