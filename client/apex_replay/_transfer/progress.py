"""Moved to options.py."""

from apex_replay._transfer.options import Progress

__all__ = ["Progress"]
