"""The replay service. `Server` runs one from a Python program, and `Local` inside its process.

Those and `ray.RayServer` are all that is public. The rest may change in any release.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from apex_replay_server._local import Local
    from apex_replay_server._server import Server

__all__ = ["Local", "Server"]


if not TYPE_CHECKING:  # for which it would make any name importable

    def __getattr__(name: str) -> Any:
        # Every shard imports this package, and needs neither the supervisor nor its options.
        if name == "Server":
            from apex_replay_server._server import Server

            return Server
        if name == "Local":
            from apex_replay_server._local import Local

            return Local
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
