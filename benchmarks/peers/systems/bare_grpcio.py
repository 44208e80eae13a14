"""A floor: round trips of plain bytes on one stream, in the sizes that apex-replay really sends."""

import contextlib
import queue
from collections import Counter
from collections.abc import Callable, Iterator
from unittest import mock

import grpc

from apex_replay._remote.grpc_draws import DirectCall

from ..case import Case, require
from ..children import child
from . import ours
from .echo_server import OPTIONS

_IN_FLIGHT = 4
_WATCH_S = 1.0


@contextlib.contextmanager
def _counting(counts: Counter) -> Iterator[None]:
    """Counts the messages and bytes of the calls that carry items, on channels opened meanwhile."""
    open_channel, send, receive = grpc.insecure_channel, DirectCall.send, DirectCall.receive

    def count(direction: str, data: bytes) -> bytes:
        counts.update({f"{direction}s": 1, f"{direction}_bytes": len(data)})
        return data

    def watched(make_stub: Callable) -> Callable:
        def make(method, request_serializer=None, response_deserializer=None, **options):
            def note(direction: str, data: bytes) -> bytes:
                return count(direction, data) if method.endswith(("Sample", "Insert")) else data

            write, read = request_serializer or bytes, response_deserializer or bytes
            return make_stub(
                method,
                lambda request: note("request", write(request)),
                lambda data: read(note("response", data)),
                **options,
            )

        return make

    def open_watched(*arguments, **options) -> grpc.Channel:
        channel = open_channel(*arguments, **options)
        for kind in ("unary_unary", "unary_stream", "stream_stream"):
            setattr(channel, kind, watched(getattr(channel, kind)))
        return channel

    with (
        mock.patch("grpc.insecure_channel", open_watched),
        mock.patch.object(DirectCall, "send", lambda it, data: send(it, count("request", data))),
        mock.patch.object(DirectCall, "receive", lambda it: count("response", receive(it))),
    ):
        yield


class RoundTrips(Case):
    def prepare(self) -> None:
        items, counts = self._watch_apex_replay()
        requests, responses = counts["requests"], counts["responses"]
        require(requests > 0, "apex-replay sent no message with items to take sizes from")
        self._items, self._responses = round(items / requests), round(responses / requests)
        self._request = bytes(counts["request_bytes"] // requests)
        response_bytes = counts["response_bytes"] // requests // self._responses
        self.facts["items_a_step"] = self._items
        self.facts["work"] = (
            f"{len(self._request):,} B out and {self._responses} x {response_bytes:,} B back"
        )
        server = self.enter_context(child("systems.echo_server", response_bytes, self._responses))
        address = f"127.0.0.1:{int(server.stdout.readline())}"
        channel = self.enter_context(grpc.insecure_channel(address, OPTIONS))
        self._requests, self._unanswered = queue.SimpleQueue(), 0
        self._call = channel.stream_stream("/Echo/Answer")(iter(self._requests.get, None))
        self.callback(self._requests.put, None)

    def step(self) -> int:
        self._requests.put(self._request)
        self._unanswered += 1
        self._read_down_to(_IN_FLIGHT - 1)
        return self._items

    def settle(self) -> None:
        self._read_down_to(0)

    def _read_down_to(self, unanswered: int) -> None:
        while self._unanswered > unanswered:
            for _ in range(self._responses):
                next(self._call)
            self._unanswered -= 1

    def _watch_apex_replay(self) -> tuple[int, Counter]:
        counts, job = Counter(), self.job
        if job.case == "learner":
            job = job._replace(options=job.options | {"shared_memory": False})
        with _counting(counts), ours.CASES[job.case](job) as case:
            case.prepare()
            case.run(_WATCH_S / 2)
            counts.clear()
            return case.run(_WATCH_S)[0], counts.copy()


CASES = dict.fromkeys(ours.CASES, RoundTrips)
