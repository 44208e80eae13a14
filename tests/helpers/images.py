"""Made-up frames of the kinds that the codec tells apart."""

import numpy as np


def game(rng, count, shape=(40, 52)):
    """A still, blocky background on which a sprite moves."""
    background = np.kron(rng.integers(4, size=(4, 4)) * 60, np.ones((16, 16)))
    frame = background[: shape[0], : shape[1]].reshape(shape[:2] + (1,) * (len(shape) - 2))
    frames = np.broadcast_to(frame, (count, *shape)).astype(np.uint8, order="C")
    for frame in frames:
        row, column = rng.integers(shape[0] - 4), rng.integers(shape[1] - 4)
        frame[row : row + 4, column : column + 4] = rng.integers(1, 256, shape[2:])
    return frames


def camera(rng, count, shape=(48, 64, 3), noise=3):
    """A smooth scene that pans, under sensor noise."""
    y, x = np.mgrid[: shape[0], : shape[1]]
    frames = np.empty((count, *shape), np.uint8)
    for time, frame in enumerate(frames):
        scene = 128 + 60 * np.sin((x + 3 * time) / 40) + 50 * np.cos(y / 55)
        scene = scene.reshape(shape[:2] + (1,) * (len(shape) - 2))
        frame[...] = np.clip(scene + noise * rng.standard_normal(shape, np.float32), 0, 255)
    return frames


def noise(rng, count, shape=(40, 52)):
    return rng.integers(256, size=(count, *shape), dtype=np.uint8)


def stacks(frames, depth, join):
    """What a frame-stacking wrapper gives, with `join` putting a stack's frames together."""
    return np.array([join(list(frames[t : t + depth])) for t in range(len(frames) - depth + 1)])
