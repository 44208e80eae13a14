"""`torch.save` to a file on a local disk, which is never synced, and then `torch.load`."""

from pathlib import Path

import numpy as np
import torch

from .. import params
from ..case import Case


class Params(Case):
    def prepare(self) -> None:
        self._bits = params.layers()
        self._sent = {k: torch.from_numpy(v).view(torch.bfloat16) for k, v in self._bits.items()}
        self._path = Path(self.job.tape_folder) / "weights.pt"
        self.facts |= {"bytes_per_item": 0, "checks_itself": True}
        self.facts["versions"] = {"torch": torch.__version__}

    def step(self) -> int:
        torch.save(self._sent, self._path)
        self._got = torch.load(self._path)
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        params.check({k: v.view(torch.int16).numpy() for k, v in self._got.items()}, self._bits)
        return {}


CASES = {"params": Params}
