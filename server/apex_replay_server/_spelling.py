"""Option names and counts as people type them."""

import difflib
import numbers
import re
from collections.abc import Iterable
from decimal import Decimal

_COUNT = re.compile(
    r"\+?(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+(?:_[0-9]+)*)(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)"
    r"\s*(?P<unit>[kmg]?)"
)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}


def option_name(text: str) -> str:
    """Min-Size and MIN_SIZE are both min_size."""
    return text.strip().lower().replace("-", "_")


def count(value: object) -> int:
    """Reads 2000000, 2_000_000, 2,000,000, 2e6, 2M or 2000k."""
    amount = None
    if isinstance(value, str):
        if match := _COUNT.fullmatch(value.strip().lower()):
            amount = Decimal(match["digits"].replace(",", "")) * _UNITS[match["unit"]]
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = Decimal(str(value))
    if amount is None or not amount.is_finite() or amount != int(amount) or amount < 0:
        raise ValueError("must be a whole number from 0 up, such as 2000000, 2e6, 2M or 50k")
    return int(amount)


def nearest(word: str, known: Iterable[str]) -> str:
    """The rest of a message about an unknown word."""
    choices = sorted(known)
    if close := difflib.get_close_matches(word, choices, n=1):
        return f"did you mean {close[0]!r}?"
    return f"the choices are {', '.join(choices)}"
