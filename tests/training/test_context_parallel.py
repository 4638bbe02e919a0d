"""Ranks that share each sequence, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist

from liger_models import from_config
from liger_models.data import builtin, collate
from liger_models.data.loader import made_up_document
from liger_models.training.memory.activations import Recompute, apply_recompute
from liger_models.training.memory.allocations import Allocations
from liger_models.training.objective import next_token_loss, to_device
from liger_models.training.parallel.context import split_context
from tests.tiny import IMAGE_TOKEN, TINY, build, images
from tests.training.runs import assert_same_run, run, sentences
from tests.training.task_runs import NAMES, task_options
from tests.training.world import assert_close_runs

# Windows and sinks, the delta rule with M-RoPE, borrowed keys, scaled queries, and features added between layers.
USUAL = ["gpt_oss", "qwen3_5_moe", "gemma4-small", "mistral3", "qwen3_vl"]


def batches(config):
    """No count of tokens divides by 4, and the first rank holds no label of the packed batch."""
    ids = torch.randint(3, 80, (1, 39))
    seen = images(config, [0, 1])
    shown = ids.index_fill(1, torch.tensor([8, 9, 10, 11, 18, 19, 20, 21]), IMAGE_TOKEN) if seen else ids
    packed = torch.cat([torch.arange(length) for length in (25, 1, 13)])[None]
    labels = ids.masked_fill(torch.arange(39) < 23, -100)
    tree = torch.cat([torch.arange(17), torch.arange(9, 20), torch.arange(4, 15)])[None]
    mask = torch.arange(13) < torch.tensor([[13], [2], [7]])
    return {
        "packed": dict(input_ids=shown, position_ids=packed, labels=labels, return_token_accuracy=True, **seen),
        "rows": dict(input_ids=ids.view(3, 13), labels=ids.view(3, 13), return_token_logprobs=True),
        "tree": dict(input_ids=ids, position_ids=tree, shift_labels=labels, shared_prefixes=True),
        "filler": dict(input_ids=ids[:, :2], labels=labels[:, :2]),
        "logits": dict(input_ids=ids.view(3, 13), attention_mask=mask, output_hidden_states=True),
    }


def results(model, batch, ranks):
    model.zero_grad()
    out = dict(model(**batch, output_router_logits=hasattr(model.config.text, "router_aux_loss_coef") or None))
    out.pop("router_logits", None)
    ((out["loss"] if "loss" in out else out["logits"].square().mean()) / ranks).backward()
    grads = {name: param.grad for name, param in model.named_parameters() if param.grad is not None}
    for grad in grads.values() if ranks > 1 else ():
        dist.all_reduce(grad)
    return out | grads


def compare_models(name):
    one = build(name).double().train()
    size = one.config.text.num_attention_heads  # 2 or 4
    shared, layers = copy.deepcopy(one), one.config.text.num_hidden_layers
    split_context(shared, size, dist.group.WORLD if size == 4 else dist.new_subgroups(size)[0])
    levels = dict(packed=Recompute(qkvs=layers), tree=Recompute(layers=layers))
    for kind, batch in batches(TINY[name]).items():
        apply_recompute(shared, levels.get(kind, Recompute()))
        found, wanted = results(shared, batch, 4), results(one, batch, 1)
        torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6, msg=lambda text, kind=kind: f"{kind}: {text}")


def compare_recomputed(name):
    model, batch = build(name).train(), batches(TINY[name])["packed"]
    split_context(model, 2, dist.new_subgroups(2)[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGER_MODELS_BACKEND", "triton")  # whose ops alone label their outputs
        kept = results(model, batch, 1)
        for level in ("norms", "qkvs"):
            apply_recompute(model, Recompute(**{level: model.config.text.num_hidden_layers}))
            torch.testing.assert_close(results(model, batch, 1), kept, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU's ranks need Triton's interpreter")
def test_trading_again_in_backward_changes_no_gradient(world_of_4):
    world_of_4.call(compare_recomputed, "gemma4_text")


def cases(names, usual):
    return [pytest.param(name, marks=[] if name in usual else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", cases(TINY, USUAL))
def test_four_ranks_give_one_process_outputs_and_gradients(name, world_of_4):
    world_of_4.call(compare_models, name)


@pytest.mark.parametrize("family", cases(["qwen3", "qwen3_5_text", "gemma4_text"], ["qwen3_5_text"]))
@pytest.mark.parametrize("level", ["norms", "qkvs", "layers"])
def test_eight_ranks_take_eight_times_the_tokens_in_about_the_same_memory(family, level):
    def peak(size):
        config = dict(model_type=family, num_hidden_layers=4, num_key_value_heads=8)
        model = from_config(config, device="meta", dtype="bfloat16").train().requires_grad_(False)
        model.model.layers.requires_grad_()
        split_context(model, size)
        apply_recompute(model, Recompute(**{level: 4}))
        batch = to_device(collate([made_up_document(size * 2**15)], end_to_end=True), model.device)
        with Allocations(list(model.parameters())) as counted:
            next_token_loss(model, batch, 1)["loss"].backward()
        return counted.peak

    assert peak(8) < 1.15 * peak(1)  # attention's output may be kept on both sides of its trade


PACKED = dict(packing=True, dataset=sentences(41))
RUNS = {
    "packed": ("qwen3", PACKED),
    "balance": ("gpt_oss", PACKED | dict(output_router_logits=True, gradient_checkpointing=True, lora_r=3)),
    "hybrid": ("qwen3_5_text", PACKED),
    "images": ("qwen3_vl", dict(dataset=builtin.drawings(3, 32) + sentences(10), max_length=128)),
    "gemma4": ("gemma4_text", dict(gradient_checkpointing=True)),
    "qlora": ("llama", dict(load_in_4bit=True)),
}


@pytest.mark.parametrize("name", cases(RUNS, ["balance"]))
def test_a_run_equals_one_process(name, world, pretrained, tmp_path):
    family, options = RUNS[name]
    world.compare(pretrained(family), tmp_path, dict(cp_size=2), **options)


@pytest.mark.parametrize("name", cases(NAMES, ["kto", "distill"]))
def test_a_task_equals_one_process(name, world, pretrained, tmp_path):
    options = task_options(name, pretrained("qwen3_moe")) | dict(packing=None, per_device_train_batch_size=2)
    world.compare(pretrained("qwen3"), tmp_path, dict(cp_size=2), **options)


LAYOUTS = {
    "sharded": dict(cp_size=2),
    "replicated": dict(cp_size=2, dp_replicate_size=2),
    "experts": dict(cp_size=2, ep_size=4, gradient_checkpointing=True),
}


@pytest.mark.parametrize("name", cases(LAYOUTS, ["experts"]))
def test_a_run_of_one_process_resumes_with_other_dimensions_too(name, world_of_4, pretrained, tmp_path):
    base = pretrained("qwen3_moe")
    one = world_of_4.alone(base, tmp_path / "one")
    world_of_4.run(base, tmp_path / "ranks", resume_from_checkpoint=one / "checkpoint-3", **LAYOUTS[name])
    assert_close_runs(tmp_path / "ranks", one)


@pytest.mark.slow
def test_low_memory_resumes_bit_for_bit(world, pretrained, tmp_path):
    base, options = pretrained("qwen3_5_text"), PACKED | dict(cp_size=2, dtype="bfloat16", low_memory=True)
    whole = world.run(base, tmp_path / "whole", **options)
    resumed = world.run(base, tmp_path / "resumed", resume_from_checkpoint=whole / "checkpoint-3", **options)
    assert_same_run(resumed, whole)


def logits_loss(model, inputs):
    labels = inputs.pop("labels")
    return torch.nn.functional.cross_entropy(model(**inputs).logits.flatten(0, 1), labels.roll(-1, -1).flatten())


@pytest.mark.slow
def test_a_loss_of_the_users_own_gets_all_the_logits(gloo, pretrained, tmp_path):
    gloo.compare(pretrained("qwen3"), tmp_path, dict(cp_size=2), compute_loss=logits_loss)


@pytest.mark.slow
def test_neftune_adds_noise_to_a_ranks_own_tokens(gloo, pretrained, tmp_path):
    gloo.compare(pretrained("qwen3"), tmp_path, dict(cp_size=2), neftune_noise_alpha=1e-9)


def test_heads_that_do_not_split_are_refused_with_the_nearest_size(pretrained, tmp_path):
    with pytest.raises(ValueError, match=r"its 2 attention heads do not split over 6 ranks.* has --cp-size 2\."):
        run(pretrained("qwen3"), tmp_path, dry_run=True, world_size=24, cp_size=6)


def test_a_teachers_heads_must_split_too(pretrained, tmp_path):
    build("qwen3", num_attention_heads=3, num_key_value_heads=1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="the teacher's 3 attention heads do not split over 2 ranks"):
        run(
            pretrained("qwen3"),
            tmp_path / "run",
            task="distill",
            teacher=tmp_path,
            dry_run=True,
            world_size=2,
            cp_size=2,
        )
