"""Reads a table's folder, and tells a torn last write from damage. It changes nothing.

The head says how many records the log is sure to hold: all that were written, if the machine has
not restarted since, and otherwise those that were synced. A fault among those is damage. One after
them is where the log ends.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator

import numpy as np

from apex_replay_core.arrays import Ints
from apex_replay_core.codec.nest import params_nest
from apex_replay_core.disk import files, records
from apex_replay_core.disk.files import Damage, Frame
from apex_replay_core.disk.folder import Folder
from apex_replay_core.disk.log import Segment
from apex_replay_core.disk.records import Parsed
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1.storage_pb2 import Head, Items, Position
from apex_replay_server.storage.params import Params


class Reader:
    """Owns the position in one reading of a table's folder. One thread uses it.

    Call `log`, `state` and `params`, in that order. They yield only intact records.
    """

    def __init__(
        self,
        folder: Folder,
        shard_index: int,
        boot_id: int,
        on_damage: Callable[[Damage], None],
        on_bytes: Callable[[int], None],
    ) -> None:
        self.segments: list[Segment] = []
        self.base: Segment | None = None
        self.torn: str | None = None  # the file in which the log ends early
        self.next_key = 0
        self._folder, self._shard_index, self._boot_id = folder, shard_index, boot_id
        self._on_damage, self._on_bytes = on_damage, on_bytes
        self._last_items = Items()
        self._table_id: int | None = None
        self._locates, self._skims_to, self._skims_after_key = False, dict[str, int](), -1
        head = self._read_head()
        self.has_head, self.head = head is not None, head or Head()
        self.next_record = self.head.start.record
        self._knows_next_record = self.has_head
        self._required_end = self.head.written if self.head.boot_id == boot_id else self.head.synced
        if not self.has_head:
            self._required_end = Position(record=2**63)

    def locate_items(self) -> None:
        """Makes `log` say where each record of items lies."""
        self._locates = True

    def skim(self, last_bytes: int, keeps_drawn: bool) -> None:
        """Lets `log` leave blocks unread, except in the log's last so many bytes.

        With `keeps_drawn`, it also reads those that have items which are gone. Only a record that
        is sure to be there is skimmed, as a torn write is found by reading.
        """
        names = [files.numbered(files.BASE, self.head.start.segment)] * bool(self.head.base_bytes)
        numbers = files.numbers_in(self._folder, files.LOG)
        names += [files.numbered(files.LOG, n) for n in numbers if n >= self.head.start.segment]
        for name in reversed(names):
            with contextlib.suppress(OSError):  # which the reading will name
                size = self._folder.size_bytes(name)
                self._skims_to[name], last_bytes = size - last_bytes, max(last_bytes - size, 0)
        self._skims_after_key = self.head.first_key if keeps_drawn else -1

    def log(self) -> Iterator[Parsed]:
        present = [
            n for n in files.numbers_in(self._folder, files.LOG) if n >= self.head.start.segment
        ]
        wanted = self.head.start.segment if self.has_head else min(present, default=0)
        has_base = (
            self.head.base_bytes
            if self.has_head
            else wanted in files.numbers_in(self._folder, files.BASE)
        )
        if has_base:
            self.base = Segment(wanted, self.next_record, kind=files.BASE)
            yield from self._read_base(self.base)
        for number in present:
            if number > wanted:
                self._missing(wanted, number)
            if self.torn:
                return
            if number < present[-1] and not self._skims_to:
                self._folder.read_ahead(files.numbered(files.LOG, number + 1))
            self.segments.append(Segment(number, self.next_record))
            yield from self._read_segment(self.segments[-1])
            wanted = number + 1
        if self.torn or not self.has_head:
            return
        if wanted <= self._required_end.segment:
            self._missing(wanted, self._required_end.segment + 1)
        elif self._knows_next_record and self.next_record < self._required_end.record:
            self._damaged(self.segments[-1].name, "is cut short")

    def deleted_keys(self) -> Ints:
        """All that the log will name, rising. It reads the log by itself."""
        again = Reader(
            self._folder,
            self._shard_index,
            self._boot_id,
            lambda _: None,
            lambda _: self._on_bytes(0),
        )
        again._skims_to = self._skims_to
        listed = b"".join(parsed.record.deleted.keys for parsed in again.log())
        return np.sort(records.keys_of(listed))

    def state(self) -> Iterator[Parsed]:
        number, size = self.head.state_number, self.head.state_bytes if self.has_head else None
        if not self.has_head:
            number = max(files.numbers_in(self._folder, files.STATE), default=0)
        if number:
            kinds = ("priorities", "writers", "lent", "loans")
            found = self._read_file(files.numbered(files.STATE, number), kinds, size)
            yield from (parsed for _, parsed in found)

    def params(self) -> Params | None:
        if not self.head.has_params and files.PARAMS not in self._folder.names():
            return None
        found = [parsed.record.params for _, parsed in self._read_file(files.PARAMS, ("params",))]
        if not found:
            return None
        params = Params(found[0].version, found[0].nest, [part.chunk for part in found])
        try:
            fields = params_nest(params.nest).fields()
            if params.size_bytes != sum(field.size_bytes for field in fields):
                raise InvalidInput("it lacks some of its arrays' bytes")
            if not 0 < params.version < 2**63:
                raise InvalidInput("its version is out of range")
        except InvalidInput as error:
            self._damaged(files.PARAMS, f"is damaged: {error}")
            return None
        return params

    def _read_head(self) -> Head | None:
        try:
            with self._folder.open(files.HEAD) as file:
                frame = next(files.frames(file, files.HEAD_BYTES), None)
                file.seek(frame.end if frame else 0)
                padding = file.read(files.HEAD_BYTES)
            if frame is None:
                self._damaged(files.HEAD, "is empty")
            elif frame.body and padding != bytes(files.HEAD_BYTES - frame.end):
                self._damaged(files.HEAD, f"does not end in zeros at {files.HEAD_BYTES} bytes")
            else:
                head = self._parse(frame, ("head",), files.HEAD).record.head
                head.table_id = frame.table_id
                return head
        except InvalidInput as error:
            self._damaged(files.HEAD, str(error))
        except OSError as error:
            self._unreadable(files.HEAD, error)
        return None

    def _read_file(
        self, name: str, kinds: Collection[str], size: int | None = None
    ) -> Iterator[tuple[Frame, Parsed]]:
        end = 0
        for frame in self._frames(name, size):
            end = frame.end
            try:
                parsed = self._parse(frame, kinds, name)
                self._check_order(parsed, frame)
            except InvalidInput as error:
                self._damaged(name, str(error))
                continue
            yield frame, parsed
        if name in self._folder.names() and end < (1 if size is None else size):
            self._damaged(name, "is cut short" if end else "is empty")

    def _read_base(self, base: Segment) -> Iterator[Parsed]:
        for frame, parsed in self._read_file(base.name, ("items",), self.head.base_bytes or None):
            self._note(base, parsed, frame)
            yield parsed

    def _read_segment(self, segment: Segment) -> Iterator[Parsed]:
        for frame in self._frames(segment.name):
            try:
                parsed = self._parse(frame, ("items", "loans", "deleted"), segment.name)
                self._check_order(parsed, frame)
            except InvalidInput as error:
                if self.next_record >= self._required_end.record and not self._is_foreign(frame):
                    self.torn = segment.name
                    return
                self._damaged(segment.name, str(error))
                self._knows_next_record = False
                continue
            if self._knows_next_record and parsed.record.number != self.next_record:
                if self.next_record >= self._required_end.record:
                    self.torn = segment.name
                    return
                self._skipped(segment, frame)
            self.next_record, self._knows_next_record = parsed.record.number + 1, True
            self._note(segment, parsed, frame)
            yield parsed

    def _note(self, file: Segment, parsed: Parsed, frame: Frame) -> None:
        file.note(parsed.record, parsed.blocks, frame.end)
        if parsed.kind == "items":
            items, self.next_key = parsed.record.items, file.next_key
            self._last_items = Items(schema=items.schema, cleared_key=items.cleared_key)

    def _check_order(self, parsed: Parsed, frame: Frame) -> None:
        items, last = parsed.record.items, self._last_items
        if parsed.kind == "items" and not (
            items.first_key >= self.next_key
            and items.cleared_key >= last.cleared_key
            and (items.cleared_key > last.cleared_key or last.schema in (b"", items.schema))
        ):
            raise InvalidInput(f"has a record at byte {frame.offset:,} that is out of place")

    def _skipped(self, segment: Segment, frame: Frame) -> None:
        if frame.offset or len(self.segments) == 1:
            self._damaged(segment.name, f"lacks records before byte {frame.offset:,}")
        else:
            before = self.segments[-2]
            self._damaged(before.name, "is cut short" if before.size_bytes else "is empty")

    def _missing(self, first: int, stop: int) -> None:
        if self.has_head and first > self._required_end.segment:
            self.torn = files.numbered(files.LOG, stop)
            return
        more = f", and so are the {stop - first - 1} after it" if stop > first + 1 else ""
        self._damaged(files.numbered(files.LOG, first), f"is missing{more}")
        self._knows_next_record = False

    def _frames(self, name: str, size: int | None = None) -> Iterator[Frame]:
        """A run of frames that are not sound counts as one."""
        try:
            with self._folder.open(name) as file:
                found = files.frames(file, size, functools.partial(self._may_skim, name))
                for is_sound, run in itertools.groupby(found, lambda frame: bool(frame.body)):
                    for frame in run if is_sound else [next(run)]:
                        self._on_bytes(frame.end - frame.offset)
                        yield frame
        except OSError as error:
            self._unreadable(name, error)

    def _may_skim(self, name: str, end: int) -> bool:
        is_sure = self.next_record < self._required_end.record or name.startswith(files.BASE)
        return (
            is_sure and end <= self._skims_to.get(name, 0) and self.next_key > self._skims_after_key
        )

    def _parse(self, frame: Frame, kinds: Collection[str], name: str) -> Parsed:
        if frame.body is None:
            raise InvalidInput(f"is cut short or fails its checksum at byte {frame.offset:,}")
        if self._is_foreign(frame):
            raise InvalidInput(
                "was not written with this folder's head, but for another table or copy"
            )
        self._table_id = frame.table_id
        try:
            parsed = records.parse(frame.body, kinds, self._shard_index, frame.is_skimmed)
            if self._locates and parsed.kind == "items":
                return parsed._replace(logged=files.logged_as(name, frame, parsed))
            return parsed
        except InvalidInput as error:
            raise InvalidInput(f"has a bad record at byte {frame.offset:,}: {error}") from None

    def _is_foreign(self, frame: Frame) -> bool:
        return bool(frame.body) and self._table_id not in (None, frame.table_id)

    def _unreadable(self, name: str, error: OSError) -> None:
        if isinstance(error, PermissionError):
            raise error  # no damage, and nothing to salvage
        is_missing = isinstance(error, FileNotFoundError)
        self._damaged(name, "is missing" if is_missing else f"cannot be read: {error.strerror}")

    def _damaged(self, name: str, problem: str) -> None:
        self._on_damage(Damage(self._folder.path / name, problem))
