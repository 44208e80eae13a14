"""Moved to apex_replay._sampling.reader."""

from typing import Any

from apex_replay._sampling import reader
from apex_replay._sampling.reader import MAX_BETA, Normalization, Spec

__all__ = ["MAX_BETA", "Normalization", "Reader", "Spec"]


class Reader(reader.Reader):
    def __init__(self, view: Any, warn: Any, seed: int | None = None) -> None:
        super().__init__([view], warn, seed)
