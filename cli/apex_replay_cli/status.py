"""apex-replay status."""

import json
from collections import deque
from collections.abc import Callable
from typing import Any

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

import apex_replay as ar
from apex_replay_cli import essentials, units
from apex_replay_cli.connection import Connection, connection_flags

Report = dict[str, Any]
_Row = tuple[str, str, Callable[[Any], str]]

_COUNT = "{:,.0f}".format
_ROWS: tuple[_Row, ...] = (
    ("items", "size", _COUNT),
    ("episodes", "episodes", _COUNT),
    ("stored", "size_bytes", units.size),
    ("  in memory", "memory_bytes", units.size),
    ("  only on disk", "cold_bytes", units.size),
    ("on disk", "disk_bytes", units.size),
    ("inserted", "inserted", _COUNT),
    ("  a second, last 10 s", "inserted_per_s", units.rate),
    ("sampled", "sampled", _COUNT),
    ("  a second, last 10 s", "sampled_per_s", units.rate),
    ("replay ratio, all time", "replay_ratio", units.rate),
    ("  last 10 s", "recent_replay_ratio", units.rate),
    ("sample age", "sample_age_s", units.duration),
    ("max priority", "max_priority", units.real),
    ("trimmed", "trimmed", _COUNT),
    ("deleted", "deleted", _COUNT),
    ("stale updates", "stale_updates", _COUNT),
    ("refusals", "refusals", _COUNT),
    ("restarts", "restarts", _COUNT),
    ("  items lost", "lost_items", _COUNT),
    ("process memory", "resident_bytes", units.size),
    ("kernels", "kernels", str),
)
# These rows are shown only if the figure that each names is above 0.
_SHOWN_IF_ANY = {name: name for name in ("episodes", "cold_bytes", "disk_bytes", "deleted")}
_SHOWN_IF_ANY |= {"memory_bytes": "cold_bytes", "restarts": "restarts", "lost_items": "restarts"}
_SHARDS_SIDE_BY_SIDE = 4


@click.command("status")
@click.argument("address")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line a second.")
@click.option("--watch", is_flag=True, help="Keep showing it until Ctrl-C.")
@connection_flags(timeout_s=5.0)
def command(address: str, connection: Connection, as_json: bool, watch: bool) -> None:
    """Shows whether a table is healthy, and its sizes, rates and counters by shard and in total.

    Rates are means over the last 10 s, and the sample age is the mean of the last second. The
    replay ratio is given both for all items so far and for those 10 s. Without --watch, it ends
    with each table's fields and options, and the exit status is 1 if a shard is down.
    """
    with ar.Client(address, **connection.keywords()) as client:
        reports, console = client.watch(), Console()
        rates = deque[tuple[float, float]](maxlen=essentials.WIDTH)
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for report in reports:
                    live.update(_view(report, rates, is_short=True), refresh=True)
        for report in reports:
            if "error" in report and not watch:
                raise ar.Unavailable(report["error"])
            if as_json:
                click.echo(json.dumps(report, indent=None if watch else 2))
            else:
                console.print(_view(report, rates))
            if not watch:
                break
        for table in () if as_json else client.tables():
            with ar.Client(address, **connection.keywords(table)) as other:
                console.print(_contents(table, other.info()))
    raise SystemExit(0 if all(shard["up"] for shard in report["shards"]) else 1)


def _contents(table: str, info: ar.TableInfo) -> Group:
    """A table's fields and options."""
    grid = Table.grid(padding=(0, 2))
    for name, (dtype, shape) in info.fields.items():
        sides = ", ".join("any" if side is None else str(side) for side in shape)
        grid.add_row(*map(Text, ("", name, dtype.name, f"({sides})" if shape else "")))
    options = {name: value for name, value in info.options.items() if value is not None}
    spelled = ", ".join(
        f"{name} {value if isinstance(value, str) else format(value, ',')}"
        for name, value in options.items()
    )
    fields = "fields" if info.fields else "no fields until its first insert"
    return Group(Text(f"\ntable {table}: {fields}", "bold"), grid, Text(f"options: {spelled}"))


def _view(report: Report, rates: deque[tuple[float, float]], is_short: bool = False) -> Group:
    """The short one is for a screen that is drawn over, and may be 24 lines high.

    It adds the report's inserts and samples a second to the earlier `rates`.
    """
    # Text is never read as markup, whatever a name or an address holds.
    if "error" in report:
        return Group(Text(f"table {report['table']}: {report['error']}", "red"))
    rates.append((report["inserted_per_s"], report["sampled_per_s"]))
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
    rows = [
        row for row in _ROWS if row[1] not in _SHOWN_IF_ANY or report.get(_SHOWN_IF_ANY[row[1]])
    ]
    step = _SHARDS_SIDE_BY_SIDE + 1
    return Group(
        *essentials.verdict(report),
        Text(heading, "bold"),
        Text(_pace(report)),
        essentials.facts(report),
        essentials.pictures(report, rates),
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
