"""The Reply, Stream, Items and InsertStream of transport.py, for calls that are already over."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from apex_replay_core.codec.blocks import Block
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard.requests import Insert
from apex_replay_server.table.items import Found
from apex_replay_server.table.store.located import Scratch, blocks_of

Result = TypeVar("Result")


class Done(Generic[Result]):
    """A Reply. It never changes."""

    def __init__(self, result: Result) -> None:
        self._result = result

    def result(self) -> Result:
        return self._result

    def is_done(self) -> bool:
        return True

    def when_done(self, callback: Callable[[], object]) -> None:
        callback()

    def cancel(self) -> None:
        pass


class Answers(Generic[Result]):
    """A Stream. One thread reads it."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._results = iter(results)

    def __iter__(self) -> Iterator[Result]:
        return self

    def __next__(self) -> Result:
        return next(self._results)

    def close(self) -> None:
        self._results = iter(())


class FoundItems(Generic[Result]):
    """Items, which are gathered as they are read. One thread reads them, with no lock."""

    def __init__(self, head: Result, parts: list[Found]) -> None:
        self._head, self._parts = head, parts

    def head(self) -> Result:
        return self._head

    def blocks(self) -> Iterator[Block]:
        parts, self._parts, done = self._parts, [], 0
        for part in parts:
            for group in part.groups(done):
                for block in blocks_of([group], Scratch()):
                    # A reader takes a variable field's values only after the last block.
                    yield block._replace(pool=bytes(block.pool)) if group.layout.variable else block
            done += len(part.keys)

    def close(self) -> None:
        self._parts = []


class Inserts:
    """An InsertStream. It never changes."""

    def __init__(self, insert: Callable[[Insert], pb.InsertResponse]) -> None:
        self._insert = insert

    def send(self, request: pb.InsertRequest, blocks: Sequence[Block]) -> Done[pb.InsertResponse]:
        return Done(self._insert(Insert(request, blocks, is_from_this_process=True)))

    def is_open(self) -> bool:
        return True

    def close(self) -> None:
        pass
