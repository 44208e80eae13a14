"""The replay service. `Server` runs one from a Python program, and `Local` inside its process.

Those, `ray.RayServer`, and what the commands `serve`, `verify` and `reshard` are made of, are all
that is public. The rest may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from apex_replay_server._commands import (
        OPTIONS,
        Findings,
        Option,
        parse_count,
        reshard,
        serve,
        verify,
    )
    from apex_replay_server._local import Local
    from apex_replay_server._server import Server

__all__ = [
    "OPTIONS",
    "Findings",
    "Local",
    "Option",
    "Server",
    "parse_count",
    "reshard",
    "serve",
    "verify",
]
_MODULES = {"Local": "_local", "Server": "_server"}


if not TYPE_CHECKING:  # for which it would make any name importable

    def __getattr__(name: str) -> Any:
        # Every shard imports this package, and needs neither the supervisor nor its options.
        if name in __all__:
            module = importlib.import_module(f"{__name__}.{_MODULES.get(name, '_commands')}")
            return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
