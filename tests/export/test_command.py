"""What the export command takes, what it writes beside the weights, and what it leaves alone."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from liger_models import add_lora, from_config, from_hub, load_tokenizer
from liger_models.saving.card import model_card
from liger_models.training.output import export as ending
from tests import tiny_tokenizers
from tests.tiny import IDS, TINY
from tests.training.runs import run, sentences, write_rows
from tests.weights.files import assert_same_weights

PUBLISHED = ["tokenizer.json", "tokenizer_config.json", "tokenizer.model"]
STORED = Path(__file__).parents[1] / "stored_release"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A base with Llama 2's kind of tokenizer, and two fine-tunes of it."""
    root = tmp_path_factory.mktemp("runs")
    base = tiny_tokenizers.llama2(root / "base")
    (base / "tokenizer.model").write_bytes(b"\n\x0e\xff")
    from_config(TINY["llama"] | {"vocab_size": len(load_tokenizer(base))}, device="cpu").save_pretrained(base)
    data = write_rows(root / "rows.jsonl", sentences(8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ending, "SAMPLE_TOKENS", 1)
        patch.setattr("liger_models.training.output.reporting.Reporter.plot", lambda _: None)
        run(base, root / "full", dataset=str(data), save_steps=2)
        run(base, root / "lora", dataset=str(data), save_steps=2, lora_r=2, merge_lora=True)
    return root


def same_tokenizer(folder, base):
    return all((folder / name).read_bytes() == (base / name).read_bytes() for name in PUBLISHED)


@pytest.mark.parametrize("name", ["full", "full/checkpoint-2", "lora", "lora/checkpoint-2"])
def test_a_run_or_a_checkpoint_is_exported_with_its_bases_tokenizer(name, runs, export, tmp_path):
    printed = export(runs / name, tmp_path, "--dataset", runs / "rows.jsonl", "--device", "cpu")
    assert same_tokenizer(runs / name, runs / "base") and same_tokenizer(tmp_path, runs / "base")
    assert "keep 100.0% of the trained update" in printed and "keeps 100.0% of the gain in loss" in printed
    card = (tmp_path / "README.md").read_text()
    assert "keeps 100.0% of the gain" in card and "| `learning_rate` | 0.001 |" in card and str(runs) not in card


def test_new_tokens_reach_the_export_beside_the_sentencepiece_model(runs, export, tmp_path):
    model, tokenizer = from_hub(runs / "base", device="cpu"), load_tokenizer(runs / "base")
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer))
    tokenizer.save_pretrained(tmp_path / "adapter")
    add_lora(model, r=2).save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", out := tmp_path / "out")
    assert (out / "tokenizer.model").read_bytes() == (runs / "base/tokenizer.model").read_bytes()
    config, size = json.loads((out / "tokenizer_config.json").read_text()), from_hub(out).config.vocab_size
    assert config["tokenizer_class"] == "LlamaTokenizer"
    assert config["added_tokens_decoder"][str(size - 1)]["content"] == "<tool>"  # where llama.cpp looks for it
    assert AutoTokenizer.from_pretrained(out).encode("a<tool>") == tokenizer.encode("a<tool>")


def test_a_classifiers_adapter_is_merged_with_its_head(runs, export, tmp_path):
    model = add_lora(from_hub(runs / "base", device="cpu", num_labels=1), r=2)
    model.save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "out")
    assert torch.equal(from_hub(tmp_path / "out", device="cpu")(IDS).logits, model(IDS).logits)
    with pytest.raises(ValueError, match="is a classifier"):
        export(tmp_path / "adapter", tmp_path / "other", "--dataset", runs / "rows.jsonl")


def test_a_fully_trained_classifier_is_compared_with_its_base(runs, export, tmp_path):
    from_hub(runs / "full", device="cpu", num_labels=1).save_pretrained(tmp_path / "model")
    printed = export(tmp_path / "model", tmp_path / "out", "--base-model", runs / "base")
    assert "keep 100.0% of the trained update" in printed


def test_noise_that_costs_a_tenth_of_the_gain_in_loss_is_an_error(runs, export, tmp_path, monkeypatch):
    def noisy(exact, update, dtype, generator):  # at right angles to the update, so all of that is kept
        noise = torch.randn(exact.shape, generator=generator) * exact.std()
        return (exact + noise - update * (noise * update).sum() / update.square().sum()).to(dtype)

    monkeypatch.setattr("liger_models.export.rounding.to_float", noisy)
    with pytest.raises(ValueError, match=r"nothing was written.* of the gain in loss"):
        export(runs / "full", tmp_path, "--dtype", "float16", "--dataset", runs / "rows.jsonl")
    assert list(tmp_path.iterdir()) == []


def test_a_class_that_the_config_overrules_stays_in_checkpoints_and_exports(export, tmp_path):
    base = tiny_tokenizers.llama3(tmp_path / "base", tokenizer_class="GPT2Tokenizer")
    from_config(TINY["olmo2"] | {"vocab_size": len(load_tokenizer(base))}, device="cpu").save_pretrained(base)
    run(base, tmp_path / "full", max_steps=1, save_steps=1)
    add_lora(from_hub(base, device="cpu"), r=2).save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "out")
    folders = "base", "full", "full/checkpoint-1", "out"
    assert len({(tmp_path / folder / "tokenizer_config.json").read_bytes() for folder in folders}) == 1


def test_merge_lora_is_this_export(runs, export, tmp_path):
    export(runs / "lora", tmp_path / "merged")
    ours, theirs = ({p.name: p.read_bytes() for p in (root / "merged").iterdir()} for root in (tmp_path, runs / "lora"))
    assert ours == theirs


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_base_that_has_moved_is_named_with_base_model(name, runs, export, tmp_path):
    moved = (runs / "base").rename(tmp_path / "moved")
    try:
        if name == "full":
            assert "No base is at hand" in export(runs / name, tmp_path / "alone")
        printed = export(runs / name, tmp_path / "out", "--base-model", moved, "--dataset", runs / "rows.jsonl")
    finally:
        moved.rename(runs / "base")
    assert "keep 100.0% of the trained update" in printed and "of the gain in loss" in printed


def test_a_base_of_another_shape_is_refused(runs, export, tmp_path):
    with pytest.raises(ValueError, match="is not the base of this model"):
        export(runs / "full", tmp_path, "--base-model", STORED / "base")


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_run_of_the_first_release_is_exported(name, export, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    (tmp_path / "stored/base/tokenizer.model").write_bytes(b"\xff")
    assert "keep 100.0% of the trained update" in export(name, tmp_path / "out")
    assert same_tokenizer(tmp_path / "out", Path("base"))


def test_only_an_earlier_export_is_overwritten(runs, export, tmp_path):
    export(runs / "lora", out := tmp_path / "out", "--format", "fp8")
    with pytest.raises(FileExistsError, match="add --overwrite-output-dir"):
        export(runs / "full", out)
    with pytest.raises(ValueError, match="holds the model or its base"):
        export(out, out, "--overwrite-output-dir")
    for folder in "base", "lora":
        with pytest.raises(FileExistsError, match="not an earlier export"):
            export(runs / "full", runs / folder, "--overwrite-output-dir")
    (out / "chat_template.jinja").write_text("stale")
    (out / "notes.txt").write_text("mine")
    export(runs / "full", out, "--overwrite-output-dir")
    assert_same_weights(from_hub(out), from_hub(runs / "full"))
    assert (out / "notes.txt").exists() and not (out / "chat_template.jinja").exists()


def test_a_converter_that_is_missing_or_fails_leaves_nothing(runs, export, tmp_path):
    flags = "--format", "gguf", "--llama-cpp", tmp_path
    with pytest.raises(FileNotFoundError, match=r"convert_hf_to_gguf\.py, which is not in"):
        export(runs / "lora", tmp_path / "out", *flags)
    (tmp_path / "convert_hf_to_gguf.py").write_text("raise SystemExit('Model X is not supported')")
    with pytest.raises(ValueError, match=r"converter failed.*\nModel X is not supported"):
        export(runs / "lora", tmp_path / "out", *flags)
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize(
    ("base", "dataset", "public"),
    [("maker/model", "maker/chats", True), ("/home/me/model", "data/chats.jsonl", False), ("my/own", "../x", False)],
)
def test_a_card_names_only_what_is_on_the_hub(base, dataset, public, tmp_path):
    (tmp_path / "my/own").mkdir(parents=True)
    settings = {"model": base, "dataset": dataset, "task": "sft"}
    tiny_tokenizers.write_json(tmp_path / "run", settings=settings, adapter_config={"base_model_name_or_path": base})
    card = model_card(tmp_path / "run", "me/tuned")
    header = yaml.safe_load(re.match(r"(?s)---\n(.*?)---", card)[1])
    assert header["library_name"] == "peft"
    assert (header.get("base_model"), header.get("datasets")) == ((base, [dataset]) if public else (None, None))
    assert (base in card, dataset in card) == (public, public)
