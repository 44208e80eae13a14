"""The results as Markdown."""

from collections.abc import Collection, Iterable
from typing import Any

from .plan import BASELINE, TARGETS, TIMED, TITLES

Row = dict[str, Any]
# For a case and a workload, each system's row.
Contests = dict[tuple[str, str], dict[str, Row]]


def contests_of(rows: list[Row], cases: Collection[str] = TITLES) -> Contests:
    contests: Contests = {}
    rows = [row for row in rows if row["case"] in cases]
    for row in sorted(rows, key=lambda row: list(cases).index(row["case"])):
        contests.setdefault((row["case"], row["workload"]), {})[row["system"]] = row
    return contests


def short(rate: float) -> str:
    unit, name = (1e6, "M") if rate >= 999_500 else (1e3, "k")
    return f"{float(f'{rate / unit:.3g}'):g}{name}"


def markdown(results: dict[str, Any]) -> str:
    contests = contests_of(results["rows"])
    sections = {
        "Conditions": _conditions(results),
        "Items a second: median (least to most)": _by_system(contests, ("ours", "peer"), _rate),
        "Ratios to Reverb": _ratios(contests),
        "Ratios to earlier commits": _over_commits(contests),
        "Where apex-replay loses": _losses(contests),
        "Floors, in items a second": _by_system(contests, ("floor",), _floor),
        "Resident bytes an item, with peers laid out for speed": _by_system(
            contests, ("ours", "peer"), lambda row: f"{row['bytes_per_item']:,.0f}"
        ),
        "Time of one step, as a multiple of the baseline's": _times(
            contests_of(results["rows"], TIMED)
        ),
    }
    return "\n".join(f"## {title}\n\n{text}\n" for title, text in sections.items() if text)


def _conditions(results: dict[str, Any]) -> str:
    facts, rows = results["conditions"], results["rows"]
    items = {f"{row['items']:,} ({row['workload']})": None for row in rows}
    versions = {f"{n} {v}": None for row in rows for n, v in row.get("versions", {}).items()}
    peers = [row for row in rows if row["kind"] == "peer" and "@" not in row["system"]]
    is_slowed = any("LD_PRELOAD" not in row["environment"] for row in peers)
    warning = " **Peers are not at their best: tcmalloc is missing.**" if is_slowed else ""
    return (
        f"{facts['cpu']}, {facts['cores']} cores, {facts['memory_bytes'] / 2**30:.0f} GiB, with a "
        f"load of {facts['load_before']:.1f} before the run. Batches of {facts['batch_size']}; "
        f"{facts['repeats']} turns of {facts['seconds']:g} s. Items held: {', '.join(items)}. "
        f"Python {', '.join([facts['python'], *versions])}.{warning}"
    )


def _rate(row: Row) -> str:
    rates = row["items_per_s"]
    return f"{short(row['median'])} ({short(min(rates))} to {short(max(rates))})"


def _floor(row: Row) -> str:
    text = f"{_rate(row)}: {row['items_a_step'] / row['median'] * 1e6:,.0f} µs"
    return f"{text} for {row['items_a_step']:,} items, {row['work']}"


def _by_system(contests: Contests, kinds: tuple[str, ...], cell: Any) -> str:
    names = {n: None for rows in contests.values() for n, r in rows.items() if r["kind"] in kinds}
    lines = [
        [TITLES[case], workload, *(cell(rows[name]) if name in rows else "" for name in names)]
        for (case, workload), rows in contests.items()
    ]
    return _table(["Case", "Workload", *names], lines if names else [])


def _ratios(contests: Contests) -> str:
    lines = []
    for (case, workload), rows in contests.items():
        for ours in _of_kind(rows, "ours") if BASELINE in rows else ():
            ratio, target = ours["median"] / rows[BASELINE]["median"], TARGETS[case][workload]
            turns = zip(ours["items_per_s"], rows[BASELINE]["items_per_s"], strict=True)
            ratios = [own / other for own, other in turns]
            spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
            verdict = "met" if ratio >= target else "**missed**"
            figures = [f"{ratio:.2f}x", spread, f"{target}x", verdict]
            lines.append([TITLES[case], workload, ours["system"], *figures])
    return _table(["Case", "Workload", "System", "Of medians", "Turn by turn", "Target", ""], lines)


def _over_commits(contests: Contests) -> str:
    lines = []
    for (case, workload), rows in contests.items():
        for name, earlier in rows.items():
            if "@" in name and (now := rows.get(name.partition("@")[0])):
                turns = zip(now["items_per_s"], earlier["items_per_s"], strict=True)
                ratios = [own / other for own, other in turns]
                ratio, spread = (
                    now["median"] / earlier["median"],
                    f"{min(ratios):.2f} to {max(ratios):.2f}",
                )
                lines.append([TITLES[case], workload, name, f"{ratio:.2f}x", spread])
    return _table(["Case", "Workload", "Over", "Of medians", "Turn by turn"], lines)


def _times(contests: Contests) -> str:
    lines = []
    for (case, workload), rows in contests.items():
        timed = TIMED[case]
        for name, row in rows.items():
            times_us = [1e6 / rate for rate in row["items_per_s"]]
            time = f"{1e6 / row['median']:,.2f} ({min(times_us):,.2f} to {max(times_us):,.2f})"
            limits = {timed.baseline: timed.limits.get(name)}
            limits |= {other: limit for own, other, limit in timed.others if own == name}
            ratios = [
                _time_over(row, rows[other], limit)
                for other, limit in limits.items()
                if other in rows and other != name
            ]
            lines.append([timed.title, workload, name, time, "; ".join(ratios), _bytes(row)])
    head = ["Case", "Workload", "System", "µs", "Of medians (turn by turn)"]
    return _table([*head, "Resident bytes an item"], lines)


def _time_over(row: Row, other: Row, limit: float | None) -> str:
    turns = zip(other["items_per_s"], row["items_per_s"], strict=True)
    ratios = [others / own for others, own in turns]
    ratio = other["median"] / row["median"]
    text = f"{ratio:.3g}x {other['system']} ({min(ratios):.3g} to {max(ratios):.3g})"
    return f"{text}, limit {limit} {'met' if ratio <= limit else '**missed**'}" if limit else text


def _bytes(row: Row) -> str:
    sizes = (
        f"{row[key]:.4f}x {key[:-10]}"
        for key in ("stored_over_real", "sent_over_real", "peak_over_real")
        if key in row
    )
    return ", ".join([f"{row['bytes_per_item']:,.0f}", *sizes])


def _losses(contests: Contests) -> str:
    pairs = [
        (ours, peer)
        for rows in contests.values()
        for ours in _of_kind(rows, "ours")
        for peer in _of_kind(rows, "peer")
    ]
    lines = []
    for ours, peer in pairs:
        where = [TITLES[ours["case"]], ours["workload"], ours["system"], peer["system"]]
        if peer["median"] > ours["median"]:
            lines.append([*where, f"{peer['median'] / ours['median']:.2f}x the speed"])
        if peer["bytes_per_item"] < ours["bytes_per_item"]:
            share = peer["bytes_per_item"] / ours["bytes_per_item"]
            lines.append([*where, f"{share:.2f}x the memory"])
    table = _table(["Case", "Workload", "System", "Loses to", "Which has"], lines)
    return table or ("Nowhere in this run." if pairs else "")


def _of_kind(rows: dict[str, Row], kind: str) -> list[Row]:
    return [row for row in rows.values() if row["kind"] == kind]


def _table(head: list[str], lines: Iterable[list[str]]) -> str:
    rows = [head, ["---"] * len(head), *lines]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) if len(rows) > 2 else ""
