"""Option names, counts and sizes as people type them."""

import difflib
import numbers
import re
from collections.abc import Collection, Iterable
from decimal import Decimal

_AMOUNT = re.compile(
    r"\+?(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+(?:_[0-9]+)*)(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)"
    r"\s*(?P<unit>[a-z]*)"
)
_PREFIXES = ("", "k", "m", "g", "t")
_COUNT_UNITS = {prefix: 1000**power for power, prefix in enumerate(_PREFIXES[:4])}
_SIZE_UNITS = {
    prefix + middle + end: base**power
    for power, prefix in enumerate(_PREFIXES)
    for middle, base in (("", 1000), ("i", 1024))
    for end in ("", "b")
    if prefix or not middle
}


def option_name(text: str) -> str:
    """Min-Size and MIN_SIZE are both min_size."""
    return text.strip().lower().replace("-", "_")


def count(value: object) -> int:
    """Reads 2000000, 2_000_000, 2,000,000, 2e6, 2M or 2000k."""
    amount = _amount(value, _COUNT_UNITS)
    if amount is None or amount != int(amount):
        raise ValueError("must be a whole number from 0 up, such as 2000000, 2e6, 2M or 50k")
    return int(amount)


def size(value: object) -> int:
    """Reads a number of bytes: 8G and 8GB are 8 * 1000**3, and 8Gi and 8GiB are 8 * 1024**3."""
    amount = _amount(value, _SIZE_UNITS)
    if amount is None:
        raise ValueError("must be a number of bytes, such as 500M, 8G or 8GiB")
    return int(amount)


def _amount(value: object, units: dict[str, int]) -> Decimal | None:
    if isinstance(value, str):
        match = _AMOUNT.fullmatch(value.strip().lower())
        if match and match["unit"] in units:
            return Decimal(match["digits"].replace(",", "")) * units[match["unit"]]
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = Decimal(str(value))
        return amount if amount.is_finite() and amount >= 0 else None
    return None


def choice(text: str, known: Collection[str], noun: str) -> str:
    if text.lower() not in known:
        raise ValueError(f"is no {noun}; {nearest(text.lower(), known)}")
    return text.lower()


def nearest(word: str, known: Iterable[str]) -> str:
    """The rest of a message about an unknown word."""
    choices = sorted(known)
    if close := difflib.get_close_matches(word, choices, n=1):
        return f"did you mean {close[0]!r}?"
    return f"the choices are {', '.join(choices)}"
