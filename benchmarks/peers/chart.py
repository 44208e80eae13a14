"""The results as a picture: one panel for each case and workload, each on its own linear scale."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .plan import BASELINE, TITLES
from .table import Row, contests_of, short

_COLOURS = {"ours": "#1f6fb4", "peer": "#9aa1a9"}


def draw(results: dict[str, Any], file: Path) -> None:
    # Floors are left to the table: some are so far off that they would flatten every bar.
    contests = contests_of([row for row in results["rows"] if row["kind"] != "floor"])
    if not contests:
        file.unlink(missing_ok=True)
        return
    cases, workloads = (list(dict.fromkeys(names)) for names in zip(*contests, strict=True))
    heights = [1.5 + max(len(r) for (c, _), r in contests.items() if c == case) for case in cases]
    size = (max(5.6 * len(workloads), 7), 0.6 + 0.42 * sum(heights))
    figure = Figure(size, layout="constrained")
    grid = figure.add_gridspec(len(cases), len(workloads), height_ratios=heights)
    for (case, workload), rows in contests.items():
        axes = figure.add_subplot(grid[cases.index(case), workloads.index(workload)])
        axes.set_title(f"{TITLES[case]}: {workload}", loc="left", fontsize=10, weight="bold")
        _panel(axes, rows)
    repeats = results["conditions"]["repeats"]
    figure.suptitle(f"Items a second: median and range of {repeats} turns. Longer is better.")
    figure.savefig(file, dpi=130)


def _panel(axes: Any, rows: dict[str, Row]) -> None:
    longest = max(max(row["items_per_s"]) for row in rows.values())
    for place, row in enumerate(rows.values()):
        least, most, label = min(row["items_per_s"]), max(row["items_per_s"]), short(row["median"])
        if row["kind"] == "ours" and BASELINE in rows:
            label += f", {row['median'] / rows[BASELINE]['median']:.1f}x Reverb"
        axes.barh(place, row["median"], 0.7, color=_COLOURS[row["kind"]])
        axes.plot([least, most], [place, place], color="black", linewidth=1, marker="|")
        axes.text(most + 0.03 * longest, place, label, va="center", fontsize=9)
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xticks=[], xlim=(0, 1.75 * longest), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
