"""The commands open an adapter whose own base is out of reach, and which has resized its vocabulary."""

import pytest

from liger_models import add_lora, from_hub
from tests.training.runs import sentences, write_rows
from tests.weights.files import edit_json


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_every_command_takes_base_model(command, checkpoint, tmp_path):
    base, adapter = checkpoint("llama"), tmp_path / "adapter"
    model = from_hub(base, device="cpu")
    model.resize_token_embeddings(model.config.vocab_size + 2)
    add_lora(model, r=2, use_dora=True).save_pretrained(adapter)
    with edit_json(adapter / "adapter_config.json") as options:
        options["base_model_name_or_path"] = str(tmp_path / "gone")
    for file in adapter.glob("token*"):
        file.unlink()
    where = "--model", adapter, "--base-model", base
    assert "PASS" in command("verify", *where, "--text", "One, two.", "--max-new-tokens", 2).out
    assert "perplexity" in command("eval", *where, "--dataset", write_rows(tmp_path / "rows.jsonl", sentences(2))).out
    assert command("generate", *where, "--prompt", "One", "--max-new-tokens", 2).out
