"""Replay buffers for Stable-Baselines3, and DQN with prioritized replay.

    SAC("MlpPolicy", env, replay_buffer_class=sb3.ReplayBuffer)

A table holds each step once, as a StepActor writes it, in the shapes of the environment's spaces.
"""

from apex_replay_adapters._extras import needing

with needing("sb3"):
    from apex_replay_adapters.sb3 import _model
    from apex_replay_adapters.sb3._buffer import ReplayBuffer
    from apex_replay_adapters.sb3._dqn import PrioritizedDQN
    from apex_replay_adapters.sb3._her import HerReplayBuffer

__all__ = ["HerReplayBuffer", "PrioritizedDQN", "ReplayBuffer"]

# Checkpoints then name the classes as users import them.
for _kind in (HerReplayBuffer, PrioritizedDQN, ReplayBuffer):
    _kind.__module__ = __name__

# SB3 has classes of these names, for which its warning is true and must stay.
for _kind in (HerReplayBuffer, ReplayBuffer):
    _kind.__name__ = f"sb3.{_kind.__qualname__}"
    _model.hide_false_warning(_kind)
