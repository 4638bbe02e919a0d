"""Small local stand-ins for the checkpoints, files and harness tasks that the manual names."""

import shutil
from pathlib import Path

import yaml
from PIL import Image

import liger_models
from liger_models.data import builtin
from liger_models.training import small_models
from tests.training.runs import write_rows

FAMILIES = {entry.published: family for family, entry in small_models.SMALL.items()} | {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "Qwen/Qwen3-0.6B-Base": "qwen3",
    "Qwen/Qwen3-8B": "qwen3",
}
SUMS = [(f"{number} + 3 =", str(number + 3)) for number in range(8)]
CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in SUMS]
ROWS = {
    "chats.jsonl": CHATS,
    "held-out.jsonl": CHATS[:2],
    "questions.jsonl": [{"question": q} for q, _ in SUMS[:2]],
    "sums.jsonl": [{"prompt": q, "answer": a} for q, a in SUMS],
    "problems.jsonl": [{"prompt": row["messages"][:1]} for row in CHATS],
    "pairs.jsonl": [{"prompt": q, "chosen": f" {a}", "rejected": " 0"} for q, a in SUMS],
    "books.jsonl": [{"text": "It was a dark night. " * 20}],
}
TASKS = ["arc_easy", "hellaswag"]


def write_checkpoint(family, folder):
    config, processor = small_models.fit_to_texts(family, [builtin.manual()[0]["text"]])
    model = liger_models.from_config(config, device="cpu")
    model.generation_config["max_new_tokens"] = 4  # a random model would go on to the commands' limit
    if family == "qwen3":  # its published template has this variable
        processor.tokenizer.chat_template += "{% if enable_thinking is false %}<think></think>{% endif %}"
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def fill_cache(cache, text, checkpoint):
    """Makes `cache` a Hub cache with each repository that `text` names. `checkpoint` gives a family's folder."""
    for name in filter(text.__contains__, FAMILIES):
        repository, commit = cache / f"models--{name.replace('/', '--')}", "1" * 40
        shutil.copytree(checkpoint(FAMILIES[name]), repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)


def write_files(text, checkpoint):
    """Writes a reader's own files into the current folder."""
    for name, rows in ROWS.items():
        write_rows(Path(name), rows)
    Image.new("RGB", (40, 30), "orange").save("cat.jpg")
    shutil.copy(checkpoint("qwen3") / "config.json", "config.json")
    if "runs/my-run" in text:
        shutil.copytree(checkpoint("qwen3"), "runs/my-run")


def write_tasks(folder):
    folder.mkdir()
    rows = write_rows(folder / "rows.jsonl", [{"question": q, "choices": [a, "0"], "label": 0} for q, a in SUMS])
    data = dict(data_files=dict(train=str(rows), test=str(rows)), cache_dir=str(folder / "cache"))
    keys = dict(dataset_path="json", dataset_kwargs=data, training_split="train", test_split="test")
    keys |= dict(output_type="multiple_choice", doc_to_text="question", doc_to_choice="choices", doc_to_target="label")
    for name in TASKS:
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(keys | dict(task=name)))
    return folder
