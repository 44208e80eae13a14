"""apex-replay serve."""

import logging
import os
import time
from typing import Any

import click

from apex_replay_cli import exits
from apex_replay_proto.errors import ReplayError
from apex_replay_server._server import Server
from apex_replay_server.config import logs
from apex_replay_server.config.options import load
from apex_replay_server.config.settings import ServiceSettings, TableSettings

log = logging.getLogger("apex_replay_server")


def _flags() -> list[click.Parameter]:
    """A flag for each option. Its text goes on unread, to be checked as any other source's is."""
    flags: list[click.Parameter] = []
    for name, field in (ServiceSettings.model_fields | TableSettings.model_fields).items():
        default = f"  [default: {field.default}]" if field.default not in (None, []) else ""
        flag, meaning = f"--{name.replace('_', '-')}", f"{field.description}{default}"
        if field.annotation is bool:
            flags.append(click.Option([flag], is_flag=True, help=field.description))
        else:
            flags.append(click.Option([flag], metavar="VALUE", help=meaning))
    return [*flags, click.Option(["--config"], metavar="FILE", help="A TOML file of options.")]


@click.command("serve", params=_flags())
def command(**flags: Any) -> None:
    """Runs the service until SIGTERM or Ctrl-C.

    Each option is also APEX_REPLAY_<NAME> in the environment and a key in the config file. A flag
    beats the environment, which beats the file. Counts may be written as 2M, 50k or 2e6.
    """
    options = load({name: v for name, v in flags.items() if v is not False}, os.environ)
    logs.configure(options.service.log_format)
    log.setLevel(logging.INFO)
    try:
        with Server._of(options) as server:
            click.echo(f"listening on {server._listening}")
            while True:
                time.sleep(1)
    except ReplayError as error:
        if options.service.log_format == "text":
            raise
        log.error("%s", error)
        raise SystemExit(exits.status_of(error)) from None
