"""A shard's plan: all that its process is told, as JSON."""

from secrets import randbits
from typing import Any

from apex_replay_proto.net.address import Address
from apex_replay_server.config.memory_limit import shard_max_bytes
from apex_replay_server.config.options import Options


def plans(options: Options, first_port: int, secrets: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each of this machine's shards."""
    service, tables = options.service, options.tables
    identity = {
        "shard_count": service.shard_count,
        "peers": service.peers,
        "service_id": 0 if service.peers else randbits(64) or 1,
    }
    common = {
        "data_dir": service.data_dir and str(service.data_dir),
        "given": {name: table.given() for name, table in tables.items()},
        "log_format": service.log_format,
        "max_bytes": shard_max_bytes(options),
        "salvage": service.salvage,
        "secrets": secrets,
        "seed": service.seed,
        "tables": {name: table.resolved() for name, table in tables.items()},
    }
    return [
        {
            "address": str(Address(service.host, port)),
            "identity": {"shard_index": index, **identity},
            **common,
        }
        for port, index in enumerate(service.own_indices, first_port)
    ]
