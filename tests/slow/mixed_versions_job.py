"""The ratio, a queue and a Client, in the release's API. It takes two services' addresses."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import apex_replay as ar


def act(address, table, steps):
    with ar.Actor(address, table=table, n_step=1) as actor:
        for t in range(steps):
            actor.add(t, 0, 0, t + 1, False)


def check_ratio(address, pool):
    acting = pool.submit(act, address, "paced", 1000)
    with ar.Learner(address, table="paced", batch_size=20, prefetch=0) as learner:
        for count in range(1, 100):
            assert learner.sample().obs.max() < 10 * count + 200
    acting.result()


def check_queue(address, pool):
    acting, seen = pool.submit(act, address, "replay", 200), []
    for _ in range(5):  # each gives back what it has fetched ahead
        with ar.Learner(address, batch_size=4) as learner:
            seen += [learner.sample().obs for _ in range(10)]
    assert np.concatenate(seen).tolist() == list(range(200))
    acting.result()


def check_client(address):
    with ar.Client(address, table="ordered") as client:
        for names in ("ba", "zy"):
            data = {name: np.arange(10.0) + ord(name) for name in names}
            keys = client.insert(data, 1.0)
            assert all((client.get(keys)[name] == data[name]).all() for name in names)
            assert client.update(keys, np.arange(10) == 3) == 10
            assert np.median(client.sample(99)[names[0]]) == 3 + ord(names[0])
            assert client.trim() == 0
            client.clear()


if __name__ == "__main__":
    with ThreadPoolExecutor(1) as pool:
        check_ratio(sys.argv[1], pool)
        check_queue(sys.argv[2], pool)
    check_client(sys.argv[1])
    print("all checks passed")
