"""One case of one system, in that system's environment. Each line of input asks for a turn."""

import importlib
import json
import os
import sys

import numpy as np

from .case import Job

# Uses up what was fetched ahead during the other systems' turns, and lets those fall idle.
WARM_UP_S = 0.4


def main(module: str, job_json: str, evidence_file: str) -> None:
    job = Job(*json.loads(job_json))
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too
    system = importlib.import_module(f"{__package__}.systems.{module}")
    with system.CASES[job.case](job) as case:
        case.prepare()
        print(json.dumps(case.facts), file=answers)
        total = 0
        for line in sys.stdin:
            total += case.run(WARM_UP_S)[0]
            items, seconds = case.run(float(line))
            total += items
            np.savez(evidence_file, **case.evidence(total))
            print(json.dumps(items / seconds), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
