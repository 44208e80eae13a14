"""A client's link to one shard, and how long that shard may take to answer a ping."""

import contextlib
import math
import time

from apex_replay._deadlines import Deadline, log
from apex_replay._remote.grpc_transport import Dial, GrpcTransport, PingTimedOut, RefusedByOtherJob
from apex_replay._table_view import ShardView
from apex_replay_core.errors import AccessDenied, ReplayError
from apex_replay_core.net import grpc_options
from apex_replay_core.net.address import Address, Place
from apex_replay_proto.v1 import replay_pb2 as pb

# A smaller transfer does not delay the answer to a ping on any usable link.
_LARGE_TRANSFER_BYTES = 64 << 10
_ASK_S = 5.0
_PING_GROWTH = 4
_LONGEST_PING_S = 48.0
# Time to send the transfer again, and for the next ping to be due.
_RETRY_S = 3.0


class Link(ShardView):
    """Owns the transport to one shard, and what is known of that shard.

    Any thread may read it and make calls. Its Cluster changes it, and only the thread that waits
    for the shard to come back replaces its transport or its place.
    """

    def __init__(self, place: Place, dial: Dial) -> None:
        super().__init__(location=str(place.address))
        self.place = place
        self.problem = ""  # why the shard is down
        self.is_denied = False  # the problem is this client's credentials
        self.is_other_job = False  # the problem is that another job's service has the address
        self._dial = dial
        self._ping = PingTimeout()
        self._has_large_transfer = False  # since it was last down
        self.transport = self.new_transport()

    @property
    def address(self) -> Address:
        return self.place.address

    def new_transport(self) -> GrpcTransport:
        transport = self._dial(self.place, self._ping.seconds)
        transport.note_answered(self.description.shard_count)
        return transport

    def move_to(self, place: Place) -> None:
        self.place = place
        self.location = str(place.address)
        self.replace_transport(self.new_transport())

    def replace_transport(self, transport: GrpcTransport) -> None:
        old, self.transport = self.transport, transport
        old.close()

    def is_refused(self, table: str, deadline: Deadline) -> bool:
        """Asks whatever has this address now, since the link may not have met it yet."""
        request = pb.DescribeRequest(table=table)
        with contextlib.closing(self.new_transport()) as transport:
            try:
                transport.describe(request, deadline.remaining_s(_ASK_S)).result()
            except ReplayError as error:
                return isinstance(error, RefusedByOtherJob | AccessDenied)
        return False

    def note_description(self, description: pb.DescribeResponse) -> None:
        self.description = description
        self.stats = description.stats
        self.transport.note_answered(description.shard_count)

    def note_transfer(self, size_bytes: float = math.inf) -> None:
        """A call is about to move so many bytes, or else an unknown number."""
        if size_bytes >= _LARGE_TRANSFER_BYTES:
            self._has_large_transfer = True

    def note_problem(self, problem: object) -> None:
        self.problem = str(problem)
        self.is_denied = isinstance(problem, AccessDenied)
        self.is_other_job = isinstance(problem, RefusedByOtherJob)

    def note_down(self, problem: object) -> None:
        self.down_since = time.monotonic()
        self.is_up = False
        may_be_slow = isinstance(problem, PingTimedOut) and self._has_large_transfer
        self._ping.note_failure(may_be_slow, self.down_since)
        self._has_large_transfer = False

    def note_return(self) -> None:
        self.is_denied = self.is_other_job = False
        if self._ping.note_return(time.monotonic()):
            log.warning(
                "the link to shard %d is slow, so it now has %g s to answer a ping",
                self.index,
                self._ping.seconds,
            )
            self.replace_transport(self.new_transport())


class PingTimeout:
    """How long one link waits for the answer to a ping.

    A short wait notices a frozen shard soon. But the answer queues behind the data, so on a slow
    link every large transfer would be cut off. That shows as two timeouts in a row, each during a
    large transfer, though the shard has answered in between. The wait is then made longer.

    Only the thread that marks the link down, and then its probe, use this.
    """

    def __init__(self) -> None:
        self.seconds = grpc_options.PING_TIMEOUT_S
        self._was_timeout = self._is_repeat = False
        self._returned_at = -math.inf  # after the last failure

    def note_failure(self, is_timeout: bool, now: float) -> None:
        is_soon = now < self._returned_at + self.seconds + _RETRY_S
        self._is_repeat = is_timeout and self._was_timeout and is_soon
        self._was_timeout = is_timeout

    def note_return(self, now: float) -> bool:
        """The shard answers again. Returns True if that has made the timeout longer."""
        self._returned_at = now
        if grows := self._is_repeat and self.seconds < _LONGEST_PING_S:
            self.seconds *= _PING_GROWTH
        return grows
