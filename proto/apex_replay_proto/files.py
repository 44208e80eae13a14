"""Text files as people save them."""

import codecs
import os
import re
from pathlib import Path

from apex_replay_proto.errors import InvalidInput


def read_text(what: str, path: object) -> str:
    """The text of a file, whatever its byte-order mark and line ends. `what` names it in errors."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidInput(f"the {what} must be given by its path, not as a {type(path).__name__}")
    if "\n" in str(path):  # likely a key, which must not be shown
        raise InvalidInput(f"the {what} must be given by its path, not by its contents")
    try:
        data = Path(os.path.expanduser(path)).read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return re.sub(r"\r\n?", "\n", data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise InvalidInput(f"cannot read the {what} {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidInput(f"the {what} {path} is not UTF-8 text; save it as that") from None
