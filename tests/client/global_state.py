"""Imports and uses every client, and prints the names of the process-wide settings that changed.

Run as: python global_state.py ADDRESS FOLDER
"""

import gc
import logging
import os
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import numpy as np


def caught_signals():
    """As the kernel has them, which also shows the handlers that C code has installed."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    masks = [line.split() for line in lines if line.startswith(("SigBlk", "SigIgn", "SigCgt"))]
    # glibc catches a signal above 31 for itself, once there is a second thread.
    return {name: int(mask, 16) % 2**31 for name, mask in masks}


def logger_settings(name):
    logger = logging.getLogger(name)
    return logger.level, list(logger.handlers), list(logger.filters), logger.propagate


def state():
    _, generator_words, generator_position, *_ = np.random.get_state()  # noqa: NPY002
    return {
        "environment": dict(os.environ),
        "directory": os.getcwd(),
        "loggers": [logger_settings(name) for name in ("", "apex_replay")],
        "logging": (logging.getLoggerClass(), logging.lastResort, logging.root.manager.disable),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "signal handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "caught signals": caught_signals(),
        "hooks": (sys.excepthook, sys.unraisablehook, sys.exit, threading.excepthook),
        "streams": (sys.stdin, sys.stdout, sys.stderr),
        "interpreter": (sys.getswitchinterval(), sys.getrecursionlimit(), list(sys.path)),
        "collector": (gc.isenabled(), gc.get_threshold(), list(gc.callbacks)),
        "random": random.getstate(),
        "numpy.random": (generator_words.tolist(), generator_position),
        "numpy": (np.geterr(), np.get_printoptions()),
    }


def use_every_client(ar, address, folder):
    with ar.Learner(address, batch_size=2) as learner, ar.Actor(address, n_step=1) as actor:
        for step in range(9):
            actor.add(step, 0, 1.0, step + 1, step == 8)
        actor.flush()
        learner.update(learner.sample(), [1, 2])
        learner.publish([1.0])
        actor.wait_for_params()
    with ar.Client(address, token="t" * 20) as client:
        client.insert(client.sample(2).data)
        client.export_to(folder / "items.npz")
        client.import_from(folder / "items.npz")
        client.delete(next(client.scan()))


if __name__ == "__main__":
    before = state()
    import apex_replay

    use_every_client(apex_replay, sys.argv[1], Path(sys.argv[2]))
    after = state()
    print([name for name in before if before[name] != after[name]])
