"""What the status page and the metrics cost a learner that samples flat out from 2M items.

All the watching is done by the service's parent process. So one shard and one learner run
throughout, in turns with that process frozen and with it answering a browser's and a scraper's
requests, each once a second. Usage: python benchmarks/watching.py [PAIRS_OF_TURNS]
"""

import http.client
import socket
import subprocess
import sys
import threading
import time
import timeit

import numpy as np
import psutil

import apex_replay as ar
from apex_replay_server.shard.traffic import Traffic

ITEMS = 2_000_000
BATCH_SIZE = 512
TURN_S = 4.0


def watch(port: int, stopping: threading.Event) -> None:
    while not stopping.is_set():
        for path in ("/page/state", "/metrics"):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("GET", path)
            assert connection.getresponse().read()
            connection.close()
        stopping.wait(1)


def items_per_s(learner: ar.Learner, td_errors: np.ndarray) -> float:
    started_at, batches = time.perf_counter(), 0
    while (elapsed_s := time.perf_counter() - started_at) < TURN_S:
        learner.update(learner.sample(), td_errors[batches % len(td_errors)])
        batches += 1
    return batches * BATCH_SIZE / elapsed_s


def turns(address: str, port: int, parent: psutil.Process, pairs: int) -> np.ndarray:
    """For each pair, the items a second unwatched and watched."""
    rng, rates = np.random.default_rng(0), np.empty((pairs, 2))
    td_errors = rng.exponential(size=(61, BATCH_SIZE))
    with ar.Client(address) as client:
        client.insert({"obs": rng.random((ITEMS, 8), np.float32)}, rng.exponential(size=ITEMS))
    with ar.Learner(address, batch_size=BATCH_SIZE) as learner:
        items_per_s(learner, td_errors)
        for pair in range(pairs):
            parent.suspend()
            try:
                rates[pair, 0] = items_per_s(learner, td_errors)
            finally:
                parent.resume()
            stopping = threading.Event()
            watcher = threading.Thread(target=watch, args=(port, stopping))
            watcher.start()
            rates[pair, 1] = items_per_s(learner, td_errors)
            stopping.set()
            watcher.join()
    return rates


def noting_us() -> float:
    """What a shard spends on each batch's ages, whether or not anyone watches."""
    traffic, now_s = Traffic(), time.time()
    born_us = np.random.default_rng(0).integers(now_s * 1e6, size=(BATCH_SIZE, 8))[:, 7]
    return min(timeit.repeat(lambda: traffic.note_draw(born_us, now_s), number=1000)) * 1e3


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "apex_replay_cli", "serve", "--port=0", f"--http-port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
        try:
            address = service.stdout.readline().split()[-1]
            pairs = max(int(sys.argv[1]), 2) if sys.argv[1:] else 20
            rates = turns(address, port, psutil.Process(service.pid), pairs)
        finally:
            service.terminate()
    ratios = rates[:, 1] / rates[:, 0]
    error = ratios.std(ddof=1) / np.sqrt(pairs)
    print("unwatched {:,.0f} items/s, watched {:,.0f}".format(*rates.mean(axis=0)))
    print(f"watched / unwatched: {ratios.mean():.3f}, standard error {error:.3f}, {pairs} pairs")
    print(f"noting ages, in both: {noting_us():.1f} us a batch")
