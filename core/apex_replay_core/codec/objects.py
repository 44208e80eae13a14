"""Free-form values as msgpack, within the limits of size and depth."""

from typing import Any

import msgpack

from apex_replay_core import limits
from apex_replay_core.arrays import Buffer
from apex_replay_core.errors import InvalidInput

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_SURROGATES = "surrogatepass"  # as in other text


def pack(value: Any) -> bytes:
    _check_parts(value)
    try:
        data: bytes = msgpack.packb(value, unicode_errors=_SURROGATES)
    except OverflowError:
        raise InvalidInput("it holds an integer of more than 64 bits") from None
    _check_size(len(data))
    return data


def unpack(data: Buffer) -> Any:
    """Decodes data that has passed `check`."""
    try:
        return msgpack.unpackb(
            data or b"\xc0", strict_map_key=False, unicode_errors=_SURROGATES, max_ext_len=0
        )
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"a value is not msgpack of the plain types: {error!r:.80}") from None


def check(data: Buffer) -> None:
    _check_size(len(data))
    # Skipping builds nothing, so a length that the data cannot fill is found before it is reserved.
    unpacker = msgpack.Unpacker(max_buffer_size=limits.OBJECT_BYTES)
    try:
        unpacker.feed(data or b"\xc0")
        unpacker.skip()
    except (ValueError, msgpack.UnpackException) as error:
        raise InvalidInput(f"a value is not msgpack: {error!r:.80}") from None
    _check_parts(unpack(data))


def _check_size(size_bytes: int) -> None:
    if size_bytes > limits.OBJECT_BYTES:
        raise InvalidInput(
            f"it takes at least {size_bytes:,} bytes as msgpack, but the limit is "
            f"{limits.OBJECT_BYTES:,}; store its bulk as text, bytes or a Ragged"
        )


def _check_parts(value: Any) -> None:
    """A level at a time. Types must be exact, since a subclass would come back as its base.

    A container may appear many times, even in itself. It is read once a level but counts each time.
    """
    level, least_bytes = [([value], 1)], 0  # the parts of each container, and how often it appears
    for _ in range(limits.OBJECT_DEPTH + 1):
        found: dict[int, tuple[Any, int]] = {}
        for parts, times in level:
            own_bytes = len(parts)
            for part in parts:
                kind = type(part)
                if kind is str or kind is bytes:
                    own_bytes += len(part)
                elif kind is list or kind is dict:
                    earlier = found[id(part)][1] if id(part) in found else 0
                    found[id(part)] = part, earlier + times
                elif kind not in _SCALARS:
                    raise InvalidInput(_refusal(kind))
            least_bytes += times * own_bytes
            _check_size(least_bytes)
        if not found:
            return
        level = [
            (part if type(part) is list else [*part, *part.values()], times)
            for part, times in found.values()
        ]
    raise InvalidInput(f"it is nested more than {limits.OBJECT_DEPTH} levels deep")


def _refusal(kind: type) -> str:
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    way = "its .tolist()" if hasattr(kind, "tolist") else "one of those"
    return (
        f"it holds a {name}, but Objects takes only None, bool, int, float, str, bytes, list and "
        f"dict; convert it to {way}"
    )
