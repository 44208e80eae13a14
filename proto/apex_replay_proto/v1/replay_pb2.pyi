from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Node(_message.Message):
    __slots__ = ("kind", "name", "children", "dtype", "shape", "number", "element_shape")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ARRAY: _ClassVar[Node.Kind]
        DICT: _ClassVar[Node.Kind]
        TUPLE: _ClassVar[Node.Kind]
        LIST: _ClassVar[Node.Kind]
        NONE: _ClassVar[Node.Kind]
        STEPS: _ClassVar[Node.Kind]
        TEXT: _ClassVar[Node.Kind]
        BYTES: _ClassVar[Node.Kind]
        RAGGED: _ClassVar[Node.Kind]
        OBJECTS: _ClassVar[Node.Kind]
        STRING: _ClassVar[Node.Kind]
    ARRAY: Node.Kind
    DICT: Node.Kind
    TUPLE: Node.Kind
    LIST: Node.Kind
    NONE: Node.Kind
    STEPS: Node.Kind
    TEXT: Node.Kind
    BYTES: Node.Kind
    RAGGED: Node.Kind
    OBJECTS: Node.Kind
    STRING: Node.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_SHAPE_FIELD_NUMBER: _ClassVar[int]
    kind: Node.Kind
    name: str
    children: _containers.RepeatedCompositeFieldContainer[Node]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    number: int
    element_shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[_Union[Node.Kind, str]] = ..., name: _Optional[str] = ..., children: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., number: _Optional[int] = ..., element_shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("pool", "records", "count", "splits", "positions", "runs")
    POOL_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SPLITS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    pool: bytes
    records: bytes
    count: int
    splits: _containers.RepeatedCompositeFieldContainer[Split]
    positions: bytes
    runs: bytes
    def __init__(self, pool: _Optional[bytes] = ..., records: _Optional[bytes] = ..., count: _Optional[int] = ..., splits: _Optional[_Iterable[_Union[Split, _Mapping]]] = ..., positions: _Optional[bytes] = ..., runs: _Optional[bytes] = ...) -> None: ...

class Window(_message.Message):
    __slots__ = ("n_step", "sequence", "hindsight", "episode")
    class NStep(_message.Message):
        __slots__ = ("n", "gamma")
        N_FIELD_NUMBER: _ClassVar[int]
        GAMMA_FIELD_NUMBER: _ClassVar[int]
        n: int
        gamma: float
        def __init__(self, n: _Optional[int] = ..., gamma: _Optional[float] = ...) -> None: ...
    class Sequence(_message.Message):
        __slots__ = ("length", "burn_in", "whole", "at")
        LENGTH_FIELD_NUMBER: _ClassVar[int]
        BURN_IN_FIELD_NUMBER: _ClassVar[int]
        WHOLE_FIELD_NUMBER: _ClassVar[int]
        AT_FIELD_NUMBER: _ClassVar[int]
        length: int
        burn_in: int
        whole: bool
        at: _containers.RepeatedCompositeFieldContainer[Window.Rows]
        def __init__(self, length: _Optional[int] = ..., burn_in: _Optional[int] = ..., whole: bool = ..., at: _Optional[_Iterable[_Union[Window.Rows, _Mapping]]] = ...) -> None: ...
    class Rows(_message.Message):
        __slots__ = ("field", "rows")
        FIELD_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        field: str
        rows: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, field: _Optional[str] = ..., rows: _Optional[_Iterable[int]] = ...) -> None: ...
    class Episode(_message.Message):
        __slots__ = ("max_length",)
        MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
        max_length: int
        def __init__(self, max_length: _Optional[int] = ...) -> None: ...
    class Hindsight(_message.Message):
        __slots__ = ("gamma", "strategy", "share", "achieved", "desired")
        GAMMA_FIELD_NUMBER: _ClassVar[int]
        STRATEGY_FIELD_NUMBER: _ClassVar[int]
        SHARE_FIELD_NUMBER: _ClassVar[int]
        ACHIEVED_FIELD_NUMBER: _ClassVar[int]
        DESIRED_FIELD_NUMBER: _ClassVar[int]
        gamma: float
        strategy: str
        share: float
        achieved: str
        desired: str
        def __init__(self, gamma: _Optional[float] = ..., strategy: _Optional[str] = ..., share: _Optional[float] = ..., achieved: _Optional[str] = ..., desired: _Optional[str] = ...) -> None: ...
    N_STEP_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    HINDSIGHT_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    n_step: Window.NStep
    sequence: Window.Sequence
    hindsight: Window.Hindsight
    episode: Window.Episode
    def __init__(self, n_step: _Optional[_Union[Window.NStep, _Mapping]] = ..., sequence: _Optional[_Union[Window.Sequence, _Mapping]] = ..., hindsight: _Optional[_Union[Window.Hindsight, _Mapping]] = ..., episode: _Optional[_Union[Window.Episode, _Mapping]] = ...) -> None: ...

class Condition(_message.Message):
    __slots__ = ("field", "low", "high")
    class Bound(_message.Message):
        __slots__ = ("integer", "large_integer", "real")
        INTEGER_FIELD_NUMBER: _ClassVar[int]
        LARGE_INTEGER_FIELD_NUMBER: _ClassVar[int]
        REAL_FIELD_NUMBER: _ClassVar[int]
        integer: int
        large_integer: int
        real: float
        def __init__(self, integer: _Optional[int] = ..., large_integer: _Optional[int] = ..., real: _Optional[float] = ...) -> None: ...
    FIELD_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    field: str
    low: Condition.Bound
    high: Condition.Bound
    def __init__(self, field: _Optional[str] = ..., low: _Optional[_Union[Condition.Bound, _Mapping]] = ..., high: _Optional[_Union[Condition.Bound, _Mapping]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("counts", "turns", "born_us")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    BORN_US_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    turns: bytes
    born_us: bytes
    def __init__(self, counts: _Optional[_Iterable[int]] = ..., turns: _Optional[bytes] = ..., born_us: _Optional[bytes] = ...) -> None: ...

class Split(_message.Message):
    __slots__ = ("field", "rows", "outer", "parts", "scaled")
    FIELD_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    OUTER_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    SCALED_FIELD_NUMBER: _ClassVar[int]
    field: int
    rows: int
    outer: int
    parts: int
    scaled: bool
    def __init__(self, field: _Optional[int] = ..., rows: _Optional[int] = ..., outer: _Optional[int] = ..., parts: _Optional[int] = ..., scaled: bool = ...) -> None: ...

class TableSettings(_message.Message):
    __slots__ = ("capacity", "hard_capacity", "min_size", "trim_every", "sampler", "alpha", "epsilon", "priority_clip", "terminal_bias", "samples_per_insert", "ratio_tolerance", "max_disk_bytes", "evict", "max_uses", "writable")
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    HARD_CAPACITY_FIELD_NUMBER: _ClassVar[int]
    MIN_SIZE_FIELD_NUMBER: _ClassVar[int]
    TRIM_EVERY_FIELD_NUMBER: _ClassVar[int]
    SAMPLER_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_CLIP_FIELD_NUMBER: _ClassVar[int]
    TERMINAL_BIAS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_INSERT_FIELD_NUMBER: _ClassVar[int]
    RATIO_TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    MAX_DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    MAX_USES_FIELD_NUMBER: _ClassVar[int]
    WRITABLE_FIELD_NUMBER: _ClassVar[int]
    capacity: int
    hard_capacity: int
    min_size: int
    trim_every: int
    sampler: str
    alpha: float
    epsilon: float
    priority_clip: float
    terminal_bias: float
    samples_per_insert: float
    ratio_tolerance: int
    max_disk_bytes: int
    evict: str
    max_uses: int
    writable: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, capacity: _Optional[int] = ..., hard_capacity: _Optional[int] = ..., min_size: _Optional[int] = ..., trim_every: _Optional[int] = ..., sampler: _Optional[str] = ..., alpha: _Optional[float] = ..., epsilon: _Optional[float] = ..., priority_clip: _Optional[float] = ..., terminal_bias: _Optional[float] = ..., samples_per_insert: _Optional[float] = ..., ratio_tolerance: _Optional[int] = ..., max_disk_bytes: _Optional[int] = ..., evict: _Optional[str] = ..., max_uses: _Optional[int] = ..., writable: _Optional[_Iterable[str]] = ...) -> None: ...

class Stats(_message.Message):
    __slots__ = ("shard_index", "instance_id", "size", "mass", "min_mass", "max_priority", "size_bytes", "inserted", "sampled", "trimmed", "stale_updates", "refusals", "total_sample_age_s", "params_version", "schema_id", "writers_wait", "readers_wait", "next_key", "disk_bytes", "disk_problem", "lead_offset", "min_size_share", "episodes", "deleted", "can_lengthen_warm_up", "cold_bytes", "is_read_stalled", "settings_id", "law_id", "uses_alpha", "has_fixed_masses", "params_cleared_version", "used_up", "written", "stale_writes", "trimmed_for_bytes", "uses_left", "has_unit_masses", "is_ordered", "longest_episode")
    SHARD_INDEX_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MASS_FIELD_NUMBER: _ClassVar[int]
    MIN_MASS_FIELD_NUMBER: _ClassVar[int]
    MAX_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    INSERTED_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    TRIMMED_FIELD_NUMBER: _ClassVar[int]
    STALE_UPDATES_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SAMPLE_AGE_S_FIELD_NUMBER: _ClassVar[int]
    PARAMS_VERSION_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_ID_FIELD_NUMBER: _ClassVar[int]
    WRITERS_WAIT_FIELD_NUMBER: _ClassVar[int]
    READERS_WAIT_FIELD_NUMBER: _ClassVar[int]
    NEXT_KEY_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    LEAD_OFFSET_FIELD_NUMBER: _ClassVar[int]
    MIN_SIZE_SHARE_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    CAN_LENGTHEN_WARM_UP_FIELD_NUMBER: _ClassVar[int]
    COLD_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_READ_STALLED_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_ID_FIELD_NUMBER: _ClassVar[int]
    LAW_ID_FIELD_NUMBER: _ClassVar[int]
    USES_ALPHA_FIELD_NUMBER: _ClassVar[int]
    HAS_FIXED_MASSES_FIELD_NUMBER: _ClassVar[int]
    PARAMS_CLEARED_VERSION_FIELD_NUMBER: _ClassVar[int]
    USED_UP_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    STALE_WRITES_FIELD_NUMBER: _ClassVar[int]
    TRIMMED_FOR_BYTES_FIELD_NUMBER: _ClassVar[int]
    USES_LEFT_FIELD_NUMBER: _ClassVar[int]
    HAS_UNIT_MASSES_FIELD_NUMBER: _ClassVar[int]
    IS_ORDERED_FIELD_NUMBER: _ClassVar[int]
    LONGEST_EPISODE_FIELD_NUMBER: _ClassVar[int]
    shard_index: int
    instance_id: int
    size: int
    mass: float
    min_mass: float
    max_priority: float
    size_bytes: int
    inserted: int
    sampled: int
    trimmed: int
    stale_updates: int
    refusals: int
    total_sample_age_s: float
    params_version: int
    schema_id: int
    writers_wait: bool
    readers_wait: bool
    next_key: int
    disk_bytes: int
    disk_problem: str
    lead_offset: float
    min_size_share: int
    episodes: int
    deleted: int
    can_lengthen_warm_up: bool
    cold_bytes: int
    is_read_stalled: bool
    settings_id: int
    law_id: int
    uses_alpha: bool
    has_fixed_masses: bool
    params_cleared_version: int
    used_up: int
    written: int
    stale_writes: int
    trimmed_for_bytes: int
    uses_left: int
    has_unit_masses: bool
    is_ordered: bool
    longest_episode: int
    def __init__(self, shard_index: _Optional[int] = ..., instance_id: _Optional[int] = ..., size: _Optional[int] = ..., mass: _Optional[float] = ..., min_mass: _Optional[float] = ..., max_priority: _Optional[float] = ..., size_bytes: _Optional[int] = ..., inserted: _Optional[int] = ..., sampled: _Optional[int] = ..., trimmed: _Optional[int] = ..., stale_updates: _Optional[int] = ..., refusals: _Optional[int] = ..., total_sample_age_s: _Optional[float] = ..., params_version: _Optional[int] = ..., schema_id: _Optional[int] = ..., writers_wait: bool = ..., readers_wait: bool = ..., next_key: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., disk_problem: _Optional[str] = ..., lead_offset: _Optional[float] = ..., min_size_share: _Optional[int] = ..., episodes: _Optional[int] = ..., deleted: _Optional[int] = ..., can_lengthen_warm_up: bool = ..., cold_bytes: _Optional[int] = ..., is_read_stalled: bool = ..., settings_id: _Optional[int] = ..., law_id: _Optional[int] = ..., uses_alpha: bool = ..., has_fixed_masses: bool = ..., params_cleared_version: _Optional[int] = ..., used_up: _Optional[int] = ..., written: _Optional[int] = ..., stale_writes: _Optional[int] = ..., trimmed_for_bytes: _Optional[int] = ..., uses_left: _Optional[int] = ..., has_unit_masses: bool = ..., is_ordered: bool = ..., longest_episode: _Optional[int] = ...) -> None: ...

class Reader(_message.Message):
    __slots__ = ("id", "used", "kept", "lease_s", "sequence", "holds_uses", "draws_ahead")
    ID_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    LEASE_S_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    HOLDS_USES_FIELD_NUMBER: _ClassVar[int]
    DRAWS_AHEAD_FIELD_NUMBER: _ClassVar[int]
    id: int
    used: int
    kept: int
    lease_s: int
    sequence: int
    holds_uses: bool
    draws_ahead: bool
    def __init__(self, id: _Optional[int] = ..., used: _Optional[int] = ..., kept: _Optional[int] = ..., lease_s: _Optional[int] = ..., sequence: _Optional[int] = ..., holds_uses: bool = ..., draws_ahead: bool = ...) -> None: ...

class Sender(_message.Message):
    __slots__ = ("id", "name", "params_version")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PARAMS_VERSION_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    params_version: int
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., params_version: _Optional[int] = ...) -> None: ...

class ReaderWait(_message.Message):
    __slots__ = ("reader_id", "reason", "waited_s")
    READER_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    WAITED_S_FIELD_NUMBER: _ClassVar[int]
    reader_id: int
    reason: str
    waited_s: float
    def __init__(self, reader_id: _Optional[int] = ..., reason: _Optional[str] = ..., waited_s: _Optional[float] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("id", "number", "first_key")
    ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FIRST_KEY_FIELD_NUMBER: _ClassVar[int]
    id: int
    number: int
    first_key: int
    def __init__(self, id: _Optional[int] = ..., number: _Optional[int] = ..., first_key: _Optional[int] = ...) -> None: ...

class Updates(_message.Message):
    __slots__ = ("keys", "td_errors")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TD_ERRORS_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    td_errors: bytes
    def __init__(self, keys: _Optional[bytes] = ..., td_errors: _Optional[bytes] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("table", "claim_for", "features", "filler", "reports_loss", "is_restored", "receipt_ids")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FOR_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    FILLER_FIELD_NUMBER: _ClassVar[int]
    REPORTS_LOSS_FIELD_NUMBER: _ClassVar[int]
    IS_RESTORED_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_IDS_FIELD_NUMBER: _ClassVar[int]
    table: str
    claim_for: int
    features: _containers.RepeatedScalarFieldContainer[str]
    filler: int
    reports_loss: bool
    is_restored: bool
    receipt_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, table: _Optional[str] = ..., claim_for: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., filler: _Optional[int] = ..., reports_loss: bool = ..., is_restored: bool = ..., receipt_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("shard_index", "shard_count", "peers", "service_id", "settings", "schema", "stats", "version", "kernels", "resident_bytes", "cpu_s", "tables", "has_data_dir", "key_order", "claim", "features", "max_bytes", "may_fill", "may_change_settings", "reload_problem", "has_draw", "free_bytes", "extra_item_bytes", "extra_block_bytes", "extra_run_bytes", "job_ids", "origin", "losses", "receipts", "waits")
    SHARD_INDEX_FIELD_NUMBER: _ClassVar[int]
    SHARD_COUNT_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_ID_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CPU_S_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    HAS_DATA_DIR_FIELD_NUMBER: _ClassVar[int]
    KEY_ORDER_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAY_FILL_FIELD_NUMBER: _ClassVar[int]
    MAY_CHANGE_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    RELOAD_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    HAS_DRAW_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXTRA_ITEM_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXTRA_BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXTRA_RUN_BYTES_FIELD_NUMBER: _ClassVar[int]
    JOB_IDS_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    shard_index: int
    shard_count: int
    peers: _containers.RepeatedScalarFieldContainer[str]
    service_id: int
    settings: TableSettings
    schema: Node
    stats: Stats
    version: str
    kernels: str
    resident_bytes: int
    cpu_s: float
    tables: _containers.RepeatedScalarFieldContainer[str]
    has_data_dir: bool
    key_order: _containers.RepeatedScalarFieldContainer[int]
    claim: int
    features: _containers.RepeatedScalarFieldContainer[str]
    max_bytes: int
    may_fill: bool
    may_change_settings: bool
    reload_problem: str
    has_draw: bool
    free_bytes: int
    extra_item_bytes: int
    extra_block_bytes: int
    extra_run_bytes: int
    job_ids: _containers.RepeatedScalarFieldContainer[str]
    origin: str
    losses: Losses
    receipts: _containers.RepeatedCompositeFieldContainer[Receipt]
    waits: _containers.RepeatedCompositeFieldContainer[ReaderWait]
    def __init__(self, shard_index: _Optional[int] = ..., shard_count: _Optional[int] = ..., peers: _Optional[_Iterable[str]] = ..., service_id: _Optional[int] = ..., settings: _Optional[_Union[TableSettings, _Mapping]] = ..., schema: _Optional[_Union[Node, _Mapping]] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ..., version: _Optional[str] = ..., kernels: _Optional[str] = ..., resident_bytes: _Optional[int] = ..., cpu_s: _Optional[float] = ..., tables: _Optional[_Iterable[str]] = ..., has_data_dir: bool = ..., key_order: _Optional[_Iterable[int]] = ..., claim: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., max_bytes: _Optional[int] = ..., may_fill: bool = ..., may_change_settings: bool = ..., reload_problem: _Optional[str] = ..., has_draw: bool = ..., free_bytes: _Optional[int] = ..., extra_item_bytes: _Optional[int] = ..., extra_block_bytes: _Optional[int] = ..., extra_run_bytes: _Optional[int] = ..., job_ids: _Optional[_Iterable[str]] = ..., origin: _Optional[str] = ..., losses: _Optional[_Union[Losses, _Mapping]] = ..., receipts: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ..., waits: _Optional[_Iterable[_Union[ReaderWait, _Mapping]]] = ...) -> None: ...

class Losses(_message.Message):
    __slots__ = ("started_empty_s_ago", "is_restart", "was_reported", "had_items_s_ago")
    class HadItemsSAgoEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    STARTED_EMPTY_S_AGO_FIELD_NUMBER: _ClassVar[int]
    IS_RESTART_FIELD_NUMBER: _ClassVar[int]
    WAS_REPORTED_FIELD_NUMBER: _ClassVar[int]
    HAD_ITEMS_S_AGO_FIELD_NUMBER: _ClassVar[int]
    started_empty_s_ago: float
    is_restart: bool
    was_reported: bool
    had_items_s_ago: _containers.ScalarMap[int, float]
    def __init__(self, started_empty_s_ago: _Optional[float] = ..., is_restart: bool = ..., was_reported: bool = ..., had_items_s_ago: _Optional[_Mapping[int, float]] = ...) -> None: ...

class RegisterRequest(_message.Message):
    __slots__ = ("table", "schema", "key_order", "claim")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    KEY_ORDER_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    table: str
    schema: Node
    key_order: _containers.RepeatedScalarFieldContainer[int]
    claim: int
    def __init__(self, table: _Optional[str] = ..., schema: _Optional[_Union[Node, _Mapping]] = ..., key_order: _Optional[_Iterable[int]] = ..., claim: _Optional[int] = ...) -> None: ...

class RegisterResponse(_message.Message):
    __slots__ = ("schema_id", "key_order", "is_claim_lost")
    SCHEMA_ID_FIELD_NUMBER: _ClassVar[int]
    KEY_ORDER_FIELD_NUMBER: _ClassVar[int]
    IS_CLAIM_LOST_FIELD_NUMBER: _ClassVar[int]
    schema_id: int
    key_order: _containers.RepeatedScalarFieldContainer[int]
    is_claim_lost: bool
    def __init__(self, schema_id: _Optional[int] = ..., key_order: _Optional[_Iterable[int]] = ..., is_claim_lost: bool = ...) -> None: ...

class InsertRequest(_message.Message):
    __slots__ = ("table", "writer_id", "sequence", "schema_id", "blocks", "priorities", "has_priority", "max_priority_elsewhere", "priorities_are_final", "sender", "share_id", "shared", "shard_sizes", "named_schema_id", "receipts")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WRITER_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_ID_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    HAS_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    MAX_PRIORITY_ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_ARE_FINAL_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SHARE_ID_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    SHARD_SIZES_FIELD_NUMBER: _ClassVar[int]
    NAMED_SCHEMA_ID_FIELD_NUMBER: _ClassVar[int]
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    table: str
    writer_id: int
    sequence: int
    schema_id: int
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    priorities: bytes
    has_priority: bytes
    max_priority_elsewhere: float
    priorities_are_final: bool
    sender: Sender
    share_id: int
    shared: _containers.RepeatedCompositeFieldContainer[SharedBlock]
    shard_sizes: _containers.RepeatedScalarFieldContainer[int]
    named_schema_id: int
    receipts: _containers.RepeatedCompositeFieldContainer[Receipt]
    def __init__(self, table: _Optional[str] = ..., writer_id: _Optional[int] = ..., sequence: _Optional[int] = ..., schema_id: _Optional[int] = ..., blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., priorities: _Optional[bytes] = ..., has_priority: _Optional[bytes] = ..., max_priority_elsewhere: _Optional[float] = ..., priorities_are_final: bool = ..., sender: _Optional[_Union[Sender, _Mapping]] = ..., share_id: _Optional[int] = ..., shared: _Optional[_Iterable[_Union[SharedBlock, _Mapping]]] = ..., shard_sizes: _Optional[_Iterable[int]] = ..., named_schema_id: _Optional[int] = ..., receipts: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ...) -> None: ...

class InsertResponse(_message.Message):
    __slots__ = ("sequence", "first_key", "refusal", "unregistered", "full", "busy", "unwritten", "stats", "snapshot_age_s")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FIRST_KEY_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    UNREGISTERED_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    UNWRITTEN_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_AGE_S_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    first_key: int
    refusal: str
    unregistered: bool
    full: bool
    busy: bool
    unwritten: str
    stats: Stats
    snapshot_age_s: float
    def __init__(self, sequence: _Optional[int] = ..., first_key: _Optional[int] = ..., refusal: _Optional[str] = ..., unregistered: bool = ..., full: bool = ..., busy: bool = ..., unwritten: _Optional[str] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ..., snapshot_age_s: _Optional[float] = ...) -> None: ...

class Arrivals(_message.Message):
    __slots__ = ("after", "counts", "look_ahead", "steps", "since_us")
    AFTER_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    LOOK_AHEAD_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SINCE_US_FIELD_NUMBER: _ClassVar[int]
    after: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    look_ahead: int
    steps: int
    since_us: int
    def __init__(self, after: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., look_ahead: _Optional[int] = ..., steps: _Optional[int] = ..., since_us: _Optional[int] = ...) -> None: ...

class Arrived(_message.Message):
    __slots__ = ("marks", "born_us", "searched_to", "now_us")
    MARKS_FIELD_NUMBER: _ClassVar[int]
    BORN_US_FIELD_NUMBER: _ClassVar[int]
    SEARCHED_TO_FIELD_NUMBER: _ClassVar[int]
    NOW_US_FIELD_NUMBER: _ClassVar[int]
    marks: bytes
    born_us: bytes
    searched_to: _containers.RepeatedScalarFieldContainer[int]
    now_us: int
    def __init__(self, marks: _Optional[bytes] = ..., born_us: _Optional[bytes] = ..., searched_to: _Optional[_Iterable[int]] = ..., now_us: _Optional[int] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ("table", "updates", "counts", "independent", "allow_massless", "plain", "known_schema_id", "distinct", "reader", "writer_waits", "reader_waits", "sender", "share_id", "writer_waited_s", "charged", "warm_up", "features", "window", "ignores_min_size", "lead_offset", "shard_sizes", "wait", "arrivals", "where", "wants_offer", "fields")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    INDEPENDENT_FIELD_NUMBER: _ClassVar[int]
    ALLOW_MASSLESS_FIELD_NUMBER: _ClassVar[int]
    PLAIN_FIELD_NUMBER: _ClassVar[int]
    KNOWN_SCHEMA_ID_FIELD_NUMBER: _ClassVar[int]
    DISTINCT_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    WRITER_WAITS_FIELD_NUMBER: _ClassVar[int]
    READER_WAITS_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SHARE_ID_FIELD_NUMBER: _ClassVar[int]
    WRITER_WAITED_S_FIELD_NUMBER: _ClassVar[int]
    CHARGED_FIELD_NUMBER: _ClassVar[int]
    WARM_UP_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    IGNORES_MIN_SIZE_FIELD_NUMBER: _ClassVar[int]
    LEAD_OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHARD_SIZES_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    ARRIVALS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    WANTS_OFFER_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    table: str
    updates: Updates
    counts: _containers.RepeatedScalarFieldContainer[int]
    independent: bool
    allow_massless: bool
    plain: bool
    known_schema_id: int
    distinct: bool
    reader: Reader
    writer_waits: bool
    reader_waits: bool
    sender: Sender
    share_id: int
    writer_waited_s: float
    charged: int
    warm_up: int
    features: _containers.RepeatedScalarFieldContainer[str]
    window: Window
    ignores_min_size: bool
    lead_offset: float
    shard_sizes: _containers.RepeatedScalarFieldContainer[int]
    wait: ReaderWait
    arrivals: Arrivals
    where: _containers.RepeatedCompositeFieldContainer[Condition]
    wants_offer: bool
    fields: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, table: _Optional[str] = ..., updates: _Optional[_Union[Updates, _Mapping]] = ..., counts: _Optional[_Iterable[int]] = ..., independent: bool = ..., allow_massless: bool = ..., plain: bool = ..., known_schema_id: _Optional[int] = ..., distinct: bool = ..., reader: _Optional[_Union[Reader, _Mapping]] = ..., writer_waits: bool = ..., reader_waits: bool = ..., sender: _Optional[_Union[Sender, _Mapping]] = ..., share_id: _Optional[int] = ..., writer_waited_s: _Optional[float] = ..., charged: _Optional[int] = ..., warm_up: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., window: _Optional[_Union[Window, _Mapping]] = ..., ignores_min_size: bool = ..., lead_offset: _Optional[float] = ..., shard_sizes: _Optional[_Iterable[int]] = ..., wait: _Optional[_Union[ReaderWait, _Mapping]] = ..., arrivals: _Optional[_Union[Arrivals, _Mapping]] = ..., where: _Optional[_Iterable[_Union[Condition, _Mapping]]] = ..., wants_offer: bool = ..., fields: _Optional[_Iterable[str]] = ...) -> None: ...

class SampleResponse(_message.Message):
    __slots__ = ("blocks", "stats", "drawn", "schema", "keys", "priorities", "masses", "shared", "is_share_too_small", "writer_yields", "key_order", "eligible", "has_cut_window", "has_more", "step_keys", "uses", "arrived", "offer", "recalls_uses")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    DRAWN_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    MASSES_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    IS_SHARE_TOO_SMALL_FIELD_NUMBER: _ClassVar[int]
    WRITER_YIELDS_FIELD_NUMBER: _ClassVar[int]
    KEY_ORDER_FIELD_NUMBER: _ClassVar[int]
    ELIGIBLE_FIELD_NUMBER: _ClassVar[int]
    HAS_CUT_WINDOW_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    STEP_KEYS_FIELD_NUMBER: _ClassVar[int]
    USES_FIELD_NUMBER: _ClassVar[int]
    ARRIVED_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    RECALLS_USES_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    stats: Stats
    drawn: bool
    schema: Node
    keys: bytes
    priorities: bytes
    masses: bytes
    shared: _containers.RepeatedCompositeFieldContainer[SharedBlock]
    is_share_too_small: bool
    writer_yields: bool
    key_order: _containers.RepeatedScalarFieldContainer[int]
    eligible: Stats
    has_cut_window: bool
    has_more: bool
    step_keys: bytes
    uses: bytes
    arrived: Arrived
    offer: Offer
    recalls_uses: bool
    def __init__(self, blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ..., drawn: bool = ..., schema: _Optional[_Union[Node, _Mapping]] = ..., keys: _Optional[bytes] = ..., priorities: _Optional[bytes] = ..., masses: _Optional[bytes] = ..., shared: _Optional[_Iterable[_Union[SharedBlock, _Mapping]]] = ..., is_share_too_small: bool = ..., writer_yields: bool = ..., key_order: _Optional[_Iterable[int]] = ..., eligible: _Optional[_Union[Stats, _Mapping]] = ..., has_cut_window: bool = ..., has_more: bool = ..., step_keys: _Optional[bytes] = ..., uses: _Optional[bytes] = ..., arrived: _Optional[_Union[Arrived, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., recalls_uses: bool = ...) -> None: ...

class ShareRequest(_message.Message):
    __slots__ = ("for_inserts", "for_writes")
    FOR_INSERTS_FIELD_NUMBER: _ClassVar[int]
    FOR_WRITES_FIELD_NUMBER: _ClassVar[int]
    for_inserts: bool
    for_writes: bool
    def __init__(self, for_inserts: bool = ..., for_writes: bool = ...) -> None: ...

class ShareResponse(_message.Message):
    __slots__ = ("id", "pid", "fd", "secret", "for_inserts")
    ID_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    FD_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    FOR_INSERTS_FIELD_NUMBER: _ClassVar[int]
    id: int
    pid: int
    fd: int
    secret: bytes
    for_inserts: bool
    def __init__(self, id: _Optional[int] = ..., pid: _Optional[int] = ..., fd: _Optional[int] = ..., secret: _Optional[bytes] = ..., for_inserts: bool = ...) -> None: ...

class SharedBlock(_message.Message):
    __slots__ = ("block", "records_at", "pool_at", "end")
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    RECORDS_AT_FIELD_NUMBER: _ClassVar[int]
    POOL_AT_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    block: Block
    records_at: int
    pool_at: int
    end: int
    def __init__(self, block: _Optional[_Union[Block, _Mapping]] = ..., records_at: _Optional[int] = ..., pool_at: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class UpdateRequest(_message.Message):
    __slots__ = ("table", "updates")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    table: str
    updates: Updates
    def __init__(self, table: _Optional[str] = ..., updates: _Optional[_Union[Updates, _Mapping]] = ...) -> None: ...

class UpdateResponse(_message.Message):
    __slots__ = ("live", "stats")
    LIVE_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    live: int
    stats: Stats
    def __init__(self, live: _Optional[int] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("values", "table", "keys", "fields", "schema_id", "share_id", "shared_bytes", "updates", "reader")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_ID_FIELD_NUMBER: _ClassVar[int]
    SHARE_ID_FIELD_NUMBER: _ClassVar[int]
    SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    table: str
    keys: bytes
    fields: _containers.RepeatedScalarFieldContainer[int]
    schema_id: int
    share_id: int
    shared_bytes: int
    updates: Updates
    reader: Reader
    def __init__(self, values: _Optional[bytes] = ..., table: _Optional[str] = ..., keys: _Optional[bytes] = ..., fields: _Optional[_Iterable[int]] = ..., schema_id: _Optional[int] = ..., share_id: _Optional[int] = ..., shared_bytes: _Optional[int] = ..., updates: _Optional[_Union[Updates, _Mapping]] = ..., reader: _Optional[_Union[Reader, _Mapping]] = ...) -> None: ...

class WriteResponse(_message.Message):
    __slots__ = ("live", "stats")
    LIVE_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    live: int
    stats: Stats
    def __init__(self, live: _Optional[int] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ...) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ("table", "keys", "plain", "window", "fields", "skips_gone", "where")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PLAIN_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    SKIPS_GONE_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    table: str
    keys: bytes
    plain: bool
    window: Window
    fields: _containers.RepeatedScalarFieldContainer[str]
    skips_gone: bool
    where: _containers.RepeatedCompositeFieldContainer[Condition]
    def __init__(self, table: _Optional[str] = ..., keys: _Optional[bytes] = ..., plain: bool = ..., window: _Optional[_Union[Window, _Mapping]] = ..., fields: _Optional[_Iterable[str]] = ..., skips_gone: bool = ..., where: _Optional[_Iterable[_Union[Condition, _Mapping]]] = ...) -> None: ...

class GetResponse(_message.Message):
    __slots__ = ("blocks", "schema", "keys", "priorities", "stats", "key_order", "episodes", "episode_ends", "step_keys")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    KEY_ORDER_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    EPISODE_ENDS_FIELD_NUMBER: _ClassVar[int]
    STEP_KEYS_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    schema: Node
    keys: bytes
    priorities: bytes
    stats: Stats
    key_order: _containers.RepeatedScalarFieldContainer[int]
    episodes: bytes
    episode_ends: bytes
    step_keys: bytes
    def __init__(self, blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., schema: _Optional[_Union[Node, _Mapping]] = ..., keys: _Optional[bytes] = ..., priorities: _Optional[bytes] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ..., key_order: _Optional[_Iterable[int]] = ..., episodes: _Optional[bytes] = ..., episode_ends: _Optional[bytes] = ..., step_keys: _Optional[bytes] = ...) -> None: ...

class ScanRequest(_message.Message):
    __slots__ = ("table", "from_key", "max_items", "plain", "max_bytes", "fields", "where", "keys_only", "window")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    FROM_KEY_FIELD_NUMBER: _ClassVar[int]
    MAX_ITEMS_FIELD_NUMBER: _ClassVar[int]
    PLAIN_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    KEYS_ONLY_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    table: str
    from_key: int
    max_items: int
    plain: bool
    max_bytes: int
    fields: _containers.RepeatedScalarFieldContainer[int]
    where: _containers.RepeatedCompositeFieldContainer[Condition]
    keys_only: bool
    window: Window
    def __init__(self, table: _Optional[str] = ..., from_key: _Optional[int] = ..., max_items: _Optional[int] = ..., plain: bool = ..., max_bytes: _Optional[int] = ..., fields: _Optional[_Iterable[int]] = ..., where: _Optional[_Iterable[_Union[Condition, _Mapping]]] = ..., keys_only: bool = ..., window: _Optional[_Union[Window, _Mapping]] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ("table", "keys", "episodes")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    table: str
    keys: bytes
    episodes: bool
    def __init__(self, table: _Optional[str] = ..., keys: _Optional[bytes] = ..., episodes: bool = ...) -> None: ...

class ExpireRequest(_message.Message):
    __slots__ = ("table", "field", "real", "integer", "unsigned")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    UNSIGNED_FIELD_NUMBER: _ClassVar[int]
    table: str
    field: str
    real: float
    integer: int
    unsigned: int
    def __init__(self, table: _Optional[str] = ..., field: _Optional[str] = ..., real: _Optional[float] = ..., integer: _Optional[int] = ..., unsigned: _Optional[int] = ...) -> None: ...

class DeleteResponse(_message.Message):
    __slots__ = ("deleted", "stats")
    DELETED_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    stats: Stats
    def __init__(self, deleted: _Optional[int] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ...) -> None: ...

class TrimRequest(_message.Message):
    __slots__ = ("table", "shard_sizes")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    SHARD_SIZES_FIELD_NUMBER: _ClassVar[int]
    table: str
    shard_sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, table: _Optional[str] = ..., shard_sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class TrimResponse(_message.Message):
    __slots__ = ("removed", "stats")
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    removed: int
    stats: Stats
    def __init__(self, removed: _Optional[int] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ...) -> None: ...

class ClearRequest(_message.Message):
    __slots__ = ("table", "params", "above_version")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    ABOVE_VERSION_FIELD_NUMBER: _ClassVar[int]
    table: str
    params: bool
    above_version: int
    def __init__(self, table: _Optional[str] = ..., params: bool = ..., above_version: _Optional[int] = ...) -> None: ...

class ClearResponse(_message.Message):
    __slots__ = ("stats",)
    STATS_FIELD_NUMBER: _ClassVar[int]
    stats: Stats
    def __init__(self, stats: _Optional[_Union[Stats, _Mapping]] = ...) -> None: ...

class PublishParamsRequest(_message.Message):
    __slots__ = ("chunk", "is_written", "table", "nest", "above_version", "step")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    IS_WRITTEN_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    NEST_FIELD_NUMBER: _ClassVar[int]
    ABOVE_VERSION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    is_written: bool
    table: str
    nest: Node
    above_version: int
    step: int
    def __init__(self, chunk: _Optional[bytes] = ..., is_written: bool = ..., table: _Optional[str] = ..., nest: _Optional[_Union[Node, _Mapping]] = ..., above_version: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class PublishParamsResponse(_message.Message):
    __slots__ = ("version", "shared")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    version: int
    shared: ShareResponse
    def __init__(self, version: _Optional[int] = ..., shared: _Optional[_Union[ShareResponse, _Mapping]] = ...) -> None: ...

class FetchParamsRequest(_message.Message):
    __slots__ = ("table", "newer_than", "wait_s", "takes_shared")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    NEWER_THAN_FIELD_NUMBER: _ClassVar[int]
    WAIT_S_FIELD_NUMBER: _ClassVar[int]
    TAKES_SHARED_FIELD_NUMBER: _ClassVar[int]
    table: str
    newer_than: int
    wait_s: float
    takes_shared: bool
    def __init__(self, table: _Optional[str] = ..., newer_than: _Optional[int] = ..., wait_s: _Optional[float] = ..., takes_shared: bool = ...) -> None: ...

class FetchParamsResponse(_message.Message):
    __slots__ = ("chunk", "version", "nest", "step", "is_cleared", "shared")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NEST_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    IS_CLEARED_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    version: int
    nest: Node
    step: int
    is_cleared: bool
    shared: ShareResponse
    def __init__(self, chunk: _Optional[bytes] = ..., version: _Optional[int] = ..., nest: _Optional[_Union[Node, _Mapping]] = ..., step: _Optional[int] = ..., is_cleared: bool = ..., shared: _Optional[_Union[ShareResponse, _Mapping]] = ...) -> None: ...

class UnstoredItems(_message.Message):
    __slots__ = ("mark", "schema", "key_order", "blocks", "priorities", "priorities_are_final", "receipts")
    MARK_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    KEY_ORDER_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_ARE_FINAL_FIELD_NUMBER: _ClassVar[int]
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    mark: int
    schema: Node
    key_order: _containers.RepeatedScalarFieldContainer[int]
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    priorities: bytes
    priorities_are_final: bool
    receipts: _containers.RepeatedCompositeFieldContainer[Receipt]
    def __init__(self, mark: _Optional[int] = ..., schema: _Optional[_Union[Node, _Mapping]] = ..., key_order: _Optional[_Iterable[int]] = ..., blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., priorities: _Optional[bytes] = ..., priorities_are_final: bool = ..., receipts: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ("table", "features", "directory", "unstored")
    class Directory(_message.Message):
        __slots__ = ("id", "tables", "old_files", "old_head")
        ID_FIELD_NUMBER: _ClassVar[int]
        TABLES_FIELD_NUMBER: _ClassVar[int]
        OLD_FILES_FIELD_NUMBER: _ClassVar[int]
        OLD_HEAD_FIELD_NUMBER: _ClassVar[int]
        id: str
        tables: _containers.RepeatedScalarFieldContainer[str]
        old_files: _containers.RepeatedScalarFieldContainer[str]
        old_head: bytes
        def __init__(self, id: _Optional[str] = ..., tables: _Optional[_Iterable[str]] = ..., old_files: _Optional[_Iterable[str]] = ..., old_head: _Optional[bytes] = ...) -> None: ...
    TABLE_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    UNSTORED_FIELD_NUMBER: _ClassVar[int]
    table: str
    features: _containers.RepeatedScalarFieldContainer[str]
    directory: SnapshotRequest.Directory
    unstored: _containers.RepeatedCompositeFieldContainer[UnstoredItems]
    def __init__(self, table: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ..., directory: _Optional[_Union[SnapshotRequest.Directory, _Mapping]] = ..., unstored: _Optional[_Iterable[_Union[UnstoredItems, _Mapping]]] = ...) -> None: ...

class SnapshotResponse(_message.Message):
    __slots__ = ("records", "files")
    class FilePart(_message.Message):
        __slots__ = ("path", "data", "is_kept")
        PATH_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        IS_KEPT_FIELD_NUMBER: _ClassVar[int]
        path: str
        data: bytes
        is_kept: bool
        def __init__(self, path: _Optional[str] = ..., data: _Optional[bytes] = ..., is_kept: bool = ...) -> None: ...
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedScalarFieldContainer[bytes]
    files: _containers.RepeatedCompositeFieldContainer[SnapshotResponse.FilePart]
    def __init__(self, records: _Optional[_Iterable[bytes]] = ..., files: _Optional[_Iterable[_Union[SnapshotResponse.FilePart, _Mapping]]] = ...) -> None: ...
