"""Moved to _recording.backlog."""

import sys

from apex_replay._recording import backlog

sys.modules[__name__] = backlog
