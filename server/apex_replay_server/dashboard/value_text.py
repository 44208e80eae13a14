"""A field's values as the words that an item's card shows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from apex_replay_core.arrays import Array
from apex_replay_core.codec import objects
from apex_replay_core.codec.nest import BYTES, RAGGED, TEXT, Variable, decode_text
from apex_replay_core.codec.values import cell_sizes

_SHOWN_VALUES = 4
_SHOWN_CHARACTERS = 300
_SHOWN_LINES = 12
_DIGITS = 4
# Floats outside this range are written with an exponent.
_SMALLEST_PLAIN = 1e-4
_LARGEST_PLAIN = 1e9


class ValueText(NamedTuple):
    """`text` comes from the item. `note` is the page's own, and says what is left out."""

    text: str
    note: str = ""


def number(value: complex) -> str:
    """A float keeps four significant digits, or all those before the point if they are more."""
    if isinstance(value, complex):
        return f"{number(value.real)}+{number(value.imag)}j".replace("+-", "-")
    if isinstance(value, int) or not math.isfinite(value):
        return str(value).lower()
    if value == 0:
        return "0"
    if not _SMALLEST_PLAIN <= abs(value) < _LARGEST_PLAIN:
        digits, exponent = f"{value:.{_DIGITS - 1}e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value:.0f}" if abs(value) >= 10 ** (_DIGITS - 1) else f"{value:.{_DIGITS}g}"


def shape(sides: Sequence[int]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(f"{side:,}" for side in sides)


def array(values: Array) -> ValueText:
    """Its first values, and its shape if those are not all."""
    if not values.size:
        return ValueText("", "empty")
    first = values.flat[:_SHOWN_VALUES].tolist()
    note = f"… of {shape(values.shape)}" if values.size > len(first) else ""
    return ValueText(", ".join(map(number, first)), note)


def variable(kind: Variable, cells: Array) -> ValueText:
    """The lengths of ragged rows; or else the start of the first value that is not padding."""
    if kind.kind == RAGGED:
        lengths = array(cell_sizes(cells) // kind.element_bytes)
        label = "length" if len(cells) == 1 else "lengths"
        return ValueText("", f"{label} {lengths.text} {lengths.note}".strip())
    value = next(filter(None, cells), b"")
    if kind.kind == BYTES:
        text = ""
        note = f"{len(value):,} bytes"
    else:
        text, note = _start(
            decode_text(value) if kind.kind == TEXT else repr(objects.unpack(value))
        )
    if len(cells) > 1:
        note = f"{note} (1 of {len(cells):,} values)".strip()
    return ValueText(text, note)


def _start(text: str) -> ValueText:
    if not text:
        return ValueText("", "empty")
    shown = "".join(text[:_SHOWN_CHARACTERS].splitlines(keepends=True)[:_SHOWN_LINES])
    note = f"… of {len(text):,} characters" if len(shown) < len(text) else ""
    # A browser cannot show half of a character.
    return ValueText(shown.encode(errors="replace").decode(), note)
