"""Samplers: the rules by which a draw picks items, one for each value of the option `sampler`.

To add the sampler "mine", subclass `Sampler` in mine.py here, and add "mine" to `SamplerName`.
"""

import importlib
from typing import Literal, get_args

from apex_replay_server.table.samplers.sampler import SAMPLERS

__all__ = ["SAMPLERS", "SamplerName"]

# A Literal, so that users' type checkers know the names too.
SamplerName = Literal["proportional", "uniform", "rank", "top"]

for _name in get_args(SamplerName):
    if _name not in SAMPLERS:  # sampler.py has the two simplest
        importlib.import_module(f"{__name__}.{_name}")
