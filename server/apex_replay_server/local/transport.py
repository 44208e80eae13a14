"""A LocalShard as a Transport, for the clients that have not moved to calling it directly."""

from typing import Any

from apex_replay_proto.v1 import replay_pb2 as pb


class _Done:
    def __init__(self, result: Any) -> None:
        self._result = result

    def result(self) -> Any:
        return self._result

    def is_done(self) -> bool:
        return True

    def when_done(self, callback: Any) -> None:
        callback()

    def cancel(self) -> None:
        pass

    def head(self) -> Any:
        return self._result[0]

    def blocks(self) -> Any:
        return self._result[1]

    def close(self) -> None:
        self._result = (self._result[0], iter(()))


class LocalTransport:
    def __init__(self, shard: Any) -> None:
        self._local, self._shard = shard, shard._shard
        for name in (
            *("waiters", "closers", "draw", "set_priorities", "try_set_priorities", "new_seed"),
            *("exclusively", "postpone", "is_mid_call", "snapshot"),
        ):
            setattr(self, name, getattr(shard, name))

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._local, name)
        return lambda request, *_, **__: _Done(method(request))

    def note_answered(self) -> None:
        pass

    def open_inserts(self) -> Any:
        return self

    def send(self, request: Any, blocks: Any) -> Any:
        return _Done(self._local.insert(request, blocks))

    def is_open(self) -> bool:
        return True

    def open_draws(self) -> None:
        pass

    def sample_nothing(self, request: Any, timeout_s: float) -> Any:
        return _Done(self._local.sample(request)[0])

    def share(self) -> Any:
        yield from ()

    def publish_params(self, requests: Any, timeout_s: float) -> Any:
        first = next(requests)
        data = b"".join([first.chunk, *(each.chunk for each in requests)])
        version = self._local.publish_params(first.table, first.nest, data)
        return _Done(pb.PublishParamsResponse(version=version))

    def fetch_params(self, request: Any, timeout_s: float) -> Any:
        return (each for each in self._local.fetch_params(request.table, request.newer_than))

    def observe(self, request: Any, timeout_s: float) -> Any:
        from apex_replay_core.errors import InvalidInput

        raise InvalidInput("a Local has no status page or metrics; use Client.info(), or a Server")

    def close(self) -> None:
        pass
