"""`eval` on data: the scores against plain loops, the sliding window, and the command."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import liger_models
from liger_models.data import Document, builtin, prepare
from liger_models.evaluation import evaluate
from liger_models.evaluation.perplexity import windows
from tests.scripted import write_checkpoint
from tests.training.runs import sentences, write_rows

ROWS = [
    {"text": "the cat sees the dog"},
    {"prompt": "2 + 2 =", "completion": " 4"},
    {"instruction": "Greet.", "output": "Hello."},
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Good day."}]},
    {"conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "A model."}]},
]


def load(folder):
    return liger_models.from_hub(folder, device="cpu"), liger_models.load_processor(folder)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3_vision"])
@torch.no_grad()
def test_every_format_scores_as_its_logits_do(family, checkpoint, monkeypatch):
    model, processor = load(checkpoint(family))
    rows = ROWS + (builtin.drawings(2, 32) if processor.image_processor else [])
    losses, hits = [], []
    for ids, trained, images in prepare(
        rows, processor.tokenizer, max_length=999, image_processor=processor.image_processor
    ):
        ids, pixels = torch.tensor(ids), processor.image_processor.pixel_values(images) if images else None
        logits, labels = model(ids[None], pixel_values=pixels).logits[0, :-1][trained[1:]], ids[trained]
        losses += F.cross_entropy(logits, labels, reduction="none").tolist()
        hits += (logits.argmax(-1) == labels).tolist()
    monkeypatch.setattr(torch.nn.Linear, "forward", forbid(model.lm_head))
    scores = evaluate(model.train(), processor, rows, batch_size=1, max_length=64)
    assert scores[:4] == pytest.approx((np.mean(losses), math.exp(np.mean(losses)), np.mean(hits), len(losses)), 1e-5)
    assert scores.report.rows == len(rows) and model.training


def forbid(head, forward=torch.nn.Linear.forward):
    return lambda self, x: pytest.fail("the logits were built") if self is head else forward(self, x)


@pytest.mark.parametrize("seed", range(4))
def test_windows_score_each_token_once_and_keep_images_whole(seed):
    random, image = np.random.default_rng(seed), -1
    for _ in range(100):
        length = int(random.integers(2, 20))
        stride, ids, trained, images = int(random.integers(1, length)), [], [], []
        for _ in range(random.integers(1, 30)):  # a text token's id is its place
            if random.random() < 0.1:
                images.append(count := int(random.integers(1, 9)))
                ids, trained = [*ids, -2, *[image] * count, -3], trained + [False] * (count + 2)
            else:
                ids, trained = [*ids, len(ids)], [*trained, bool(ids) and random.random() < 0.7]
        document = Document(np.array(ids), np.array(trained), images)
        pieces = list(windows(document, length, stride, -4 if seed % 2 else None, image))
        assert [token for piece in pieces for token in piece.ids[piece.trained]] == list(document.ids[document.trained])
        for piece in pieces:
            assert len(piece.ids) <= length and not piece.trained[0]
            assert (piece.ids == image).sum() == sum(piece.images) and (piece.ids == -2).sum() == len(piece.images)


@torch.no_grad()
def test_a_long_text_equals_a_sliding_loop_in_transformers(checkpoint):
    model, processor = load(checkpoint("llama"))
    tokenizer, text = processor.tokenizer, builtin.manual()[1]["text"][:300]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"))
    ids, total, done = [*tokenizer.encode(text), tokenizer.eos_token_id], 0.0, 1
    for start in range(0, len(ids), 20):
        window = torch.tensor([[tokenizer.bos_token_id, *ids[start + 1 : start + 32]]])
        if new := start + window.shape[1] - done:
            total += F.cross_entropy(oracle(window).logits[0, -new - 1 : -1], window[0, -new:], reduction="sum").item()
        done += new
    scores = evaluate(model, tokenizer, [text], max_length=32, stride=20)
    assert scores.tokens == len(ids) - 1 > 100 and scores.loss == pytest.approx(total / scores.tokens, 1e-5)


def test_an_image_that_slides_out_of_view_is_reported(checkpoint):
    with pytest.warns(UserWarning, match="2 rows with images are longer than 12"):
        assert evaluate(*load(checkpoint("internvl")), builtin.drawings(2, 32), max_length=12).tokens


def test_an_adapter_beside_its_baseline(command, checkpoint, adapter):
    line = ["eval", "--model", adapter, "--dataset", write_rows(Path("rows.jsonl"), ROWS), "--device", "cpu"]
    line += ["--baseline", checkpoint("llama")]
    results = json.loads(command(*line, "--json").out)
    before, after = (evaluate(*load(folder), ROWS) for folder in (checkpoint("llama"), adapter))
    assert (results["baseline"]["loss"], results["loss"], results["tokens"]) == (before.loss, after.loss, after.tokens)
    row = ["loss", f"{before.loss:.4f}", f"{after.loss:.4f}", f"{after.loss - before.loss:+.4f}"]
    assert before.loss != after.loss and command(*line).out.splitlines()[1].split() == row
    four_bit = json.loads(command(*line, "--json", "--load-in-4bit").out)
    assert 0 < abs(four_bit["loss"] - after.loss) < 0.05 * after.loss


@pytest.mark.filterwarnings("default:The two models tokenize")
def test_a_baseline_of_another_family_need_not_have_the_variables(command):
    write_checkpoint("model", "qwen3"), write_checkpoint("old", "qwen2_5")
    rows = write_rows(Path("rows.jsonl"), [{"instruction": "Sure?", "output": "yes"}])
    line = ["eval", "--dataset", rows, "--json", "--chat-template-kwargs", '{"enable_thinking": false}']
    assert json.loads(command(*line, "--model", "model", "--baseline", "old").out)["baseline"]["tokens"] > 0
    assert "no variable `enable_thinking`" in command(*line, "--model", "old", "--baseline", "model", status=1).err


def test_template_variables_apply_to_the_data(command):
    write_checkpoint("model", "gptoss")
    variables, chat = {"reasoning_effort": "high"}, ROWS[3]
    line = [
        "eval",
        "--model",
        "model",
        "--dataset",
        write_rows(Path("rows.jsonl"), [chat]),
        "--device",
        "cpu",
        "--json",
    ]
    loss = json.loads(command(*line, "--chat-template-kwargs", json.dumps(variables)).out)["loss"]
    in_row, without = (
        evaluate(*load("model"), [row]).loss for row in (chat | {"chat_template_kwargs": variables}, chat)
    )
    assert loss == in_row != without


def test_a_baseline_with_other_tokens_is_flagged(command, checkpoint):
    data = write_rows(Path("rows.jsonl"), sentences(3))
    printed = command("eval", "--model", checkpoint("llama"), "--baseline", checkpoint("internvl"), "--dataset", data)
    assert "tokenize the data differently" in printed.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to evaluate on"),
        ("--dataset absent.jsonl", "absent.jsonl"),
        ("--dataset rows.jsonl --baseline ./absent", "no folder './absent'"),
        ("--dataset rows.jsonl --max-length 8 --stride 8", "below the maximum length"),
        ("--dataset rows.jsonl --batch-size 0", "at least 1"),
        ("--dataset rows.jsonl --num-fewshot 0", "--num-fewshot needs --tasks"),
        ("--tasks arc_easy --chat-template-kwargs {}", "needs --apply-chat-template"),
        ("--tasks arc_easy --stride 4", "--stride needs --dataset"),
    ],
)
def test_mistakes(flags, message, command, checkpoint):
    write_rows(Path("rows.jsonl"), ROWS)
    assert message in command("eval", "--model", checkpoint("llama"), *flags.split(), status=1).err
