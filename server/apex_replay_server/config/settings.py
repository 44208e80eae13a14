"""Every option of the service: its type, default, help and rules. The flags are made from these."""

import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from apex_replay_core import limits, names
from apex_replay_core import text_files as files
from apex_replay_core.codec.selection import check_writable_names
from apex_replay_core.net import address
from apex_replay_core.net.rendezvous import folder_in
from apex_replay_server.config import logs, spelling
from apex_replay_server.table import samplers

SAMPLERS = (*samplers.SAMPLERS, names.QUEUE)
EVICTION_RULES = (names.EVICT_OLDEST, names.EVICT_PRIORITY, names.EVICT_RESERVOIR)
# No message shows the value of these options, which may be the secret itself, given by mistake.
SECRET_FILES = ("token_file", "tls_key")
_LEAST_BYTES = 10_000
_MOST_USES = 2**16 - 1
_MOST_WRITABLE = 256


class Conflict(ValueError):
    """These options of a table do not go together, or not with those of the service."""

    def __init__(self, rule: str, *options: str) -> None:
        super().__init__(rule)
        self.options = options


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _byte_limit(value: object) -> int:
    size = spelling.size(value)
    if size < _LEAST_BYTES:
        raise ValueError(
            f"must be at least {_LEAST_BYTES:,} bytes. A number with no unit is in bytes, so write "
            "the unit, as in 500M or 8G"
        )
    return size


Count = Annotated[int, BeforeValidator(spelling.count)]
Size = Annotated[int, BeforeValidator(_byte_limit)]
Number = Annotated[float, BeforeValidator(_not_bool)]
_MAX_COUNT = 10**12


class _Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True
    )


class ServiceSettings(_Settings):
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: Count = Field(
        address.DEFAULT_PORT,
        le=65535,
        description="The first shard's port; shard i listens on port + i. 0 takes any free ones.",
    )
    shards: Count = Field(1, ge=1, le=limits.SHARDS, description="Processes on this machine.")
    peers: list[str] = Field(
        [],
        max_length=limits.SHARDS,
        description="Every shard of a cluster as clients reach it, in order: A,B,C.",
    )
    rendezvous: Path | None = Field(
        None,
        description="Listen on a free port of this machine's network address, and announce it in "
        "this folder, with a token. Clients connect to file:FOLDER.",
    )
    peer_count: Count | None = Field(
        None, ge=1, le=limits.SHARDS, description="How many peers meet in the rendezvous."
    )
    shard_index: Count | None = Field(None, description="Which of the peers this is, from 0.")
    data_dir: Path | None = Field(
        None, description="A folder that keeps the tables across restarts.  [default: memory only]"
    )
    restore: Path | None = Field(
        None, description="Start from this snapshot, which is only read. It fills any data_dir."
    )
    salvage: bool = Field(
        False, description="Keep what is intact of a damaged data directory or snapshot."
    )
    allow_drop: bool = Field(
        False, description="This start, or a reload, may drop stored items to fit its options."
    )
    reload: bool = Field(
        False, description="Apply changes of the config file's tables while running."
    )
    token_file: Path | None = Field(
        None, description="A file with the token that calls need. Or set APEX_REPLAY_TOKEN."
    )
    no_auth: bool = Field(
        False, description="Listen beyond loopback with no token and no client certificates."
    )
    tls_cert: Path | None = Field(None, description="The service's certificate; turns TLS on.")
    tls_key: Path | None = Field(None, description="Its private key.")
    tls_client_ca: Path | None = Field(
        None, description="Take only clients with a certificate from this authority."
    )
    http_port: Count | None = Field(
        None, le=65535, description="Serves the status page and /metrics. 0 takes any free one."
    )
    http_hosts: list[str] = Field(
        [], description="More host names under which that port answers with no token or TLS: A,B."
    )
    log_format: str = Field("text", description=f"One of: {', '.join(logs.FORMATS)}.")
    seed: Count | None = Field(None, description="Makes the draws repeatable.")

    @property
    def shard_count(self) -> int:
        return len(self.peers) or self.peer_count or self.shards

    @property
    def own_indices(self) -> range:
        """Of the shards that this server starts."""
        first = self.shard_index or 0
        return range(first, first + self.shards)

    @model_validator(mode="before")
    @classmethod
    def _take_any_port_for_a_rendezvous(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"port": 0, **values} if "rendezvous" in values else values

    @field_validator("host")
    @classmethod
    def _read_host(cls, host: str) -> str:
        if host.count(":") == 1:
            raise ValueError("must be a name or an IP address; the port is an option of its own")
        return host.removeprefix("[").removesuffix("]")

    @field_validator("data_dir", "restore", "rendezvous", mode="before")
    @classmethod
    def _read_folder(cls, value: Any) -> Path:
        if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
            raise ValueError("must be the path of a folder")
        if mistake := files.escape_in(value):
            raise ValueError(mistake)
        return Path(os.path.abspath(os.path.expanduser(value)))

    @field_validator("rendezvous", mode="before")  # defined later, so it runs first
    @classmethod
    def _read_file_address(cls, value: Any) -> Any:
        """The clients' "file:DIR" names the same folder."""
        return folder_in(value) or value

    @field_validator("token_file", "tls_cert", "tls_key", "tls_client_ca", mode="before")
    @classmethod
    def _read_file_path(cls, value: Any) -> Path:
        # pydantic would refuse a name with bytes that are not text in the locale's encoding.
        if not isinstance(value, str | os.PathLike):
            raise ValueError("must be the path of a file")
        return Path(value)

    @field_validator("peers", mode="before")
    @classmethod
    def _read_peers(cls, value: Any) -> list[str]:
        peers = [str(peer) for peer in address.parse(value)] if value else []
        if len(set(peers)) < len(peers):
            raise ValueError("must name each shard once")
        return peers

    @field_validator("http_hosts", mode="before")
    @classmethod
    def _read_http_hosts(cls, value: Any) -> list[str]:
        given = value if isinstance(value, list | tuple) else str(value).split(",")
        hosts = [name for each in given if (name := str(each).strip())]
        if not all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in hosts):
            raise ValueError("must be host names, with no scheme, port or wildcard")
        return hosts

    @field_validator("log_format")
    @classmethod
    def _read_log_format(cls, name: str) -> str:
        return spelling.choice(name, logs.FORMATS, "format")

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_peers()
        if self.salvage and not (self.data_dir or self.restore):
            raise ValueError("salvage needs a data_dir, or restore")
        if self.port + self.shards - 1 > 65535:
            raise ValueError(f"{self.shards} shards from port {self.port} would pass port 65535")
        if self.port and self.http_port in range(self.port, self.port + self.shards):
            raise ValueError(f"http_port is {self.http_port}, which a shard takes; choose another")
        return self

    def _check_peers(self) -> None:
        if self.rendezvous and self.peers:
            raise ValueError("peers find each other in a rendezvous; give peer_count, not peers")
        if self.peer_count and not self.rendezvous:
            raise ValueError("peer_count needs a rendezvous, in which the peers find each other")
        option = "peer_count" if self.rendezvous else "peers"
        has_peers = bool(self.peers or self.peer_count)
        if has_peers != (self.shard_index is not None):
            raise ValueError(f"{option} and shard_index go together: give both or neither")
        if has_peers and self.shards != 1:
            raise ValueError(f"{option} makes this one shard of a cluster, so shards must be 1")
        if (self.shard_index or 0) >= self.shard_count:
            raise ValueError(
                f"shard_index is {self.shard_index}, but {self.shard_count} peers are numbered "
                f"0 to {self.shard_count - 1}"
            )


class TableSettings(_Settings):
    capacity: Count = Field(
        2_000_000, ge=1, le=_MAX_COUNT, description="Items that a trim keeps, over all shards."
    )
    hard_capacity: Count | None = Field(
        None,
        le=2 * _MAX_COUNT,
        description="An insert that passes this trims at once.  [default: 1.25 x capacity, or the "
        "capacity for a reservoir]",
    )
    max_bytes: Size | None = Field(
        None,
        le=2**62,
        description="Past this, items are evicted too.  [default: most of the memory]",
    )
    max_disk_bytes: Size | None = Field(
        None,
        le=2**62,
        description="Lets the table outgrow max_bytes, up to this size in the data directory.",
    )
    min_size: Count = Field(1, description="No draws while the table holds fewer items.")
    trim_every: Count = Field(
        100, le=_MAX_COUNT, description="Batches sampled between trims; 0 is never."
    )
    sampler: str = Field("proportional", description=f"One of: {', '.join(SAMPLERS)}.")
    alpha: Number = Field(0.6, ge=0, le=limits.ALPHA, description="mass = priority ** alpha.")
    epsilon: Number = Field(
        1e-6, ge=0, le=limits.PRIORITY, description="priority = abs(TD error) + epsilon."
    )
    priority_clip: Number | None = Field(None, gt=0, description="The highest priority.")
    terminal_bias: Number = Field(
        0, ge=0, le=1e12, description="Terminal items have 1 + this times the mass."
    )
    samples_per_insert: Number | None = Field(
        None, gt=0, le=1e9, description="The ratio to keep; the side that is ahead waits."
    )
    ratio_tolerance: Count | None = Field(
        None, le=2**62, description="How far, in sampled items, either side may get ahead."
    )
    evict: str = Field(
        names.EVICT_OLDEST, description=f"What a trim removes. One of: {', '.join(EVICTION_RULES)}."
    )
    max_uses: Count | None = Field(
        None, ge=1, le=_MOST_USES, description="An item leaves once it has been drawn so often."
    )
    writable: list[str] = Field(
        [],
        max_length=_MOST_WRITABLE,
        description="Fields that may be written to after their insert: policy,extras.latent.",
    )

    @field_validator("evict")
    @classmethod
    def _read_evict(cls, name: str) -> str:
        return spelling.choice(name, EVICTION_RULES, "rule of eviction")

    @field_validator("writable", mode="before")
    @classmethod
    def _read_writable(cls, value: Any) -> list[str]:
        """Sorted and each once, so that the same fields in another order are no change."""
        given = value.split(",") if isinstance(value, str) else value
        if not isinstance(given, Collection) or not all(isinstance(n, str) for n in given):
            raise ValueError("must be names of fields, such as policy or extras.latent")
        fields = {name.strip() for name in given} - {""}
        check_writable_names(fields)
        return sorted(fields)

    @field_validator("sampler")
    @classmethod
    def _read_sampler(cls, name: str) -> str:
        return spelling.choice(name, SAMPLERS, "sampler")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hard_capacity is not None and self.hard_capacity < self.capacity:
            raise Conflict(
                f"hard_capacity is {self.hard_capacity:,}, but must be at least the capacity, "
                f"{self.capacity:,}",
                "hard_capacity",
                "capacity",
            )
        if self.min_size > self.capacity:
            raise Conflict(
                f"min_size is {self.min_size:,}, but a trim leaves only the capacity, "
                f"{self.capacity:,}, and draws would stop; lower min_size or raise capacity",
                "min_size",
                "capacity",
            )
        if self.sampler == names.QUEUE and (self.terminal_bias or self.samples_per_insert):
            raise Conflict(
                "a fifo table gives each item once, so it takes no terminal_bias and no "
                "samples_per_insert",
                "sampler",
                "terminal_bias",
                "samples_per_insert",
            )
        return self

    @model_validator(mode="after")
    def _check_leaving(self) -> Self:
        if self.sampler == names.QUEUE and (self.max_uses or self.evict != names.EVICT_OLDEST):
            raise Conflict(
                "a fifo table gives each item once and evicts none, so it takes no max_uses and no "
                "evict; leave those out, or use another sampler",
                "sampler",
                "max_uses",
                "evict",
            )
        if self.max_disk_bytes and self.evict != names.EVICT_OLDEST:
            raise Conflict(
                f"evict is {self.evict!r}, but max_disk_bytes can only free the oldest items, "
                "which would break that rule; leave out one of them. A data_dir alone keeps the "
                "table through restarts",
                "evict",
                "max_disk_bytes",
            )
        if self.sampler == "top" and self.terminal_bias:
            raise Conflict(
                "the sampler 'top' goes by priorities alone, so it takes no terminal_bias; give "
                "terminal items higher priorities instead",
                "sampler",
                "terminal_bias",
            )
        ratio = self.samples_per_insert
        if self.max_uses and ratio and ratio > self.max_uses:
            raise Conflict(
                f"samples_per_insert is {ratio:g}, but with max_uses {self.max_uses} an insert "
                "never gives so many samples; lower samples_per_insert or raise max_uses",
                "samples_per_insert",
                "max_uses",
            )
        return self

    @model_validator(mode="after")
    def _check_ratio(self) -> Self:
        ratio, tolerance = self.samples_per_insert, self.ratio_tolerance
        if tolerance is not None and ratio is None:
            raise Conflict("ratio_tolerance needs samples_per_insert", "ratio_tolerance")
        if tolerance is not None and ratio is not None and tolerance < max(ratio, 1):
            raise Conflict(
                f"ratio_tolerance is {tolerance}, so neither one insert nor one draw might fit in "
                f"it, and both sides could wait; make it at least {math.ceil(max(ratio, 1))}",
                "ratio_tolerance",
                "samples_per_insert",
            )
        return self

    def sharers(self, service: ServiceSettings) -> int:
        """How many shards have a part of the table. A queue keeps one order, so it has one."""
        return 1 if self.sampler == names.QUEUE else service.shard_count

    def check_service(self, service: ServiceSettings) -> None:
        count = self.sharers(service)
        if self.max_disk_bytes and not service.data_dir:
            raise Conflict(
                "max_disk_bytes needs a data_dir, from which older items are read", "max_disk_bytes"
            )
        if self.capacity < count:
            raise Conflict(
                f"capacity is {self.capacity}, too few for {count} shards to share", "capacity"
            )

    def given(self) -> list[str]:
        """The options that are not left to their defaults."""
        return list(self.model_dump(exclude_unset=True, exclude_none=True))

    def resolved(self) -> dict[str, Any]:
        """The fields of the protocol's TableSettings."""
        defaults = {"hard_capacity": self.capacity * 5 // 4}
        if self.evict == names.EVICT_RESERVOIR:  # or the newest items would be there too often
            defaults["hard_capacity"] = self.capacity
        if ratio := self.samples_per_insert:
            defaults["ratio_tolerance"] = int(max(ratio * max(self.min_size / 10, 256), 2048))
        return defaults | self.model_dump(exclude_none=True, exclude={"max_bytes"})

    def summary(self) -> str:
        options = sorted(self.resolved().items())
        return ", ".join(f"{name} {value}" for name, value in options if value != [])


OPTION_NAMES = frozenset(ServiceSettings.model_fields | TableSettings.model_fields)
