"""The streams on which one thread asks shards for batches, as that costs less than a call each."""

from apex_replay._connection.link import Link
from apex_replay_proto.transport import FOREVER, DrawStream, Items
from apex_replay_proto.v1 import replay_pb2 as pb

# grpcio reads a stream in a thread of its own. For more than this, that costs what a call does.
_MAX_STREAMED_BYTES = 1 << 20


class DrawStreams:
    """Owns one thread's streams, at most one for each shard. They end with their transports."""

    def __init__(self) -> None:
        self._streams: dict[Link, DrawStream] = {}

    def ask(
        self, item_bytes: int, link: Link, request: pb.SampleRequest
    ) -> Items[pb.SampleResponse]:
        """A request has no time limit of its own: pings find a shard that no longer answers."""
        is_large = not request.share_id and sum(request.counts) * item_bytes > _MAX_STREAMED_BYTES
        if is_large or not link.description.has_draw:
            return link.transport.sample(request, FOREVER)
        stream = self._streams.get(link)
        if stream is None or not stream.is_open():
            stream = self._streams[link] = link.transport.open_draws()
        return stream.send(request)
