"""What a scan gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, repr=False)
class Items:
    """A page of `Client.scan`, with one row for each item.

    Attributes:
        key: (n,) int64. Names the items for `delete`, `update` and `get`.
        priority: (n,) float64.
        data: their fields, nested as they went in.
    """

    key: NDArray[np.int64]
    priority: NDArray[np.float64]
    data: dict[Any, Any]

    def __len__(self) -> int:
        return len(self.key)

    def __repr__(self) -> str:
        return f"Items({len(self)} with {', '.join(map(str, self.data)) or 'no fields'})"
