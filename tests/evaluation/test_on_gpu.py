"""The three commands as they run by default on a GPU: in the checkpoint's bfloat16, on the Triton kernels."""

import json
from pathlib import Path

import pytest

from tests.training.runs import sentences, write_rows


@pytest.mark.gpu
def test_the_commands_in_bfloat16(command, checkpoint):
    model = ["--model", checkpoint("gemma3_vision", "bfloat16")]
    verdict = command("verify", *model, "--max-length", 64).out
    assert "in bfloat16 on cuda" in verdict and "triton back end" in verdict

    line = ["eval", *model, "--dataset", write_rows(Path("rows.jsonl"), sentences()), "--max-length", 16, "--json"]
    on_gpu, on_cpu = (json.loads(command(*line, *where).out) for where in ([], ["--device", "cpu"]))
    assert (on_gpu["dtype"], on_gpu["tokens"]) == ("bfloat16", on_cpu["tokens"])
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], 1e-2)

    line = ["generate", *model, "--prompt", "Hi", "A longer prompt", "--max-new-tokens", 8, "--top-p", 0.9, "--json"]
    first, again, other = (command(*line, "--seed", seed).out for seed in (1, 1, 2))
    assert first == again != other and len(first.splitlines()) == 2
