"""Every checkpoint opens as the model that the run exports at that step, in both formats and without the data."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from liger_models import add_lora, from_hub, load_processor, load_tokenizer
from liger_models.commands.main import main
from liger_models.training.optimizer import AdamW
from liger_models.training.output import checkpoint
from liger_models.training.parallel import Ranks
from tests.training.format_1 import as_format_1
from tests.training.runs import run, sentences, write_rows
from tests.weights.files import edit_json, edit_tensors

CHATS = [{"messages": [{"role": "user", "content": "a dog"}, {"role": "assistant", "content": "a cat"}]}] * 4
TEMPLATE = dict(dataset=CHATS, chat_template_path="chat.jinja", eos_token="<|turn|>")
CASES = {
    "tied": ("llama", TEMPLATE),
    "experts": ("qwen3_moe", dict(dtype="bfloat16", master_weights=True)),
    "frozen-tower": ("gemma3_vision", {}),
    "lora": ("qwen3_moe", dict(lora_r=2, lora_alpha=7) | TEMPLATE),
    "qlora": ("llama", dict(load_in_4bit=True)),
}
IDS = torch.arange(4, 16)[None]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in "project", "elsewhere":
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")  # so that `main` leaves nothing behind


@pytest.fixture
def base(pretrained):
    """A family's name -> a relative path to its model. chat.jinja is its template with another end of turn."""

    def copy(family="llama"):
        shutil.copytree(pretrained(family), "base")
        Path("chat.jinja").write_text(load_tokenizer("base").chat_template.replace("eos_token", "'<|pad|>'"))
        return "base"

    return copy


def trained(model, **options):
    run(model, "run", **dict(max_steps=2, save_steps=1, learning_rate=1e-2) | options)
    return Path("run").absolute()


def logits(folder, **options):
    return from_hub(folder, device="cpu", **options)(IDS).logits.detach()


def seen(folder):
    """All that a user gets from a folder."""
    model, processor = from_hub(folder, device="cpu", dtype="auto"), load_processor(folder)
    stops, tokenizer = model.generation_config["eos_token_id"], processor.tokenizer
    return {
        "weights": {name: (value.dtype, value.tolist()) for name, value in model.named_parameters()},
        "logits": model(IDS).logits.tolist(),
        "stops": set(stops if isinstance(stops, list) else [stops]),
        "tokenizer": (tokenizer.templates, tokenizer.eos_token, tokenizer.encode("the red cat")),
        "images": processor.image_processor,
    }


def assert_same(folder, expected):
    found = seen(folder)
    assert [key for key in expected if found[key] != expected[key]] == []


def without_export(folder):
    for path in folder.iterdir():
        if path.is_file() and path.name not in ("settings.json", "metrics.jsonl"):
            path.unlink()


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_is_the_exported_model(name, base, monkeypatch):
    family, options = CASES[name]
    folder = trained(base(family), **options)
    monkeypatch.chdir("../elsewhere")
    expected, last = seen(folder), folder / "checkpoint-2"
    assert (expected["stops"] == {0, 2, 3}) == ("eos_token" in options)
    assert_same(last, expected)
    assert not torch.equal(logits(folder / "checkpoint-1"), logits(last))

    as_format_1(folder, ranks=3)
    assert_same(folder, expected)
    assert_same(last, expected)
    without_export(folder)
    assert_same(last, expected)
    assert_same(folder, expected)


def test_a_continued_adapter_keeps_its_scales_and_its_four_bit_base(base):
    run(base(), "first", max_steps=1, load_in_4bit=True, lora_r=2, **TEMPLATE)
    with edit_json(Path("first/adapter_config.json")) as config:
        config["alpha_pattern"] = {"q_proj": 40}
    folder = trained("first")
    expected = seen(folder)
    assert any(dtype == torch.uint8 for dtype, _ in expected["weights"].values())
    assert_same(folder / "checkpoint-2", expected)
    with edit_json(folder / "checkpoint-2" / checkpoint.STATE_FILE) as state:
        state["settings"]["load_in_4bit"] = True  # which format 1 needed for a four-bit base
    as_format_1(folder)
    without_export(folder)
    assert_same(folder, expected)


@pytest.mark.parametrize("template", ["template.json", "donor"])
def test_format_1_takes_a_template_from_json_or_from_a_model(template, base):
    shutil.copytree(base(), "donor")
    text = Path("chat.jinja").read_text()
    Path("donor/chat_template.jinja").unlink()
    with edit_json(Path("donor/tokenizer_config.json")) as config:
        config["chat_template"] = text
    Path("template.json").write_text(json.dumps({"chat_template": text}))
    folder = trained("base", dataset=CHATS, chat_template_path=template, max_steps=1)
    as_format_1(folder)
    without_export(folder)
    assert load_tokenizer(folder).chat_template == text


def test_format_1_without_its_base_takes_a_tokenizer_that_is_put_beside_it(base):
    folder = trained(base(), max_steps=1)
    expected, tokenizer = seen(folder), load_tokenizer(folder)
    as_format_1(folder)
    without_export(folder)
    shutil.rmtree("base")
    with edit_json(folder / "checkpoint-1" / checkpoint.STATE_FILE) as state:
        state["settings"]["model"] = "./base"
    with pytest.raises(FileNotFoundError, match="save the tokenizer into"):
        load_tokenizer(folder)
    tokenizer.save_pretrained(folder / "checkpoint-1")
    assert_same(folder, expected)


def test_a_family_needs_its_data_only_in_format_1_and_only_once():
    folder = trained("llama", dataset=write_rows(Path("rows.jsonl"), sentences()))
    expected = seen(folder)
    without_export(folder)
    assert_same(folder, expected)
    as_format_1(folder)
    assert logits(folder).tolist() == expected["logits"]
    with pytest.raises(FileNotFoundError, match="does not hold its tokenizer"):
        load_tokenizer(folder)
    assert main(["train", "--resume-from-checkpoint", str(folder), "--output-dir", "NEW_FOLDER"]) == 0
    assert_same("NEW_FOLDER", expected)


@pytest.mark.parametrize("old", [False, True])
def test_the_commands_open_a_qlora_checkpoint_as_it_was_trained(old, base, capsys):
    rows = write_rows(Path("rows.jsonl"), sentences(4))
    folder = trained(base(), load_in_4bit=True, eval_dataset=rows, eval_steps=1)
    losses = [json.loads(line).get("eval_loss") for line in (folder / "metrics.jsonl").read_text().splitlines()]
    if old:
        as_format_1(folder)
    for model, loss in zip((folder / "checkpoint-1", folder), filter(None, losses), strict=True):
        capsys.readouterr()
        assert main(["eval", "--model", str(model), "--dataset", str(rows), "--json", "--device", "cpu"]) == 0
        assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(loss, abs=1e-5)
    assert main(["generate", "--model", str(folder / "checkpoint-1"), "--prompt", "a", "--max-new-tokens", "1"]) == 0
    assert not torch.equal(logits(folder, unquantized_base=True), logits(folder))


@pytest.mark.parametrize("old", [False, True])
def test_an_adapter_outlives_the_checkpoint_that_it_was_trained_on(old, base):
    folder = trained(base("qwen3_moe"), max_steps=1)
    if old:
        as_format_1(folder)
    run(folder / "checkpoint-1", "lora", lora_r=2, max_steps=1)
    expected = logits("lora")
    shutil.rmtree(folder)
    assert torch.equal(logits("lora"), expected)
    theirs = pytest.importorskip("peft").AutoPeftModelForCausalLM.from_pretrained("lora")
    torch.testing.assert_close(theirs(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(logits(Path("lora").rename("../elsewhere/moved")), expected)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("options", [{}, dict(lora_r=2)])
def test_a_run_that_was_extended_and_stopped_opens_its_newest_weights(options, old, base):
    folder = trained(base(), max_steps=1, **options)
    first = shutil.copytree(folder, "first", ignore=shutil.ignore_patterns("checkpoint-*", "settings.json", "metrics*"))
    trained("base", max_steps=3, resume_from_checkpoint=True, **options)
    second, third = logits(folder / "checkpoint-2"), logits(folder)
    shutil.copytree(first, folder, dirs_exist_ok=True)  # stopped at the last step, before its export
    if old:
        as_format_1(folder)
        with pytest.raises(ValueError, match=r"not those of the run's last step\. Open .*checkpoint-3"):
            from_hub(folder)
    else:
        assert torch.equal(logits(folder), third)
    shutil.rmtree(folder / "checkpoint-3")
    (folder / "metrics.jsonl").write_text("".join((folder / "metrics.jsonl").read_text().splitlines(True)[:2]))
    assert torch.equal(logits(folder), second)
    from_hub(first).save_pretrained(folder)
    assert torch.equal(logits(folder), logits(first))


@pytest.mark.parametrize("old", [False, True])
def test_an_export_that_is_newer_than_the_last_checkpoint_is_opened(old, base):
    folder = trained(base(), max_steps=None, num_train_epochs=1, dataset=sentences(8))
    expected = logits(folder)
    shutil.rmtree(folder / "checkpoint-2")
    if old:
        as_format_1(folder)
    assert torch.equal(logits(folder), expected)


@pytest.mark.parametrize("old", [False, True])
def test_a_runs_adapter_is_refused_once_its_base_was_trained_on(old, base):
    folder = trained(base(), lora_r=2, max_steps=1)
    if old:
        as_format_1(folder)
    with edit_tensors(Path("base")) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"] *= 1.001
    for model in folder, folder / "checkpoint-1":
        with pytest.raises(ValueError, match="was trained on other weights than"):
            from_hub(model)


def test_token_rows_are_in_a_checkpoint_and_its_size_is_known(base):
    model, ranks = add_lora(from_hub(base(), device="cpu"), 2, trainable_token_indices=[3]), Ranks(torch.device("cpu"))
    optimizer = AdamW(model.named_parameters(), lr=0.1)
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    expected = model(IDS).logits.detach()
    saved = checkpoint.save(Path("run"), {"step": 1}, optimizer, ranks, model, load_processor("base"))
    assert torch.equal(logits(saved), expected)
    optimizer.step()
    checkpoint.load(saved, 1, optimizer, ranks)
    assert torch.equal(model(IDS).logits, expected)
    files = [path.read_bytes() for path in saved.rglob("*.safetensors")]
    without_headers = sum(len(file) - 8 - int.from_bytes(file[:8], "little") for file in files)
    assert checkpoint.size_in_bytes(optimizer, model) == without_headers
