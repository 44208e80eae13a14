"""TorchRL with its steps, losses and transforms on the GPU."""

import pytest

from gpu import keep_busy, needed, needs_gpu, torch

torchrl = needed("torchrl")
TensorDict = needed("tensordict").TensorDict
ReplayBuffer = needed("apex_replay_adapters.torchrl").ReplayBuffer
pytestmark = [needs_gpu, pytest.mark.both]


@pytest.fixture
def where(transport, address):
    """The buffer's keywords for its own table, or for a service's."""
    return {"alpha": 1, "address": None if transport == "local" else address}


def applied(buffer):
    """The buffer's client, once the table has every update. Saving the buffer waits for those."""
    buffer.state_dict()
    return buffer.client


def rollout(start, stop):
    """Two environments, whose observations count from 0 and from 1000."""
    time = torch.arange(start, stop, device="cuda") + torch.tensor([[0], [1000]], device="cuda")
    obs = time[..., None].float().expand(-1, -1, 4096)
    following = {"obs": obs + 1, "done": time[..., None] < 0}
    steps = {"obs": obs, "time": time, "next": following, "collector": {"traj_ids": time // 1000}}
    return TensorDict(steps | {"is_init": time[..., None] % 1000 == 0}, time.shape, device="cuda")


@pytest.mark.parametrize("default_device", ["cpu", "cuda"])
@pytest.mark.parametrize("slice_len", [None, 8])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_steps_and_priorities(where, slice_len, device, default_device):
    options = {"slice_len": slice_len, "device": device, **where}
    with torch.device(default_device), ReplayBuffer(batch_size=64, **options) as buffer:
        for start in (0, 5, 10):  # so that a slice needs steps from two batches
            steps = rollout(start, start + 5)
            if start:  # a key that comes late
                steps["latent"] = steps["time"].bfloat16()
            keys = buffer.extend(steps.set("td_error", steps["time"] * 0 + 0.5))
            assert keys.is_cuda
        assert buffer[keys]["latent"].tolist() == steps["latent"].flatten().tolist()
        assert buffer[keys.view(steps.shape)]["time"].tolist() == steps["time"].tolist()
        keep_busy()
        samples = [buffer.sample() for _ in range(10)]
        assert {each.device.type for each in samples[0].values(True, True)} == {device}
        for sample in [each.to("cuda") for each in samples]:
            assert (sample["obs"] == sample["time"][:, None]).all()
            assert (sample["next", "obs"] == sample["obs"] + 1).all()
            assert (sample["time"].reshape(-1, slice_len or 1).diff() == 1).all()
        buffer.update_tensordict_priority(sample.set("td_error", sample["time"] * 0 + 2.0))
        updated = len(set(sample["index"].tolist()))
        assert applied(buffer).info().mass == pytest.approx(15 + 1.5 * updated)


def test_a_collector_and_a_loss(where):
    env = needed("torchrl.envs").GymEnv("CartPole-v1", device="cuda")
    modules = needed("torchrl.modules")
    policy = modules.QValueActor(modules.MLP(4, 2, device="cuda"), spec=env.action_spec)
    loss = needed("torchrl.objectives").DQNLoss(policy, action_space="one_hot", delay_value=False)
    sizes = {"frames_per_batch": 20, "total_frames": 60}
    collector = needed("torchrl.collectors").Collector(env, policy, device="cuda", **sizes)
    with ReplayBuffer(batch_size=32, device="cuda", **where) as buffer:
        for steps in collector:
            assert steps["observation"].is_cuda
            keys = buffer.extend(steps)
            assert buffer[keys]["observation"].tolist() == steps["observation"].tolist()
            loss(sample := buffer.sample())["loss"].backward()
            buffer.update_tensordict_priority(sample)
        page = next(applied(buffer).scan())
        stored = dict(zip(page.key.tolist(), page.priority, strict=True))
        found = [stored[key] for key in sample["index"].tolist()]
        assert found == pytest.approx(sample["td_error"].reshape(-1).tolist(), abs=1e-6)


def test_a_ready_made_trainer_trains_on_the_gpu_and_its_checkpoint_loads(where, tmp_path):
    env = needed("torchrl.envs").GymEnv("CartPole-v1", device="cuda")
    modules, objectives = needed("torchrl.modules"), needed("torchrl.objectives")
    policy = modules.QValueActor(modules.MLP(4, 2, device="cuda"), spec=env.action_spec)
    loss = objectives.DQNLoss(policy, action_space="one_hot", delay_value=True)
    before = [each.detach().clone() for each in policy.parameters()]
    sizes = {"frames_per_batch": 20, "total_frames": 60}
    seen = set()

    def note_device(data):
        seen.add(data["observation"].device.type)
        return data

    with ReplayBuffer(batch_size=32, device="cuda", transform=note_device, **where) as buffer:
        needed("torchrl.trainers.algorithms").DQNTrainer(
            collector=needed("torchrl.collectors").Collector(env, policy, device="cuda", **sizes),
            total_frames=60,
            frame_skip=1,
            optim_steps_per_batch=2,
            loss_module=loss,
            optimizer=torch.optim.Adam(loss.parameters()),
            replay_buffer=buffer,
            enable_logging=False,
            target_net_updater=objectives.SoftUpdate(loss, eps=0.9),
            progress_bar=False,
        ).train()
        assert (len(buffer), seen) == (60, {"cuda"})
        assert not all(map(torch.equal, before, policy.parameters()))
        assert len({*next(applied(buffer).scan()).priority}) > 10
        buffer.dumps(tmp_path)
        with ReplayBuffer(device="cuda", transform=note_device) as loaded:
            loaded.loads(tmp_path)
            assert torch.equal(loaded["observation"], buffer["observation"])
