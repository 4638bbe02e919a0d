"""The benchmarks compare like with like. Neither Liger-Kernel nor Unsloth is needed here."""

import math
import os
from argparse import Namespace

import pytest

from benchmarks import results, versus, versus_layers
from benchmarks.jobs import command, table, timing, work
from benchmarks.versus_cell import attempt
from tests.training.runs import write_rows


@pytest.mark.parametrize("name", versus_layers.ROWS)
def test_ours_and_pytorch_compute_the_same_thing(name, device):
    ours, plain = (attempt(name, contender, True, False) for contender in ("ours", "plain"))
    assert "error" not in ours | plain
    assert versus.difference(ours, plain) < (1e-5 if device == "cpu" else 0.1)  # on a GPU both are bfloat16


def test_different_answers_show():
    assert versus.difference({"samples": [[1], [3, 4]]}, {"samples": [[1], [3, 5]]}) == 0.2
    assert math.isnan(versus.difference({"samples": [[1], [1]]}, {"samples": [[1], [math.nan]]}))
    assert math.isnan(versus.difference({"samples": [[1], [1]]}, {"samples": [[1]]}))


def test_a_failed_cell_costs_only_itself(capsys):
    class Worker:
        def __init__(self, **cell):
            self.cell = cell

        def ask(self, *job):
            return self.cell

    def timed(ms):
        return Worker(ms=ms, mib=1, samples=[[1]]), {}

    warmed = {
        ("dyt", "ours"): timed(1),
        ("dyt", "liger"): timed(2),
        ("dyt", "compiled"): (Worker(error="a traceback"), {}),
        ("rope", "ours"): timed(2),
        ("rope", "liger"): timed(16),
        ("rope", "compiled"): timed(3),
    }
    assert not versus.print_table(["dyt", "rope"], warmed, True)
    *_, dyt, rope, mean = capsys.readouterr().out.splitlines()
    assert "| failed | 2.00 |" in dyt and "| 8.00 | 1.50 |" in rope
    assert "**4.00** of 2 | **1.50** of 1" in mean


def test_the_table_compares_with_the_fastest_peer_and_shows_a_loss(tmp_path):
    speeds = {"a": {"ours": 6, "liger": 2, "compiled": 4, "fp8": 9}, "b": {"ours": 3, "liger": 4}, "c": {"ours": 1}}
    cells = {
        (workload, name): {"tokens_per_s": 1000 * speed, "peak_gib": 1, "gpu": "GPU"}
        for workload, row in speeds.items()
        for name, speed in row.items()
    }
    cells["b", "compiled"] = {"error": "out of memory"}
    *_, a, b, c, median, mean = results.table(cells).splitlines()
    assert a.endswith("| 3.00 | 1.50 |") and b.endswith("| failed |  | 0.75 | 0.75 |") and c.endswith("|  |  |")
    assert median.endswith("| 1.88 | 1.12 |") and mean.endswith("| 1.50 | 1.06 |")
    results.chart(cells, tmp_path / "chart.svg")
    assert "0.75×" in (tmp_path / "chart.svg").read_text()


def test_a_whole_job_is_timed_after_its_warm_up_and_an_update_without_its_sampling(tmp_path):
    lines = [{"loss": 1, "num_tokens": count, "peak_memory": 2**30} for count in (5, 10, 110, 310, 610)]
    write_rows(tmp_path / "metrics.jsonl", lines)
    timeline = timing.Timeline([20, 30, 34, 38, 42], [19, 21, 33, 37, 41], "")
    whole, update = (timing.summarise(work.JOBS[name], timeline, tmp_path) for name in ("grpo", "grpo-update"))
    assert (whole["step_s"], whole["tokens_per_s"], whole["first_step_s"], whole["peak_gib"]) == (4, 50, 20, 1)
    assert (update["step_s"], update["tokens_per_s"], update["sampling_s"]) == (1, 200, 3)
    cells = [{"job": "a", "tool": "ours", "gpu": "A"} | update, {"job": "a", "tool": "trl", "gpu": "A"} | whole]
    cells += [cells[1] | {"tool": "baseline", "gpu": "B"}, {"job": "a", "tool": "unsloth", "error": ""}]
    *_, trl, other_card, failed = table.table(cells).splitlines()
    assert trl.endswith("| 4.00× |") and other_card.endswith("|  |") and "| failed |" in failed


def test_a_job_that_hangs_is_killed(tmp_path):
    timeline = timing.watch(["sh", "-c", "sleep 600 & sleep 600"], dict(os.environ), tmp_path, 12, 0.1)
    assert "Killed after 0.1 seconds" in timing.summarise(work.JOBS["sft"], timeline, tmp_path)["error"]


@pytest.mark.parametrize("tool", ["ours", pytest.param("trl", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["dpo", pytest.param("grpo-update", marks=pytest.mark.slow)])
def test_a_job_counts_its_tokens_as_if_nothing_were_shared(name, tool, tmp_path):
    job = work.JOBS[name].tiny()._replace(prompt=20, answer=10, spread=0, steps=2)
    work.write_checkpoint(tmp_path / job.model)
    cell = command.run_cell(job, tool, tmp_path, Namespace(tiny=True, timeout=600))
    # The template adds five tokens to a prompt, and one to an answer. A sampled answer rarely ends early.
    expected = 4 * 2 * (25 + 11) if name == "dpo" else pytest.approx(8 * 8 * (25 + 8), abs=16)
    assert cell.get("tokens_per_step") == expected, cell
