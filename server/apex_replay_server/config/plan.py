"""A shard's plan: all that its process is told. It travels as one line of JSON.

Every shard imports this module, so it must not import the options, which are slow to load.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.storage.restore_source import RestoreSource

# The variables by which Slurm, PBS, LSF and Grid Engine name a job. A requeued one keeps its name.
SCHEDULERS_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")


@dataclass(frozen=True, repr=False)
class Secrets:
    """The contents of the service's token and TLS files. With no repr, no log shows them."""

    token: str | None = None
    tls_key: str | None = None
    tls_cert: str | None = None
    client_ca: str | None = None
    # The parent has no certificate to show its shards, so the status page asks them with this.
    dashboard_token: str | None = None

    @property
    def tls_identity(self) -> tuple[str, str] | None:
        """The private key and its certificate, if TLS is on."""
        return (self.tls_key, self.tls_cert) if self.tls_key and self.tls_cert else None


@dataclass(frozen=True)
class TablePlan:
    settings: pb.TableSettings
    max_bytes: int  # this shard's own; by default, all of its budget
    given: tuple[str, ...] = ()  # the options that were not left to their defaults
    given_max_bytes: int = 0  # for all shards


@dataclass(frozen=True)
class ShardPlan:
    tables: dict[str, TablePlan]
    shard_index: int = 0
    shard_count: int = 1
    peers: tuple[str, ...] = ()
    service_id: int = 0  # alike in the shards of one `serve`; 0 for a peer
    announcement_id: str = ""  # with a rendezvous
    seed: int | None = None
    data_dir: Path | None = None
    restore: RestoreSource | None = None  # unless it has filled the data_dir
    salvage: bool = False
    allow_drop: bool = False
    budget_bytes: int = 2**62  # for its tables and params
    # The rest matters only to a shard that has a process of its own.
    address: str = ""
    shared_bytes: int = 2**62  # for the buffers that it shares with clients on its machine
    secrets: Secrets = field(default_factory=Secrets)
    log_format: str = "text"
    reloads: bool = False
    restarts: int = 0  # how many earlier processes of this shard have died
    parent_pid: int = 0

    @property
    def is_peer(self) -> bool:
        """Whether the other shards have parents of their own."""
        return self.shard_count > 1 and not self.service_id

    @property
    def is_restart(self) -> bool:
        return self.restarts > 0

    @property
    def waits_for_consent(self) -> bool:
        """A restart needs none, as it has the options that the shard was running with."""
        return bool(self.data_dir or self.restore) and not self.is_restart

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), default=as_text)

    @classmethod
    def from_json(cls, line: str) -> Self:
        values = json.loads(line)
        values["tables"] = tables_from_json(values["tables"])
        values["peers"] = tuple(values["peers"])
        values["data_dir"] = values["data_dir"] and Path(values["data_dir"])
        values["restore"] = values["restore"] and RestoreSource(*values["restore"])
        values["secrets"] = Secrets(**values["secrets"])
        return cls(**values)


def tables_from_json(values: dict[str, Any]) -> dict[str, TablePlan]:
    return {
        name: TablePlan(
            pb.TableSettings.FromString(bytes.fromhex(table["settings"])),
            table["max_bytes"],
            tuple(table["given"]),
            table["given_max_bytes"],
        )
        for name, table in values.items()
    }


def as_text(value: Path | pb.TableSettings) -> str:
    return str(value) if isinstance(value, Path) else value.SerializeToString().hex()
