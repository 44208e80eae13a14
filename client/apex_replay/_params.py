"""What an actor gets from a learner."""

from dataclasses import dataclass, field
from typing import Any

from apex_replay._values.tensors import map_arrays, torch_mover


@dataclass(frozen=True, eq=False)
class Params:
    """Published params.

    Attributes:
        version: higher for later params, also across restarts. Versions are not consecutive.
        data: the nest as it was published, with NumPy arrays in place of tensors and numbers.
    """

    version: int
    data: Any = field(repr=False)

    def to(self, device: Any) -> "Params":
        """These params as PyTorch tensors: `network.load_state_dict(params.to("cpu").data)`."""
        return Params(self.version, map_arrays(torch_mover(device, False), self.data))
