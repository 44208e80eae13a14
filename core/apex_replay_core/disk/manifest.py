import importlib

_directory = importlib.import_module("apex_replay_server.storage.directory")
Manifest = _directory.Manifest
read = _directory.read_manifest
