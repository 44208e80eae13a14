"""A replay buffer for TorchRL's collectors, losses and trainers.

    buffer = torchrl.ReplayBuffer(capacity=1_000_000, batch_size=256)

A table holds one item for each step, with the TensorDict's own keys as its fields. Users' pickles
of a buffer name this package's classes and their attributes, so rename none of those.
"""

from apex_replay_adapters._extras import needing

with needing("torchrl"):
    from apex_replay_adapters.torchrl._buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]

ReplayBuffer.__module__ = __name__  # a copy then names the class as users import it
