"""Which arrays of the files are imported, and under which names: --skip and --rename."""

from collections.abc import Collection, Iterable

from apex_replay._transfer.exports.layout import MANIFEST
from apex_replay._transfer.steps.names import is_within
from apex_replay_core.codec.schema import listed
from apex_replay_core.errors import InvalidInput


def select(
    names: Collection[str], skip: Iterable[str], rename: Iterable[tuple[str, str]]
) -> dict[str, str]:
    """The new name of each array that is kept. Both flags go by the names in the files."""
    skipped = {name for prefix in skip for name in _skipped(names, prefix)}
    kept = [name for name in names if name not in skipped]
    renames = _renames(kept, rename)
    return {name: _renamed(name, renames) for name in kept}


def _skipped(names: Collection[str], prefix: str) -> list[str]:
    """A whole name means that array alone, so that skipping obs leaves obs_next."""
    if prefix in names:
        return [prefix]
    found = [name for name in names if name.startswith(prefix) and name != MANIFEST]
    if not prefix or not found:
        raise InvalidInput(f"there is no array {prefix!r} to skip, only {listed(names)}")
    return found


def _renames(names: Collection[str], pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for pair in pairs:
        old, new = (part.removesuffix("/") for part in pair)
        if not old or not all(new.split("/")) or MANIFEST in (old, new):
            given = "=".join(filter(None, pair))
            raise InvalidInput(f"--rename is {given!r}, but must be OLD=NEW, as in rew=reward")
        if not any(is_within(name, old) for name in names):
            raise InvalidInput(f"there is no array {old!r} to rename, only {listed(names)}")
        if renames.setdefault(old, new) != new:
            raise InvalidInput(f"--rename gives {old!r} two names, {renames[old]!r} and {new!r}")
    return renames


def _renamed(name: str, renames: dict[str, str]) -> str:
    old = max((old for old in renames if is_within(name, old)), key=len, default=None)
    return name if old is None else renames[old] + name.removeprefix(old)
