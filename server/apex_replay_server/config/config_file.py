"""Reads the TOML config file, and explains the usual mistakes in one."""

import re
import tomllib
from typing import Any

from apex_replay_core import text_files as files
from apex_replay_core.errors import InvalidInput
from apex_replay_server.config import spelling

_MAX_BYTES = 1_000_000
# The options need a depth of 3. tomllib's time and memory grow with a dotted key's parts, squared.
_MAX_DEPTH = 32
_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MAX_DEPTH}}}"""
)
_TOO_DEEP = f"is nested more than {_MAX_DEPTH} deep; write each option as name = value"
_ADVISED_LENGTH = 1000  # of a line, since the patterns below are slow on a very long one
_KEY = r"\s*[\w.-]+\s*"
# What a refused line may start with, and the advice for it. The first match counts.
_ADVICE = {
    r"[^#]*[\xa0\u2000-\u200b\u202f]": "Replace that line's no-break or other special spaces",
    r"\s*(;|//)": "A comment starts with #",
    rf"{_KEY}:": "An option is written as name = value, with no colon",
    r"\s*\{": "An option is written as name = value, and not in JSON",
    rf"{_KEY}=\s*(#.*)?$": "Give the option a value, or take the line out",
    rf"{_KEY}=[^#]*[\u2018\u2019\u201c-\u201e]": 'Quotes must be straight ones, as in "2M"',
    rf'{_KEY}=\s*\[?\s*"[^"]*\\': files.BACKSLASH_ADVICE,
    rf"""{_KEY}=\s*("[^"]*|'[^']*)$""": "The closing quote is missing",
    rf"{_KEY}=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case",
    rf"{_KEY}=\s*(None|null)\b": "To keep an option's default, take the line out",
    rf"{_KEY}=\s*[+-]?([\d.]*,[\d,.]*|\.\d+|\d+\.|0\d+)\s*(#.*)?$": (
        "Write a number as 0.6, 2000000 or 2_000_000"
    ),
    rf"{_KEY}=\s*[^\s#]+\\": "Text needs quotes, and single ones keep a path's backslashes",
    rf"""{_KEY}=\s*\[?\s*[^\s"'\[\]{{#]""": 'Text needs quotes, as in capacity = "2M"',
}


def read_text(path: object) -> str:
    return files.read_text("config file", path, max_bytes=_MAX_BYTES)


def parse(text: str, path: object) -> dict[str, Any]:
    text += "\n"  # with which tomllib names the line of a mistake on the last line too
    if _DEEP_KEY.search(re.sub(r"(?m)^[ \t]*#.*", "", text)):
        raise InvalidInput(f"the config file {path} {_TOO_DEEP}")
    try:
        values = tomllib.loads(text, parse_float=_float_or_text)
    except tomllib.TOMLDecodeError as error:
        advice = _advice(text, str(error))
        raise InvalidInput(
            f"the config file {path} is not TOML: {error}" + (f". {advice}." if advice else "")
        ) from None
    except RecursionError:
        raise InvalidInput(f"the config file {path} {_TOO_DEEP}") from None
    except ValueError:  # Python reads no integer of over 4,300 digits
        raise InvalidInput(
            f"the config file {path} has a number of thousands of digits, which no option takes"
        ) from None
    if _is_deeper(values, _MAX_DEPTH):
        raise InvalidInput(f"the config file {path} {_TOO_DEEP}")
    return values


def _float_or_text(digits: str) -> float | str:
    """500.000 stays text, which a count refuses and other numbers read as usual."""
    return digits if spelling.is_ambiguous(digits) else float(digits)


def _is_deeper(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(child, depth - 1) for child in children)


def _advice(text: str, error: str) -> str | None:
    """The line itself is never shown, since a token file may have been given by mistake."""
    if not (place := re.search(r"\(at line (\d+),", error)):
        return "A quote or a bracket is never closed"
    line = text.split("\n")[int(place[1]) - 1]
    if len(line) > _ADVISED_LENGTH:
        return None
    try:
        tomllib.loads(line)
    except (tomllib.TOMLDecodeError, RecursionError):
        return next((advice for start, advice in _ADVICE.items() if re.match(start, line)), None)
    # The line is sound by itself, so it clashes with an earlier one.
    return "Give each option and each [section] once" if error.startswith("Cannot") else None
