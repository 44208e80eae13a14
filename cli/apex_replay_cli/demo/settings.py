"""The demo's numbers. Schedules count updates, so a slower machine only takes longer."""

import enum

import numpy as np

ENV_ID = "CartPole-v1"
ACTIONS = 2
# Brings position, velocity, angle and angular velocity to like sizes; the angle is within 0.21.
OBS_SCALE = np.array([2, 2, 20, 2], np.float32)

SHARDS = 2
CAPACITY = 100_000
MIN_SIZE = 1000
ALPHA = 0.6

ACTORS = 4
N_STEP = 3
GAMMA = 0.98
# Of each actor. The first steps alone must take the table past MIN_SIZE, or nothing would start.
FIRST_STEPS = 2 * MIN_SIZE // ACTORS
STEPS_PER_UPDATE = 2

HIDDEN = 64
# Optimistic: the most that any state can be worth, at a reward of 1 a step. From 0, the first
# thousands of updates would go to raising every value alike, rather than to telling actions apart.
INITIAL_VALUE = 1 / (1 - GAMMA)
BATCH_SIZE = 128
LEARNING_RATE = 2e-3
BETA_START, BETA_UPDATES = 0.4, 10_000
PUBLISH_EVERY = 25
TARGET_EVERY = 25

CHECK_EVERY = 100
CHECK_EPISODES = 20
# Far above the goal, so that a lucky check does not end training with a policy that misses it.
STOP_RETURN = 400

FINAL_EPISODES = 100
GOAL_RETURN = 195


class Stream(enum.IntEnum):
    """The uses of randomness. Each has its own, so the final episodes are seen nowhere else."""

    NETWORK = 0
    EXPLORATION = 1
    TRAINING_EPISODES = 2
    CHECK_EPISODES = 3
    FINAL_EPISODES = 4

    def seed(self, run_seed: int, index: int = 0) -> int:
        sequence = np.random.SeedSequence(run_seed, spawn_key=(self.value, index))
        return int(sequence.generate_state(1, np.uint64)[0])


def exploration_rate(actor_index: int) -> float:
    """Ape-X's ladder: 0.4 ** (1 + 7 i / (N - 1))."""
    return float(0.4 ** (1 + 7 * actor_index / (ACTORS - 1)))
