"""What a run must not destroy, and what it must say before it trains."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from liger_models import from_config, from_hub, load_tokenizer
from liger_models.commands.main import main
from liger_models.data import prepare
from liger_models.data.sources import Selection
from liger_models.training import run as running
from liger_models.training import tokens
from liger_models.training.output import checkpoint
from liger_models.training.settings import TrainSettings
from tests.training.output.projects import listing
from tests.training.runs import assert_same_run, before_step, metrics, run, sentences, weights, write_rows

CHATS = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "cat"}]}]
ONE_STEP = dict(max_steps=1, save_steps=0)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def base(pretrained, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")  # so that `main` leaves nothing behind
    return shutil.copytree(pretrained("llama"), tmp_path / "base")


def test_a_run_that_arrives_while_another_prepares_is_kept(base, tmp_path, monkeypatch):
    prepare, target = running.prepare_job, tmp_path / "run"
    monkeypatch.setattr(running, "prepare_job", lambda *args: (shutil.copytree(base, target), prepare(*args))[1])
    with pytest.raises(FileExistsError, match="is not empty"):
        run(base, target)
    assert_same_run(target, base)


def test_a_folder_is_locked_for_as_long_as_its_run_lasts(base, tmp_path, monkeypatch):
    def intrude(_):
        with pytest.raises(FileExistsError, match="Another run is using"):
            run(base, tmp_path / "run", overwrite_output_dir=True)

    before_step(monkeypatch, 1, intrude)
    run(base, tmp_path / "run", **ONE_STEP)
    run(base, tmp_path / "run", overwrite_output_dir=True, **ONE_STEP)


def test_overwriting_spares_the_runs_inputs_and_the_users_files(base, tmp_path):
    first, adapter, project = tmp_path / "first", tmp_path / "adapter", tmp_path / "project"
    run(base, first, lora_r=2, merge_lora=True, **ONE_STEP)
    run(first / "merged", adapter, lora_r=2, **ONE_STEP)
    project.mkdir()
    shutil.copy(base / "tokenizer.json", project)
    (adapter / "config.json").write_text('{"max_steps": 1}')
    before = listing(tmp_path)
    for model, target, message in [
        (first / "merged", first, "merged is the model that the run starts from"),
        (first, first, "is the model that the run starts from"),
        (adapter, first, "merged is the base model of"),
        (first, base, "is the base model of"),
        (base, project, r"tokenizer\.json is not from an earlier run"),
        (base, adapter, r"config\.json is not from an earlier run"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=message):
            run(model, target, overwrite_output_dir=True)
    assert listing(tmp_path) == before


def test_the_checkpoint_before_a_diverged_one_is_kept(base, tmp_path, monkeypatch):
    def diverge(model):
        model.model.norm.weight.data[0] = torch.nan

    before_step(monkeypatch, 4, diverge)  # as the update of step 3 would
    with pytest.raises(FloatingPointError, match="at step 4"):
        run(base, tmp_path / "run", save_steps=1, save_total_limit=1, logging_steps=10)
    assert list(checkpoint.checkpoints(tmp_path / "run")) == [2, 3]


def test_an_adapter_resumes_only_on_the_same_base(base, tmp_path, capsys):
    target, tensors = tmp_path / "run", weights(base)
    run(base, target, lora_r=2, max_steps=1)
    moved = shutil.copytree(base, tmp_path / "moved")
    run(moved, target, lora_r=2, max_steps=2, resume_from_checkpoint=True)
    name = "model.layers.1.mlp.up_proj.weight"
    save_file(tensors | {name: tensors[name] * 1.01}, moved / "model.safetensors")
    with pytest.raises(ValueError, match=r"Cannot resume from step 2: .*moved holds other weights"):
        run(moved, target, lora_r=2, max_steps=3, resume_from_checkpoint=True)


def test_a_templates_end_of_turn_becomes_a_stop_id(base, tmp_path, capsys):
    template, tokenizer = tmp_path / "chat.jinja", load_tokenizer(base)
    template.write_text(tokenizer.chat_template.replace("eos_token", "'<|pad|>'"))
    edit(base / "generation_config.json", no_repeat_ngram_size=3)
    with pytest.warns(UserWarning, match="no_repeat_ngram_size=3"):
        run(base, tmp_path / "run", dataset=CHATS, chat_template_path=template, lora_r=2, merge_lora=True, **ONE_STEP)
    assert "gains the stop token <|pad|>" in (printed := capsys.readouterr().out) and "Sample, with" in printed
    for export in (tmp_path / "run", tmp_path / "run" / "merged"):
        stops = from_hub(export, device="meta").generation_config["eos_token_id"]
        assert stops == [tokenizer.eos_token_id, tokenizer.pad_token_id]
        assert load_tokenizer(export).chat_template == template.read_text()

    run(base, None, dataset=CHATS, chat_template_path=tmp_path / "run", dry_run=True)
    assert "⟦cat<|pad|>⟧" in capsys.readouterr().out
    template.write_text(tokenizer.chat_template.replace("eos_token", "' END'"))
    run(base, None, dataset=CHATS, chat_template_path=template, dry_run=True)
    assert "⟦cat END<|eos|>⟧" in capsys.readouterr().out


def test_a_template_is_taken_out_of_a_json_file(base, tmp_path):
    tokenizer, template = load_tokenizer(base), '{{ messages[0]["content"] }}\n'

    def read(name, text, encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding=encoding)
        tokens.adjust_tokenizer(tokenizer, TrainSettings("a/b", chat_template_path=str(tmp_path / name)))
        return tokenizer.chat_template

    whole = json.dumps({"bos_token": "<s>", "chat_template": template}, indent=2)
    named = json.dumps({"chat_template": [{"name": "default", "template": template}]})
    assert read("tokenizer_config.json", whole) == read("copy.txt", whole, "utf-16") == template
    assert read("chat_template.json", named, "utf-8-sig") == read("jinja.json", template) == template
    for text, message in ('{"bos_token": "<s>"}', "no chat template.*`chat_template` key"), (whole[:-1], "not valid"):
        with pytest.raises(ValueError, match=f"--chat-template-path.*bad.json.*{message}"):
            read("bad.json", text)


def test_a_sampled_answer_stops_at_the_templates_end_of_turn(base, tmp_path, monkeypatch):
    template, tokenizer = tmp_path / "chat.jinja", load_tokenizer(base)
    template.write_text(tokenizer.chat_template.replace("eos_token", "'<|pad|>'"))
    seen, reply = [], [50, tokenizer.pad_token_id, 51]

    def choose(self, logits, slots, seeds, counters, masks=None):
        return torch.tensor(reply, device=logits.device)[counters], logits.new_zeros(len(logits))

    def reward(completion_ids):
        seen.extend(completion_ids)
        return [0.0] * len(completion_ids)

    monkeypatch.setattr("liger_models.generation.sampling.Chooser.choose", choose)
    rows = [{"prompt": [{"role": "user", "content": "a"}]}]
    options = dict(task="grpo", reward=reward, num_generations=2, max_completion_length=3)
    run(base, tmp_path / "run", dataset=rows, chat_template_path=template, **options, **ONE_STEP)
    assert seen == [reply[:2]] * 2


def test_another_eos_a_text_column_and_saving_by_epochs(base, tmp_path):
    target, rows = tmp_path / "run", [{"body": row["text"], "text": ""} for row in sentences(8)]
    options = dict(dataset_text_field="body", eos_token="<|turn|>", save_strategy="epoch", eval_strategy="epoch")
    run(base, target, dataset=rows, eval_dataset=rows, packing=False, max_steps=5, **options)
    evaluated = [line["step"] for line in metrics(target) if "eval_loss" in line]
    assert list(checkpoint.checkpoints(target)) == evaluated == [2, 4, 5]
    tokenizer = load_tokenizer(target)
    assert tokenizer.eos_token == "<|turn|>"
    assert tokenizer.eos_token_id in from_hub(target, device="meta").generation_config["eos_token_id"]

    table = tmp_path / "rows.csv"
    table.write_text("id,Body\n" + "".join(f"1,{row['body']}\n" for row in rows))
    from_table = prepare(Selection(table, text_field="Body"), tokenizer, max_length=32)
    assert from_table.fingerprint == checkpoint.read_state(target / "checkpoint-5")["data_fingerprint"]


def test_data_and_options_are_checked_against_the_model_before_training(base, tmp_path, capsys):
    target, rows = tmp_path / "run", write_rows(tmp_path / "rows.jsonl", sentences())
    edit(base / "config.json", max_position_embeddings=8, tie_word_embeddings=True)
    run(base, None, dry_run=True)
    assert "but the model was made for 8" in capsys.readouterr().out
    with pytest.raises(ValueError, match="is not a token in the vocabulary"):
        run(base, target, eos_token="absent")
    edit(base / "config.json", vocab_size=100)
    from_config(base, device="cpu").save_pretrained(base)
    for command in (
        ["train", "--output-dir", target, "--dataset"],
        ["eval", "--dataset"],
        ["generate", "--prompt-file"],
    ):
        assert main([*map(str, command), str(rows), "--model", str(base)]) == 1
        assert "vocab_size is 100" in capsys.readouterr().err
    assert not target.exists()
