"""A new sampler is one file and one line, and then works on a Local and on a service."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import apex_replay_server

SWEEP = '''
import numpy as np

from apex_replay_server.table.samplers.sampler import Sampler


class Sweep(Sampler, name="sweep"):
    """Goes round the items in order of age. Each shard gives an equal part of every batch."""

    drawn = 0

    def masses(self, priorities):
        return np.ones(len(priorities))

    def select(self, counts, independent):
        positions = (self.drawn + np.arange(sum(counts))) % self.view.size
        self.drawn += sum(counts)
        return self.view.slots_at(positions)

    def shard_mass(self):
        return 1.0
'''

PROGRAM = """
import sys

import numpy as np
from numpy.testing import assert_allclose

import apex_replay as ar
from apex_replay_core.keys import STEP
from apex_replay_server import Local, Server
from apex_replay_server.config.settings import TableSettings

assert "sweep" in TableSettings.model_fields["sampler"].description  # the help of --sampler

with Local(sampler="sweep", data_dir=sys.argv[1]) as replay, ar.Client(replay) as client:
    client.insert({"id": np.arange(5)}, [1, 100, 1, 1, 1])
with Local(data_dir=sys.argv[1]) as replay, ar.Client(replay) as client:
    assert client.info().options["sampler"] == "sweep"
    assert client.sample(7).id.tolist() == [0, 1, 2, 3, 4, 0, 1]

with Local(alpha=1) as replay, ar.Client(replay) as client:
    client.insert({"id": np.arange(5)}, [1, 100, 1, 1, 1])
    replay.configure(sampler="sweep")
    with ar.Learner(replay, batch_size=3) as learner:
        for wanted in ([0, 1, 2], [3, 4, 0]):
            batch = learner.sample()
            learner.update(batch, [7, 8, 9])
            assert batch.id.tolist() == wanted
            assert_allclose([batch.probability * 5, batch.weight], 1)

with Server(port=0, shards=2, sampler="sweep") as server, ar.Client(server.address) as client:
    keys = np.concatenate([client.insert({"id": np.arange(8)}) for _ in range(4)])
    first, second = keys[keys % STEP == 1], keys[keys % STEP == 2]
    client.delete(np.concatenate([first[2:], second[6:]]))
    assert [shard.size for shard in client.info().shards] == [2, 6]
    batch = client.sample(12, beta=1)
    assert sorted(batch.key) == sorted([*first[:2]] * 3 + [*second[:6]])
    is_first = batch.key % STEP == 1
    assert_allclose(batch.probability, np.where(is_first, 1 / 4, 1 / 12))
    assert_allclose(batch.weight, np.where(is_first, 1 / 3, 1), rtol=1e-6)
"""


def test_a_sampler_that_does_not_draw_by_mass_needs_no_other_change(tmp_path):
    # Shards are child processes, so the sampler goes into a copy of the package.
    package = shutil.copytree(
        Path(apex_replay_server.__file__).parent, tmp_path / "apex_replay_server"
    )
    samplers = package / "table" / "samplers"
    (samplers / "sweep.py").write_text(SWEEP)
    names = samplers / "__init__.py"
    names.write_text(names.read_text().replace("= Literal[", '= Literal["sweep", '))

    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "data"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
