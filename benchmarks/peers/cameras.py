"""A robot's camera: noisy 224 x 224 x 3 frames, in pairs of obs and next_obs."""

import time

import numpy as np

from .case import Case, require

BATCH_SIZE = 256
STEPS_PER_S = 30
_SIDE, _FRAMES = 224, 307


class Camera:
    """A made-up scene that pans, under sensor noise of 3 grey levels. An action is its time."""

    def __init__(self, as_floats: bool = False) -> None:
        rng, (y, x) = np.random.default_rng(0), np.mgrid[:_SIDE, :_SIDE]
        frames = np.empty((_FRAMES, _SIDE, _SIDE, 3), np.uint8)
        for step, frame in enumerate(frames):
            scene = 128 + 60 * np.sin((x + 3 * step) / 40) + 50 * np.cos(y / 55)
            noise = 3 * rng.standard_normal(frame.shape, np.float32)
            frame[:] = (scene[..., None] + noise).clip(0, 255)
        self._frames = frames.astype(np.float32) / 255 if as_floats else frames

    def at(self, times: np.ndarray | int) -> np.ndarray:
        return self._frames[times % _FRAMES]

    def check(self, times: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> None:
        require(len(np.unique(times)) > 1, "too few items differ")
        require(np.array_equal(obs, self.at(times)), "an obs is wrong")
        require(np.array_equal(next_obs, self.at(times + 1)), "a next_obs is wrong")


class LongestAdd(Case):
    """The figure of a turn is its longest step, where steps come as a control loop's do."""

    def run(self, seconds: float) -> tuple[int, float]:
        longest_s = 0.0
        started_at = time.perf_counter()
        for step in range(max(int(seconds * STEPS_PER_S), 1)):
            time.sleep(max(started_at + step / STEPS_PER_S - time.perf_counter(), 0))
            called_at = time.perf_counter()
            self.step()
            longest_s = max(longest_s, time.perf_counter() - called_at)
        return 1, longest_s
