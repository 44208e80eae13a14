"""apex-replay status."""

import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

import apex_replay as ar
from apex_replay_cli import essentials, units
from apex_replay_cli.connection import Connection, connection_flags
from apex_replay_cli.essentials import Watch
from apex_replay_proto.monitor.advice import Needs
from apex_replay_proto.net import credentials
from apex_replay_proto.v1.monitor_pb2 import Rates

Report = dict[str, Any]
_Row = tuple[str, str, Callable[[Any], str]]

_INTERVAL_S = 1.0
_COUNT = "{:,.0f}".format
_ROWS: tuple[_Row, ...] = (
    ("items", "size", _COUNT),
    ("episodes", "episodes", _COUNT),
    ("stored", "size_bytes", units.size),
    ("on disk", "disk_bytes", units.size),
    ("inserted", "inserted", _COUNT),
    ("  a second, last 10 s", "inserted_per_s", _COUNT),
    ("sampled", "sampled", _COUNT),
    ("  a second, last 10 s", "sampled_per_s", _COUNT),
    ("replay ratio, all time", "replay_ratio", "{:.2f}".format),
    ("  last 10 s", "recent_replay_ratio", "{:.2f}".format),
    ("sample age", "sample_age_s", units.duration),
    ("max priority", "max_priority", "{:.4g}".format),
    ("trimmed", "trimmed", _COUNT),
    ("stale updates", "stale_updates", _COUNT),
    ("refusals", "refusals", _COUNT),
    ("process memory", "resident_bytes", units.size),
    ("kernels", "kernels", str),
)
_SHOWN_IF_ANY = ("episodes", "disk_bytes")
_SHARDS_SIDE_BY_SIDE = 4


@click.command("status")
@click.argument("address")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line a second.")
@click.option("--watch", is_flag=True, help="Keep showing it until Ctrl-C.")
@connection_flags(timeout_s=5.0)
def command(address: str, connection: Connection, as_json: bool, watch: bool) -> None:
    """Shows whether a table is healthy, and its sizes, rates and counters by shard and in total.

    Rates are means over the last 10 s, and the sample age is the mean of the last second. The
    replay ratio is given both for all items so far and for those 10 s. Without --watch, the exit
    status is 1 if a shard is down.
    """
    keywords = connection.keywords()
    has_token = bool(connection.token_file or os.environ.get(credentials.TOKEN_VARIABLE))
    needs = Needs(has_token, keywords["tls"] is not None, connection.tls_cert is not None)
    with ar.Client(address, **keywords) as client:
        reports = _reports(client, address, connection.table, needs, is_watching=watch)
        console = Console()
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for report in reports:
                    live.update(_view(report, is_short=True), refresh=True)
        for report in reports:
            if as_json:
                click.echo(_json(report, indent=None if watch else 2))
            else:
                console.print(_view(report))
            if not watch:
                raise SystemExit(0 if all(shard["up"] for shard in report["shards"]) else 1)


def _reports(
    client: ar.Client, address: str, table: str, needs: Needs, is_watching: bool
) -> Iterator[Report]:
    before = client.info()
    watch = Watch(client, address, needs)
    while True:
        time.sleep(_INTERVAL_S)
        try:
            now = client.info()
        except (ar.Unavailable, ar.ReplayTimeout) as error:
            if not is_watching:
                raise
            yield {"table": table, "error": str(error)}
            continue
        seen = watch.essentials()
        yield {"table": table} | _summary(before, now, seen["_rates_by_shard"]) | seen
        before = now


def _summary(before: ar.TableInfo, now: ar.TableInfo, rates: list[Rates]) -> Report:
    """`now`, with each shard's rates, and the mean sample age since `before`."""
    changes = [
        (rate.inserted_per_s, rate.sampled_per_s, *_draws(old, new))
        for rate, old, new in zip(rates, before.shards, now.shards, strict=True)
    ]
    total = tuple(sum(column) for column in zip(*changes, strict=True))
    report = dataclasses.asdict(now)
    for part, (inserted_per_s, sampled_per_s, sampled, age_s) in zip(
        [*report["shards"], report], [*changes, total], strict=True
    ):
        part["inserted_per_s"], part["sampled_per_s"] = inserted_per_s, sampled_per_s
        part["recent_replay_ratio"] = sampled_per_s / inserted_per_s if inserted_per_s else None
        part["replay_ratio"] = part["sampled"] / part["inserted"] if part["inserted"] else None
        part["sample_age_s"] = age_s / sampled if sampled else None
        del part["total_sample_age_s"]
    report["resident_bytes"] = sum(shard.resident_bytes for shard in now.shards)
    return report


def _draws(before: ar.ShardInfo, now: ar.ShardInfo) -> tuple[float, float]:
    """How many items were drawn in between, and the sum of their ages."""
    change = now.sampled - before.sampled, now.total_sample_age_s - before.total_sample_age_s
    # After a fault or a clear() the counters are not comparable.
    return change if before.up and min(change) >= 0 else (0, 0)


def _json(report: Report, indent: int | None) -> str:
    public = {name: value for name, value in report.items() if not name.startswith("_")}
    return json.dumps(public, indent=indent)


def _view(report: Report, is_short: bool = False) -> Group:
    """The short one is for a screen that is drawn over, and may be 24 lines high."""
    # Text is never read as markup, whatever a name or an address holds.
    if "error" in report:
        return Group(Text(f"table {report['table']}: {report['error']}", "red"))
    state = "ready" if report["ready"] else f"below min_size {report['min_size']:,}"
    up, shards = sum(shard["up"] for shard in report["shards"]), len(report["shards"])
    where = (
        f"of a capacity of {report['capacity']:,}"
        if up == shards
        else f"on {up} of {shards} shards"
    )
    heading = f"table {report['table']}: {report['size']:,} items {where}, {state}"
    columns = [("total" if up == shards else "shards up", report)] + [
        (f"shard {index}", shard) for index, shard in enumerate(report["shards"])
    ]
    rows = [row for row in _ROWS if row[1] not in _SHOWN_IF_ANY or report.get(row[1])]
    step = _SHARDS_SIDE_BY_SIDE + 1
    return Group(
        *essentials.verdict(report),
        Text(heading, "bold"),
        Text(_pace(report)),
        essentials.facts(report),
        essentials.pictures(report),
        *(_grid(columns[start : start + step], rows) for start in range(0, len(columns), step)),
        *(
            Text(f"{name} is at {part['address']}" + ("" if part["up"] else ", and DOWN"))
            for name, part in columns[1:]
            if not (is_short and part["up"])
        ),
    )


def _pace(report: Report) -> str:
    ratio = report["samples_per_insert"]
    return (f"keeping {ratio:g} samples per insert; " if ratio else "") + {
        "actors": "actors are waiting for learners",
        "learners": "learners are waiting for actors",
        None: "neither side is waiting",
    }[report["waiting"]]


def _grid(columns: list[tuple[str, Report]], rows: list[_Row]) -> Table:
    grid = Table("", box=None, pad_edge=False)
    for name, part in columns:
        style = "bold" if part.get("up", True) else "red"
        grid.add_column(name, justify="right", header_style=style, overflow="fold")
    for label, key, spell in rows:
        values = [part.get(key) if part.get("up", True) else None for _, part in columns]
        grid.add_row(label, *(Text("-" if value is None else spell(value)) for value in values))
    return grid
