"""apex-replay loadtest."""

from apex_replay_cli.loadtest.cli import command

__all__ = ["command"]
