"""Gets back the uses that learners have drawn ahead under max_uses, before a snapshot or a stop.

Only a learner knows which of its batches it has handed out, so the shard cannot just take them. It
asks, in its answer to the report that each such learner sends twice a second. One that is silent
keeps its uses counted, so that no item is ever drawn too often.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator

from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard.operation import Operation, Signal, Wait

_SILENT_S = 2.0  # see Reader.draws_ahead in replay.proto


class UseRecall:
    """Knows which readers of one table hold uses that they could give back."""

    def __init__(self, monotonic: Callable[[], float]) -> None:
        self._monotonic = monotonic
        self._heard_at: OrderedDict[int, float] = OrderedDict()  # by reader, longest silent first
        self._changed = Signal()
        self._recalls = 0

    def applies_to(self, reader: pb.Reader) -> bool:
        """If so, the reader must draw nothing, and be told to give back what it has."""
        return self._recalls > 0 and reader.draws_ahead

    def note(self, reader: pb.Reader, has_drawn: bool) -> None:
        """Call it after each request of a reader that holds uses."""
        self._heard_at.pop(reader.id, None)
        if reader.draws_ahead and (has_drawn or reader.kept > reader.used):
            self._heard_at[reader.id] = self._monotonic()
        self._forget_silent()
        self._changed.announce()

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        self._recalls += 1
        try:
            yield
        finally:
            self._recalls -= 1

    def wait(self) -> Operation[None]:
        """Run it `under_way`. It ends once each reader has given back its uses, or is silent."""
        self._forget_silent()
        if self._heard_at:
            yield Wait(self._changed, lambda: not self._heard_at, _SILENT_S)

    def _forget_silent(self) -> None:
        since = self._monotonic() - _SILENT_S
        while self._heard_at and next(iter(self._heard_at.values())) < since:
            self._heard_at.popitem(last=False)
