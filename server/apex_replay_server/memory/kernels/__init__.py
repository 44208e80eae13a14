"""The tree's hot loops: in C where it was built, else their NumPy twins."""

from typing import TYPE_CHECKING

from apex_replay_proto.kernels import choose
from apex_replay_server.memory.kernels import twin

if TYPE_CHECKING:
    active = twin
else:
    active = choose(__name__, twin)
