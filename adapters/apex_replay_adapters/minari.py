"""Minari's offline datasets, as steps."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, Unpack, runtime_checkable

import numpy as np
from rich import progress as bars
from rich.console import Console

import apex_replay as ar
from apex_replay_adapters._extras import needing
from apex_replay_adapters._table import Access, Address, check_access
from apex_replay_server import Local

with needing("minari"):
    import minari

__all__ = ["import_dataset"]

# The episodes go into files of about this many steps or bytes, and only one file is in memory.
_FILE_STEPS, _FILE_BYTES = 1 << 20, 64 << 20

Progress = Callable[[str, float, str], object]


@runtime_checkable
class _Buffer(Protocol):
    """An sb3.ReplayBuffer, which cannot be imported without that extra."""

    @property
    def client(self) -> ar.Client: ...

    def _recorded_steps(self, steps: dict[str, Any], action_space: Any) -> dict[str, Any]: ...

    def _count_recorded(self, steps: int) -> None: ...


def import_dataset(
    address: Address | _Buffer,
    dataset_or_id: Any,
    table: str = "replay",
    *,
    keep_newest: bool = False,
    progress: Progress | None = None,
    **access: Unpack[Access],
) -> int:
    """Adds a dataset's episodes as a StepActor would write them. Returns the number of steps.

    All are read and checked first, so a bad one changes nothing.

    Args:
        address: as for apex_replay.Client; or an SB3 model's `replay_buffer`, whose table gets the
            steps as that model stores them: with scaled actions, and images' channels first.
        dataset_or_id: a MinariDataset, or the id of one that is on this machine.
        keep_newest: as for `Client.import_from`.
        progress: likewise. None shows a bar on a terminal or in a notebook.
        table, token, tls, timeout: as for apex_replay.Client.
    """
    check_access("import_dataset", access)
    dataset = _load(dataset_or_id)
    with contextlib.ExitStack() as stack:
        if isinstance(address, _Buffer):
            if access or table != "replay":
                raise ar.InvalidInput(
                    "a buffer has its own table, token, tls and timeout; give none"
                )
            buffer, client = address, address.client
        else:
            buffer, client = None, stack.enter_context(ar.Client(address, table=table, **access))
        priority = client.info().max_priority or 1.0  # as for any new step
        show = progress or stack.enter_context(_bar())
        folder = stack.enter_context(TemporaryDirectory())
        files, steps = _write_files(dataset, buffer, priority, folder, show)
        kept = _import_files(client, files, dataset.id, keep_newest, show) if files else 0
        if buffer is not None:
            buffer._count_recorded(kept)
        count = f"the newest {kept:,} of {steps:,}" if kept < steps else f"{steps:,}"
        show("imported", 1.0, f"{count} steps of {len(dataset):,} episodes")
    return kept


def _load(given: Any) -> Any:
    if isinstance(given, minari.MinariDataset):
        return given
    if not isinstance(given, str):
        raise ar.InvalidInput(f"the dataset is {given!r:.60}, but must be a MinariDataset or an id")
    with _reading(repr(given)), contextlib.suppress(FileNotFoundError):
        return minari.load_dataset(given, download=False)
    raise ar.InvalidInput(
        f"there is no Minari dataset {given!r} on this machine; get it with `minari download`, "
        "or set MINARI_DATASETS_PATH"
    )


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """Minari and the libraries under it raise errors of every kind for a damaged file."""
    try:
        yield
    except Exception as error:
        raise ar.InvalidInput(
            f"Minari cannot read {what} ({type(error).__name__}: {error}); if the dataset is "
            "damaged, download it again. Nothing was imported."
        ) from error


def _write_files(
    dataset: Any, buffer: _Buffer | None, priority: float, folder: str, show: Progress
) -> tuple[list[Path], int]:
    """Returns exports of the episodes, which keep tuples and text, and their number of steps."""
    files: list[Path] = []
    episodes, count, total = dataset.iterate_episodes(), len(dataset), 0
    with Local(capacity=_FILE_STEPS, epsilon=0) as scratch, ar.Client(scratch) as client:
        for done, name in enumerate(dataset.episode_indices, start=1):
            with _reading(f"episode {name} of {dataset.id!r}"):
                episode = next(episodes)
                length = len(episode.rewards)
            before = client.info()
            size = before.size + length
            if size > before.capacity:
                scratch.configure(capacity=size)
            if length:
                with _naming(name):
                    steps = _steps(episode)
                    if buffer is not None:
                        steps = buffer._recorded_steps(steps, dataset.action_space)
                    client.insert(steps, priority, episode=done)
            if size and (done == count or size >= _FILE_STEPS or before.size_bytes >= _FILE_BYTES):
                files.append(Path(folder, f"{len(files)}.npz"))
                if client.export_to(files[-1]) != size:
                    raise ar.InvalidInput(f"episode {name} is too large for this machine's memory")
                client.clear()
            total += length
            show("reading", done / count, f"{total:,} steps")
    return files, total


@contextlib.contextmanager
def _naming(episode: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError) as error:  # ours, or NumPy's for a wrong array
        why = str(error).removesuffix(".")
        raise ar.InvalidInput(f"episode {episode}: {why}. Nothing was imported.") from None


def _import_files(
    client: ar.Client, files: list[Path], name: str, keep_newest: bool, show: Progress
) -> int:
    def show_phases(phase: str, fraction: float, figures: str) -> None:
        if phase != "imported":
            show(phase, fraction, figures)

    try:
        return client.import_from(files, keep_newest=keep_newest, progress=show_phases)
    except ar.InvalidInput as error:
        message = str(error)
        for file in files:  # of which the user knows nothing
            message = message.replace(str(file), repr(name))
        raise ar.InvalidInput(message) from None


def _steps(episode: Any) -> dict[str, Any]:
    with np.errstate(over="ignore"):
        reward = np.asarray(episode.rewards, np.float32)
    if not np.isfinite(reward).all():
        step = np.argwhere(~np.isfinite(reward))[0, 0]
        raise ar.InvalidInput(f"step {step} has the reward {episode.rewards[step]}")
    terminated = np.array(episode.terminations, np.bool_).reshape(len(reward))
    truncated = np.array(episode.truncations, np.bool_).reshape(len(reward))
    truncated[-1] |= not terminated[-1]
    return {
        "obs": _rows(episode.observations, slice(-1)),
        "action": _rows(episode.actions, slice(None)),
        "reward": reward.reshape(-1) if reward.size == len(reward) else reward,
        "next_obs": _rows(episode.observations, slice(1, None)),
        "terminated": terminated,
        "truncated": truncated,
        "step_discount": np.ones(len(reward), np.float32),
    }


def _rows(nest: Any, rows: slice) -> Any:
    """A Tuple space gives a tuple of columns, and a Text space a list of str."""
    if isinstance(nest, dict):
        return {key: _rows(part, rows) for key, part in nest.items()}
    return tuple(_rows(part, rows) for part in nest) if isinstance(nest, tuple) else nest[rows]


@contextlib.contextmanager
def _bar() -> Iterator[Progress]:
    console = Console(stderr=True)
    is_shown = console.is_terminal or console.is_jupyter
    with bars.Progress(console=console, transient=True, disable=not is_shown) as bar:
        task = bar.add_task("", total=1)
        yield lambda _, fraction, figures: bar.update(task, completed=fraction, description=figures)
