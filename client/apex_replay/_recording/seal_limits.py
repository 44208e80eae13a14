"""How many steps an actor's log holds, and how long they may wait, before they are sealed.

Each seal has a fixed cost, and stores every environment's last observations again. So steps wait
for each other, up to the limits of memory and of staleness that are worked out here.
"""

from collections.abc import Iterable
from typing import NamedTuple

from apex_replay._recording.steps import Window
from apex_replay_core.codec.encoder import FEWEST_LARGE_IMAGES, large_image_values
from apex_replay_core.codec.nest import Nest

# With this many steps from each environment, few observations are repeated between blocks.
ENOUGH_STEPS = 128
# The log is full at the first size, just under two blocks, if it has enough steps by then; and in
# any case at the second. Most actors never fill it, since age seals their steps sooner.
_LOG_BYTES = 60 << 20
_MAX_LOG_BYTES = 256 << 20
_ROW_BYTES = 64  # of a step, beside its nests
# Observations up to this size are cheap to repeat, so they need not wait for enough steps.
_SMALL_OBS_BYTES = 256
# So many steps make the fixed cost of a seal and its request a small part of their own.
_MAX_SMALL_STEPS = 1 << 14
_MAX_LARGE_STEPS = 1 << 12
_LARGE_OBS_WAIT_S = 3.0
_MAX_WAIT_S = 15.0
# A seal holds up the next `add`, and a single environment with large images may be a robot's
# control loop. So it seals about so many values at a time, which takes a few milliseconds. A seal
# still has several windows' steps, or the frames that two blocks share would be much of each.
_ROBOT_SEAL_VALUES = 16 * 224 * 224 * 3
_ROBOT_SEAL_WINDOWS = 8


class SealLimits(NamedTuple):
    room_steps: int  # the most that the log takes between two seals
    room_bytes: int
    enough_steps: int  # so many need not wait for more
    wait_s: float  # how long fewer may wait
    may_be_robot: bool  # then no `add` should have to wait long for a seal


def seal_limits(window: Window, envs: int, obs: Nest, carried: Iterable[Nest]) -> SealLimits:
    obs_bytes = _size_bytes(obs)
    step_bytes = obs_bytes + sum(map(_size_bytes, carried)) + _ROW_BYTES
    # Long windows overlap more, so they need more steps, and more time to collect them.
    stretch = max(4 * (window.length + window.before) / ENOUGH_STEPS, 1)
    enough_steps = int(envs * ENOUGH_STEPS * stretch)
    if obs_bytes <= _SMALL_OBS_BYTES:
        most_steps = _MAX_SMALL_STEPS
        wait_s = 0.0
    else:
        most_steps = _MAX_LARGE_STEPS
        wait_s = min(_LARGE_OBS_WAIT_S * stretch, _MAX_WAIT_S)
    wanted = max(min(_LOG_BYTES // step_bytes, most_steps), enough_steps)
    room_steps = max(min(wanted, _MAX_LOG_BYTES // step_bytes), 1)
    values = large_image_values(obs.fields()) if envs == 1 else 0
    if values:
        # The newest steps are no items yet, and the store would merge a block of too few.
        final_steps = FEWEST_LARGE_IMAGES + window.length + 1
        fewest = max(_ROBOT_SEAL_WINDOWS * (window.length + window.before), final_steps)
        enough_steps = min(max(_ROBOT_SEAL_VALUES // values, fewest), enough_steps)
    return SealLimits(room_steps, room_steps * step_bytes, enough_steps, wait_s, values > 0)


def _size_bytes(nest: Nest) -> int:
    return sum(field.size_bytes for field in nest.fields())
