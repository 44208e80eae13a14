"""Size and speed on noisy camera images, where differences between frames do not help."""

import time

import lz4.block
import numpy as np

import apex_replay as ar
from apex_replay_server import Server

STEPS, BATCHES = 2000, 50


def camera(noise: float) -> np.ndarray:
    """A made-up smooth scene that pans, under Gaussian sensor noise."""
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:96, :96]
    scenes = (128 + 60 * np.sin((x + 3 * t) / 40) + 50 * np.cos(y / 55) for t in range(STEPS + 1))
    noisy = (scene[..., None] + noise * rng.standard_normal((96, 96, 3)) for scene in scenes)
    return np.array([frame.clip(0, 255).astype(np.uint8) for frame in noisy])


def measure(noise: float) -> str:
    frames = camera(noise)
    with Server(port=0, capacity=STEPS) as server, ar.Client(server.address) as client:
        with ar.Actor(server.address) as actor:
            for t in range(STEPS):
                actor.add(frames[t], t, 0.0, frames[t + 1], False)
        stored = client.info().size_bytes / frames.nbytes
        with ar.Learner(server.address, batch_size=512) as learner:
            started = time.perf_counter()
            for _ in range(BATCHES):
                batch = learner.sample()
                learner.update(batch, batch.weight)
            rate = BATCHES * 512 / (time.perf_counter() - started)
    assert (batch.obs == frames[batch.action]).all()
    plain = sum(len(lz4.block.compress(frame)) for frame in frames) / frames.nbytes
    return f"noise {noise:3}: stored {stored:.0%} (LZ4 alone {plain:.0%}), {rate:,.0f} items/s"


if __name__ == "__main__":
    for sigma in (1, 3, 10, 100):
        print(measure(sigma))
