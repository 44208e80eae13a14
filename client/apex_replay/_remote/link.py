"""A client's link to one shard."""

import contextlib
import math
import time

from apex_replay._deadlines import Deadline, log
from apex_replay._remote.ping_timeout import PingTimeout
from apex_replay._table_view import ShardView
from apex_replay_core.errors import AccessDenied, ReplayError
from apex_replay_core.net.address import Address
from apex_replay_core.transport import Dial, PingTimedOut, RefusedByOtherJob, Transport
from apex_replay_proto.v1 import replay_pb2 as pb

# Behind less than this, the answer to a ping is not late on any link that is of use.
_LARGE_TRANSFER_BYTES = 64 << 10
_ASK_S = 5.0


class Link(ShardView):
    """Owns the transport to one shard, and what is known of that shard.

    Any thread may read it and make calls. Its Cluster changes it, and only the thread that waits
    for the shard to come back replaces its transport.
    """

    def __init__(self, address: Address, dial: Dial) -> None:
        super().__init__(location=str(address))
        self.address = address
        self.problem = ""  # why the shard is down
        self.is_denied = False  # the problem is this client's credentials
        self.is_other_job = False  # the problem is that another job's service has the address
        self._dial = dial
        self._ping = PingTimeout()
        self._has_large_transfer = False  # since it was last down
        self.transport = self.new_transport()

    def new_transport(self) -> Transport:
        transport = self._dial(self.address, self._ping.seconds)
        if self.description.shard_count:
            transport.note_answered()
        return transport

    def replace_transport(self, transport: Transport) -> None:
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
        self.description, self.stats = description, description.stats
        self.transport.note_answered()

    def note_transfer(self, size_bytes: float = math.inf) -> None:
        """A call is about to move so many bytes, or else an unknown number."""
        if size_bytes >= _LARGE_TRANSFER_BYTES:
            self._has_large_transfer = True

    def note_problem(self, problem: object) -> None:
        self.problem, self.is_denied = str(problem), isinstance(problem, AccessDenied)
        self.is_other_job = isinstance(problem, RefusedByOtherJob)

    def note_down(self, problem: object) -> None:
        self.down_since, self.is_up = time.monotonic(), False
        may_be_slow = isinstance(problem, PingTimedOut) and self._has_large_transfer
        self._ping.note_failure(may_be_slow, self.down_since)
        self._has_large_transfer = False

    def note_return(self) -> None:
        self.is_denied = self.is_other_job = False
        if self._ping.note_return(time.monotonic()):
            log.warning(
                "the link to shard %d is slow, so it now has %g s to answer a ping",
                *(self.index, self._ping.seconds),
            )
            self.replace_transport(self.new_transport())
