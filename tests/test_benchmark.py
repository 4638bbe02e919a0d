"""The table beside Liger-Kernel compares like with like. Liger itself is not needed here."""

import math

import pytest

from benchmarks import results, versus, versus_layers
from benchmarks.versus_cell import attempt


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
