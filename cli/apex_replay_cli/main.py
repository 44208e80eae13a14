"""The apex-replay command: its subcommands, and how it reports errors."""

import importlib
import keyword
import logging
import signal
from typing import Any

import click

from apex_replay_proto import VERSION
from apex_replay_proto.errors import InvalidInput, ReplayError

# Each is the `command` of the module of its name, imported only when it is used.
_COMMANDS = ("serve", "status", "snapshot", "verify", "export", "import", "loadtest", "demo")
_INTERRUPTED = 130


def _spelled_freely(token: str) -> str:
    return token.lower().replace("_", "-")


def _on_stop_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _stop_serving(*_: object) -> None:
    _on_stop_signals(signal.SIG_IGN)
    raise SystemExit(0)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        if cmd_name == "serve":
            # Before the slow imports: as a container's first process, Python ignores SIGTERM.
            _on_stop_signals(_stop_serving)
        module = cmd_name + "_" * keyword.iskeyword(cmd_name)
        command: click.Command = importlib.import_module(f"apex_replay_cli.{module}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ReplayError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2 if isinstance(error, InvalidInput) else 1)
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)


@click.group(
    "apex-replay",
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": _spelled_freely,
    },
)
@click.version_option(VERSION, prog_name="apex-replay")
def main() -> None:
    """A distributed prioritized experience replay service."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
