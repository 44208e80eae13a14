"""apex-replay status."""

import contextlib
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

import apex_replay as ar
from apex_replay_cli import essentials, units
from apex_replay_cli.connection import DEFAULT_TABLE, Connection, connection_flags

Report = dict[str, Any]
_Rates = deque[tuple[float, float]]  # a table's inserts and samples a second, in its last reports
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
    ("used up", "used_up", _COUNT),
    ("deleted", "deleted", _COUNT),
    ("written", "written", _COUNT),
    ("stale writes", "stale_writes", _COUNT),
    ("stale updates", "stale_updates", _COUNT),
    ("refusals", "refusals", _COUNT),
    ("restarts", "restarts", _COUNT),
    ("  items lost", "lost_items", _COUNT),
    ("process memory", "resident_bytes", units.size),
    ("kernels", "kernels", str),
)
# These rows are shown only if the figure that each names is above 0.
_SHOWN_IF_ANY = {name: name for name in ("episodes", "cold_bytes", "disk_bytes", "deleted")}
_SHOWN_IF_ANY |= {name: name for name in ("used_up", "written", "stale_writes")}
_SHOWN_IF_ANY |= {"memory_bytes": "cold_bytes", "restarts": "restarts", "lost_items": "restarts"}
_SIDE_BY_SIDE = 5
# The rows for several tables on a screen that is drawn over.
_OVERVIEW = ("size", "size_bytes", "inserted", "inserted_per_s", "sampled", "sampled_per_s")


@click.command("status")
@click.argument("address")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line a second.")
@click.option("--watch", is_flag=True, help="Keep showing it until Ctrl-C.")
@click.option("--table", "only", metavar="NAME", help="Show only this table.")
@connection_flags(timeout_s=5.0, has_table=False)
def command(
    address: str, connection: Connection, only: str | None, as_json: bool, watch: bool
) -> None:
    """Shows whether each table is healthy, and its sizes, rates and counters by shard and in total.

    Rates are means over the last 10 s, and the sample age is the mean of the last second. The
    replay ratio is given both for all items so far and for those 10 s. Without --watch, it also
    shows the fields and options, and the exit status is 1 if a shard is down.

    The JSON is the report of the table "replay", or else of the first by name. The reports of the
    others are in its "other_tables".
    """
    console = Console()
    rates = defaultdict[str, _Rates](lambda: deque(maxlen=essentials.WIDTH))
    with _reports(address, connection, only) as each_second:
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for reports in each_second:
                    live.update(_screen(reports, rates[reports[0]["table"]]), refresh=True)
        for reports in each_second:
            errors = [report["error"] for report in reports if "error" in report]
            if errors and not watch:
                raise ar.Unavailable(errors[0])
            if as_json:
                whole = reports[0] if only else reports[0] | {"other_tables": reports[1:]}
                click.echo(json.dumps(whole, indent=None if watch else 2))
            else:
                for report in reports:
                    if len(reports) > 1:
                        console.rule(Text(report["table"], "bold"), style="dim")
                    console.print(_view(report, rates[report["table"]]))
                    if not watch:
                        console.print(_contents(report))
            if not watch:
                break
    is_up = all(shard["up"] for report in reports for shard in report["shards"])
    raise SystemExit(0 if is_up else 1)


@contextlib.contextmanager
def _reports(
    address: str, connection: Connection, only: str | None
) -> Iterator[Iterator[list[Report]]]:
    """Once a second, a report of `only`, or of each table that the service has now."""
    with contextlib.ExitStack() as stack:
        if only:
            tables = [only]
        else:
            with ar.Client(address, **connection.keywords()) as client:
                tables = sorted(client.tables(), key=lambda table: table != DEFAULT_TABLE)
        # Each report takes a second, so all are made at once. The clients close before the pool
        # does, which ends any call that its threads are in.
        pool = stack.enter_context(ThreadPoolExecutor(len(tables)))
        watches = [
            stack.enter_context(ar.Client(address, **connection.keywords(table))).watch()
            for table in tables
        ]
        yield iter(lambda: list(pool.map(next, watches)), None)


def _contents(report: Report) -> Group:
    """A table's fields and options."""
    grid = Table.grid(padding=(0, 2))
    for name, field in report["fields"].items():
        sides = ", ".join("any" if side is None else str(side) for side in field["shape"])
        cells = ("", essentials.printable(name), field["dtype"], f"({sides})" if sides else "")
        grid.add_row(*map(Text, cells))
    options = {name: value for name, value in report["options"].items() if value is not None}
    spelled = ", ".join(f"{name} {_spelled(value)}" for name, value in options.items())
    fields = "fields" if report["fields"] else "no fields until its first insert"
    heading = Text(f"\ntable {report['table']}: {fields}", "bold")
    return Group(heading, grid, Text(f"options: {spelled}"))


def _spelled(option: str | float | list[str]) -> str:
    if isinstance(option, list):
        return essentials.printable(",".join(option))
    return option if isinstance(option, str) else f"{option:,}"


def _screen(reports: list[Report], rates: _Rates) -> Group:
    """What is drawn over each second. Of several tables, it has only the verdicts and totals."""
    if len(reports) == 1:
        return _view(reports[0], rates, is_short=True)
    lines = []
    for report in reports:
        lines.append(_heading(report))
        if "error" not in report:
            lines += [
                *essentials.verdict(report | {"first_steps": []}),
                *essentials.reasons(report),
            ]
    columns = [(report["table"], report) for report in reports]
    rows = [row for row in _ROWS if row[1] in _OVERVIEW]
    return Group(*lines, *_grids(columns, rows), Text("--table NAME shows more of one", "dim"))


def _heading(report: Report) -> Text:
    # Text is never read as markup, whatever a name or an address holds.
    if "error" in report:
        return Text(f"table {report['table']}: {report['error']}", "red")
    state = "ready" if report["ready"] else f"below min_size {report['min_size']:,}"
    up = sum(shard["up"] for shard in report["shards"])
    where = f"of a capacity of {report['capacity']:,}"
    if up < len(report["shards"]):
        where = f"on {up} of {len(report['shards'])} shards"
    return Text(f"table {report['table']}: {report['size']:,} items {where}, {state}", "bold")


def _view(report: Report, rates: _Rates, is_short: bool = False) -> Group:
    """The short one is for a screen that is drawn over, and may be 24 lines high.

    It adds the report's inserts and samples a second to the earlier `rates`.
    """
    if "error" in report:
        return Group(_heading(report))
    rates.append((report["inserted_per_s"], report["sampled_per_s"]))
    are_all_up = all(shard["up"] for shard in report["shards"])
    columns = [("total" if are_all_up else "shards up", report)] + [
        (f"shard {index}", shard) for index, shard in enumerate(report["shards"])
    ]
    rows = [
        row for row in _ROWS if row[1] not in _SHOWN_IF_ANY or report.get(_SHOWN_IF_ANY[row[1]])
    ]
    return Group(
        *essentials.verdict(report),
        _heading(report),
        Text(_pace(report)),
        *essentials.reasons(report),
        essentials.facts(report),
        essentials.pictures(report, rates),
        *_grids(columns, rows),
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


def _grids(columns: list[tuple[str, Report]], rows: list[_Row]) -> Iterator[Table]:
    for start in range(0, len(columns), _SIDE_BY_SIDE):
        yield _grid(columns[start : start + _SIDE_BY_SIDE], rows)


def _grid(columns: list[tuple[str, Report]], rows: list[_Row]) -> Table:
    grid = Table("", box=None, pad_edge=False)
    for name, part in columns:
        style = "bold" if part.get("up", True) else "red"
        grid.add_column(Text(name), justify="right", header_style=style, overflow="fold")
    for label, key, spell in rows:
        values = [part.get(key) if part.get("up", True) else None for _, part in columns]
        grid.add_row(label, *(Text("-" if value is None else spell(value)) for value in values))
    return grid
