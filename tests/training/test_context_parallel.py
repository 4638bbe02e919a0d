"""Ranks that share each sequence, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist

from liger_models.training.memory.activations import Recompute, apply_recompute
from liger_models.training.parallel.context import context_sizes, split_context
from tests.tiny import IMAGE_TOKEN, TINY, build, images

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
    one = build(name, **({"num_attention_heads": 4} if TINY[name].get("num_attention_heads") == 2 else {}))
    one = one.double().train()
    size = max(size for size in context_sizes(one.config.text) if 4 % size == 0)
    shared, layers = copy.deepcopy(one), one.config.text.num_hidden_layers
    split_context(shared, size, dist.group.WORLD if size == 4 else dist.new_subgroups(size)[0])
    levels = dict(packed=Recompute(qkvs=layers), tree=Recompute(layers=layers))
    for kind, batch in batches(TINY[name]).items():
        apply_recompute(shared, levels.get(kind, Recompute()))
        found, wanted = results(shared, batch, 4), results(one, batch, 1)
        torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6, msg=lambda text, kind=kind: f"{kind}: {text}")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name in USUAL else pytest.mark.slow) for name in TINY])
def test_four_ranks_give_one_process_outputs_and_gradients(name, world_of_4):
    world_of_4.call(compare_models, name)
