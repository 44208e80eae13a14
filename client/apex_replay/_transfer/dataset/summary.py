"""Tells the user what an import has done, and what it has made of the files."""

from collections.abc import Iterator

from apex_replay._transfer.dataset.dataset import Dataset
from apex_replay_core.codec.schema import listed
from apex_replay_core.windows import STEP_FIELDS

# A Dataset's counts of the rows that are not imported.
_LEFT_OUT_ROWS = {
    "resets": "rows of resets are left out",
    "unfinished": "last steps are left out, having no next observation and not being terminated",
    "unfilled": "rows at the buffer's end are left out, never having been filled",
}


def left_out(dataset: Dataset) -> Iterator[str]:
    """A line for each reason why entries or rows of the files are not imported."""
    for reason, names in {
        ", having no rows": dataset.without_rows,
        ", being no part of a step": dataset.left_out,
        ", being in video files": dataset.videos,
        " by --skip": dataset.skipped_by_prefix and dataset.skipped,
    }.items():
        if names:
            yield f"left out{reason}: {listed(names)}"
    for name, text in _LEFT_OUT_ROWS.items():
        if dataset.counts[name]:
            yield f"{dataset.counts[name]:,} {text}"


def summary(dataset: Dataset, items: int, kept: int, pushed_out: int) -> str:
    """It follows the word "imported". Any further lines are indented."""
    sources = " or ".join(
        f"the priorities in {name!r}" if name else "the highest priority"
        for name in dataset.priorities or [None]
    )
    files = f" from {len(dataset.files):,} files" if len(dataset.files) > 1 else ""
    episodes = dataset.counts["episodes"]
    what = f"steps of {episodes:,} episodes" if episodes else "items"
    count = f"the newest {kept:,} of {items:,}" if kept < items else f"{items:,}"
    loss = f"; {pushed_out:,} older items were pushed out" if pushed_out else ""
    return "\n  ".join([f"{count} {what}{files}, with {sources}{loss}", *_details(dataset)])


def _details(dataset: Dataset) -> Iterator[str]:
    if renamed := [f"{old!r} as {new!r}" for old, new in dataset.renamed.items()]:
        yield f"read {', '.join(renamed[:20])}{' and more' if len(renamed) > 20 else ''}"
    if breaks := dataset.counts["breaks"]:
        yield f"{breaks:,} episodes end with no flag, where the next row does not follow on"
    if dataset.fields and dataset.counts["episodes"]:
        names = {*dataset.fields.schema.nest.names, "truncated"}
        if missing := [name for name in STEP_FIELDS if name not in names]:
            yield f"the steps give Sequence windows; NStep would also need {', '.join(missing)}"
