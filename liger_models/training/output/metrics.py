"""The lines of metrics.jsonl."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from liger_models.weights.runs import METRICS_FILE


def means(steps: list[dict[str, float]]) -> dict[str, float]:
    """Each metric's mean over the steps that have it."""
    names = dict.fromkeys(name for step in steps for name in step)
    return {name: fmean(step[name] for step in steps if name in step) for name in names}


def as_jsonl(lines: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def read_metrics(run: Path) -> list[dict[str, Any]]:
    path, records = run / METRICS_FILE, []
    *lines, _ = (path.read_bytes() if path.exists() else b"").split(b"\n")  # a kill can cut the last one off
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                record = json.loads(line)
                records.append(record | {"step": int(record["step"])})
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{path}, line {number} is damaged. Mend or delete that line, and try again.") from None
    return records
