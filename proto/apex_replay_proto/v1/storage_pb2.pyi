from apex_replay_proto.v1 import replay_pb2 as _replay_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Record(_message.Message):
    __slots__ = ("blocks", "number", "head", "items", "priorities", "writers", "leased_items", "leases", "params", "deleted", "columns", "draw_state", "unstored", "pieces", "blocks_end")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    LEASED_ITEMS_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    DRAW_STATE_FIELD_NUMBER: _ClassVar[int]
    UNSTORED_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_END_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedCompositeFieldContainer[_replay_pb2.Block]
    number: int
    head: Head
    items: Items
    priorities: Priorities
    writers: Writers
    leased_items: LeasedItems
    leases: LeaseRecord
    params: _replay_pb2.FetchParamsResponse
    deleted: Deleted
    columns: Columns
    draw_state: bytes
    unstored: _replay_pb2.UnstoredItems
    pieces: PieceChecksums
    blocks_end: int
    def __init__(self, blocks: _Optional[_Iterable[_Union[_replay_pb2.Block, _Mapping]]] = ..., number: _Optional[int] = ..., head: _Optional[_Union[Head, _Mapping]] = ..., items: _Optional[_Union[Items, _Mapping]] = ..., priorities: _Optional[_Union[Priorities, _Mapping]] = ..., writers: _Optional[_Union[Writers, _Mapping]] = ..., leased_items: _Optional[_Union[LeasedItems, _Mapping]] = ..., leases: _Optional[_Union[LeaseRecord, _Mapping]] = ..., params: _Optional[_Union[_replay_pb2.FetchParamsResponse, _Mapping]] = ..., deleted: _Optional[_Union[Deleted, _Mapping]] = ..., columns: _Optional[_Union[Columns, _Mapping]] = ..., draw_state: _Optional[bytes] = ..., unstored: _Optional[_Union[_replay_pb2.UnstoredItems, _Mapping]] = ..., pieces: _Optional[_Union[PieceChecksums, _Mapping]] = ..., blocks_end: _Optional[int] = ...) -> None: ...

class PieceChecksums(_message.Message):
    __slots__ = ("places", "edges", "checksums")
    class Place(_message.Message):
        __slots__ = ("block", "pool_at", "pool_bytes", "records_at")
        BLOCK_FIELD_NUMBER: _ClassVar[int]
        POOL_AT_FIELD_NUMBER: _ClassVar[int]
        POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
        RECORDS_AT_FIELD_NUMBER: _ClassVar[int]
        block: _replay_pb2.Block
        pool_at: int
        pool_bytes: int
        records_at: int
        def __init__(self, block: _Optional[_Union[_replay_pb2.Block, _Mapping]] = ..., pool_at: _Optional[int] = ..., pool_bytes: _Optional[int] = ..., records_at: _Optional[int] = ...) -> None: ...
    PLACES_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedCompositeFieldContainer[PieceChecksums.Place]
    edges: bytes
    checksums: bytes
    def __init__(self, places: _Optional[_Iterable[_Union[PieceChecksums.Place, _Mapping]]] = ..., edges: _Optional[bytes] = ..., checksums: _Optional[bytes] = ...) -> None: ...

class Head(_message.Message):
    __slots__ = ("first_key", "cleared_key", "next_key", "inserted", "sampled", "stale_updates", "refusals", "total_sample_age_s", "batches", "lead_offset", "settings", "max_bytes", "chosen", "allowance_bytes", "deleted", "used_up", "reservoir_seen", "reservoir_key", "resharded_key", "writable_id", "table_id", "start", "written", "synced", "boot_id", "state_number", "state_bytes", "has_params", "compacted_bytes", "snapshot", "has_deletions", "columns")
    class ColumnFiles(_message.Message):
        __slots__ = ("first", "count", "last_bytes")
        FIRST_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        LAST_BYTES_FIELD_NUMBER: _ClassVar[int]
        first: int
        count: int
        last_bytes: int
        def __init__(self, first: _Optional[int] = ..., count: _Optional[int] = ..., last_bytes: _Optional[int] = ...) -> None: ...
    FIRST_KEY_FIELD_NUMBER: _ClassVar[int]
    CLEARED_KEY_FIELD_NUMBER: _ClassVar[int]
    NEXT_KEY_FIELD_NUMBER: _ClassVar[int]
    INSERTED_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    STALE_UPDATES_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SAMPLE_AGE_S_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    LEAD_OFFSET_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    USED_UP_FIELD_NUMBER: _ClassVar[int]
    RESERVOIR_SEEN_FIELD_NUMBER: _ClassVar[int]
    RESERVOIR_KEY_FIELD_NUMBER: _ClassVar[int]
    RESHARDED_KEY_FIELD_NUMBER: _ClassVar[int]
    WRITABLE_ID_FIELD_NUMBER: _ClassVar[int]
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    SYNCED_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HAS_PARAMS_FIELD_NUMBER: _ClassVar[int]
    COMPACTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    HAS_DELETIONS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    first_key: int
    cleared_key: int
    next_key: int
    inserted: int
    sampled: int
    stale_updates: int
    refusals: int
    total_sample_age_s: float
    batches: int
    lead_offset: float
    settings: _replay_pb2.TableSettings
    max_bytes: int
    chosen: Chosen
    allowance_bytes: int
    deleted: int
    used_up: int
    reservoir_seen: int
    reservoir_key: int
    resharded_key: int
    writable_id: int
    table_id: int
    start: Position
    written: Position
    synced: Position
    boot_id: int
    state_number: int
    state_bytes: int
    has_params: bool
    compacted_bytes: int
    snapshot: TableCopy
    has_deletions: bool
    columns: Head.ColumnFiles
    def __init__(self, first_key: _Optional[int] = ..., cleared_key: _Optional[int] = ..., next_key: _Optional[int] = ..., inserted: _Optional[int] = ..., sampled: _Optional[int] = ..., stale_updates: _Optional[int] = ..., refusals: _Optional[int] = ..., total_sample_age_s: _Optional[float] = ..., batches: _Optional[int] = ..., lead_offset: _Optional[float] = ..., settings: _Optional[_Union[_replay_pb2.TableSettings, _Mapping]] = ..., max_bytes: _Optional[int] = ..., chosen: _Optional[_Union[Chosen, _Mapping]] = ..., allowance_bytes: _Optional[int] = ..., deleted: _Optional[int] = ..., used_up: _Optional[int] = ..., reservoir_seen: _Optional[int] = ..., reservoir_key: _Optional[int] = ..., resharded_key: _Optional[int] = ..., writable_id: _Optional[int] = ..., table_id: _Optional[int] = ..., start: _Optional[_Union[Position, _Mapping]] = ..., written: _Optional[_Union[Position, _Mapping]] = ..., synced: _Optional[_Union[Position, _Mapping]] = ..., boot_id: _Optional[int] = ..., state_number: _Optional[int] = ..., state_bytes: _Optional[int] = ..., has_params: bool = ..., compacted_bytes: _Optional[int] = ..., snapshot: _Optional[_Union[TableCopy, _Mapping]] = ..., has_deletions: bool = ..., columns: _Optional[_Union[Head.ColumnFiles, _Mapping]] = ...) -> None: ...

class TableCopy(_message.Message):
    __slots__ = ("item_files", "id", "table_run", "params_version")
    class ItemFile(_message.Message):
        __slots__ = ("first_key", "last_key", "items", "size_bytes", "mark", "later_bytes")
        FIRST_KEY_FIELD_NUMBER: _ClassVar[int]
        LAST_KEY_FIELD_NUMBER: _ClassVar[int]
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        MARK_FIELD_NUMBER: _ClassVar[int]
        LATER_BYTES_FIELD_NUMBER: _ClassVar[int]
        first_key: int
        last_key: int
        items: int
        size_bytes: int
        mark: int
        later_bytes: int
        def __init__(self, first_key: _Optional[int] = ..., last_key: _Optional[int] = ..., items: _Optional[int] = ..., size_bytes: _Optional[int] = ..., mark: _Optional[int] = ..., later_bytes: _Optional[int] = ...) -> None: ...
    ITEM_FILES_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TABLE_RUN_FIELD_NUMBER: _ClassVar[int]
    PARAMS_VERSION_FIELD_NUMBER: _ClassVar[int]
    item_files: _containers.RepeatedCompositeFieldContainer[TableCopy.ItemFile]
    id: int
    table_run: int
    params_version: int
    def __init__(self, item_files: _Optional[_Iterable[_Union[TableCopy.ItemFile, _Mapping]]] = ..., id: _Optional[int] = ..., table_run: _Optional[int] = ..., params_version: _Optional[int] = ...) -> None: ...

class Chosen(_message.Message):
    __slots__ = ("settings", "max_bytes")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    settings: _containers.RepeatedScalarFieldContainer[int]
    max_bytes: int
    def __init__(self, settings: _Optional[_Iterable[int]] = ..., max_bytes: _Optional[int] = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ("segment", "record")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    segment: int
    record: int
    def __init__(self, segment: _Optional[int] = ..., record: _Optional[int] = ...) -> None: ...

class Items(_message.Message):
    __slots__ = ("schema", "cleared_key", "first_key", "inserted", "priorities", "born_s", "writer_id", "sequence", "key_order", "keys", "block_born_s", "item_born_s", "receipts", "are_ends_exact")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    CLEARED_KEY_FIELD_NUMBER: _ClassVar[int]
    FIRST_KEY_FIELD_NUMBER: _ClassVar[int]
    INSERTED_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    BORN_S_FIELD_NUMBER: _ClassVar[int]
    WRITER_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    KEY_ORDER_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BORN_S_FIELD_NUMBER: _ClassVar[int]
    ITEM_BORN_S_FIELD_NUMBER: _ClassVar[int]
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    ARE_ENDS_EXACT_FIELD_NUMBER: _ClassVar[int]
    schema: bytes
    cleared_key: int
    first_key: int
    inserted: int
    priorities: bytes
    born_s: float
    writer_id: int
    sequence: int
    key_order: _containers.RepeatedScalarFieldContainer[int]
    keys: bytes
    block_born_s: bytes
    item_born_s: bytes
    receipts: _containers.RepeatedCompositeFieldContainer[_replay_pb2.Receipt]
    are_ends_exact: bool
    def __init__(self, schema: _Optional[bytes] = ..., cleared_key: _Optional[int] = ..., first_key: _Optional[int] = ..., inserted: _Optional[int] = ..., priorities: _Optional[bytes] = ..., born_s: _Optional[float] = ..., writer_id: _Optional[int] = ..., sequence: _Optional[int] = ..., key_order: _Optional[_Iterable[int]] = ..., keys: _Optional[bytes] = ..., block_born_s: _Optional[bytes] = ..., item_born_s: _Optional[bytes] = ..., receipts: _Optional[_Iterable[_Union[_replay_pb2.Receipt, _Mapping]]] = ..., are_ends_exact: bool = ...) -> None: ...

class Deleted(_message.Message):
    __slots__ = ("keys", "deleted", "used_up", "reservoir_seen", "reservoir_key")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    USED_UP_FIELD_NUMBER: _ClassVar[int]
    RESERVOIR_SEEN_FIELD_NUMBER: _ClassVar[int]
    RESERVOIR_KEY_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    deleted: int
    used_up: int
    reservoir_seen: int
    reservoir_key: int
    def __init__(self, keys: _Optional[bytes] = ..., deleted: _Optional[int] = ..., used_up: _Optional[int] = ..., reservoir_seen: _Optional[int] = ..., reservoir_key: _Optional[int] = ...) -> None: ...

class Columns(_message.Message):
    __slots__ = ("columns", "ends_file")
    class Column(_message.Message):
        __slots__ = ("name", "keys", "is_variable")
        NAME_FIELD_NUMBER: _ClassVar[int]
        KEYS_FIELD_NUMBER: _ClassVar[int]
        IS_VARIABLE_FIELD_NUMBER: _ClassVar[int]
        name: str
        keys: bytes
        is_variable: bool
        def __init__(self, name: _Optional[str] = ..., keys: _Optional[bytes] = ..., is_variable: bool = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ENDS_FILE_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Columns.Column]
    ends_file: bool
    def __init__(self, columns: _Optional[_Iterable[_Union[Columns.Column, _Mapping]]] = ..., ends_file: bool = ...) -> None: ...

class Priorities(_message.Message):
    __slots__ = ("keys", "priorities", "first_key")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    FIRST_KEY_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    priorities: bytes
    first_key: int
    def __init__(self, keys: _Optional[bytes] = ..., priorities: _Optional[bytes] = ..., first_key: _Optional[int] = ...) -> None: ...

class Writers(_message.Message):
    __slots__ = ("progress",)
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    progress: bytes
    def __init__(self, progress: _Optional[bytes] = ...) -> None: ...

class LeasedItems(_message.Message):
    __slots__ = ("schema", "keys", "priorities", "born_s", "key_order")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    BORN_S_FIELD_NUMBER: _ClassVar[int]
    KEY_ORDER_FIELD_NUMBER: _ClassVar[int]
    schema: bytes
    keys: bytes
    priorities: bytes
    born_s: float
    key_order: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, schema: _Optional[bytes] = ..., keys: _Optional[bytes] = ..., priorities: _Optional[bytes] = ..., born_s: _Optional[float] = ..., key_order: _Optional[_Iterable[int]] = ...) -> None: ...

class LeaseRecord(_message.Message):
    __slots__ = ("returned_spans", "leases", "returned")
    class Lease(_message.Message):
        __slots__ = ("reader_id", "start", "spans", "lease_s")
        READER_ID_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        SPANS_FIELD_NUMBER: _ClassVar[int]
        LEASE_S_FIELD_NUMBER: _ClassVar[int]
        reader_id: int
        start: int
        spans: bytes
        lease_s: int
        def __init__(self, reader_id: _Optional[int] = ..., start: _Optional[int] = ..., spans: _Optional[bytes] = ..., lease_s: _Optional[int] = ...) -> None: ...
    RETURNED_SPANS_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    returned_spans: bytes
    leases: _containers.RepeatedCompositeFieldContainer[LeaseRecord.Lease]
    returned: int
    def __init__(self, returned_spans: _Optional[bytes] = ..., leases: _Optional[_Iterable[_Union[LeaseRecord.Lease, _Mapping]]] = ..., returned: _Optional[int] = ...) -> None: ...
