import importlib
import sys

sys.modules[__name__] = importlib.import_module("apex_replay_server.storage.log")
