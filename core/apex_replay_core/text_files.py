"""Text files as people save them."""

import codecs
import os
import re
import sys

from apex_replay_core.errors import InvalidInput

BACKSLASH_ADVICE = (
    "In double quotes a backslash starts an escape, so write a path with / or with each \\ doubled"
)
_MAX_BYTES = 10_000_000  # ten times the largest bundle of certificates
_MAX_SHOWN_LENGTH = 300


def escape_in(path: str | os.PathLike[str]) -> str | None:
    r"""The rest of an error for a path that cannot be meant or used, or None.

    That is one such as "runs\replay", unless it exists, and one that the locale cannot spell.
    """
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        return (
            f"has a character that this locale's encoding, {sys.getfilesystemencoding()}, cannot "
            "put in a file's name; set PYTHONUTF8=1, or use a UTF-8 locale or another name"
        )
    found = re.search(r"[\x00-\x1f\x7f]", str(path))
    if not found or os.path.exists(os.path.expanduser(path)):
        return None
    if found.end() == len(found.string) and found[0] == "\r":
        return "ends in a carriage return, as values do in a script with Windows line ends"
    return f"has the control character {found[0]!r}. {BACKSLASH_ADVICE}"


def read_text(
    what: str, path: object, *, max_bytes: int = _MAX_BYTES, is_secret: bool = False
) -> str:
    """The text of a file, whatever its byte-order mark and line ends. `what` names it in errors.

    No error shows the path of a secret's file that does not exist, as it may be the secret itself.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidInput(f"the {what} must be given by its path, not as a {type(path).__name__}")
    # Neither message shows the path, which may be a key or a token given by mistake.
    if "-----BEGIN" in str(path) or str(path).endswith("\n"):
        raise InvalidInput(f"the {what} must be given by its path, not by its contents")
    if mistake := escape_in(path):
        raise InvalidInput(f"the path of the {what} {mistake}")
    file_path = os.path.expanduser(path)
    try:
        with open(file_path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        # A long one may be a whole key in base64, whichever option it was given for.
        may_be_secret = is_secret or len(file_path) > _MAX_SHOWN_LENGTH
        if may_be_secret and not os.path.lexists(file_path):
            raise InvalidInput(
                f"cannot read the {what}: {error.strerror}. Give the path of a file, not what it "
                "holds. The value is not shown, in case it is a secret."
            ) from None
        raise InvalidInput(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise InvalidInput(
            f"the {what} {path} is larger than {max_bytes:,} bytes; is that the right file?"
        )
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.sub(r"\r\n?", "\n", data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except UnicodeError:
        raise InvalidInput(f"the {what} {path} is not UTF-8 text; save it as that") from None
