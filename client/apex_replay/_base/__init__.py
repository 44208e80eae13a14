"""Old names, until their users have moved."""

from apex_replay import _exits as exits  # noqa: F401
