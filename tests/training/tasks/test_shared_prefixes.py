"""Sharing a prompt among its answers changes nothing but rounding, and stays within what memory was planned for."""

import random
from datetime import date
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from liger_models.data import Document, builtin, collate
from liger_models.data.padding import pad
from liger_models.data.prefixes import LONG_PREFIX, Sharing
from liger_models.training.job import prepare_job
from liger_models.training.job_plan import with_plan
from liger_models.training.parallel import Layout, Ranks
from liger_models.training.settings import TrainSettings
from liger_models.training.tasks.scoring import inputs
from tests.compare import assert_close, gradients
from tests.marks import BACKENDS, slow_where
from tests.tiny import IMAGE_TOKEN, TINY, build, images
from tests.training.task_runs import NAMES, assert_close_runs, checksum, run_task, words

CPU = Ranks(torch.device("cpu"))


def answers(prompt, lengths, images=(), seed=0):
    """A row for each of the `lengths`. Some of an answer's tokens are not trained, as a tool's results are not."""
    draw = np.random.default_rng(seed)
    for length in lengths:
        ids = np.concatenate([prompt, draw.integers(3, IMAGE_TOKEN, length)])
        yield [Document(ids, np.append(np.zeros(len(prompt), bool), np.arange(length) % 4 != 2), images)]


@pytest.fixture
def processor(monkeypatch, name):
    """Makes an image of its one byte."""
    monkeypatch.setattr("liger_models.data.loader.open_image", lambda image: image)
    return SimpleNamespace(inputs=lambda given: images(TINY[name], [image[0] for image in given]))


@pytest.mark.parametrize(("name", "back_end"), slow_where(lambda _, back_end: back_end == "triton", TINY, BACKENDS))
def test_every_family_gives_the_same_loss_and_gradients(name, back_end, processor, device, monkeypatch):
    monkeypatch.setenv("LIGER_MODELS_BACKEND", back_end)
    model, sees = build(name, device), "vision_config" in TINY[name]
    prompt = np.array([5, *[IMAGE_TOKEN if sees else 6] * 4, 7, 8, 9, 10])
    # Lengths lie on both sides of those at which Phi-3 and InternVL change their frequencies.
    rows = [*answers(prompt, [1, 3, 2, 9, 9, 12], [b"a"] * sees), *answers(prompt, [2, 3], [b"b"] * sees, seed=1)]
    rows += answers(np.array([5, 11]), [4], seed=2)
    ropes = model.model.decoder.ropes.values()
    sharing = Sharing(IMAGE_TOKEN, lambda length: [rope.length_class(length) for rope in ropes])
    order = sharing.order(rows, range(len(rows)))
    shared = sharing.collate([rows[i] for i in order], order, processor)
    plain = collate([document for (document,) in rows], processor, end_to_end=True)
    assert shared["input_ids"].numel() <= plain["input_ids"].numel() - 4 * (len(prompt) - 1)
    assert not sees or 2 * len(shared["pixel_values"]) <= len(plain["pixel_values"])

    def step(batch, balance):
        def score(hidden, labels):  # a weight for each place, so that the labels' order counts
            losses = torch.nn.functional.cross_entropy(model.lm_head(hidden), labels, reduction="none")
            return {"loss": (losses * torch.arange(1, len(labels) + 1, device=device).sqrt()).mean()}

        moved = {key: x.to(device) if torch.is_tensor(x) else x for key, x in inputs(batch).items()}
        out = model(**moved, score=score, output_router_logits=balance)
        return out.loss, out.get("aux_loss", out.loss), *gradients(model, out.loss)

    balance = hasattr(model.config.text, "router_aux_loss_coef")
    padded = shared if balance else pad(shared, 96, len(shared["label_index"]), 96)
    found, expected = step(padded, balance), step(plain, balance)
    noise = 1e-6 * max(x.norm() for x in expected[2:])  # a key's bias has a gradient of 0 but for rounding
    for ours, theirs in zip(found, expected, strict=True):
        if max(ours.norm(), theirs.norm()) > noise:
            assert_close(ours, theirs, 2e-5)


def test_what_is_shared():
    def shared(first, second, images=((), ()), unscored=None, same_row=True):
        trained = np.arange(len(second)) >= (len(second) - 1 if unscored is None else unscored)
        documents = [Document(np.array(first), np.zeros(len(first), bool), images[0])]
        documents.append(Document(np.array(second), trained, images[1]))
        return Sharing(9, bool).prefix_lengths([documents] if same_row else [[d] for d in documents])[1]

    assert shared([1, 2, 3, 4, 5], [1, 2, 3, 6, 7, 8]) == 3
    assert shared([1, 2, 3, 4, 5], [1, 2, 3, 4, 5], unscored=3) == 2  # the third token predicts a label
    assert shared([1, 2], [1, 2, 3, 4, 5]) == 1  # each document ends in a token of its own
    two_images = [1, 9, 9, 2, 9, 9, 3, 4, 5]
    assert shared(two_images, two_images, ([b"a", b"b"], [b"a", b"b"])) == 7
    assert shared(two_images, two_images, ([b"a", b"b"], [b"a", b"c"])) == 4
    assert shared(two_images, two_images, ([b"a", b"b"], [b"a", b"b"]), unscored=6) == 4  # no fork within an image
    for system, expected in ((LONG_PREFIX - 1, 0), (LONG_PREFIX, LONG_PREFIX)):
        assert shared([1] * system + [2, 4, 4], [1] * system + [3, 4, 4], same_row=False) == expected


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("cpo", "simpo", "distill")])
def test_a_run_equals_one_that_shares_nothing(name, pretrained, tmp_path):
    base, options = pretrained("gemma3"), dict(shuffle_dataset=False)
    options |= dict(from_scratch=True) if name == "on-policy" else {}
    for share in (False, True):
        run_task(name, base, base, tmp_path / str(share), share_prefixes=share, **options)
    assert_close_runs(tmp_path / "True", tmp_path / "False")


def test_the_balance_loss_keeps_its_batches(pretrained, tmp_path):
    base = pretrained("gpt_oss")
    options = dict(output_router_logits=True, per_device_train_batch_size=3, gradient_accumulation_steps=2, max_steps=1)
    for share in (False, True):
        run_task("grpo", base, None, tmp_path / str(share), share_prefixes=share, **options)
    assert_close_runs(tmp_path / "True", tmp_path / "False")


@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_images_of_mixed_sizes_train_as_without_sharing(task, pretrained, tmp_path):
    answers = dict(chosen="a cat", rejected="a red dog") if task == "dpo" else {}
    drawn = builtin.drawings(3, 32) + builtin.drawings(3, 48)
    rows = [dict(prompt=row["messages"][:-1], images=row["images"], **answers) for row in drawn]
    options = dict(dataset=rows, eval_dataset=rows[2:4], max_steps=2, max_length=128)
    for share in (False, True):
        run_task(task, pretrained("qwen3_vl"), None, tmp_path / str(share), share_prefixes=share, **options)
    assert_close_runs(tmp_path / "True", tmp_path / "False")


def planned(model, ranks=CPU, **options):
    return with_plan(prepare_job(TrainSettings(model, device="cpu", **options), ranks, date.today()), CPU)


def test_a_pair_holds_its_image_once_and_is_planned_so(pretrained, tmp_path):
    rows = [
        dict(prompt=row["messages"][:-1], images=row["images"], chosen="a cat", rejected="a red dog")
        for row in builtin.drawings(4, 32)
    ]
    base, options = pretrained("internvl"), dict(task="dpo", dataset=rows, max_length=256, max_steps=1)
    (job, spec), (_, unshared) = (planned(base, share_prefixes=share, **options) for share in (True, False))
    step = next(job.loader.steps())
    (batch,) = step.batches
    assert batch["input_ids"].numel() == spec.batch_tokens < unshared.batch_tokens == step.num_tokens
    images = [len(each.example(each.batch_tokens)["pixel_values"]) for each in (spec, unshared)]
    assert len(batch["pixel_values"]) == images[0] == images[1] // 2


@pytest.mark.parametrize("seed", range(12))
def test_groups_stay_within_the_plan(seed, pretrained):
    draw = random.Random(seed)
    group, size, world, answer = draw.choice([2, 4, 6]), draw.choice([1, 2, 3, 6]), draw.choice([1, 2, 3]), 6
    accumulate = draw.choice([n for n in range(1, 13) if n * size * world % group == 0])
    data = [dict(prompt=f"{number}" + words(draw, 30)) for number in range(40)]
    options = dict(task="grpo", reward=checksum, dataset=data, num_generations=group, max_completion_length=answer)
    options |= dict(per_device_train_batch_size=size, gradient_accumulation_steps=accumulate)
    options |= dict(max_tokens_per_micro_batch=draw.choice([None, None, 45, 90]))
    dealt, rows = [], None
    for rank in range(world):
        job, _ = planned(pretrained("llama"), Ranks(CPU.device, rank, world, layout=Layout(dp_shard=world)), **options)
        kept = [prompt for number, (prompt,) in enumerate(next(job.loader.steps()).rows) if number % 3 != 1]
        rows = rows or [row for p in kept for row in answers(p.ids, draw.choices([1, 4, answer, answer], k=group))]
        dealt.append(list(job.loader.deal(rows)))
        assert len(dealt[0]) == len(dealt[-1]) <= job.plan.micro_batches
        assert max(batch["input_ids"].numel() for batch in dealt[-1]) <= job.plan.tokens
    batches = [batch for own in dealt for batch in own]
    assert sorted(number for batch in batches for number in batch["row_numbers"]) == list(range(len(rows)))
    for batch in batches:
        labels = [rows[number][0].ids[rows[number][0].trained] for number in batch["row_numbers"]]
        assert batch["shift_labels"][0, batch["label_index"]].tolist() == np.concatenate([[], *labels]).tolist()
        if size * accumulate % group == 0 and not job.plan.token_limit:
            assert len({number // group for number in batch["row_numbers"]}) * group == len(labels)


def test_shared_prefixes_refuse_what_a_tree_cannot_mean():
    model, ids = build(), torch.tensor([[3, 4, 5, 6]])
    positions = torch.tensor([[0, 1, 2, 2]])
    for given in ({}, dict(position_ids=positions, labels=ids), dict(position_ids=positions, attention_mask=ids > 3)):
        with pytest.raises(ValueError, match="shared_prefixes takes one row"):
            model(ids, shared_prefixes=True, **given)
