"""What `status` shows as the status page does: the verdict, the histograms and the actors."""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from apex_replay_cli import units

_BINS_PER_DOUBLING = 4  # in the histograms
_BARS = " ▁▂▃▄▅▆▇█"
WIDTH = 24
_STYLES = {"failing": "red", "warning": "yellow", "idle": "blue", "healthy": "green"}


def verdict(report: dict[str, Any]) -> Iterator[Text]:
    for finding in report["findings"]:
        title = (f"{finding['title']}.", f"bold {_STYLES[finding['level']]}")
        yield Text.assemble(title, " ", printable(finding["detail"].strip()))
    for purpose, code in report["first_steps"]:
        yield Text.assemble(f"{purpose}:\n", (textwrap.indent(code, "  "), "cyan"))


def reasons(report: dict[str, Any]) -> Iterator[Text]:
    """What learners wait for, unless the verdict says it, and what leaves."""
    for reason in report["waiting_for"]:
        if not any(reason in finding["detail"] for finding in report["findings"]):
            yield Text(f"a learner is waiting for {printable(reason)}")
    yield Text(report["leaving"])


def pictures(report: dict[str, Any], rates: Sequence[tuple[float, float]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    if Console().options.ascii_only:
        return grid
    for label, own in zip(("inserts", "samples"), zip(*rates, strict=True), strict=True):
        if len(own) > 1:
            grid.add_row(label, _bars(own), f"up to {units.rate(max(own))} a second")
    if histogram := report["priority_histogram"]:
        grid.add_row("priorities", *_spread(histogram, lambda edge: units.real(edge, 2)))
    if histogram := report["sample_age_histogram"]:
        grid.add_row("sample ages", *_spread(histogram, units.duration))
    return grid


def facts(report: dict[str, Any]) -> Text:
    parts = [f"{report['actors']:,} actor{'s' * (report['actors'] != 1)}"]
    if (age_s := report["oldest_actor_params_age_s"]) is not None:
        parts[0] += f", on params up to {units.duration(age_s)} old"
    if effective := report["effective_sample_size"]:
        parts.append(f"effective sample size {effective:,.0f}")
    return Text("; ".join(parts))


def _spread(histogram: list[dict[str, float]], spell: Callable[[float], str]) -> tuple[Text, str]:
    """Bars on a logarithmic axis, and its range. Zeros join the first bar."""
    edges = [row["up_to"] for row in histogram]
    low, high = min(filter(None, edges), default=1.0), max(edges) or 1.0
    span = round(_BINS_PER_DOUBLING * math.log2(high / low)) + 1
    merged = -(-span // WIDTH)
    heights = [0.0] * -(-span // merged)
    for row in histogram:
        place = round(_BINS_PER_DOUBLING * math.log2(max(row["up_to"], low) / low))
        heights[place // merged] += row["items"]
    return _bars(
        heights
    ), f"{spell(edges[0] * 2 ** (-1 / _BINS_PER_DOUBLING))} to {spell(edges[-1])}"


def _bars(heights: Sequence[float]) -> Text:
    top = max(heights) or 1
    return Text("".join(_BARS[math.ceil(8 * (h / top))] for h in heights).ljust(WIDTH), "cyan")


def printable(text: str) -> str:
    """Clients choose names of actors and fields, which could hold commands for the terminal."""
    return "".join(char if char.isprintable() else "?" for char in text)
