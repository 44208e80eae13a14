"""The hot loops over blocks: in C where it was built, else their NumPy twins."""

import importlib
import os
from types import ModuleType
from typing import TYPE_CHECKING

from apex_replay_core.codec.kernels import twin

VARIABLE = "APEX_REPLAY_KERNELS"


def choose(package: str, twin: ModuleType) -> ModuleType:
    """A package's C kernels, or `twin` if they are missing or APEX_REPLAY_KERNELS is "numpy"."""
    wanted = os.environ.get(VARIABLE, "").strip().lower()
    if wanted not in ("", "c", "numpy"):
        raise ImportError(f"{VARIABLE} is {wanted!r}, but must be 'c' or 'numpy'")
    if wanted == "numpy":
        return twin
    try:
        return importlib.import_module(f"{package}._native")
    except ImportError as error:
        if wanted == "c":
            raise ImportError(
                f"{VARIABLE} is 'c', but the C kernels were not built; "
                "install apex-replay again with a C compiler on the PATH"
            ) from error
        return twin


# The twin is the specification of both, so mypy checks calls against its signatures.
if TYPE_CHECKING:
    active = twin
else:
    active = choose(__name__, twin)
