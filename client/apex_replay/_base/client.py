"""Moved to apex_replay._base_client."""

from apex_replay._base_client import BaseClient, TokenSource

__all__ = ["BaseClient", "TokenSource"]
