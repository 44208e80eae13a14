"""Turns the options of a service into a plan for each of this machine's shards."""

import os
from secrets import randbits

from apex_replay_core.net.address import Address
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config.memory_limit import shard_memory
from apex_replay_server.config.options import Options
from apex_replay_server.config.plan import Secrets, ShardPlan, TablePlan
from apex_replay_server.storage import directory, filling
from apex_replay_server.storage.folder import Folder


def table_plans(options: Options, budget_bytes: int) -> dict[str, TablePlan]:
    plans = {}
    for name, table in options.tables.items():
        shards = table.sharers(options.service)
        max_bytes = table.max_bytes // shards if table.max_bytes else budget_bytes
        settings = pb.TableSettings(**table.resolved())
        plans[name] = TablePlan(settings, max_bytes, tuple(table.given()), table.max_bytes or 0)
    return plans


def prepare_data_dir(options: Options) -> None:
    """Readies any data directory for this machine's shards. Call it once, before they start."""
    service = options.service
    if path := service.data_dir:
        shards = service.own_indices, service.shard_count
        if source := options.source.restore:
            filling.fill(
                Folder(path),
                source,
                *shards,
                allow_drop=service.allow_drop,
                salvage=service.salvage,
            )
        directory.prepare_path(path, *shards, service.salvage)


def shard_plans(
    options: Options, first_port: int, secrets: Secrets, host: str = "", announcement_id: str = ""
) -> list[ShardPlan]:
    """`host` takes the place of that option."""
    service = options.service
    memory = shard_memory(options)
    tables = table_plans(options, memory.budget_bytes)
    service_id = 0 if service.shard_index is not None else randbits(64) or 1
    return [
        ShardPlan(
            tables=tables,
            shard_index=index,
            shard_count=service.shard_count,
            peers=tuple(service.peers),
            service_id=service_id,
            announcement_id=announcement_id,
            seed=service.seed,
            data_dir=service.data_dir,
            restore=None if service.data_dir else options.source.restore,
            salvage=service.salvage,
            allow_drop=service.allow_drop,
            budget_bytes=memory.budget_bytes,
            shared_bytes=memory.shared_bytes,
            address=str(Address(host or service.host, port)),
            secrets=secrets,
            log_format=service.log_format,
            reloads=service.reload,
            parent_pid=os.getpid(),
        )
        for port, index in enumerate(service.own_indices, first_port)
    ]
