"""Decides between requests that race: whose schema wins, whose turn it is, which is too late."""

import math
from collections import OrderedDict

from apex_replay_core.errors import Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

_FILLER_S = 30.0  # for a filler's first insert to arrive
# Held writers ask at least twice a second, so one that is silent for this long has gone.
_FORGOTTEN_S = 1.0
_REMEMBERED_READERS = 1024


class SchemaClaim:
    """Lets one schema win on all shards, though they never call each other.

    A writer claims every shard, and only then registers with any. A later writer with another
    schema either finds the first one's schema on a shard, or takes away its claim there.
    """

    def __init__(self, first_claim: int) -> None:
        """`first_claim` is above 0, and random, so that no claim outlasts a restart."""
        self._claim = first_claim
        self._schema_id = 0

    def claim(self, schema_id: int, registered_id: int) -> int:
        """Writers of one schema share a claim. Once a schema is registered, no other gets one."""
        if not schema_id or registered_id not in (0, schema_id):
            return 0
        if schema_id != self._schema_id:
            self.cancel()
            self._schema_id = schema_id
        return self._claim

    def is_lost(self, claim: int) -> bool:
        return claim not in (0, self._claim)

    def cancel(self) -> None:
        self._claim = self._claim % (2**64 - 1) + 1


class FillClaim:
    """Of the clients that would fill an empty table at the same time, lets one go on."""

    def __init__(self) -> None:
        self._filler = 0
        self._until_s = -math.inf

    def claim(self, filler: int, now_s: float) -> bool:
        if filler != self._filler and now_s < self._until_s:
            return False
        self._filler = filler
        self._until_s = now_s + _FILLER_S
        return True

    def cancel(self) -> None:
        self._until_s = -math.inf


class WriterFairness:
    """Knows which of the writers that the ratio holds has waited longest.

    A writer that is held asks less and less often. So without this, a writer that had just
    inserted, and asks often, would take all the room that learners make.
    """

    def __init__(self) -> None:
        self._first_writer = 0
        self._waiting_since_s = math.inf
        self._heard_s = -math.inf

    def must_yield(self, writer: int, waited_s: float, now_s: float) -> bool:
        """Notes that a writer has asked. Returns True if another has waited longer."""
        since_s = now_s - waited_s
        has_first_gone = now_s > self._heard_s + _FORGOTTEN_S
        if not (writer == self._first_writer or has_first_gone or since_s < self._waiting_since_s):
            return True
        self._first_writer = writer
        self._waiting_since_s = since_s
        self._heard_s = now_s if waited_s > 0 else -math.inf
        return False

    def note_insert(self, writer: int) -> None:
        """A writer that has sent an insert is no longer held."""
        if writer == self._first_writer:
            self._heard_s = -math.inf


class ReaderOrder:
    """Refuses a request that a later one of the same reader has overtaken.

    A request whose call has failed may still be on its way. It would undo later updates, or give
    a queue back items that are in use.
    """

    def __init__(self) -> None:
        # By reader, its last sequence number. The reader that has been silent longest is first.
        self._sequences: OrderedDict[int, int] = OrderedDict()

    def check(self, reader: pb.Reader) -> None:
        if reader.sequence < self._sequences.get(reader.id, 0):
            raise Unavailable("a later request of this reader has arrived already")
        self._sequences[reader.id] = reader.sequence
        self._sequences.move_to_end(reader.id)
        if len(self._sequences) > _REMEMBERED_READERS:
            self._sequences.popitem(last=False)
