"""Turns the options of a service into a plan for each of this machine's shards."""

import os
from secrets import randbits

from apex_replay_proto.net.address import Address
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config.memory_limit import shard_max_bytes
from apex_replay_server.config.options import Options
from apex_replay_server.config.plan import Secrets, ShardPlan, TablePlan


def table_plans(options: Options) -> dict[str, TablePlan]:
    max_bytes = shard_max_bytes(options)
    return {
        name: TablePlan(pb.TableSettings(**table.resolved()), max_bytes[name], tuple(table.given()))
        for name, table in options.tables.items()
    }


def shard_plans(options: Options, first_port: int, secrets: Secrets) -> list[ShardPlan]:
    service, tables = options.service, table_plans(options)
    service_id = 0 if service.peers else randbits(64) or 1
    return [
        ShardPlan(
            tables=tables,
            shard_index=index,
            shard_count=service.shard_count,
            peers=tuple(service.peers),
            service_id=service_id,
            seed=service.seed,
            data_dir=service.data_dir,
            salvage=service.salvage,
            address=str(Address(service.host, port)),
            secrets=secrets,
            log_format=service.log_format,
            reloads=service.reload,
            parent_pid=os.getpid(),
        )
        for port, index in enumerate(service.own_indices, first_port)
    ]
