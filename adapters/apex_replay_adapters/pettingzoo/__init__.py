"""An actor for PettingZoo's parallel environments."""

from apex_replay_adapters._extras import needing

with needing("pettingzoo"):
    from apex_replay_adapters.pettingzoo._actor import ParallelActor

__all__ = ["ParallelActor"]

ParallelActor.__module__ = __name__
