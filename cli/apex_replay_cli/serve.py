"""apex-replay serve."""

from typing import Any

import click

from apex_replay_server import OPTIONS, serve


def _flags() -> list[click.Parameter]:
    """A flag for each option. Its text goes on unread, to be checked as any other source's is."""
    flags: list[click.Parameter] = []
    for option in OPTIONS:
        default = f"  [default: {option.default}]" if option.default not in (None, []) else ""
        flag = f"--{option.name.replace('_', '-')}"
        if option.default is False:
            flags.append(click.Option([flag], is_flag=True, help=option.help))
        else:
            flags.append(click.Option([flag], metavar="VALUE", help=option.help + default))
    return [*flags, click.Option(["--config"], metavar="FILE", help="A TOML file of options.")]


@click.command("serve", params=_flags())
def command(**flags: Any) -> None:
    """Runs the service until SIGTERM or Ctrl-C.

    Each option is also APEX_REPLAY_<NAME> in the environment and a key in the config file. A flag
    beats the environment, which beats the file. Counts may be written as 2M, 50k or 2e6.

    A table's option that is left out keeps the value stored in the data directory. The value
    `default` resets it.

    If it is started with SIGTERM ignored, as after `trap "" TERM`, only SIGINT stops it.
    """
    # click gives None or False for a flag that was left out, and None would reset a stored option.
    serve(**{name: value for name, value in flags.items() if value not in (None, False)})
