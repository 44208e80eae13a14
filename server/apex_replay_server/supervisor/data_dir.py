"""Makes the data directory ready for this machine's shards, before any of them starts."""

import contextlib
import os

from apex_replay_core.disk import directory
from apex_replay_core.disk.files import Damaged
from apex_replay_core.disk.folder import Folder
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_server.config.settings import ServiceSettings


def prepare(service: ServiceSettings) -> None:
    if not (path := service.data_dir):
        return
    try:
        # Other users of the machine could otherwise read here what the token keeps from them.
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # its parent need not be ours to read
            Folder(path.parent).sync_names()
        directory.prepare(Folder(path), service.own_indices, service.shard_count, service.salvage)
    except Damaged as error:
        raise InvalidInput(str(error)) from None
    except OSError as error:
        cause = "it is a file" if os.path.isfile(path) else error.strerror
        raise Unavailable(f"cannot use {path} as the data_dir: {cause}") from None
