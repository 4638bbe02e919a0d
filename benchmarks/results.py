"""The training benchmark's table and chart: `python -m benchmarks.results RESULTS.jsonl [CHART.svg]`."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.workloads import MODES

Cells = dict[tuple[str, str], dict[str, Any]]


def cell_text(cell: dict[str, Any] | None) -> str:
    if cell is None or "error" in cell:
        return "" if cell is None else "failed"
    return f"{cell['tokens_per_s'] / 1e3:.1f} / {cell['peak_gib']:.1f}"


def ratios(cells: Cells) -> dict[str, dict[str, float]]:
    """Our speed over `liger`'s and over the fastest peer's, for each workload on which they ran."""
    found: dict[str, dict[str, float]] = {"`liger`": {}, "fastest peer": {}}
    speeds = {key: cell["tokens_per_s"] for key, cell in cells.items() if "error" not in cell}
    for (workload, contender), speed in speeds.items():
        if contender not in MODES and (workload, "ours") in speeds:
            if cells[workload, "ours"]["gpu"] != cells[workload, contender]["gpu"]:
                raise SystemExit(f"On {workload}, ours and {contender} ran on different cards. Run them together.")
            ratio = speeds[workload, "ours"] / speed
            found["fastest peer"][workload] = min(ratio, found["fastest peer"].get(workload, ratio))
            if contender == "liger":
                found["`liger`"][workload] = ratio
    return {name: column for name, column in found.items() if column}


def table(cells: Cells) -> str:
    """Markdown. Cells are thousands of tokens a second / peak GiB."""
    workloads, contenders = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    columns = ratios(cells)
    rows = [["Workload", *contenders, *(f"× {name}" for name in columns)]]
    rows.append(["---"] * len(rows[0]))
    for workload in workloads:
        ends = [f"{column[workload]:.2f}" if workload in column else "" for column in columns.values()]
        rows.append([workload, *(cell_text(cells.get((workload, name))) for name in contenders), *ends])
    for name, average in (("Median", statistics.median), ("Geometric mean", statistics.geometric_mean)):
        if columns:
            rows.append(
                [
                    f"{name} of {len(columns['fastest peer'])}",
                    *[""] * len(contenders),
                    *(f"{average(c.values()):.2f}" for c in columns.values()),
                ]
            )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(cells: Cells, path: Path) -> None:
    """Bars that start at a ratio of 1, so that a row which we lose points the other way."""
    import matplotlib
    from matplotlib.figure import Figure

    columns = ratios(cells)
    workloads = list(columns["fastest peer"])
    figure = Figure(figsize=(8, 1 + 0.42 * len(workloads)), layout="constrained")
    axes = figure.subplots()
    styles = {
        "`liger`": (-0.2, "#9db7d5", "Liger-Kernel as it comes"),
        "fastest peer": (0.2, "#1f4e8c", "the fastest peer"),
    }
    for name, column in columns.items():
        shift, color, label = styles[name]
        places = [workloads.index(workload) + shift * (len(columns) - 1) for workload in column]
        bars = axes.barh(places, [ratio - 1 for ratio in column.values()], 0.38, left=1, color=color, label=label)
        axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in column.values()], padding=3, fontsize=8)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set_ylim(len(workloads) - 0.5, -0.5)
    axes.margins(x=0.08)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"Our training speed over the peer's, on the same {cells[workloads[0], 'ours']['gpu']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="Compared with", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what the benchmark's --output wrote")
    parser.add_argument("chart", type=Path, nargs="?")
    options = parser.parse_args()
    lines = map(json.loads, options.results.read_text().splitlines())
    cells = {(line["workload"], line["contender"]): line for line in lines}
    print(table(cells))
    if options.chart:
        chart(cells, options.chart)


if __name__ == "__main__":
    main()
