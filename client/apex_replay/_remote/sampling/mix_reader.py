"""Moved to apex_replay._sampling.reader."""

from typing import Any

from apex_replay._sampling.reader import Reader


class MixReader(Reader):
    def __init__(self, views: Any, shares: Any, warn: Any, seed: int | None = None) -> None:
        super().__init__(views, warn, seed, is_mix=True, shares=shares)
