"""How long a learner's calls take while a table of 2M items gets other options."""

import functools
import time

import apex_replay as ar
from apex_replay_server import Server
from expiry import fill, waits_during

CHANGES = [{"alpha": 0.3}, {"sampler": "rank"}, {"alpha": 0.7}, {"capacity": 4_000_000}]

if __name__ == "__main__":
    for window in (None, ar.Sequence(8, whole=True)):
        with Server(port=0) as server, ar.Client(server.address) as client:
            fill(client, are_steps=bool(window))
            with ar.Learner(server.address, prefetch=0, window=window) as learner:
                learner.sample()
                print(f"{window}\n  no change: {waits_during(learner, lambda: time.sleep(1))}")
                for change in CHANGES:
                    text = waits_during(learner, functools.partial(server.configure, **change))
                    assert change.items() <= client.info().options.items()
                    print(f"  {change}: {text}")
