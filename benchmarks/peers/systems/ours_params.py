"""A Learner publishes, and a Client fetches. The options are `local`, `stored` and `grpc`."""

import tempfile
from importlib.metadata import version
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil

import apex_replay as ar

from .. import params
from .ours_opened import Opened

_WARM_UP_STEPS = 8  # long enough for a save to a data directory to fall among them


def _status_bytes(pid: int, name: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(name))


class Params(Opened):
    def prepare(self) -> None:
        options = self.job.options
        self._bits = params.layers()
        self._sent = {name: bits.view(ml_dtypes.bfloat16) for name, bits in self._bits.items()}
        folder = self.enter_context(tempfile.TemporaryDirectory(dir=self.job.tape_folder))
        self.open_table(**{"data_dir": folder} if options.get("stored") else {})
        self._learner = self.enter_context(ar.Learner(self.replay))
        if options.get("grpc"):  # as on another machine, for which a Client has no option
            for client in (self._learner, self.client):
                client._backend.params.shares_memory = False
        self.facts |= {"bytes_per_item": 0, "checks_itself": True}
        self.facts["versions"] = {"apex-replay": version("apex-replay")}
        self.facts["peak_over_real"] = self._peak_bytes() / params.SIZE_BYTES

    def _peak_bytes(self) -> int:
        """How far the shard's process grows while it takes versions, and a service serves them."""
        is_local = self.job.options.get("local")
        own = psutil.Process()
        pid = own.pid if is_local else max(own.children(), key=lambda p: p.memory_info().rss).pid
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # which resets the peak
        before = _status_bytes(pid, "VmRSS")
        for _ in range(_WARM_UP_STEPS):
            self._publish()
            if not is_local:  # where the fetched copy would count as the shard's
                self.client.fetch_params()
        return _status_bytes(pid, "VmHWM") - before

    def _publish(self) -> None:
        self._learner.publish(self._sent)
        self._learner.flush()

    def step(self) -> int:
        self._publish()
        self._got = self.client.fetch_params().data
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        params.check({name: array.view(np.int16) for name, array in self._got.items()}, self._bits)
        return {}


CASES = {"params": Params}
