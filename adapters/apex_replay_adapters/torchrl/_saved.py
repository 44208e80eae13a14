"""What a checkpoint has of the table. Checkpoints hold these by name, so rename none."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import apex_replay as ar
from apex_replay_adapters._snapshot_files import Files
from apex_replay_adapters.torchrl._trajectories import Tails


class Saved(NamedTuple):
    """All that a checkpoint has of the table.

    The steps of a buffer's own table are a snapshot, from which a new Local goes on exactly. Those
    of a shared table are an export, as all were up to release 0.2.
    """

    items: Path | bytes  # an export, or no bytes
    notes: dict[str, Any]  # plain values; with a snapshot, they have a Resume
    snapshot: Files | Path | None = None


class Resume(NamedTuple):
    """What the buffer needs beside a snapshot, to go on where it was."""

    table: str
    size: int
    has_episodes: bool
    client: dict[str, Any]  # its state_dict, with the episodes that are open
    next_episode: int
    tails: Tails
    tail_keys: NDArray[np.int64]
    needs_seed: bool = False  # it is a copy, which is not to repeat the original's random numbers

    def to_plain(self) -> dict[str, Any]:
        marks = self.tails.marks
        tails = {
            "episodes": self.tails.episodes.tolist(),
            "marks": {"values": marks.tolist(), "dtype": marks.dtype.str, "shape": marks.shape},
            "must_match": self.tails.must_match,
        }
        return self._asdict() | {"tails": tails, "tail_keys": self.tail_keys.tolist()}

    @classmethod
    def in_notes(cls, notes: dict[str, Any]) -> "Resume":
        try:
            plain = notes["resume"]
            given = plain["tails"]
            marks = given["marks"]
            tails = Tails(
                np.array(given["episodes"], np.int64),
                np.array(marks["values"], marks["dtype"]).reshape(marks["shape"]),
                given["must_match"],
            )
            tail_keys = np.array(plain["tail_keys"], np.int64)
            return cls(**plain | {"tails": tails, "tail_keys": tail_keys})
        except (KeyError, TypeError, ValueError) as error:
            raise damaged_notes(error) from None


def damaged_notes(error: Exception) -> ar.InvalidInput:
    return ar.InvalidInput(f"the checkpoint's notes are damaged: {error!r}")
