"""A learner that checks whose items it gets, and whose "model" is its count of batches."""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

import apex_replay as ar

run = Path(os.environ["RUN"])
saved = run / "learner.pickle"
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(True))
betas = []


def beta(batches):
    betas.append(batches)
    return 0.5


with (
    ar.Learner(sys.argv[1], batch_size=16, beta=beta, timeout=200) as learner,
    ar.Client(sys.argv[1], timeout=200) as client,
):
    step = 0
    if saved.exists():
        step, state = pickle.loads(saved.read_bytes())
        learner.load_state_dict(state)
        assert client.fetch_params().step == step
    while not signals and not (run / "finish").exists():
        batch = learner.sample()
        assert set(batch.obs[:, 0]) == {int(os.environ["SLURM_JOB_ID"])}
        assert betas[-1] == step
        learner.update(batch, batch.reward)
        step += 1
        (run / "learning").touch()
        time.sleep(0.02)
    if signals:
        time.sleep(0.5)  # a long step, by the end of which a service that obeyed would be gone
        learner.publish([step], step=step)
        client.snapshot(run / "replay", force=True)
        saved.write_bytes(pickle.dumps((step, learner.state_dict())))
sys.exit(75 if signals else 0)
