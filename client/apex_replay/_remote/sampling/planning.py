"""Moved to apex_replay._sampling.rounds."""

from apex_replay._sampling.reader import NORMALIZATIONS
from apex_replay._sampling.rounds import weights

__all__ = ["NORMALIZATIONS", "weights"]
