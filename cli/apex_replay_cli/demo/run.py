"""One run of the demo: starts the service and the workers, watches them, and judges the result."""

import contextlib
import time

import click

import apex_replay as ar
from apex_replay_cli.demo import network, settings
from apex_replay_cli.demo.evaluation import greedy_returns
from apex_replay_cli.demo.progress import Progress, display
from apex_replay_cli.own_service import own_service
from apex_replay_cli.workers import Worker
from apex_replay_server import Server

_WATCH_INTERVAL_S = 0.2


def run(seed: int, time_limit_s: float) -> None:
    """Raises ClickException unless the goal was reached."""
    started_at = time.monotonic()
    click.echo(
        f"Ape-X DQN on {settings.ENV_ID}, seed {seed}: {settings.SHARDS} shards, "
        f"{settings.ACTORS} actors and a learner.\n"
        f"Training until a check of the greedy policy averages {settings.STOP_RETURN}."
    )
    params = _train(seed, time_limit_s)
    final_seed = settings.Stream.FINAL_EPISODES.seed(seed)
    returns = greedy_returns(params, settings.FINAL_EPISODES, final_seed)
    click.echo(
        f"Final greedy mean return: {returns.mean():.2f} over {len(returns)} fresh episodes "
        f"(from {returns.min():.0f} to {returns.max():.0f})."
    )
    if returns.mean() < settings.GOAL_RETURN:
        raise click.ClickException(
            f"that misses the goal of {settings.GOAL_RETURN}. Runs differ, so try again."
        )
    elapsed_s = time.monotonic() - started_at
    click.secho(f"Reached the goal of {settings.GOAL_RETURN} in {elapsed_s:.1f} s.", fg="green")


def _train(seed: int, time_limit_s: float) -> network.Params:
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(_service()).address
        client = stack.enter_context(ar.Client(address))
        learner = stack.enter_context(
            Worker("the learner", "demo.learner", address=address, seed=seed)
        )
        actors = [
            stack.enter_context(
                Worker(f"actor {i}", "demo.actor", address=address, seed=seed, index=i)
            )
            for i in range(settings.ACTORS)
        ]
        _watch(client, learner, actors, time_limit_s)
        published = client.fetch_params()
    if published is None:
        raise click.ClickException("the service lost the learner's final params. Try again.")
    params: network.Params = published.data["network"]
    return params


def _service() -> Server:
    return own_service(
        shards=settings.SHARDS,
        capacity=settings.CAPACITY,
        min_size=settings.MIN_SIZE,
        alpha=settings.ALPHA,
    )


def _watch(client: ar.Client, learner: Worker, actors: list[Worker], time_limit_s: float) -> None:
    """Returns when the learner has finished."""
    started_at = time.monotonic()
    with display() as show:
        while True:
            has_finished = not learner.is_running()
            elapsed_s = time.monotonic() - started_at
            reports = [actor.latest for actor in actors]
            show(Progress(elapsed_s, has_finished, client.info(), learner.latest, reports))
            if has_finished:
                return
            for actor in actors:
                actor.is_running()
            if elapsed_s >= time_limit_s:
                raise click.ClickException(
                    f"gave up after {time_limit_s} s and {learner.latest.get('updates', 0):,} "
                    f"updates, with no check of the greedy policy at {settings.STOP_RETURN}. "
                    "On a slow or busy machine, raise --time-limit."
                )
            time.sleep(_WATCH_INTERVAL_S)
