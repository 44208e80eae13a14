"""An actor's hot loops: in C where it was built, else their NumPy twins."""

from typing import TYPE_CHECKING

from apex_replay._recording.kernels import twin
from apex_replay_core.codec import kernels as block_kernels

if TYPE_CHECKING:
    active = twin
else:
    active = block_kernels.choose(__name__, twin)
