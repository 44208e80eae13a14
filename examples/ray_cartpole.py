"""Ape-X on a Ray cluster: Ray runs the shards and the actors, and this process learns CartPole.

Ray carries only the address and the token. Transitions, batches and params go over gRPC. To keep
the example short, Q is a table over a coarse grid of states, and the learner does n-step
Q-learning on it.

    python examples/ray_cartpole.py    # needs ".[ray,demo]"; RAY_ADDRESS names a running cluster

It prints the mean return of the greedy policy as it learns, and exits with 0 once that reaches 150.
A random policy gets about 22.
"""

import argparse
import os
import secrets
import sys

import gymnasium as gym
import numpy as np
import ray

import apex_replay as ar
from apex_replay_server.ray import RayServer

GAMMA, STEP_SIZE = 0.98, 0.2
GOAL_RETURN, MAX_UPDATES = 150, 2000
# The grid's lines in position, velocity, angle and angular velocity.
EDGES = ([-1.5, 1.5], [-0.5, 0.5], [-0.1, -0.03, 0, 0.03, 0.1], [-0.8, -0.25, 0, 0.25, 0.8])
GRID = tuple(len(edges) + 1 for edges in EDGES)


def cell(obs: np.ndarray) -> np.ndarray:
    """The row of Q for an observation, or for each in a batch."""
    return np.ravel_multi_index(tuple(map(np.digitize, obs.T, EDGES)), GRID)


# Ray runs the task again if its worker or its node is lost.
@ray.remote(num_cpus=0.25, max_retries=-1)
def act(address: str, token: str, exploration_rate: float) -> None:
    rng, env = np.random.default_rng(), gym.make("CartPole-v1")
    obs, _ = env.reset()
    with ar.Actor(address, n_step=3, gamma=GAMMA, token=token) as actor:
        params = actor.wait_for_params()
        while True:
            q = params.data["q"][cell(obs)]
            action = int(rng.integers(2) if rng.random() < exploration_rate else q.argmax())
            next_obs, reward, terminated, truncated, _ = env.step(action)
            actor.add(obs, action, reward, next_obs, terminated, truncated, q_values=q)
            obs = env.reset()[0] if terminated or truncated else next_obs
            params = actor.poll_params() or params


def greedy_return(q: np.ndarray, episodes: int = 10) -> float:
    env, steps = gym.make("CartPole-v1"), 0
    for _ in range(episodes):
        (obs, _), has_ended = env.reset(), False
        while not has_ended:
            obs, _, terminated, truncated, _ = env.step(q[cell(obs)].argmax())
            steps, has_ended = steps + 1, terminated or truncated
    return steps / episodes


def learn(learner: ar.Learner) -> bool:
    q = np.full((np.prod(GRID), 2), 1 / (1 - GAMMA))  # optimistic, so that all gets tried
    learner.publish({"q": q})
    for updates in range(1, MAX_UPDATES + 1):
        batch = learner.sample()
        taken = cell(batch.obs), batch.action
        td_errors = batch.reward + batch.discount * q[cell(batch.next_obs)].max(1) - q[taken]
        learner.update(batch, td_errors)

        # Each entry moves towards the weighted mean of its targets in the batch.
        errors, weights = np.zeros_like(q), np.full_like(q, 1e-9)
        np.add.at(errors, taken, batch.weight * td_errors)
        np.add.at(weights, taken, batch.weight)
        q += STEP_SIZE * errors / weights

        if updates % 10 == 0:
            learner.publish({"q": q})
            mean = greedy_return(q)
            print(f"{updates} updates: return {mean:.0f}", flush=True)
            if mean >= GOAL_RETURN:
                return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--actors", type=int, default=4)
    arguments = parser.parse_args()

    ray.init()
    # The shards listen on the cluster's network. They and the learner take this token from here.
    token = os.environ.setdefault("APEX_REPLAY_TOKEN", secrets.token_hex())
    table = {"capacity": "50k", "min_size": "1k", "samples_per_insert": 8}
    with RayServer(shards=arguments.shards, port=0, resources={"CPU": 0.25}, **table) as server:
        print(f"shards on {server.address}", flush=True)
        rates = np.geomspace(0.4, 0.01, arguments.actors).tolist()
        actors = [act.remote(server.address, token, rate) for rate in rates]
        with ar.Learner(server.address, batch_size=256) as learner:
            has_learnt = learn(learner)
        for actor in actors:
            ray.cancel(actor, force=True)
    sys.exit(0 if has_learnt else f"the return did not reach {GOAL_RETURN}")


if __name__ == "__main__":
    main()
