"""The apex-replay command: its subcommands, and how it reports errors."""

import importlib
import keyword
import logging
from typing import Any

import click

from apex_replay_cli import exits

# Each is the `command` of the module of its name, imported only when it is used.
_COMMANDS = (
    "serve",
    "status",
    "snapshot",
    "verify",
    "reshard",
    "export",
    "import",
    "loadtest",
    "demo",
)
_INTERRUPTED = 130


def _spelled_freely(token: str) -> str:
    return token.lower().replace("_", "-")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        if cmd_name == "serve":
            # Before the slow imports: as a container's first process, Python ignores SIGTERM.
            exits.unwind_on_signals(status=0)
        module = cmd_name + "_" * keyword.iskeyword(cmd_name)
        command: click.Command = importlib.import_module(f"apex_replay_cli.{module}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if (status := exits.status_of(error)) is None:
                raise
            click.echo(f"Error: {error}", err=True)
            ctx.exit(status)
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
@click.version_option(package_name="apex-replay", prog_name="apex-replay")
def main() -> None:
    """A distributed prioritized experience replay service."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
