"""One YAML file gives the steps, rates and losses of TRL's scripts, with the keys that the run's notice names."""

import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from liger_models.commands.main import main
from tests.data.helpers import assistant, user
from tests.training.runs import before_step, metrics, sentences, write_rows

TEXTS = [row["text"] for row in sentences(42)]
TRIPLES = list(zip(TEXTS[::3], TEXTS[1::3], TEXTS[2::3], strict=True))  # 14, so that an epoch's last step is short
ROWS = {
    "chats": [dict(messages=[user(a), assistant(b)]) for a, b, _ in TRIPLES],
    "completions": [dict(prompt=[user(a)], completion=[assistant(b)]) for a, b, _ in TRIPLES],
    "pairs": [dict(prompt=[user(a)], chosen=[assistant(b)], rejected=[assistant(c)]) for a, b, c in TRIPLES],
}
COMMON = dict(
    dataset_name="data",
    dtype="float32",
    bf16=False,
    use_cpu=True,
    gradient_checkpointing=False,
    train_sampling_strategy="sequential",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    num_train_epochs=2,
    max_steps=-1,
    warmup_steps=0.2,
    weight_decay=0.1,
    logging_steps=1,
    eval_strategy="epoch",
    save_strategy="no",
    report_to="none",
)
LORA = dict(use_peft=True, lora_r=4, lora_dropout=0.0, learning_rate=1e-2)
COSINE = dict(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs=dict(min_lr_rate=0.1))


def run_trl(task, monkeypatch):
    """The script's log, and the adapter that it started from."""
    script, train, seen = import_module(f"trl.scripts.{task}"), transformers.Trainer.train, {}

    def watched(trainer, **options):
        start = {name: p.detach().clone() for name, p in trainer.model.named_parameters() if "lora_A" in name}
        train(trainer, **options)
        seen.update(log=trainer.state.log_history, start=start)

    monkeypatch.setattr(transformers.Trainer, "train", watched)
    script.main(*script.make_parser().parse_args_and_config(["--config", "trl.yaml", "--output_dir", "theirs"]))
    return seen["log"], seen["start"]


def module_of(name):
    return re.search(r"layers\.\d+\.\w+\.\w+", name)[0]


@pytest.mark.parametrize(
    ("task", "rows", "keys"),
    [
        ("sft", "chats", LORA | COSINE),
        ("dpo", "pairs", LORA | dict(beta=0.5, lr_scheduler_type="constant")),
        ("sft", "chats", dict(optim="rmsprop", weight_decay=0.0, learning_rate=1e-4)),
        pytest.param("sft", "chats", dict(max_length=80, lr_scheduler_type="cosine"), marks=pytest.mark.slow),
        pytest.param("sft", "completions", dict(shuffle_dataset=False), marks=pytest.mark.slow),
        pytest.param("dpo", "pairs", dict(learning_rate=1e-4, loss_type="apo_zero"), marks=pytest.mark.slow),
    ],
)
def test_a_recipe_trains_as_in_trl(task, rows, keys, pretrained, tmp_path, monkeypatch, capsys):
    pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")  # so that `main` leaves nothing behind
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    Path("data").mkdir()
    write_rows(Path("data/train.jsonl"), ROWS[rows])
    write_rows(Path("data/test.jsonl"), ROWS[rows][:4])
    Path("trl.yaml").write_text(yaml.safe_dump(COMMON | keys | dict(model_name_or_path=str(pretrained("llama")))))
    log, start = run_trl(task, monkeypatch)

    command = ["train", "--task", task, "--config", "trl.yaml", "--output-dir", "ours"]
    assert main([*command, "--dry-run"]) == 0
    with Path("trl.yaml").open("a") as file:
        file.writelines(re.findall(r"(?m)^  (.*# here: .*\n)", capsys.readouterr().out))

    def start_alike(model):
        ours = {module_of(name): p for name, p in model.named_parameters() if "lora_A" in name}
        assert ours.keys() == set(map(module_of, start))
        for name, weight in start.items():
            ours[module_of(name)].data.copy_(weight)

    before_step(monkeypatch, 1, start_alike)
    assert main(command) == 0
    assert "differ from TRL's" not in capsys.readouterr().out
    for key in "learning_rate", "loss", "grad_norm", "eval_loss":
        ours, theirs = ({line["step"]: line[key] for line in lines if key in line} for lines in (metrics("ours"), log))
        assert list(theirs) == ([4, 8] if key == "eval_loss" else [1, 2, 3, 4, 5, 6, 7, 8])
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0, msg=f"{key}: {ours} != {theirs}")
