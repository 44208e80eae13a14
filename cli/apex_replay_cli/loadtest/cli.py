"""The load test's options, its service and its output."""

import contextlib
import json
from typing import Any

import click

import apex_replay as ar
from apex_replay_cli import exits, units
from apex_replay_cli.connection import Connection, connection_flags
from apex_replay_cli.loadtest import run, scratch, workloads
from apex_replay_cli.own_service import own_service
from apex_replay_cli.progress import showing
from apex_replay_server import parse_count


def _items(_: click.Context, __: click.Parameter, value: str) -> int:
    try:
        return max(parse_count(value), 1)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command("loadtest", context_settings={"show_default": True})
@click.argument("address", required=False)
@click.option(
    "--workload",
    type=click.Choice(workloads.WORKLOADS, case_sensitive=False),
    default="tiny",
    help="Observations of 4 floats, of 376 floats of noise, or of 4 x 84 x 84 MsPacman frames.",
)
@click.option("--actors", type=click.IntRange(0, 1024), default=1, help="Processes that write.")
@click.option("--learners", type=click.IntRange(0, 256), default=1, help="Processes that sample.")
@click.option("--seconds", type=click.FloatRange(0.1, 1e6), default=10.0, help="Time to measure.")
@click.option("--items", default="100k", callback=_items, help="Items stored before that.")
@click.option("--batch-size", type=click.IntRange(1, 1 << 16), default=512, help="Items a batch.")
@click.option("--check/--no-check", default=True, help="Compare each item with what was written.")
@click.option("--shards", type=click.IntRange(1), help="Of its own service.  [default: 1]")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@connection_flags(timeout_s=60.0)
def command(
    address: str | None,
    workload: str,
    shards: int | None,
    connection: Connection,
    as_json: bool,
    **options: Any,
) -> None:
    """Measures throughput, waits and memory, with actors and learners running flat out.

    With no ADDRESS it starts a service of its own, with a capacity of --items. On yours it needs
    an empty table, and leaves it empty. It runs past --seconds if by then nothing was inserted or
    sampled. The exit status is 1 if any item was wrong or lost.
    """
    if address and shards:
        raise click.UsageError("--shards is for the test's own service, so give no ADDRESS with it")
    exits.unwind_on_signals()
    load, table = run.Load(**options), connection.table
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch.folder())
        if address is None:
            own = own_service(shards=shards, tables={table: {"capacity": load.items}})
            address = stack.enter_context(own).address
        client = stack.enter_context(ar.Client(address, **connection.keywords()))
        _check_usable(client, table)
        progress = stack.enter_context(showing())
        progress("recording", 0, f"episodes of the {workload} workload")
        tape = workloads.record(workload)
        with scratch.writing(folder):
            tape.save(folder)
        stack.callback(client.clear)
        measured = run.LoadTest(client, address, connection, folder, progress).run(load)
    report = {"workload": workload, **load._asdict(), **measured}
    click.echo(json.dumps(report, indent=2) if as_json else _text(report))
    if report["wrong_items"] or report["lost_items"]:
        raise SystemExit(1)


def _check_usable(client: ar.Client, table: str) -> None:
    info = client.info()
    if down := [shard.address for shard in info.shards if not shard.up]:
        raise ar.Unavailable(f"the load test needs every shard, but {down[0]} does not answer")
    if info.size:
        raise ar.InvalidInput(
            f"table {table!r} holds {info.size:,} items, and the load test would mix its own in "
            "and then clear them all; name an empty table with --table"
        )
    if info.options["sampler"] == "fifo" or info.samples_per_insert:
        raise ar.InvalidInput(
            f"table {table!r} is a queue or keeps a replay ratio, so the load test, which fills it "
            "before any learner starts, would stall; name another table with --table"
        )
    if info.options["max_uses"] or info.options["writable"]:
        raise ar.InvalidInput(
            f"table {table!r} has max_uses or writable fields, but the load test draws its items "
            "many times and has fields of its own; name another table with --table"
        )


def _text(report: run.Report) -> str:
    def rate(name: str, waits: dict[str, float] | None) -> str:
        spelled = ", ".join(f"{key} {units.duration(s)}" for key, s in (waits or {}).items())
        return f"{report[name]:,.0f} items/s" + (f"; each call takes {spelled}" if waits else "")

    resident = report["resident_bytes"]
    lines = {
        "load": "{workload} items, {shards} shards, {actors} actors, {learners} learners with "
        "batches of {batch_size}, {seconds:.1f} s".format(**report),
        "add": rate("inserted_per_s", report["add_wait_s"]),
        "sample": rate("sampled_per_s", report["sample_wait_s"]),
        "memory": f"{report['resident_bytes_per_item']:,.0f} B an item resident, "
        f"{report['stored_bytes_per_item']:,.0f} B of it data, at {report['filled_items']:,} items",
        "server": f"{report['server_cores']:.2f} cores, {units.size(min(resident))} to "
        f"{units.size(max(resident))} resident, {' and '.join(report['kernels'])} kernels",
        "check": "{checked_items:,} items compared with what was written: {wrong_items:,} wrong, "
        "{lost_items:,} lost".format(**report),
    }
    return "\n".join(f"{name:8}{line}" for name, line in lines.items())
