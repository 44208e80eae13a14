"""Names the formats that import does not read, and says how to convert each."""

from collections.abc import Collection
from pathlib import Path

from apex_replay_core.errors import InvalidInput

_SAVE = "save its arrays with numpy.savez"
_PICKLED = "which is pickled. Unpickling can run any code, so import never does it"
_TORCH = f"it is a torch.save file, {_PICKLED}. Load it with torch.load, and {_SAVE}"
_PICKLE = (
    f"it is a Python object, {_PICKLED}. Load it in your own program, and {_SAVE}. Of a "
    "Stable-Baselines3 buffer, save observations, next_observations, actions, rewards, dones, "
    "timeouts, pos and full"
)
_CPPRB_ENTRIES = {"safe.npy", "version.npy", "data.npy", "Nstep.npy", "cache.npy", "next_of.npy"}


def _by_pyarrow(kind: str, module: str, call: str) -> str:
    return (
        f"it is {kind}; convert it to Parquet with: from pyarrow import {module}, parquet; "
        f'parquet.write_table({module}.{call}, "data.parquet")'
    )


def _packed(tool: str) -> str:
    return f"it is compressed with {tool}; unpack it first"


# By a file's first bytes. The first match counts.
_BY_START = {
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": _TORCH,  # its format before PyTorch 1.6
    **{bytes([0x80, protocol]): _PICKLE for protocol in (2, 3, 4, 5)},
    b"\x93NUMPY": "it is one .npy array, with no name; save it with numpy.savez(file, NAME=array)",
    b"\x1f\x8b": _packed("gzip"),
    b"\x28\xb5\x2f\xfd": _packed("zstd"),
    b"\xfd7zXZ\x00": _packed("xz"),
    b"BZh": _packed("bzip2"),
    b"ARROW1": _by_pyarrow("an Arrow file", "ipc", "open_file(FILE).read_all()"),
    b"\xff\xff\xff\xff": _by_pyarrow("an Arrow stream", "ipc", "open_stream(FILE).read_all()"),
    b"SQLite format 3": f"it is an SQLite database; read it with sqlite3, and {_SAVE}",
    b"MATLAB 5": f"it is a MATLAB file; read it with scipy.io.loadmat, and {_SAVE}",
    b"version https://git-lfs": "it is a Git LFS pointer, not the data; run git lfs pull",
}
# By a suffix of its name, for formats that start with no mark of their own.
_BY_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson"], _by_pyarrow("JSON Lines", "json", "read_json(FILE)")),
    ".json": 'it is JSON; convert its rows with pandas.read_json(FILE).to_parquet("data.parquet")',
    ".csv": _by_pyarrow("CSV", "csv", "read_csv(FILE)"),
    ".tsv": _by_pyarrow("TSV", "csv", r'read_csv(FILE, None, csv.ParseOptions(delimiter="\t"))'),
    ".tfrecord": f"it is a TFRecord file; read it with tensorflow_datasets, and {_SAVE}",
    ".safetensors": f"it is a safetensors file; read it with safetensors.numpy, and {_SAVE}",
    ".tar": "it is a tar archive; unpack it first",
}
ZARR = f"it is a Zarr store; read it with zarr, and {_SAVE}, named by their paths in the store"


def check_start(path: Path, start: bytes) -> None:
    """Refuses a file of a known format that import does not read, and says how to convert it."""
    causes = [cause for first, cause in _BY_START.items() if start.startswith(first)]
    # A shard of a TFRecord is named like train.tfrecord-00000-of-00008.
    suffixes = [suffix.lower().partition("-")[0] for suffix in reversed(path.suffixes)]
    causes += [_BY_SUFFIX[suffix] for suffix in suffixes[:1] if suffix in _BY_SUFFIX]
    if not start:
        raise InvalidInput("it is empty")
    if causes:
        raise InvalidInput(causes[0])


def check_archive(entries: Collection[str]) -> None:
    """Refuses a zip archive with these entries, unless it is one of plain arrays."""
    if _CPPRB_ENTRIES.issubset(entries):
        raise InvalidInput(
            f"it is from cpprb's save_transitions, {_PICKLED}. Load it with load_transitions, and "
            "save the buffer with numpy.savez(file, **buffer.get_all_transitions())"
        )
    if not entries or any(entry.endswith(".npy") for entry in entries):
        return
    if any(entry.endswith("/data.pkl") for entry in entries):
        raise InvalidInput(_TORCH)
    if any(entry.endswith((".zgroup", "zarr.json")) for entry in entries):
        raise InvalidInput(ZARR)
    if any(entry.lower().endswith(".npz") for entry in entries):
        raise InvalidInput("it is a zip of .npz files; unzip it, and import the folder of them")
    raise InvalidInput(f"it is a zip of other files than NumPy arrays, such as {min(entries)!r}")
