"""The apex-replay command: its subcommands, and how it reports errors."""

import importlib
import logging
from typing import Any

import click

from apex_replay_proto import VERSION
from apex_replay_proto.errors import InvalidInput, ReplayError

# Each is the `command` of the module of its name, imported only when it is used.
_COMMANDS = ("serve", "status", "loadtest", "demo")
_INTERRUPTED = 130


def _spelled_freely(token: str) -> str:
    return token.lower().replace("_", "-")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"apex_replay_cli.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ReplayError as error:
            failure = click.ClickException(str(error))
            failure.exit_code = 2 if isinstance(error, InvalidInput) else 1
            raise failure from None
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
