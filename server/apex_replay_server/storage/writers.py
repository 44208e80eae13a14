"""How far each writer has got, so that a request sent again is not stored again."""

from collections import OrderedDict
from collections.abc import Collection

import numpy as np

from apex_replay_core import limits
from apex_replay_core.errors import InvalidInput


class Writers:
    """Owns each recent writer's last stored request. It has no lock."""

    def __init__(self) -> None:
        # By writer id, the sequence number and first key of its last stored request; oldest first.
        self._last: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._last)

    def stored_as(self, writer_id: int, sequence: int) -> int | None:
        """The first key that this request was given, or None if it has not been stored."""
        last, first_key = self._last.get(writer_id, (-1, None))
        if sequence < last:
            raise InvalidInput(f"sequence is {sequence}, but {last} came before it")
        return first_key if sequence == last else None

    def note(self, writer_id: int, sequence: int, first_key: int) -> None:
        if writer_id and sequence >= self._last.get(writer_id, (0, 0))[0]:
            self._last[writer_id] = (sequence, first_key)
            self._last.move_to_end(writer_id)
            if len(self._last) > limits.REMEMBERED_WRITERS:
                self._last.popitem(last=False)

    def progress(self, only: Collection[int] | None = None) -> bytes:
        """The field Writers.progress of storage.proto, for these writers or for all."""
        ids = list(self._last) if only is None else [i for i in only if i in self._last]
        rows = np.empty((len(ids), 3), np.uint64)
        rows[:, 0] = np.fromiter(ids, np.uint64, len(ids))
        for column in (0, 1):
            rows[:, column + 1] = np.fromiter((self._last[i][column] for i in ids), np.uint64)
        return rows.tobytes()
