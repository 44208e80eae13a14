"""Numbers that stand for a table's settings, so that a caller can tell when they have changed."""

import hashlib

from apex_replay_proto.v1 import replay_pb2 as pb

# The options on which an item's mass depends, given its priority.
_MASS_OPTIONS = ("sampler", "alpha", "priority_clip", "terminal_bias")


def of(settings: pb.TableSettings) -> int:
    return _of_values(settings, [*pb.TableSettings.DESCRIPTOR.fields_by_name])


def of_masses(settings: pb.TableSettings) -> int:
    return _of_values(settings, [*_MASS_OPTIONS])


def _of_values(settings: pb.TableSettings, options: list[str]) -> int:
    values = [getattr(settings, name) for name in options]  # a repeated field prints as a list
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest(), "little")
