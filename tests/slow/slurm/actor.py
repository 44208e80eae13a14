"""An actor whose observations are its job, its rank and a count of its steps."""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

import apex_replay as ar

EPISODE = 10
run = Path(os.environ["RUN"])
job, rank = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_PROCID"])
saved = run / f"actor-{rank}.pickle"
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(True))

with ar.Actor(sys.argv[1], n_step=3, timeout=200) as actor:
    step = 0
    if saved.exists():
        step, state = pickle.loads(saved.read_bytes())
        actor.load_state_dict(state)
    while not signals and not (step % EPISODE == 0 and (run / "enough").exists()):
        actor.add([job, rank, step], 0, 1.0, [job, rank, step + 1], (step + 1) % EPISODE == 0)
        step += 1
        if step % 25 == 0:
            actor.flush()
            (run / f"acting-{rank}").touch()
        time.sleep(0.01)
    if not signals:
        actor.flush()
        (run / f"steps-{rank}-{step}").touch()
    while not signals:
        time.sleep(0.05)
    saved.write_bytes(pickle.dumps((step, actor.state_dict())))
