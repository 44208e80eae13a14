"""What `status` shares with the status page: the verdict, the histograms and the actors."""

import dataclasses
import math
import textwrap
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import apex_replay as ar
from apex_replay_cli import units
from apex_replay_proto.monitor import advice, bins, health
from apex_replay_proto.monitor.history import History, Look
from apex_replay_proto.monitor.report import rates_by_shard, report_of
from apex_replay_proto.v1 import monitor_pb2

_TIMEOUT_S = 3.0
_BARS = " ▁▂▃▄▅▆▇█"
_WIDTH = 24
_STYLES = {"failing": "red", "warning": "yellow", "idle": "blue", "healthy": "green"}


class Watch:
    """Owns the recent figures of one table, for `status`. One thread uses it."""

    def __init__(self, client: ar.Client, address: str, needs: advice.Needs) -> None:
        """The client must have found its service."""
        self._cluster, self._address, self._needs = client._cluster, address, needs
        self._history = History(self._cluster.settings)
        self._recent_rates = deque[tuple[float, float]](maxlen=_WIDTH)  # inserts and samples
        self._look()

    def essentials(self) -> dict[str, Any]:
        history = self._look()
        report = report_of(history)
        findings = health.findings(history, report)
        self._recent_rates.append((report.inserted_per_s or 0, report.sampled_per_s or 0))
        ages_s = [actor.params_age_s for actor in report.actors if actor.params_age_s is not None]
        start = advice.first_steps(
            self._address, self._cluster.table, history.settings, self._needs
        )
        return {
            "health": findings[0].level,
            "findings": [dataclasses.asdict(finding) for finding in findings],
            "effective_sample_size": report.effective_sample_size,
            "sample_age_p50_s": report.age_p50_s,
            "sample_age_p99_s": report.age_p99_s,
            "actors": report.actor_count,
            "params_age_s": report.params_age_s,
            "oldest_actor_params_age_s": max(ages_s, default=None),
            "priority_histogram": _histogram(report.item_bins),
            "sample_age_histogram": _histogram(report.age_bins),
            "_first_steps": start if findings[0].title == health.NO_ITEMS else [],
            "_rates_by_shard": [each or monitor_pb2.Rates() for each in rates_by_shard(history)],
            "_inserted_per_s": [inserted for inserted, _ in self._recent_rates],
            "_sampled_per_s": [sampled for _, sampled in self._recent_rates],
        }

    def _look(self) -> History:
        cluster, looks = self._cluster, []
        request = monitor_pb2.ObserveRequest(tables=[cluster.table])
        calls = {s: s.transport.observe(request, _TIMEOUT_S) for s in cluster.shards if s.is_up}
        for link in cluster.shards:
            try:
                answer = calls[link].result() if link in calls else link.problem or "it is silent"
            except ar.ReplayError as error:
                answer = str(error)
            looks.append(Look.of(str(link.address), answer, cluster.table))
        self._history.settings = cluster.settings  # a restart may have changed them
        self._history.add(looks, time.time())
        return self._history


def _histogram(counts: dict[int, int]) -> list[dict[str, float]]:
    """The bins that are not empty. Each holds the values from 2 ** -0.25 times its edge."""
    return [
        {"up_to": bins.upper_edge(number) if number > bins.LOWEST else 0.0, "items": count}
        for number, count in sorted(counts.items())
    ]


def verdict(report: dict[str, Any]) -> Iterator[Text]:
    for finding in report["findings"]:
        title = (f"{finding['title']}.", f"bold {_STYLES[finding['level']]}")
        yield Text.assemble(title, " ", _printable(finding["detail"].strip()))
    for purpose, code in report["_first_steps"]:
        yield Text.assemble(f"{purpose}:\n", (textwrap.indent(code, "  "), "cyan"))


def pictures(report: dict[str, Any]) -> Table:
    grid = Table.grid(padding=(0, 2))
    if Console().options.ascii_only:
        return grid
    for label, rates in (("inserts", "_inserted_per_s"), ("samples", "_sampled_per_s")):
        if len(report[rates]) > 1:
            grid.add_row(label, _bars(report[rates]), f"up to {max(report[rates]):,.0f} a second")
    if histogram := report["priority_histogram"]:
        grid.add_row("priorities", *_spread(histogram, "{:.2g}".format))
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
    span = round(bins.PER_DOUBLING * math.log2(high / low)) + 1
    merged = -(-span // _WIDTH)
    heights = [0.0] * -(-span // merged)
    for row in histogram:
        place = round(bins.PER_DOUBLING * math.log2(max(row["up_to"], low) / low))
        heights[place // merged] += row["items"]
    return _bars(heights), f"{spell(edges[0] * bins.upper_edge(-1))} to {spell(edges[-1])}"


def _bars(heights: list[float]) -> Text:
    top = max(heights) or 1
    return Text("".join(_BARS[math.ceil(8 * (h / top))] for h in heights).ljust(_WIDTH), "cyan")


def _printable(text: str) -> str:
    """An actor names itself, and could otherwise send commands to the terminal."""
    return "".join(char if char.isprintable() else "?" for char in text)
