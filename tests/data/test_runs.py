"""What the trainer's defaults make of the data."""

import datetime
import json
import shutil

import pytest
import torch
from PIL import Image

from liger_models import from_hub, load_tokenizer
from liger_models.training.job import prepare_job
from liger_models.training.parallel import Ranks
from liger_models.training.run import train
from liger_models.training.settings import TrainSettings
from tests.data.helpers import assistant, user

ONE_STEP = {"max_steps": 1, "device": "cpu", "per_device_train_batch_size": 2, "warmup_steps": 0}
LONG = "7" * 1500  # a token for each digit


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A small checkpoint with a context of 2,048 tokens."""
    folder = train("llama", dataset=["A cat sees a dog."] * 2, output_dir=tmp_path_factory.mktemp("base"), **ONE_STEP)
    path = folder.output_dir / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_position_embeddings": 2048}))
    return path.parent


def corpus_of(base, row, **options):
    settings = TrainSettings(model=str(base), dataset=[row] * 2, device="cpu", **options)
    return prepare_job(settings, Ranks(torch.device("cpu")), datetime.date(2025, 1, 1)).loader.corpus


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("sft", {"messages": [user("Q"), assistant(LONG)]}),
        ("sft", {"prompt": LONG, "completion": "A"}),
        ("dpo", {"prompt": [user("Q")], "chosen": LONG, "rejected": LONG + "8"}),
        ("kto", {"prompt": "Q", "completion": LONG, "label": True}),
    ],
)
def test_what_fits_the_context_is_not_cut(base, task, row):
    corpus = corpus_of(base, row, task=task)
    assert corpus.lengths.min() > 1500 and not corpus.report.places
    assert all(document.ids[-1] == corpus.tokenizer.eos_token_id for document in corpus)


def test_text_is_split_at_1024_and_chats_are_cut_at_the_context_or_the_flag(base):
    assert corpus_of(base, {"text": LONG}).lengths.max() == 1024
    chat = {"messages": [user("Q"), assistant(LONG * 2)]}
    for limit, options in (2048, {}), (100, {"max_length": 100}):
        corpus = corpus_of(base, chat, **options)
        assert corpus.lengths.tolist() == [limit] * 2 and corpus.report.cut == 2


def test_the_next_turns_opening_becomes_a_stop_id_of_the_export(base, tmp_path):
    model = shutil.copytree(base, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ ('<|turn|>' if m.role == 'user' else '<|bos|>') + m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|bos|>{% endif %}"
    )
    train(model, dataset=[[user("Q"), assistant("A")]] * 2, output_dir=tmp_path / "run", **ONE_STEP)
    tokenizer, stops = (
        load_tokenizer(model),
        from_hub(tmp_path / "run", device="meta").generation_config["eos_token_id"],
    )
    assert stops == [tokenizer.eos_token_id, tokenizer.token_to_id("<|turn|>")]


@pytest.mark.parametrize("broken", ["dataset", "eval_dataset"])
def test_a_damaged_image_stops_the_run_before_its_first_step(broken, tmp_path):
    Image.effect_noise((64, 64), 50).save(whole := tmp_path / "whole.jpg")
    (cut := tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    good, bad = ({"prompt": "Q", "completion": "A", "image": str(path)} for path in (whole, cut))
    data = {"dataset": [good], "eval_dataset": [good]} | {broken: [good, bad]}
    with pytest.raises(ValueError, match=r"row 2: cannot read the image .*cut\.jpg"):
        train("internvl", output_dir=tmp_path / "run", **data, **ONE_STEP)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
