"""Action chunks: 10 actions, with the first and last frames of two cameras."""

from pathlib import Path

import numpy as np

from .case import require

BATCH_SIZE, LENGTH = 256, 10
EPISODE_STEPS = 500
CAMERAS = {"front": 0, "wrist": 1000}  # how far each is ahead on the tape


class Steps:
    """An action starts with its step's number."""

    def __init__(self, tape_folder: str) -> None:
        self._frames = np.load(Path(tape_folder) / "frames.npy")

    def obs(self, times: np.ndarray | int) -> dict[str, np.ndarray]:
        count = len(self._frames)
        return {name: self._frames[(times + ahead) % count] for name, ahead in CAMERAS.items()}

    def actions(self, times: np.ndarray | int) -> np.ndarray:
        return (np.expand_dims(times, -1) + np.arange(7)).astype(np.float32)

    def check(self, actions: np.ndarray, obs: dict[str, np.ndarray]) -> None:
        firsts = actions[:, :1, 0].astype(np.int64)
        require(len(np.unique(firsts)) > BATCH_SIZE / 2, "too few chunks differ")
        require((actions == self.actions(firsts + np.arange(LENGTH))).all(), "an action is wrong")
        for name, frames in self.obs(firsts + np.array([0, LENGTH])).items():
            require(np.array_equal(obs[name], frames), f"a frame of {name} is wrong")
