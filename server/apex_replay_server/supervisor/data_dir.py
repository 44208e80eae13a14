"""Makes the data directory ready for this machine's shards, before any of them starts."""

from apex_replay_server.config.settings import ServiceSettings
from apex_replay_server.storage import directory


def prepare(service: ServiceSettings) -> None:
    if path := service.data_dir:
        directory.prepare_path(path, service.own_indices, service.shard_count, service.salvage)
