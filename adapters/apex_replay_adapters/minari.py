"""Minari's offline datasets, as steps."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Unpack

import numpy as np
from rich import progress as bars
from rich.console import Console

import apex_replay as ar
from apex_replay_adapters._extras import needing
from apex_replay_adapters._table import Access, Address, check_access, log

with needing("minari"):
    import minari

__all__ = ["import_dataset"]


def import_dataset(
    address: Address,
    dataset_or_id: Any,
    table: str = "replay",
    *,
    progress: Callable[[str, float, str], object] | None = None,
    **access: Unpack[Access],
) -> int:
    """Adds a dataset's episodes as a StepActor would write them. Returns the number of steps.

    Args:
        dataset_or_id: a MinariDataset, or the id of one that is on this machine.
        progress: as for `Client.import_from`. None shows a bar on a terminal or in a notebook.
        address, table, token, tls, timeout: as for apex_replay.Client.
    """
    check_access("import_dataset", access)
    dataset, done = _load(dataset_or_id), 0
    with (
        ar.Client(address, table=table, **access) as client,
        contextlib.nullcontext(progress) if progress else _bar() as show,
    ):
        before = client.info()
        for name, episode in enumerate(dataset.iterate_episodes()):
            try:
                if len(episode.rewards):
                    done += len(client.insert(_steps(episode), episode=name, ignore_ratio=True))
            except ar.ReplayError as error:
                why = str(error).removesuffix(".")
                outcome = f"The {done:,} steps of the episodes before it are imported."
                raise type(error)(f"episode {episode.id}: {why}. {outcome}") from None
            show("inserting", done / max(dataset.total_steps, 1), f"{done:,} steps")
        show("imported", 1.0, f"{done:,} steps of {len(dataset):,} episodes")
    if before.size + done > before.capacity:
        log.warning("trims keep only the newest %s, the capacity", f"{before.capacity:,}")
    return done


def _load(given: Any) -> Any:
    if isinstance(given, minari.MinariDataset):
        return given
    if not isinstance(given, str):
        raise ar.InvalidInput(f"the dataset is {given!r:.60}, but must be a MinariDataset or an id")
    try:
        return minari.load_dataset(given, download=False)
    except FileNotFoundError:
        raise ar.InvalidInput(
            f"there is no Minari dataset {given!r} on this machine; get it with `minari download`, "
            "or set MINARI_DATASETS_PATH"
        ) from None
    except (ValueError, OSError) as error:
        raise ar.InvalidInput(f"Minari cannot open {given!r}: {error}") from error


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
def _bar() -> Iterator[Callable[[str, float, str], object]]:
    console = Console(stderr=True)
    is_shown = console.is_terminal or console.is_jupyter
    with bars.Progress(console=console, transient=True, disable=not is_shown) as bar:
        task = bar.add_task("", total=1)
        yield lambda _, fraction, figures: bar.update(task, completed=fraction, description=figures)
