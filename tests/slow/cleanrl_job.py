"""A SAC in CleanRL's manner on MuJoCo, with the manual's changes. Run by test_frameworks.py."""

import copy
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import apex_replay as ar
from apex_replay_server import Local

args = SimpleNamespace(buffer_size=10_000, batch_size=64, gamma=0.99, learning_starts=200, seed=0)
device, alpha, STEPS = "cpu", 0.2, 500
torch.set_num_threads(1)
torch.manual_seed(args.seed)
envs = gym.vector.SyncVectorEnv([lambda: gym.make("Hopper-v5", disable_env_checker=True)] * 2)
envs.single_observation_space.dtype = np.float32  # as CleanRL does; the steps stay float64
envs.action_space.seed(args.seed)


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def act(obs):
    mean, log_std = policy(obs).chunk(2, dim=1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
    action = (noisy := normal.rsample()).tanh()
    return action, (normal.log_prob(noisy) - (1 - action**2 + 1e-6).log()).sum(1)


def values(critics, obs, action):
    return [critic(torch.cat([obs, action], 1)).view(-1) for critic in critics]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


policy = network(11, 6)
critics = nn.ModuleList([network(14, 1), network(14, 1)])
targets = copy.deepcopy(critics)
policy_optimizer = torch.optim.Adam(policy.parameters(), 3e-4)
q_optimizer = torch.optim.Adam(critics.parameters(), 1e-2)

replay = Local(capacity=args.buffer_size, seed=args.seed)
writer = ar.Actor.for_env(replay, envs, n_step=1, gamma=args.gamma)
learner = ar.Learner(replay, batch_size=args.batch_size)

obs, _ = envs.reset(seed=args.seed)
losses, stepped, has_ended = [], [], np.zeros(2, bool)
for global_step in range(STEPS):
    actions = envs.action_space.sample()
    if global_step >= args.learning_starts:
        actions = act(torch.Tensor(obs))[0].detach().numpy()
    next_obs, rewards, terminations, truncations, infos = envs.step(actions)
    writer.add(obs, actions, rewards, next_obs, terminations, truncations, info=infos)
    stepped += np.c_[obs, next_obs, terminations][~has_ended].astype(np.float32).tolist()
    obs, has_ended = next_obs, terminations | truncations
    if global_step < args.learning_starts:
        continue

    data = learner.sample().to(device, torch.float32)
    with torch.no_grad():
        next_actions, next_log_pi = act(data.next_obs)
        min_qf_next_target = torch.min(*values(targets, data.next_obs, next_actions))
        min_qf_next_target -= alpha * next_log_pi
        next_q_value = data.reward + data.discount * min_qf_next_target.view(-1)
    qf1_a_values, qf2_a_values = values(critics, data.obs, data.action)
    qf1_loss = (data.weight * (qf1_a_values - next_q_value) ** 2).mean()
    qf2_loss = (data.weight * (qf2_a_values - next_q_value) ** 2).mean()
    learner.update(data, qf1_a_values - next_q_value)
    descend(q_optimizer, qf1_loss + qf2_loss)
    pi, log_pi = act(data.obs)
    descend(policy_optimizer, (alpha * log_pi - torch.min(*values(critics, data.obs, pi))).mean())
    losses.append(qf1_loss.item())

(items,) = ar.Client(replay).scan()
assert obs.dtype == np.float64
assert items.data["obs"].dtype == np.float32  # so that `to(device)` alone would do
stored = np.c_[items.data["obs"], items.data["next_obs"], items.data["discount"] == 0]
assert sorted(stored.tolist()) == sorted(stepped)
assert items.data["terminated"].sum() > 10
assert len(np.unique(items.priority)) > len(items) / 2
assert np.mean(losses[-30:]) < np.mean(losses[:30]) / 2
print("all checks passed")
