"""Option names, counts and sizes as people type them."""

import difflib
import numbers
import re
from collections.abc import Collection, Iterable
from decimal import Decimal

_AMOUNT = re.compile(
    r"\+?(?P<digits>(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+(?:_[0-9]+)*)"
    r"(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)\s*(?P<unit>[a-z]*)"
)
# Half of the world writes five hundred thousand as 500.000.
_POINT_OR_SEPARATOR = re.compile(r"\+?[1-9][0-9]{0,2}\.[0-9]{3}")
# No option comes near this, and Python refuses to print an integer of thousands of digits.
_MOST_DIGITS = 100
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


def is_default(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() == "default")


def is_ambiguous(digits: str) -> bool:
    """True if the point in this count may be a separator of thousands."""
    return bool(_POINT_OR_SEPARATOR.fullmatch(digits))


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
        if not match or match["unit"] not in units or len(match["digits"]) > _MOST_DIGITS:
            return None
        digits = match["digits"]
        unit = value.strip()[match.start("unit") :]
        if is_ambiguous(digits):
            raise ValueError(
                "has a point that may be a decimal point or a separator of thousands; write it "
                f"with no point, as in {digits.replace('.', '')}{unit}, or with other than three "
                "digits after it"
            )
        return Decimal(digits.replace(",", "")) * units[match["unit"]]
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = Decimal(value if isinstance(value, int) else str(value))
        return amount if amount.is_finite() and 0 <= amount < 10**_MOST_DIGITS else None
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
