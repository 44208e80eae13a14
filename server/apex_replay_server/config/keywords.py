"""The options as keywords of Local, Server and RayServer, for type checkers."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from apex_replay_server.table.samplers import SamplerName

# Each also takes its spelling on the command line, such as "2M" or "8GiB". None is the default.
_Number = float | str | None
_Path = str | os.PathLike[str] | None
_Names = str | Sequence[str] | None


class TableKeywords(TypedDict, total=False):
    capacity: _Number
    hard_capacity: _Number
    max_bytes: _Number
    max_disk_bytes: _Number
    min_size: _Number
    trim_every: _Number
    sampler: Literal[SamplerName, "fifo"] | None
    alpha: _Number
    epsilon: _Number
    priority_clip: _Number
    terminal_bias: _Number
    samples_per_insert: _Number
    ratio_tolerance: _Number
    evict: Literal["oldest", "priority", "reservoir"] | None
    max_uses: _Number
    writable: _Names


class LocalKeywords(TableKeywords, total=False):
    config: _Path
    tables: Mapping[str, Mapping[str, Any]] | None
    data_dir: _Path
    restore: _Path
    salvage: bool | None
    allow_drop: bool | None
    seed: _Number


class ServeKeywords(LocalKeywords, total=False):
    reload: bool | None
    host: str | None
    port: _Number
    shards: _Number
    peers: _Names
    rendezvous: _Path
    peer_count: _Number
    shard_index: _Number
    token_file: _Path
    no_auth: bool | None
    tls_cert: _Path
    tls_key: _Path
    tls_client_ca: _Path
    http_port: _Number
    http_hosts: _Names
    log_format: Literal["text", "json"] | None
