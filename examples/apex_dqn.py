"""Ape-X DQN in PyTorch (Horgan et al. 2018): double, dueling, n-step and prioritized.

    pip install ".[atari]" torch
    python examples/apex_dqn.py --env Acrobot-v1 --run-dir runs/acrobot
    python examples/apex_dqn.py --env ALE/Pong-v5 --run-dir runs/pong --device cuda

Actor processes each step a vector environment, exploring at rates of their own. This process
learns, and publishes its network to them. Run it again with the same --run-dir, after Ctrl-C or a
kill, and it goes on from its last checkpoint, with its options and its replay memory as they were
then. On SIGTERM, as from a scheduler, it takes a checkpoint and ends. The actors start new episodes
when it resumes, since their environments are not saved.

Each line of output is a checkpoint: `updates` so far, the actors' `steps`, and the greedy policy's
mean `return`. On Acrobot, random play gets -500 and a good policy about -85. Standard error gets
the shares of each side's time.
"""

import argparse
import collections
import contextlib
import copy
import importlib
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import apex_replay as ar
from apex_replay_server import Server

GAMMA, BETA = 0.99, 0.4
MAX_GRADIENT_NORM = 40
# Each is also a flag. What happens "every" so often is counted in updates.
FLAT = {
    "updates": 4000,
    "n_step": 3,
    "batch_size": 256,
    "learning_rate": 4e-4,
    "target_every": 25,
    "publish_every": 20,
    "evaluate_every": 250,
    "evaluation_episodes": 10,
    "capacity": "100k",
    "min_size": "5k",
    "samples_per_insert": 8.0,
}
ATARI = FLAT | {
    "updates": 1_000_000,
    "batch_size": 512,
    "learning_rate": 1e-4,
    "target_every": 2500,
    "evaluate_every": 5000,
    "evaluation_episodes": 4,
    "capacity": "2M",
    "min_size": "50k",
}


class DuelingNetwork(nn.Module):
    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        super().__init__()
        shape, actions = envs.single_observation_space.shape, envs.single_action_space.n
        if len(shape) == 3:  # a stack of frames, which stays uint8 until it is on the device
            self.scale, width = 1 / 255, 512
            layers = [nn.Conv2d(shape[0], 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
            layers += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 7 * 7, width)]
        else:
            self.scale, width = 1, 128
            layers = [nn.Linear(shape[0], width), nn.ReLU(), nn.Linear(width, width)]
        self.torso = nn.Sequential(*layers, nn.ReLU())
        self.value, self.advantage = nn.Linear(width, 1), nn.Linear(width, int(actions))

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        features = self.torso(obs.float() * self.scale)
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(dim=1, keepdim=True)

    @torch.no_grad()
    def q_values(self, obs: np.ndarray) -> np.ndarray:
        return self(torch.as_tensor(obs, device=self.value.weight.device)).cpu().numpy()


class Stopwatch:
    """Adds up where a loop's time goes, and prints that twice a minute."""

    def __init__(self, whose: str) -> None:
        self.whose, self.seconds, self.last = whose, collections.Counter(), time.perf_counter()

    def lap(self, name: str) -> None:
        before, self.last = self.last, time.perf_counter()
        self.seconds[name] += self.last - before
        if (total := self.seconds.total()) > 30:
            shares = ", ".join(f"{n} {s / total:.1%}" for n, s in self.seconds.most_common())
            print(f"{self.whose}: {shares}", file=sys.stderr)
            self.seconds.clear()


def make_envs(name: str, count: int, is_training: bool) -> gym.vector.VectorEnv:
    if name.startswith("ALE/"):
        importlib.import_module("ale_py")  # its vector environment scales and stacks the frames
        return gym.make_vec(name, count, reward_clipping=is_training)
    return gym.make_vec(name, count)


def end_with_the_learner() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)


def act(address: str, options: argparse.Namespace, index: int, first_update: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # which are for the learner
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_the_learner, daemon=True).start()
    torch.set_num_threads(1)
    rng = np.random.default_rng([options.seed, index, first_update])
    envs = make_envs(options.env, options.envs, is_training=True)
    network = DuelingNetwork(envs)
    # The paper's rates of exploration, from 0.4 down to 0.4 ** 8, over all of the environments.
    rates = 0.4 ** np.linspace(1, 8, options.actors * options.envs).reshape(options.actors, -1)

    with ar.Actor.for_env(address, envs, n_step=options.n_step, gamma=GAMMA) as actor:
        params = actor.wait_for_params()
        obs, _ = envs.reset(seed=int(rng.integers(2**30)))
        watch = Stopwatch(f"actor {index}")
        while True:
            if params:
                network.load_state_dict(params.to("cpu").data)
            watch.lap("params")
            q = network.q_values(obs)
            explores = rng.random(options.envs) < rates[index]
            action = np.where(explores, rng.integers(q.shape[1], size=options.envs), q.argmax(1))
            watch.lap("network")
            next_obs, reward, terminated, truncated, info = envs.step(action)
            watch.lap("environment")
            # The Q-values give each transition its first priority. This waits for the replay ratio.
            actor.add(obs, action, reward, next_obs, terminated, truncated, q_values=q, info=info)
            watch.lap("add")
            obs, params = next_obs, actor.poll_params()


class Agent:
    def __init__(self, envs: gym.vector.VectorEnv, options: argparse.Namespace) -> None:
        self.network = DuelingNetwork(envs).to(options.device)
        self.target = copy.deepcopy(self.network)
        self.optimizer = torch.optim.Adam(self.network.parameters(), options.learning_rate)
        self.updates = 0

    def train(self, batch: ar.Batch) -> torch.Tensor:
        """One update. Returns the TD errors."""
        with torch.no_grad():
            best = self.network(batch.next_obs).argmax(dim=1, keepdim=True)
            next_value = self.target(batch.next_obs).gather(1, best).squeeze(1)
            # The discount is gamma ** n, or less at an episode's end, and 0 after termination.
            target = batch.reward + batch.discount * next_value
        q = self.network(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
        loss = (batch.weight * nn.functional.huber_loss(q, target, reduction="none")).mean()
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
        self.optimizer.step()
        self.updates += 1
        return target - q

    def save(self, path: Path, notes: dict) -> None:
        """As plain arrays, under names such as "adam/0/exp_avg", so that loading runs no code."""
        parts = {"network": self.network.state_dict(), "target": self.target.state_dict()}
        parts |= {f"adam/{i}": own for i, own in self.optimizer.state_dict()["state"].items()}
        arrays = {f"{p}/{name}": t.cpu() for p, own in parts.items() for name, t in own.items()}
        unfinished = path.with_suffix(".new.npz")
        np.savez(unfinished, updates=self.updates, notes=json.dumps(notes), **arrays)
        unfinished.replace(path)

    def load(self, path: Path) -> dict:
        """Returns the notes that were saved with it."""
        with np.load(path) as file:
            arrays = dict(file)
        self.updates = int(arrays.pop("updates"))
        notes = json.loads(str(arrays.pop("notes", {})))
        parts = collections.defaultdict(dict)
        for key, array in arrays.items():
            part, _, name = key.rpartition("/")
            parts[part][name] = torch.as_tensor(array)
        self.network.load_state_dict(parts.pop("network"))
        self.target.load_state_dict(parts.pop("target"))
        moments = {int(part.removeprefix("adam/")): own for part, own in parts.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        return notes


class Checkpoints:
    """The agent's file names the snapshot that goes with it, and is replaced last.

    Snapshots take turns in two folders, so a kill at any moment leaves a pair that matches.
    """

    def __init__(self, run_dir: Path | None, agent: Agent) -> None:
        self.run_dir, self.agent, self.notes = run_dir, agent, {}
        if run_dir and (run_dir / "model.npz").exists():
            self.notes = agent.load(run_dir / "model.npz")

    def server_options(self) -> dict:
        if not self.run_dir:
            return {}
        options = {"data_dir": self.run_dir / "replay"}  # so that a shard's crash loses nothing
        if snapshot := self.notes.get("snapshot"):
            # What the data directory has is from after the checkpoint, and may go.
            options |= {"restore": self.run_dir / snapshot, "allow_drop": True}
        return options

    def save(self, learner: ar.Learner, client: ar.Client | None) -> None:
        """With no client, the replay memory is left out."""
        if not self.run_dir:
            return
        notes = {"learner": learner.state_dict()}
        if client:
            was_a = self.notes.get("snapshot") == "snapshot-a"
            notes["snapshot"] = "snapshot-b" if was_a else "snapshot-a"
            client.snapshot(self.run_dir / notes["snapshot"], force=True)
        self.agent.save(self.run_dir / "model.npz", notes)
        self.notes = notes


def greedy_return(network: DuelingNetwork, envs: gym.vector.VectorEnv, seed: int) -> float:
    """The mean over each environment's first episode."""
    obs, _ = envs.reset(seed=seed)
    returns, is_running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while is_running.any():
        obs, reward, terminated, truncated, _ = envs.step(network.q_values(obs).argmax(1))
        returns += reward * is_running
        is_running &= ~(terminated | truncated)
    return returns.mean()


def batches(learner: ar.Learner, actors: int) -> Iterator[ar.Batch]:
    """As iterating over the learner, which would wait for ever for actors that have died."""
    while len(multiprocessing.active_children()) == actors:
        with contextlib.suppress(ar.ReplayTimeout):
            yield learner.sample()
    sys.exit("an actor has died")


def learn(
    address: str, checkpoints: Checkpoints, envs: gym.vector.VectorEnv, options: argparse.Namespace
) -> None:
    agent = checkpoints.agent
    preempted = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: preempted.set())
    learner = ar.Learner(address, batch_size=options.batch_size, beta=BETA)
    with learner, ar.Client(address) as client:
        own_service = None if options.address else client  # another's is not ours to restore
        if state := checkpoints.notes.get("learner"):
            learner.load_state_dict(state)
        learner.publish(agent.network.state_dict(), step=agent.updates)
        watch = Stopwatch("learner")
        for batch in batches(learner, options.actors):
            watch.lap("sample")
            td_errors = agent.train(batch.to(options.device))
            watch.lap("train")
            learner.update(batch, td_errors)
            if agent.updates % options.publish_every == 0:
                learner.publish(agent.network.state_dict(), step=agent.updates)
            watch.lap("update and publish")
            if agent.updates % options.target_every == 0:
                agent.target.load_state_dict(agent.network.state_dict())
            if preempted.is_set():
                checkpoints.save(learner, own_service)
                sys.exit(f"stopped by SIGTERM after {agent.updates} updates")
            if agent.updates % options.evaluate_every == 0 or agent.updates == options.updates:
                checkpoints.save(learner, own_service)
                mean = greedy_return(agent.network, envs, seed=agent.updates)
                steps = client.info().inserted
                print(f"updates {agent.updates}  steps {steps}  return {mean:.1f}", flush=True)
                watch.lap("evaluate and save")
            if agent.updates == options.updates:
                break


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="Acrobot-v1", help="flat observations, or ALE/GAME-v5")
    parser.add_argument("--run-dir", type=Path, help="for the checkpoint and the replay memory")
    parser.add_argument("--address", help="a running service to use, with its own table options")
    parser.add_argument("--sampler", default="proportional", help="or uniform, or rank")
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--envs", type=int, default=16, help="for each actor")
    parser.add_argument("--device", default="cpu", help="the learner's")
    parser.add_argument("--seed", type=int, default=0)
    for name, value in FLAT.items():
        flag, defaults = "--" + name.replace("_", "-"), f"{value}; for Atari, {ATARI[name]}"
        parser.add_argument(flag, type=type(value), help=defaults)
    given = parser.parse_args()
    parser.set_defaults(**ATARI if given.env.startswith("ALE/") else FLAT)
    if given.run_dir and (given.run_dir / "options.json").exists():
        parser.set_defaults(**json.loads((given.run_dir / "options.json").read_text()))
    return parser.parse_args()


def save_options(options: argparse.Namespace) -> None:
    """They are the next run's defaults. Else a smaller capacity could trim what it resumes with."""
    kept = {k: v for k, v in vars(options).items() if k not in ("run_dir", "address", "device")}
    (unfinished := options.run_dir / "options.new.json").write_text(json.dumps(kept, indent=2))
    unfinished.replace(options.run_dir / "options.json")


def main() -> None:
    options = parse_options()
    torch.set_num_threads(1)  # the actors and the service need the other cores
    torch.manual_seed(options.seed)
    envs = make_envs(options.env, options.evaluation_episodes, is_training=False)
    agent = Agent(envs, options)
    if options.run_dir:
        options.run_dir.mkdir(parents=True, exist_ok=True)
    checkpoints = Checkpoints(options.run_dir, agent)
    if agent.updates >= options.updates:
        sys.exit(f"{options.run_dir} has {agent.updates} updates already; raise --updates to go on")

    with contextlib.ExitStack() as stack:
        if not (address := options.address):
            names = ("shards", "sampler", "capacity", "min_size", "samples_per_insert")
            table = {name: getattr(options, name) for name in names}
            server = Server(port=0, **table, **checkpoints.server_options())
            address = stack.enter_context(server).address
        if options.run_dir:
            save_options(options)
        print(f"watch it with: apex-replay status {address} --watch", file=sys.stderr)
        spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        for index in range(options.actors):
            actor = spawn.Process(target=act, args=(address, options, index, agent.updates))
            actor.start()
            stack.callback(actor.kill)
        learn(address, checkpoints, envs, options)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
