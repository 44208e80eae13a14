"""The flags of every command that talks to a service."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

import apex_replay as ar

DEFAULT_TABLE = "replay"


class Connection(NamedTuple):
    """It holds paths and no secrets, so it may go on a worker's command line."""

    table: str
    timeout: float
    token_file: str | None
    tls: bool
    tls_ca: str | None
    tls_cert: str | None
    tls_key: str | None
    tls_server_name: str | None

    def keywords(self, table: str | None = None) -> dict[str, Any]:
        """For any client: of this table, or else of the one that the flags name."""
        tls = ar.TLS(
            ca=self.tls_ca, cert=self.tls_cert, key=self.tls_key, server_name=self.tls_server_name
        )
        return {
            "table": table or self.table,
            "timeout": self.timeout,
            "token": Path(self.token_file) if self.token_file else None,
            "tls": tls if self.tls or tls != ar.TLS() else None,
        }


def connection_flags(
    timeout_s: float, has_table: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the argument `connection`."""
    flags = [
        click.option("--table", default=DEFAULT_TABLE, show_default=True, help="The table's name."),
        click.option("--timeout", default=timeout_s, show_default=True, help="Seconds to wait."),
        click.option("--token-file", metavar="FILE", help="Or set APEX_REPLAY_TOKEN."),
        click.option("--tls", is_flag=True, help="Use TLS; implied by the flags below."),
        click.option("--tls-ca", metavar="FILE", help="The authority to trust."),
        click.option("--tls-cert", metavar="FILE", help="This client's certificate."),
        click.option("--tls-key", metavar="FILE", help="Its key."),
        click.option("--tls-server-name", metavar="NAME", help="In the service's certificate."),
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**options: Any) -> None:
            options.setdefault("table", DEFAULT_TABLE)
            connection = Connection(*(options.pop(name) for name in Connection._fields))
            command(connection=connection, **options)

        decorated: Callable[..., None] = run
        for flag in reversed(flags if has_table else flags[1:]):
            decorated = flag(decorated)
        return decorated

    return decorate
