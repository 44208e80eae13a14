"""The streams on which one thread asks shards for batches, as that costs less than a call each."""

from apex_replay._remote.link import Link
from apex_replay_core.transport import FOREVER, DrawStream, Items
from apex_replay_proto.v1 import replay_pb2 as pb


class DrawStreams:
    """Owns one thread's streams, at most one for each shard. They end with their transports."""

    def __init__(self) -> None:
        self._streams: dict[Link, DrawStream | None] = {}

    def ask(self, link: Link, request: pb.SampleRequest) -> Items[pb.SampleResponse]:
        """A request has no time limit of its own: pings find a shard that no longer answers."""
        stream = self._streams.get(link)
        if not (stream and stream.is_open()):
            stream = link.transport.open_draws()
            self._streams[link] = stream
        return stream.send(request) if stream else link.transport.sample(request, FOREVER)
