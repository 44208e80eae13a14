"""A training learner's wait and staleness, small batches, and draws on demand; on tiny items."""

import subprocess
import sys
import time
import timeit

import grpc
import numpy as np

import apex_replay as ar
from apex_replay_server import Server
from common import fill_tiny, loop, spread_ms
from peers.systems import echo_server

MARK = 1e6  # priorities above this tell the step that set them


def train(address, step_s, steps, **options):
    """The waits, and by how many steps each batch's priorities lag the latest update."""
    waits_s, lags, weights = [], [], np.ones(20_000)
    with ar.Learner(address, **options) as learner:
        for step in range(steps):
            asked_at = time.perf_counter()
            batch = learner.sample()
            waits_s.append(time.perf_counter() - asked_at)
            lags.append(step - 1 - round(batch.priority.max() - MARK))
            while time.perf_counter() < asked_at + waits_s[-1] + step_s:
                np.sin(weights)  # keeps one core busy and releases the GIL, as a framework does
            learner.update(batch, np.full(len(batch), MARK + step))
    return waits_s[50:], np.array(lags[50:])


def bare_round_trips(steps, request_bytes=600, response_bytes=2600):
    """The waits for calls to a grpcio server that does nothing, with a batch of 32's bytes."""
    command = [sys.executable, echo_server.__file__, str(response_bytes), "1"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
        grpc.insecure_channel(
            f"127.0.0.1:{int(server.stdout.readline())}", echo_server.OPTIONS
        ) as channel,
    ):
        call, waits_s = channel.unary_unary("/Echo/AnswerOnce"), []
        for _ in range(steps):
            asked_at = time.perf_counter()
            call(bytes(request_bytes))
            waits_s.append(time.perf_counter() - asked_at)
    return waits_s[50:]


def compare_with_bare_grpcio(address, client):
    """In turns, so that the machine's drift falls on all alike."""
    bare_s, learner_s, client_s = [], [], []
    for _ in range(5):
        bare_s += bare_round_trips(500)
        learner_s += train(address, 0, 500, batch_size=32, prefetch=0)[0]
        client_s += timeit.repeat(lambda: client.sample(32), number=1, repeat=500)[50:]
    print(f"a bare grpcio round trip: {spread_ms(bare_s)}")
    for name, waits_s in (("prefetch=0", learner_s), ("Client.sample", client_s)):
        ratio = np.median(waits_s) / np.median(bare_s)
        print(f"{name}, batches of 32: {spread_ms(waits_s)}; {ratio:.2f} x the bare median")


if __name__ == "__main__":
    with Server(port=0) as server, ar.Client(server.address) as client:
        fill_tiny(client, 2_000_000)
        print(f"batches of 32: {loop(server.address, 3, batch_size=32)[0]:,.0f} items/s")
        compare_with_bare_grpcio(server.address, client)
        waits_s, _ = train(server.address, 0, 2000, prefetch=0)
        print(f"prefetch=0, batches of 512: {spread_ms(waits_s)}")
        print(f"5 ms a step: {spread_ms(train(server.address, 0.005, 1000)[0])}")
        client.clear()
        fill_tiny(client, 2000)  # so few that every batch has items of the last
        _, lags = train(server.address, 0.005, 1000)
        print(f"updates that a batch has not seen: median {np.median(lags):.0f}, most {lags.max()}")
