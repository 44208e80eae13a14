from apex_replay_proto.v1 import replay_pb2 as _replay_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ObserveRequest(_message.Message):
    __slots__ = ("tables", "top_items")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    TOP_ITEMS_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedScalarFieldContainer[str]
    top_items: int
    def __init__(self, tables: _Optional[_Iterable[str]] = ..., top_items: _Optional[int] = ...) -> None: ...

class ObserveResponse(_message.Message):
    __slots__ = ("tables", "time_s", "uptime_s", "version", "kernels", "resident_bytes", "cpu_s", "has_data_dir", "reload_problem", "restarts")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    UPTIME_S_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CPU_S_FIELD_NUMBER: _ClassVar[int]
    HAS_DATA_DIR_FIELD_NUMBER: _ClassVar[int]
    RELOAD_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[Observation]
    time_s: float
    uptime_s: float
    version: str
    kernels: str
    resident_bytes: int
    cpu_s: float
    has_data_dir: bool
    reload_problem: str
    restarts: int
    def __init__(self, tables: _Optional[_Iterable[_Union[Observation, _Mapping]]] = ..., time_s: _Optional[float] = ..., uptime_s: _Optional[float] = ..., version: _Optional[str] = ..., kernels: _Optional[str] = ..., resident_bytes: _Optional[int] = ..., cpu_s: _Optional[float] = ..., has_data_dir: bool = ..., reload_problem: _Optional[str] = ..., restarts: _Optional[int] = ...) -> None: ...

class Observation(_message.Message):
    __slots__ = ("table", "stats", "max_bytes", "dropped_for_bytes", "since_insert_s", "since_sample_s", "age_bins", "age_sum_s", "survey", "actor_count", "actors", "top_items", "schema", "at_start", "restored_items", "totals", "rates", "settings", "last_minute", "free_bytes", "waits")
    class AgeBinsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    TABLE_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FOR_BYTES_FIELD_NUMBER: _ClassVar[int]
    SINCE_INSERT_S_FIELD_NUMBER: _ClassVar[int]
    SINCE_SAMPLE_S_FIELD_NUMBER: _ClassVar[int]
    AGE_BINS_FIELD_NUMBER: _ClassVar[int]
    AGE_SUM_S_FIELD_NUMBER: _ClassVar[int]
    SURVEY_FIELD_NUMBER: _ClassVar[int]
    ACTOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    ACTORS_FIELD_NUMBER: _ClassVar[int]
    TOP_ITEMS_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    AT_START_FIELD_NUMBER: _ClassVar[int]
    RESTORED_ITEMS_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    RATES_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    LAST_MINUTE_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    table: str
    stats: _replay_pb2.Stats
    max_bytes: int
    dropped_for_bytes: int
    since_insert_s: float
    since_sample_s: float
    age_bins: _containers.ScalarMap[int, int]
    age_sum_s: float
    survey: Survey
    actor_count: int
    actors: _containers.RepeatedCompositeFieldContainer[SeenActor]
    top_items: _containers.RepeatedCompositeFieldContainer[TopItem]
    schema: _replay_pb2.Node
    at_start: _replay_pb2.Stats
    restored_items: int
    totals: Totals
    rates: Rates
    settings: _replay_pb2.TableSettings
    last_minute: Recent
    free_bytes: int
    waits: _containers.RepeatedCompositeFieldContainer[_replay_pb2.ReaderWait]
    def __init__(self, table: _Optional[str] = ..., stats: _Optional[_Union[_replay_pb2.Stats, _Mapping]] = ..., max_bytes: _Optional[int] = ..., dropped_for_bytes: _Optional[int] = ..., since_insert_s: _Optional[float] = ..., since_sample_s: _Optional[float] = ..., age_bins: _Optional[_Mapping[int, int]] = ..., age_sum_s: _Optional[float] = ..., survey: _Optional[_Union[Survey, _Mapping]] = ..., actor_count: _Optional[int] = ..., actors: _Optional[_Iterable[_Union[SeenActor, _Mapping]]] = ..., top_items: _Optional[_Iterable[_Union[TopItem, _Mapping]]] = ..., schema: _Optional[_Union[_replay_pb2.Node, _Mapping]] = ..., at_start: _Optional[_Union[_replay_pb2.Stats, _Mapping]] = ..., restored_items: _Optional[int] = ..., totals: _Optional[_Union[Totals, _Mapping]] = ..., rates: _Optional[_Union[Rates, _Mapping]] = ..., settings: _Optional[_Union[_replay_pb2.TableSettings, _Mapping]] = ..., last_minute: _Optional[_Union[Recent, _Mapping]] = ..., free_bytes: _Optional[int] = ..., waits: _Optional[_Iterable[_Union[_replay_pb2.ReaderWait, _Mapping]]] = ...) -> None: ...

class Recent(_message.Message):
    __slots__ = ("stale_updates", "refusals", "dropped_for_bytes", "age_bins", "params_version", "used_up", "written", "stale_writes")
    class AgeBinsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    STALE_UPDATES_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FOR_BYTES_FIELD_NUMBER: _ClassVar[int]
    AGE_BINS_FIELD_NUMBER: _ClassVar[int]
    PARAMS_VERSION_FIELD_NUMBER: _ClassVar[int]
    USED_UP_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    STALE_WRITES_FIELD_NUMBER: _ClassVar[int]
    stale_updates: int
    refusals: int
    dropped_for_bytes: int
    age_bins: _containers.ScalarMap[int, int]
    params_version: int
    used_up: int
    written: int
    stale_writes: int
    def __init__(self, stale_updates: _Optional[int] = ..., refusals: _Optional[int] = ..., dropped_for_bytes: _Optional[int] = ..., age_bins: _Optional[_Mapping[int, int]] = ..., params_version: _Optional[int] = ..., used_up: _Optional[int] = ..., written: _Optional[int] = ..., stale_writes: _Optional[int] = ...) -> None: ...

class Totals(_message.Message):
    __slots__ = ("inserted", "trimmed", "stale_updates", "refusals", "deleted", "used_up", "written", "stale_writes")
    INSERTED_FIELD_NUMBER: _ClassVar[int]
    TRIMMED_FIELD_NUMBER: _ClassVar[int]
    STALE_UPDATES_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    USED_UP_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    STALE_WRITES_FIELD_NUMBER: _ClassVar[int]
    inserted: int
    trimmed: int
    stale_updates: int
    refusals: int
    deleted: int
    used_up: int
    written: int
    stale_writes: int
    def __init__(self, inserted: _Optional[int] = ..., trimmed: _Optional[int] = ..., stale_updates: _Optional[int] = ..., refusals: _Optional[int] = ..., deleted: _Optional[int] = ..., used_up: _Optional[int] = ..., written: _Optional[int] = ..., stale_writes: _Optional[int] = ...) -> None: ...

class Rates(_message.Message):
    __slots__ = ("inserted_per_s", "sampled_per_s")
    INSERTED_PER_S_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_PER_S_FIELD_NUMBER: _ClassVar[int]
    inserted_per_s: float
    sampled_per_s: float
    def __init__(self, inserted_per_s: _Optional[float] = ..., sampled_per_s: _Optional[float] = ...) -> None: ...

class Survey(_message.Message):
    __slots__ = ("item_bins", "mass_bins", "squared_mass")
    class ItemBinsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class MassBinsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    ITEM_BINS_FIELD_NUMBER: _ClassVar[int]
    MASS_BINS_FIELD_NUMBER: _ClassVar[int]
    SQUARED_MASS_FIELD_NUMBER: _ClassVar[int]
    item_bins: _containers.ScalarMap[int, int]
    mass_bins: _containers.ScalarMap[int, float]
    squared_mass: float
    def __init__(self, item_bins: _Optional[_Mapping[int, int]] = ..., mass_bins: _Optional[_Mapping[int, float]] = ..., squared_mass: _Optional[float] = ...) -> None: ...

class SeenActor(_message.Message):
    __slots__ = ("sender", "silent_s")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SILENT_S_FIELD_NUMBER: _ClassVar[int]
    sender: _replay_pb2.Sender
    silent_s: float
    def __init__(self, sender: _Optional[_Union[_replay_pb2.Sender, _Mapping]] = ..., silent_s: _Optional[float] = ...) -> None: ...

class TopItem(_message.Message):
    __slots__ = ("key", "priority", "age_s", "block", "is_cold", "small_fields", "small_block")
    KEY_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    IS_COLD_FIELD_NUMBER: _ClassVar[int]
    SMALL_FIELDS_FIELD_NUMBER: _ClassVar[int]
    SMALL_BLOCK_FIELD_NUMBER: _ClassVar[int]
    key: int
    priority: float
    age_s: float
    block: _replay_pb2.Block
    is_cold: bool
    small_fields: _containers.RepeatedScalarFieldContainer[int]
    small_block: _replay_pb2.Block
    def __init__(self, key: _Optional[int] = ..., priority: _Optional[float] = ..., age_s: _Optional[float] = ..., block: _Optional[_Union[_replay_pb2.Block, _Mapping]] = ..., is_cold: bool = ..., small_fields: _Optional[_Iterable[int]] = ..., small_block: _Optional[_Union[_replay_pb2.Block, _Mapping]] = ...) -> None: ...
