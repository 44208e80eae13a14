"""TorchRL's collectors, losses and trainer run on the buffer unchanged."""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import collectors
from torchrl.checkpoint import Checkpoint
from torchrl.envs import GymEnv, InitTracker, TransformedEnv
from torchrl.modules import (
    MLP,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    TdMpc2Planner,
    ValueOperator,
    WorldModel,
)
from torchrl.modules.models import tdmpc2
from torchrl.objectives import ClipPPOLoss, DQNLoss, SACLoss, SoftUpdate, TdMpc2Loss
from torchrl.trainers import ReplayBufferTrainer, Trainer
from torchrl.trainers.algorithms import DQNTrainer, PPOTrainer, TdMpc2Trainer

from apex_replay_adapters.torchrl import ReplayBuffer
from support import running
from torchrl_twin import filled, their_buffer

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
        module,
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        return_log_prob=True,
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
    buffer.extend(steps.set("td_error", torch.arange(1.0, 41)[:, None]))
    sample, name = buffer.sample(), "loss" if agent is dqn else "loss_qvalue"
    found = []
    for each in (sample.clone(), sample.exclude("priority_weight")):
        torch.manual_seed(0)
        found.append(loss(each)[name].item())
    assert found[0] != pytest.approx(found[1], 1e-3)


@pytest.mark.parametrize("extends", [True, False])
def test_a_collector_writes_into_it(extends):
    buffer = ReplayBuffer(slice_len=4)
    sizes = {"frames_per_batch": 10, "total_frames": 30, "init_random_frames": 10}
    own = {"replay_buffer": buffer, "extend_buffer": extends}
    assert [*collectors.Collector(cartpole(), dqn()[1], **sizes, **own)] == [None] * 3
    slices = buffer.sample(400).reshape(-1, 4)
    assert len(buffer) == 30
    assert buffer["action_value"].any(1).tolist() == [False] * 10 + [True] * 20
    assert torch.equal(slices["next", "observation"][:, :-1], slices["observation"][:, 1:])


@pytest.mark.parametrize(
    ("kind", "has_address"),
    [(collectors.MultiSyncCollector, False), (collectors.MultiAsyncCollector, True)],
)
def test_workers_write_into_one_table_and_do_not_empty_it(kind, has_address, serve, monkeypatch):
    buffer = ReplayBuffer(slice_len=4)
    if has_address:  # whose token, given as text, only the spawned workers may receive
        Path("token").write_text(token := "a-token-for-the-workers")
        buffer = ReplayBuffer(serve(shards=2, token_file="token").address, slice_len=4, token=token)
    monkeypatch.setenv("APEX_REPLAY_MIN_SIZE", "1M")  # which is for the user's own service
    first = next(iter(collectors.Collector(cartpole(), None, frames_per_batch=7)))
    buffer.update_priority(buffer.extend(first), 5.0)
    buffer.update_priority(buffer["index"], 2.0)
    collector = kind(
        [cartpole] * 2, dqn()[1], frames_per_batch=20, total_frames=80, replay_buffer=buffer
    )
    try:
        assert all(each is None for each in collector)
    finally:
        collector.shutdown()
    assert len(buffer) == buffer.write_count >= 87
    assert (buffer[:]["observation"] == first["observation"][0]).all(1).any()
    assert buffer["action_value"].any(1).sum() == len(buffer) - 7  # which the first steps lacked
    assert max(page.priority.max() for page in buffer.client.scan()) == pytest.approx(5)
    slices = buffer.sample(4000).reshape(-1, 4)
    assert torch.equal(slices["next", "observation"][:, :-1], slices["observation"][:, 1:])
    size, saved = len(buffer), pickle.dumps(buffer)
    buffer.close()
    restored = ReplayBuffer(slice_len=4)
    restored.load_state_dict(pickle.loads(saved).state_dict())
    assert len(restored) == size


def dqn_trainer(buffer, **keywords):
    env, policy, loss = dqn()
    return DQNTrainer(
        collector=collectors.Collector(env, policy, frames_per_batch=20, total_frames=60),
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        replay_buffer=buffer,
        enable_logging=False,
        target_net_updater=SoftUpdate(loss, eps=0.9),
        **SIZES | keywords,
    )


SIZES = {"total_frames": 60, "frame_skip": 1, "optim_steps_per_batch": 2, "progress_bar": False}


def test_their_dqn_trainer_trains_saves_and_resumes():
    def files():
        return {"save_trainer_file": "run", "save_trainer_interval": 50, "checkpoint": Checkpoint()}

    trainer = dqn_trainer(buffer := ReplayBuffer(batch_size=32), **files())
    trainer.train()
    assert (len(buffer), buffer.client.info().sampled) == (60, 6 * 32)
    dqn_trainer(resumed := ReplayBuffer(batch_size=32), **files()).load_from_file("run")
    assert torch.equal(resumed["observation"], buffer["observation"])
    assert resumed.client.info().mass == pytest.approx(buffer.client.info().mass)


def test_a_trainers_samples_are_on_the_buffers_device():
    seen = []
    buffer = ReplayBuffer(device="meta", transform=lambda data: seen.append(data.device) or data)
    trainer = dqn_trainer(buffer)
    buffer.extend(steps := next(iter(trainer.collector)))
    sample = trainer._process_optim_batch_hook(steps)
    assert {each.device for each in sample.values(True, True)} == {*seen} == {torch.device("meta")}


def test_their_ppo_trainer():
    env, policy, _ = sac()
    loss = ClipPPOLoss(policy, ValueOperator(MLP(3, 1, num_cells=[16]), ["observation"]))
    buffer = ReplayBuffer(capacity=20, batch_size=10, alpha=0)
    with pytest.warns(UserWarning, match="SamplerWithoutReplacement"):  # as for their default one
        trainer = PPOTrainer(
            collector=collectors.Collector(env, policy, frames_per_batch=20, total_frames=60),
            loss_module=loss,
            optimizer=torch.optim.Adam(loss.parameters()),
            replay_buffer=buffer,
            enable_logging=False,
            num_epochs=1,
            **SIZES,
        )
    trainer.train()
    assert (len(buffer), buffer.client.info().sampled) == (20, 6 * 10)


def test_their_td_mpc2_trainer():
    def module(inputs, outputs, *keys):
        return TensorDictModule(MLP(inputs, outputs, num_cells=[8]), *keys)

    world = WorldModel(
        module(3, 4, ["observation"], ["latent"]),
        module(5, 4, ["latent", "action"], [("next", "latent")]),
        module(5, 7, ["latent", "action"], [("next", "reward_logits")]),
    )
    outputs = ["action", "mean", "log_std", "entropy", "scaled_entropy"]
    prior = TensorDictModule(tdmpc2._TdMpc2PolicyPrior(MLP(4, 2), -10, 2), ["latent"], outputs)
    critics = tdmpc2.TdMpc2QEnsemble([MLP(5, 7), MLP(5, 7)], num_bins=7, vmin=-10, vmax=10)
    loss = TdMpc2Loss(world, prior, critics)
    small = {"num_samples": 4, "num_elites": 2, "num_pi_trajs": 1, "iterations": 1}
    planner = TdMpc2Planner(world, prior, critics, action_dim=1, **small)
    env = TransformedEnv(GymEnv("Pendulum-v1"), InitTracker())
    env.append_transform(planner.make_tensordict_primer())
    buffer = ReplayBuffer(alpha=0, slice_len=loss.horizon, batch_size=None)
    buffer.sampler.output_layout = "batch_time"
    sizes = {"frames_per_batch": 6, "total_frames": 12, "init_random_frames": 6}
    TdMpc2Trainer(
        collector=collectors.Collector(env, planner, **sizes),
        loss_module=loss,
        planner=planner,
        optimizer_model=torch.optim.Adam([*world.parameters(), *critics.parameters()]),
        optimizer_actor=torch.optim.Adam(prior.parameters()),
        replay_buffer=buffer,
        batch_size=4,
        **SIZES | {"total_frames": 12},
    ).train()
    assert (len(buffer), buffer.client.info().sampled) == (12, 4 * 4)


def test_a_key_that_first_comes_after_the_random_frames_reaches_the_loss():
    env, policy, loss = dqn()
    SoftUpdate(loss, eps=0.9)
    loss.make_value_estimator(gamma=0.9)
    steps = env.rollout(8, policy, break_when_any_done=False).detach()
    steps["next", "done"].zero_(), steps["next", "terminated"].zero_()
    steps["next", "reward"].zero_()
    batches = [steps[:2], steps[2:].set("steps_to_next_obs", torch.full((6, 1), 3))]
    samples = [filled(each, batches)[:][2:] for each in (ReplayBuffer(), their_buffer())]
    ones = torch.ones(6, 1)
    targets = [loss.value_estimator.value_estimate(each, next_value=ones) for each in samples]
    assert [each.flatten().tolist() for each in targets] == [pytest.approx([0.729] * 6)] * 2


DATA_LOADER = """
import torch
from tensordict import TensorDict
from torchrl.data import tensordict_collate
from apex_replay_adapters.torchrl import ReplayBuffer

torch.manual_seed(0)

if __name__ == "__main__":
    buffer = ReplayBuffer(batch_size=8)
    buffer.extend(TensorDict({"x": torch.arange(1000)}, [1000]))
    options = {"batch_size": None, "num_workers": 2, "collate_fn": tensordict_collate}
    options["persistent_workers"] = True
    dataset = buffer.as_dataset(num_batches=4)
    try:
        [*torch.utils.data.DataLoader(dataset, num_workers=1, multiprocessing_context="fork")]
    except ValueError as error:
        print("found", 'multiprocessing_context="spawn"' in str(error))
    loader = torch.utils.data.DataLoader(dataset, multiprocessing_context="spawn", **options)
    print("found", len({tuple(batch["x"].tolist()) for batch in loader}))
    buffer.empty()
    buffer.extend(TensorDict({"x": torch.tensor([-1])}, [1]))
    print("found", {x for batch in loader for x in batch["x"].tolist()})
"""


def test_data_loader_workers_draw_different_batches_and_see_later_steps(tmp_path):
    (script := tmp_path / "train.py").write_text(DATA_LOADER)
    with running([sys.executable, script]) as process:
        output, log = process.communicate(timeout=200)
    found = [line.removeprefix("found ") for line in output.splitlines() if "found" in line]
    assert found == ["True", "4", "{-1}"], log
