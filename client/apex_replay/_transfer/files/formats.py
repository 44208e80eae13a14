"""Tells a file's format, and opens it with that format's library."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from apex_replay._transfer.files import foreign
from apex_replay._transfer.files.column import Memo, Part
from apex_replay_core.errors import InvalidInput


class Format(NamedTuple):
    name: str
    module: str  # in this folder, with `parts` and `DAMAGE`. Also the extra that it needs.
    start: bytes
    suffixes: tuple[str, ...]


NPZ = Format(".npz", "npz", b"PK", (".npz",))
FORMATS = (
    NPZ,
    Format("HDF5", "hdf5", b"\x89HDF", (".hdf5", ".h5", ".hdf")),
    Format("Parquet", "parquet", b"PAR1", (".parquet", ".pq")),
)


def format_of(path: Path) -> Format:
    with open(path, "rb") as file:
        start = file.read(64)
    for each in FORMATS:
        if start.startswith(each.start):
            return each
    foreign.check_start(path, start)
    # HDF5 may start with a block of its user's own. Any other is damaged, as its reader will say.
    for each in FORMATS:
        if path.suffix.lower() in each.suffixes:
            return each
    raise InvalidInput(
        "it is no .npz, HDF5 or Parquet file; read it in your own program, and save its arrays "
        "with numpy.savez"
    )


@contextlib.contextmanager
def opened(path: Path, kind: Format, memo: Memo) -> Iterator[Iterable[Part]]:
    """The file's parts. An error that comes while it is open is given the file's name."""
    with naming(path):
        try:
            module = importlib.import_module(f"{__package__}.{kind.module}")
        except ImportError as error:
            install = f'pip install "apex-replay[{kind.module}]"'
            raise InvalidInput(f"it is {kind.name}, which needs: {install} ({error})") from None
        try:
            with module.parts(path, memo) as parts:
                yield parts
        except InvalidInput:
            raise
        except module.DAMAGE as error:
            raise InvalidInput(f"it is damaged, or no {kind.name} file ({error})") from None


@contextlib.contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Whatever is wrong with the file becomes an InvalidInput that names it."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"cannot import {path}: {error}") from None
    except OSError as error:
        raise InvalidInput(f"cannot import {path}: {error.strerror or error}") from None
