"""The whole jobs' table: `python -m benchmarks.jobs.table RESULTS.jsonl ...`. A cell's last result counts."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_COLUMNS = {
    "tokens_per_s": "Tokens a second",
    "step_s": "Seconds a step",
    "tokens_per_step": "Tokens a step",
    "first_step_s": "Seconds to the first step",
    "peak_gib": "Peak GiB",
}
HEADER = f"| Job | Tool | {' | '.join(_COLUMNS.values())} | Our speed over its |\n|{' --- |' * (len(_COLUMNS) + 3)}"


def row(cell: dict[str, Any], ours: dict[str, Any] | None = None) -> str:
    """Speeds are compared only if one card gave both."""
    figures = ["failed", *[""] * (len(_COLUMNS) - 1)] if "error" in cell else [f"{cell[name]:,}" for name in _COLUMNS]
    comparable = ours and ours is not cell and "error" not in ours | cell and ours["gpu"] == cell["gpu"]
    ratio = f"{ours['tokens_per_s'] / cell['tokens_per_s']:.2f}×" if ours and comparable else ""
    return f"| {' | '.join([cell['job'], cell['tool'], *figures, ratio])} |"


def table(results: Iterable[dict[str, Any]]) -> str:
    jobs: dict[str, dict[str, dict[str, Any]]] = {}
    for cell in results:
        jobs.setdefault(cell["job"], {})[cell["tool"]] = cell
    return "\n".join([HEADER, *(row(cell, cells.get("ours")) for cells in jobs.values() for cell in cells.values())])


if __name__ == "__main__":
    print(table(json.loads(line) for name in sys.argv[1:] for line in Path(name).read_text().splitlines()))
