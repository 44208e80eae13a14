"""The former name of state_file.py, until the model's tests have moved."""

import sys

from apex_replay_server.storage import state_file

sys.modules[__name__] = state_file
