"""Moved to _recording.inserter."""

import sys

from apex_replay._recording import inserter

sys.modules[__name__] = inserter
