"""Text files as people save them."""

import codecs
import os
import re
from pathlib import Path

from apex_replay_proto.errors import InvalidInput

BACKSLASH_ADVICE = (
    "In double quotes a backslash starts an escape, so write a path with / or with each \\ doubled"
)


def escape_in(path: str | os.PathLike[str]) -> str | None:
    r"""The rest of an error for a path such as "runs\replay", unless that path exists."""
    found = re.search(r"[\x00-\x1f\x7f]", str(path))
    if not found or os.path.exists(os.path.expanduser(path)):
        return None
    if found.end() == len(found.string) and found[0] == "\r":
        return "ends in a carriage return, as values do in a script with Windows line ends"
    return f"has the control character {found[0]!r}. {BACKSLASH_ADVICE}"


def read_text(what: str, path: object) -> str:
    """The text of a file, whatever its byte-order mark and line ends. `what` names it in errors."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidInput(f"the {what} must be given by its path, not as a {type(path).__name__}")
    # Neither message shows the path, which may be a key or a token given by mistake.
    if "\n" in str(path) and ("-----" in str(path) or str(path).endswith("\n")):
        raise InvalidInput(f"the {what} must be given by its path, not by its contents")
    if mistake := escape_in(path):
        raise InvalidInput(f"the path of the {what} {mistake}")
    try:
        data = Path(os.path.expanduser(path)).read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return re.sub(r"\r\n?", "\n", data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise InvalidInput(f"cannot read the {what} {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidInput(f"the {what} {path} is not UTF-8 text; save it as that") from None
