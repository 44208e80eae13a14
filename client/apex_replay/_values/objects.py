"""Free-form values."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from apex_replay._values.convert import shown
from apex_replay_core.codec.values import object_array
from apex_replay_core.errors import InvalidInput


class Objects:
    """One free-form value for each row: None, bool, int, float, str, bytes, list or dict.

        client.insert({"meta": Objects([{"source": "web", "tags": [1, 2]}, None])})
        actor.add(..., extras=Objects([info]))      # a single environment gives one value

    They are stored as msgpack, and come back as an object array of equal values. Any other type is
    refused, even a tuple or a NumPy number, since it would come back as something else.
    """

    __slots__ = ("_values",)

    def __init__(self, values: Iterable[Any]) -> None:
        if isinstance(values, Mapping | str | bytes) or not isinstance(values, Iterable):
            raise InvalidInput(
                f"Objects was given {shown(values)}, but takes a value for each row; for a single "
                "environment, give its one value in a list: Objects([value])"
            )
        is_from_batch = isinstance(values, np.ndarray) and values.dtype == object
        self._values = np.array(values, object) if is_from_batch else object_array(values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Objects({len(self)} values)"
