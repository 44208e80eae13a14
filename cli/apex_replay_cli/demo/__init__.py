"""apex-replay demo: Ape-X DQN on CartPole, in NumPy."""

import importlib.util

import click

from apex_replay_cli import exits


@click.command("demo")
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    show_default=True,
    metavar="N",
    help="Seeds the network, the episodes and exploration. Timing still makes runs differ.",
)
@click.option(
    "--time-limit",
    "time_limit_s",
    type=click.IntRange(min=1),
    default=300,
    show_default=True,
    metavar="SECONDS",
    help="Give up after training for this long.",
)
def command(seed: int, time_limit_s: int) -> None:
    """Learns CartPole with a service, actors and a learner of its own.

    Training stops once the greedy policy does well in a periodic check. That policy then plays 100
    fresh episodes, and the exit status is 0 only if their mean return is at least 195.
    """
    if importlib.util.find_spec("gymnasium") is None:
        raise click.ClickException(
            "the demo needs Gymnasium, which is not installed. "
            'In the apex-replay source folder, run: pip install ".[demo]"'
        )

    exits.unwind_on_signals()
    # Imported here, because `apex-replay --help` imports this module and must not need Gymnasium.
    from apex_replay_cli.demo.run import run

    run(seed, time_limit_s)
