"""The table behind a framework's buffer: its options, and the rules for one that is shared."""

import contextlib
import logging
import math
import numbers
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

import apex_replay as ar
from apex_replay_server import Local

log = logging.getLogger("apex_replay")

# Another trainer's load counts as over once the table has not grown for this long.
_STILL_S = 3.0
_POLL_S = 0.05
# The adapters know how these draw. With an alpha of 0, each gives all items the same chance.
_KNOWN_SAMPLERS = ("uniform", "proportional", "rank")

Address = str | Sequence[str] | Local


class Access(TypedDict, total=False):
    """The keywords that every client takes beside `table`."""

    token: str | os.PathLike[str] | ar.Client | None
    tls: ar.TLS | str | os.PathLike[str] | bool | None
    timeout: float | None


def check_access(owner: str, access: Access) -> None:
    for name in access.keys() - Access.__optional_keys__:
        raise ar.InvalidInput(f"{owner} has no option {name!r}")


def fit_to_pickle(access: Access) -> Access:
    """The same access, with a token that was given as text held by a client that never connects.

    A client keeps its token out of files, and passes it only to copies and to child processes.
    """
    if isinstance(token := access.get("token"), str):
        return {**access, "token": ar.Client("localhost", token=token)}
    return access


def own_options(capacity: int, alpha: float, epsilon: float) -> dict[str, Any]:
    """Of a table that is a plain ring, as the frameworks' own buffers are."""
    return {"capacity": capacity, "hard_capacity": capacity, **sampling_options(alpha, epsilon)}


def sampling_options(alpha: float, epsilon: float) -> dict[str, Any]:
    if not alpha:
        return {"sampler": "uniform"}
    return {"sampler": "proportional", "alpha": alpha, "epsilon": epsilon}


def alpha_of(info: ar.TableInfo) -> float:
    """0 if priorities do not matter to the table's draws. Refuses one that is no plain buffer."""
    sampler = info.options["sampler"]
    if sampler == "fifo":
        raise ar.InvalidInput(
            "the table is a queue (sampler 'fifo'), from which nothing is redrawn"
        )
    if sampler not in _KNOWN_SAMPLERS:
        raise ar.InvalidInput(
            f"the table has the sampler {sampler!r}, but this buffer needs one that draws "
            f"uniformly or by priority; use a table with one of {', '.join(_KNOWN_SAMPLERS)}"
        )
    if max_uses := info.options["max_uses"]:
        raise ar.InvalidInput(
            f"the table has max_uses={max_uses}, but this buffer draws steps that must stay for "
            "their neighbours' sake; use a table without max_uses"
        )
    if (evict := info.options["evict"]) != "oldest":
        raise ar.InvalidInput(
            f"the table has evict={evict!r}, but this buffer needs its steps to leave in order; "
            "use a table with evict='oldest'"
        )
    return 0.0 if sampler == "uniform" else float(info.options["alpha"])


def check_shared(
    client: ar.Client, capacity: int | None, alpha: float | None, slack: int = 1
) -> None:
    """A shared table keeps its own options. None stands for no wish.

    Capacities that differ by less than `slack` count as equal.
    """
    info = client.info()
    options, its_alpha = info.options, alpha_of(info)
    if alpha is not None and alpha != its_alpha:
        raise ar.InvalidInput(
            f"alpha is {alpha:g}, but the shared table draws with {its_alpha:g}; give that, or "
            f"start its service with --alpha {alpha:g} and a sampler other than 'uniform'"
        )
    if capacity is not None and abs(capacity - options["capacity"]) >= slack:
        log.warning(
            "the buffer was given a size of %s, but the shared table's own capacity of %s applies",
            f"{capacity:,}",
            f"{options['capacity']:,}",
        )


def stands_for_checkpoint(client: ar.Client, steps: int, timeout_s: float | None) -> bool:
    """Whether a shared table has a checkpoint's worth of steps, or gets them from another's load.

    That is so if it has outlived its trainer. It is not if it was emptied, as by a restart, and
    writers have only begun to fill it. Trainers save at different times, so half is enough.
    """
    enough = min(steps, client.info().capacity) / 2
    started = changed = time.monotonic()
    last_size = 0
    while (size := client.info().size) < enough:
        now = time.monotonic()
        # An empty table that refused the import is claimed by a load that has yet to insert.
        if size != last_size or not size:
            last_size, changed = size, now
        if now - changed > _STILL_S or now - started > (timeout_s or math.inf):
            return False
        time.sleep(_POLL_S)
    log.warning(
        "the checkpoint's items are not loaded, since the shared table has items; clear the "
        "table first to go back to these"
    )
    return True


def export_bytes(client: ar.Client) -> bytes:
    """The table as an .npz file; or nothing, if it is empty."""
    if not client.info().size:
        return b""
    with tempfile.TemporaryDirectory() as folder:
        client.export_to(path := Path(folder, "table.npz"))
        return path.read_bytes()


@contextlib.contextmanager
def as_file(saved: Path | bytes) -> Iterator[Path]:
    if isinstance(saved, Path):
        yield saved
        return
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "checkpoint.npz")).write_bytes(saved)
        yield path


def check_number(name: str, value: Any, most: float) -> None:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= most):
        raise ar.InvalidInput(f"{name} is {value!r:.60}, but must be a number from 0 to {most}")
