"""The reading of many parts of files: in C where it was built, else its twin in Python."""

import sys
from typing import TYPE_CHECKING

from apex_replay_core.codec.kernels import choose
from apex_replay_core.disk.kernels import twin

if TYPE_CHECKING or sys.platform == "win32":
    active = twin
else:
    active = choose(__name__, twin)
