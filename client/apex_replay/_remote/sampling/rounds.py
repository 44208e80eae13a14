"""Moved to apex_replay._sampling.rounds."""

from apex_replay._sampling.rounds import Drawn, Round

__all__ = ["Drawn", "Round"]
