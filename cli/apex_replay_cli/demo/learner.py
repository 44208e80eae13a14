"""The learner process: double DQN on prioritized batches, until a check is passed."""

import copy

import numpy as np

import apex_replay as ar
from apex_replay_cli import workers
from apex_replay_cli.demo import network, settings
from apex_replay_cli.demo.evaluation import greedy_returns
from apex_replay_cli.demo.settings import Stream


def learn(address: str, seed: int) -> None:
    """Returns once the latest published params are ones that passed a check."""
    rng = np.random.default_rng(Stream.NETWORK.seed(seed))
    online = network.initial_params(rng, settings.HIDDEN, settings.ACTIONS)
    target = copy.deepcopy(online)
    optimizer = network.Adam(online, settings.LEARNING_RATE)
    beta = ar.Linear(settings.BETA_START, 1.0, settings.BETA_UPDATES)

    with ar.Learner(address, batch_size=settings.BATCH_SIZE, beta=beta) as learner:
        learner.publish({"network": online, "updates": 0})
        for updates, batch in enumerate(learner, 1):
            targets = network.double_q_targets(
                online, target, batch.reward, batch.discount, batch.next_obs
            )
            td_errors, gradient = network.td_errors_and_gradient(
                online, batch.obs, batch.action, targets, batch.weight
            )
            optimizer.step(gradient)
            learner.update(batch, td_errors)

            if updates % settings.TARGET_EVERY == 0:
                target = copy.deepcopy(online)
            has_passed = updates % settings.CHECK_EVERY == 0 and _check(online, seed, updates)
            if has_passed or updates % settings.PUBLISH_EVERY == 0:
                learner.publish({"network": online, "updates": updates})
                workers.report(updates=updates)
            if has_passed:
                return


def _check(params: network.Params, seed: int, updates: int) -> bool:
    episodes_seed = Stream.CHECK_EPISODES.seed(seed, updates)
    mean = float(greedy_returns(params, settings.CHECK_EPISODES, episodes_seed).mean())
    workers.report(check_return=mean)
    return mean >= settings.STOP_RETURN


if __name__ == "__main__":
    workers.work(learn)
