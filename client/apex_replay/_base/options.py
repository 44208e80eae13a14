"""Moved to _base_actor."""

import sys

from apex_replay import _base_actor

sys.modules[__name__] = _base_actor
