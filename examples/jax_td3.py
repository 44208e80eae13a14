"""TD3 in JAX (Fujimoto et al. 2018), with n-step returns and priorities, on Pendulum.

    pip install ".[demo]" jax optax
    python examples/jax_td3.py

An actor process steps a vector environment with noisy actions. This process learns, and publishes
the policy and the critics; the actor needs the second for initial priorities.

Each line of output has the `updates` so far and the policy's mean `return` without noise. Random
play gets about -1,200, and a good policy about -150.
"""

import argparse
import itertools
import multiprocessing
import signal

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax

import apex_replay as ar
from apex_replay_server import Server

ENV, OBS_SIZE, ACTION_SIZE, MAX_TORQUE = "Pendulum-v1", 3, 1, 2.0
ENVS, EVALUATION_EPISODES, BATCH_SIZE, WIDTH = 8, 20, 256, 64
N_STEP, GAMMA, TARGET_STEP = 3, 0.98, 0.02
# Actions run from -1 to 1 everywhere but in the environment.
EXPLORATION_NOISE, TARGET_NOISE, TARGET_NOISE_CLIP = 0.2, 0.2, 0.5
POLICY_EVERY, PUBLISH_EVERY, EVALUATE_EVERY = 2, 20, 500
OPTIMIZER = optax.adam(1e-3)


def new_layers(key, inputs, outputs):
    shapes = list(itertools.pairwise([inputs, WIDTH, WIDTH, outputs]))
    return [
        {"w": jax.nn.initializers.lecun_normal()(own, shape), "b": jnp.zeros(shape[1])}
        for own, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]


def forward(layers, x):
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


@jax.jit
def policy_action(policy, obs):
    return jnp.tanh(forward(policy, obs))


@jax.jit
def q_values(critics, obs, action):
    """(2, B): each critic's."""
    inputs = jnp.concatenate([obs, action], axis=1)
    return jnp.stack([forward(critic, inputs)[:, 0] for critic in critics])


def act(address, seed):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the learner ends its actor
    jax.config.update("jax_platforms", "cpu")  # any accelerator is the learner's
    rng, envs = np.random.default_rng(seed), gym.make_vec(ENV, ENVS)
    obs, _ = envs.reset(seed=seed * ENVS)
    with ar.Actor.for_env(address, envs, n_step=N_STEP, gamma=GAMMA) as actor:
        params = actor.wait_for_params()
        while True:
            noise = rng.normal(0, EXPLORATION_NOISE, (ENVS, ACTION_SIZE)).astype(np.float32)
            action = np.clip(np.asarray(policy_action(params.data["policy"], obs)) + noise, -1, 1)
            # With continuous actions, q_values is the value of the action chosen.
            q = np.asarray(q_values(params.data["critics"], obs, action))[0]
            next_obs, reward, terminated, truncated, info = envs.step(MAX_TORQUE * action)
            actor.add(obs, action, reward, next_obs, terminated, truncated, q_values=q, info=info)
            obs, params = next_obs, actor.poll_params() or params


def descend(state, name, gradients):
    steps, moments = OPTIMIZER.update(gradients, state["moments"][name])
    return state | {
        "online": state["online"] | {name: optax.apply_updates(state["online"][name], steps)},
        "moments": state["moments"] | {name: moments},
    }


@jax.jit
def train_critics(state, data, weight):
    key, noise_key = jax.random.split(state["key"])
    noise = TARGET_NOISE * jax.random.normal(noise_key, data["action"].shape)
    next_action = policy_action(state["target"]["policy"], data["next_obs"])
    next_action = (next_action + noise.clip(-TARGET_NOISE_CLIP, TARGET_NOISE_CLIP)).clip(-1, 1)
    next_value = q_values(state["target"]["critics"], data["next_obs"], next_action).min(axis=0)
    # Pendulum's episodes are truncated, never terminated, so their last discounts are not 0.
    target = data["reward"] + data["discount"] * next_value

    def loss(critics):
        errors = target - q_values(critics, data["obs"], data["action"])
        return (weight * errors**2).mean(), jnp.abs(errors).max(axis=0)

    gradients, td_errors = jax.grad(loss, has_aux=True)(state["online"]["critics"])
    return descend(state, "critics", gradients) | {"key": key}, td_errors


@jax.jit
def train_policy(state, obs):
    def loss(policy):
        return -q_values(state["online"]["critics"], obs, policy_action(policy, obs))[0].mean()

    state = descend(state, "policy", jax.grad(loss)(state["online"]["policy"]))
    target = optax.incremental_update(state["online"], state["target"], TARGET_STEP)
    return state | {"target": target}


def mean_return(policy, envs, seed):
    obs, _ = envs.reset(seed=seed)
    total, truncated = 0.0, np.zeros(1, bool)
    while not truncated.any():
        action = np.asarray(policy_action(policy, obs))
        obs, reward, _, truncated, _ = envs.step(MAX_TORQUE * action)
        total += reward.mean()
    return total


def learn(learner, updates, seed):
    key, policy_key, *critic_keys = jax.random.split(jax.random.key(seed), 4)
    online = {
        "policy": new_layers(policy_key, OBS_SIZE, ACTION_SIZE),
        "critics": [new_layers(own, OBS_SIZE + ACTION_SIZE, 1) for own in critic_keys],
    }
    moments = {name: OPTIMIZER.init(params) for name, params in online.items()}
    state = {"online": online, "target": online, "moments": moments, "key": key}
    envs = gym.make_vec(ENV, EVALUATION_EPISODES)

    learner.publish(online)
    for update in range(1, updates + 1):
        # This leaves out the keys, which JAX would cut to 32 bits.
        batch = learner.sample().apply(jax.device_put)
        state, td_errors = train_critics(state, batch.data, batch.weight)
        if update % POLICY_EVERY == 0:
            state = train_policy(state, batch.obs)
        learner.update(batch, td_errors)
        if update % PUBLISH_EVERY == 0:
            learner.publish(state["online"])
        if update % EVALUATE_EVERY == 0:
            mean = mean_return(state["online"]["policy"], envs, seed=update)
            print(f"updates {update}  return {mean:.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    with Server(port=0, capacity="100k", min_size="2k", samples_per_insert=32) as server:
        spawn = multiprocessing.get_context("spawn")  # neither gRPC nor JAX survives a fork
        actor = spawn.Process(target=act, args=(server.address, options.seed))
        actor.start()
        try:
            beta = ar.Linear(0.4, 1.0, options.updates)
            with ar.Learner(server.address, batch_size=BATCH_SIZE, beta=beta) as learner:
                learn(learner, options.updates, options.seed)
        finally:
            actor.terminate()


if __name__ == "__main__":
    main()
