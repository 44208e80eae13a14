"""Recognises files that are mistaken for an .npz of arrays, and says how to convert each."""

from collections.abc import Collection
from pathlib import Path

_SAVE = "save its arrays with numpy.savez"
_PICKLED = "which is pickled. Unpickling can run any code, so import never does it"
_TORCH = f"it is a torch.save file, {_PICKLED}. Load it with torch.load, and {_SAVE}"
_PICKLE = f"it is a Python object, {_PICKLED}. Load it in your own program, and {_SAVE}"
_CPPRB_ENTRIES = {"safe.npy", "version.npy", "data.npy", "Nstep.npy", "cache.npy", "next_of.npy"}

# By a file's first bytes. The first match counts.
_SIGNATURES = {
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": _TORCH,  # its format before PyTorch 1.6
    **{bytes([0x80, protocol]): _PICKLE for protocol in (2, 3, 4, 5)},
    b"\x93NUMPY": "it is one .npy array, with no name; save it with numpy.savez(file, NAME=array)",
    b"\x89HDF": f"it is an HDF5 file; read it with h5py, and {_SAVE}",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
}


def other_format(path: Path) -> str | None:
    """What a file is, if it is known and no zip archive."""
    with open(path, "rb") as file:
        start = file.read(max(map(len, _SIGNATURES)))
    return next((cause for first, cause in _SIGNATURES.items() if start.startswith(first)), None)


def other_archive(entries: Collection[str]) -> str | None:
    """What a zip archive with these entries is, if not one of plain arrays."""
    if _CPPRB_ENTRIES.issubset(entries):
        return (
            f"it is from cpprb's save_transitions, {_PICKLED}. Load it with load_transitions, and "
            "save the buffer with numpy.savez(file, **buffer.get_all_transitions())"
        )
    if not entries or any(entry.endswith(".npy") for entry in entries):
        return None
    if any(entry.endswith("/data.pkl") for entry in entries):
        return _TORCH
    if any(entry.lower().endswith(".npz") for entry in entries):
        return "it is a zip of .npz files; unzip it, and import the folder that holds them"
    return f"it is a zip of other files than NumPy arrays, such as {min(entries)!r}"
