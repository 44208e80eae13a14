"""A table's hot loops: in C where it was built, else their NumPy twins."""

from typing import TYPE_CHECKING

from apex_replay_core.codec import kernels as block_kernels
from apex_replay_server.table.kernels import twin

if TYPE_CHECKING:
    active = twin
else:
    active = block_kernels.choose(__name__, twin)

# What a service says of itself: "c" only if these and the blocks' kernels both are.
IN_USE = active.NAME if active.NAME == block_kernels.active.NAME else twin.NAME
