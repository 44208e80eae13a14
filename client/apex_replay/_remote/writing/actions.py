"""Moved to _remote.writing.calls."""

import sys

from apex_replay._remote.writing import calls

sys.modules[__name__] = calls
