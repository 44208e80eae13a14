import importlib
from typing import Any

from apex_replay_core.file_system import try_to_set_group as try_to_set_group


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module("apex_replay_server.storage.folder"), name)
