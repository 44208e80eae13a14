"""The calls that a client can make to one shard of a service.

replay.proto says what each call does. Its messages hold the small fields, and the items travel
beside them as Blocks, so that a transport need not serialize anything. Every failure is a
ReplayError: Unavailable if the shard may answer later, and ReplayTimeout once `timeout_s` is over.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import Unavailable
from apex_replay_core.net.address import Address
from apex_replay_core.net.grpc_options import JOB_HEADER as JOB_HEADER
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_proto.v1 import replay_pb2 as pb

Result_co = TypeVar("Result_co", covariant=True)
FOREVER = math.inf


class PingTimedOut(Unavailable):
    """The shard is frozen or cut off, or else the link to it is slow."""


class RefusedByOtherJob(Unavailable):
    """Another job's service has the shard's address. The client's own may yet come back."""


class Reply(Protocol[Result_co]):
    """The one answer to a call that is under way. Any thread may use it."""

    def result(self) -> Result_co:
        """Waits for the answer."""

    def is_done(self) -> bool: ...

    def when_done(self, callback: Callable[[], object]) -> None:
        """`callback` may run in any thread, and must not wait."""

    def cancel(self) -> None: ...


class Stream(Protocol[Result_co]):
    """The answers to a call that has several. One thread reads them, and then closes it."""

    def __iter__(self) -> Iterator[Result_co]: ...

    def __next__(self) -> Result_co: ...

    def close(self) -> None: ...


class Items(Protocol[Result_co]):
    """The answer to a call for items. One thread reads `head`, then `blocks`, then closes it."""

    def head(self) -> Result_co: ...

    def blocks(self) -> Iterator[Block]: ...

    def close(self) -> None: ...


class InsertStream(Protocol):
    """Takes one request at a time, from one thread."""

    def send(self, request: pb.InsertRequest, blocks: Sequence[Block]) -> Reply[pb.InsertResponse]:
        """Never waits."""

    def is_open(self) -> bool: ...

    def close(self) -> None: ...


class DrawStream(Protocol):
    """Takes one request at a time, from one thread, which reads each answer to its end."""

    def send(self, request: pb.SampleRequest) -> Items[pb.SampleResponse]:
        """Never waits."""

    def is_open(self) -> bool: ...


class Transport(Protocol):
    """A connection to one shard. Any thread may start calls, and starting one never waits."""

    def describe(
        self, request: pb.DescribeRequest, timeout_s: float, waits_to_connect: bool = False
    ) -> Reply[pb.DescribeResponse]: ...

    def note_answered(self) -> None:
        """The shard has answered this client before, so errors need not doubt its settings."""

    def register(
        self, request: pb.RegisterRequest, timeout_s: float
    ) -> Reply[pb.RegisterResponse]: ...

    def open_inserts(self) -> InsertStream: ...

    def sample(self, request: pb.SampleRequest, timeout_s: float) -> Items[pb.SampleResponse]: ...

    def open_draws(self) -> DrawStream:
        """It lasts until an error, or until this is closed."""

    def sample_nothing(
        self, request: pb.SampleRequest, timeout_s: float
    ) -> Reply[pb.SampleResponse]:
        """A Sample that asks for no items: to hear the counters, or to return a queue's items."""

    def share(self) -> Stream[pb.ShareResponse]: ...

    def update(self, request: pb.UpdateRequest, timeout_s: float) -> Reply[pb.UpdateResponse]: ...

    def get(self, request: pb.GetRequest, timeout_s: float) -> Items[pb.GetResponse]: ...

    def scan(self, request: pb.ScanRequest, timeout_s: float) -> Items[pb.GetResponse]: ...

    def trim(self, request: pb.TrimRequest, timeout_s: float) -> Reply[pb.TrimResponse]: ...

    def delete(
        self, request: pb.DeleteRequest | pb.ExpireRequest, timeout_s: float
    ) -> Reply[pb.DeleteResponse]: ...

    def clear(self, request: pb.ClearRequest, timeout_s: float) -> Reply[pb.ClearResponse]: ...

    def publish_params(
        self, requests: Iterator[pb.PublishParamsRequest], timeout_s: float
    ) -> Reply[pb.PublishParamsResponse]: ...

    def fetch_params(
        self, request: pb.FetchParamsRequest, timeout_s: float
    ) -> Stream[pb.FetchParamsResponse]: ...

    def snapshot(self, request: pb.SnapshotRequest) -> Stream[pb.SnapshotResponse]: ...

    def observe(
        self, request: monitor_pb2.ObserveRequest, timeout_s: float
    ) -> Reply[monitor_pb2.ObserveResponse]: ...

    def close(self) -> None:
        """Ends every call that is under way with Unavailable."""


# The value of JOB_HEADER for each shard that a client has accepted. Its connections share one.
JobIds = dict[Address, str]
# Takes an address and the timeout of a ping. The Transport connects when it is first used.
Dial = Callable[[Address, float], Transport]
