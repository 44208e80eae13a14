"""The tape as ready-made items of one column, which is the fastest form for every peer.

Items are made before any clock starts. So peers are spared the n-step sums and the packing.
"""

from pathlib import Path

import numpy as np

from .case import GAMMA, N_STEP

_NUMBERS = np.dtype(
    [
        ("action", "i4"),
        ("reward", "f4"),
        ("discount", "f4"),
        ("terminated", "?"),
        ("truncated", "?"),
    ],
    align=True,
)


class Packed:
    """There are two layouts, both of bytes.

    whole   An item is one row: its frames, then its numbers. Stacks share their common frame.
    shared  A row is one frame, then numbers. An item is `window` rows; the last has its numbers.
    """

    def __init__(self, folder: str) -> None:
        tape = {file.stem: np.load(file) for file in Path(folder).glob("*.npy")}
        self._tape, self._is_stacked = tape, bool(tape["depth"])
        self._depth = max(int(tape["depth"]), 1)
        self.window = self._depth + N_STEP
        ends = np.flatnonzero(tape["terminated"] | tape["truncated"]) + 1
        self._episodes = list(zip([0, *ends[:-1]], ends, strict=True))
        self._kept = np.arange(self.window) if self._is_stacked else np.array([0, N_STEP])
        frame = (tape["frames"].dtype, tape["frames"].shape[1:])
        self._row = np.dtype([("frame", *frame), ("numbers", _NUMBERS)])
        self._item = np.dtype(
            [("frames", frame[0], (len(self._kept), *frame[1])), ("numbers", _NUMBERS)]
        )

    def whole(self) -> np.ndarray:
        """(steps, bytes)"""
        episodes = []
        for rows in map(self._rows, self._episodes):
            items = np.zeros(len(rows) - self.window + 1, self._item)
            items["frames"] = rows["frame"][np.arange(len(items))[:, None] + self._kept]
            items["numbers"] = rows["numbers"][self.window - 1 :]
            episodes.append(_bytes(items))
        return np.concatenate(episodes)

    def shared(self) -> list[np.ndarray]:
        """For each episode, (steps + window - 1, bytes)."""
        return [_bytes(self._rows(episode)) for episode in self._episodes]

    def unpack(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        """Views of a batch of either layout. Nothing is copied."""
        if batch.ndim == 2:
            items = batch.view(self._item)[:, 0]
            frames, numbers = items["frames"], items["numbers"]
        else:
            rows = batch.view(self._row)[:, :, 0]
            frames, numbers = rows["frame"], rows["numbers"][:, -1]
        data = {name: numbers[name] for name in _NUMBERS.names}
        if self._is_stacked:
            data["obs"], data["next_obs"] = frames[:, : self._depth], frames[:, N_STEP:]
        else:
            data["obs"], data["next_obs"] = frames[:, 0], frames[:, -1]
        return data

    def checkable(self, data: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Without the items whose next_obs is a stack that runs into an episode's padding."""
        is_padded = (data["terminated"] | data["truncated"]) & self._is_stacked
        return {name: column[~is_padded] for name, column in data.items()}

    def _rows(self, episode: tuple[int, int]) -> np.ndarray:
        (first, end), tape = episode, self._tape
        steps = np.arange(first, end)
        spans = np.minimum(end - steps, N_STEP)
        rows = np.zeros(len(steps) + self.window - 1, self._row)
        # The last frame is repeated, so that the last items have whole windows too.
        places = np.minimum(np.arange(len(rows)), len(steps) + self._depth - 1)
        rows["frame"] = tape["frames"][tape["at"][first] + places]
        rewards = np.append(tape["reward"][first:end], np.zeros(N_STEP - 1))
        numbers = rows["numbers"][self.window - 1 :]
        numbers["action"] = steps
        numbers["reward"] = np.correlate(rewards, GAMMA ** np.arange(N_STEP))
        for name in ("terminated", "truncated"):
            numbers[name] = tape[name][steps + spans - 1]
        numbers["discount"] = GAMMA**spans * ~numbers["terminated"]
        return rows


def in_pieces(rows: np.ndarray, items: int) -> list[np.ndarray]:
    """Views that loop over `rows`, and have `items` rows in all."""
    return [rows[: items - done] for done in range(0, items, len(rows))]


def _bytes(records: np.ndarray) -> np.ndarray:
    return records.view(np.uint8).reshape(len(records), -1)
