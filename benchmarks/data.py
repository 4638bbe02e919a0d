"""How preparing data grows with ten times the rows: `python -m benchmarks.data`. It needs Linux, and no GPU."""

import csv
import json
import multiprocessing
import random
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.loop import WORDS
from liger_models.data import prepare
from liger_models.tokenizer import train_tokenizer

ROWS = 3000
FILES = ("chats.jsonl", "completions.csv", "text.txt")


def write(path: Path, rows: int) -> None:
    draw = random.Random(0)
    pairs = ([" ".join(draw.choices(WORDS, k=count)) for count in (20, 60)] for _ in range(rows))
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([["prompt", "completion"], *pairs])
            return
        for question, answer in pairs:
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}) if path.suffix == ".jsonl" else f"{question} {answer}", file=file)


def _peak_mib() -> float:
    """Unlike `getrusage`'s, this peak does not start from the parent process's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(path: Path) -> tuple[float, float]:
    """CPU seconds, and the rise of the process's peak memory in MiB."""
    tokenizer = train_tokenizer([" ".join(WORDS)], 1024)
    peak, start = _peak_mib(), time.process_time()
    prepare(path, tokenizer, max_length=1024)
    return time.process_time() - start, _peak_mib() - peak


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for path, rows in ((Path(folder, name), rows) for name in FILES for rows in (ROWS, 10 * ROWS)):
            write(path, rows)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, mib = fresh.submit(measure, path).result()
            print(f"{path.name}, {rows:,} rows, {path.stat().st_size / 1e6:.1f} MB: {seconds:.1f} s, {mib:.0f} MiB")


if __name__ == "__main__":
    main()
