"""Merged models: they keep what was trained, and a run writes them without holding a dense model."""

import copy
import re

import pytest
import torch

from liger_models import add_lora, from_config, from_hub, merge_lora
from liger_models.architectures import adaptable
from liger_models.export import Export
from liger_models.training.output import export, merged
from tests.tiny import TINY
from tests.training.runs import run, sentences
from tests.weights.files import assert_same_weights


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_update_below_the_weights_precision_survives_on_average(dtype, device, monkeypatch):
    monkeypatch.setattr(adaptable, "_MERGED_AT_ONCE", 50_000)
    model = from_config(TINY["olmo2"] | {"intermediate_size": 4096}, dtype=dtype, device=device)
    layer = add_lora(model, r=1, lora_alpha=1, target_modules=["up_proj"]).model.layers[0].mlp.up_proj
    ulp = torch.finfo(dtype).eps
    with torch.no_grad():
        layer.weight.fill_(1.5)
        layer.weight_lora_A.fill_(1 / 8)
        layer.weight_lora_B.copy_(torch.tensor([ulp, -ulp, 0, 0]).repeat(1024)[:, None])
    again = copy.deepcopy(model)
    steps = (merge_lora(model).model.layers[0].mlp.up_proj.weight.float() - 1.5) / ulp
    assert [set(steps[row::4].unique().tolist()) for row in range(3)] == [{0, 1}, {0, -1}, {0}]
    assert [steps[row::4].mean().item() for row in range(2)] == pytest.approx([1 / 8, -1 / 8], abs=0.005)
    torch.manual_seed(1)
    assert_same_weights(merge_lora(again), model)


def test_a_merge_in_bf16_keeps_a_small_gain_in_loss(device):
    """Rounding to the nearest weight loses a fifth of it. Losses are in float32, so only the weights differ."""

    def loss(model):
        return copy.deepcopy(model).float()(ids, labels=ids).loss.item()

    sizes = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.04}
    model = from_config(TINY["qwen3"] | sizes, dtype="bfloat16", device=device)
    ids = torch.randint(3, 101, (1, 16), device=device)
    base = loss(model)
    add_lora(model, r=64)(ids, labels=ids).loss.backward()
    with torch.no_grad():
        for factor in (value for value in model.parameters() if value.requires_grad):
            factor -= 1e-4 * factor.grad.sign()  # AdamW's first step
    trained = loss(model)
    assert trained < base - 0.1
    assert loss(merge_lora(model)) == pytest.approx(trained, abs=0.01)


@pytest.mark.parametrize(("family", "dtype"), [("gpt_oss", "float32"), ("gemma3", "bfloat16")])
def test_a_qlora_run_merges_into_its_four_bit_weights(family, dtype, pretrained, tmp_path, capsys):
    run(pretrained(family), tmp_path, dataset=sentences(6), load_in_4bit=True, merge_lora=True, dtype=dtype)
    printed = capsys.readouterr().out
    change = re.search(r"merged model .*(the same loss|goes from .* \((\S+)\))", printed)[2]
    assert abs(float(change or 0)) < (1e-5 if dtype == "float32" else 0.01)
    adapted = from_hub(tmp_path, dtype=dtype, device="cpu", load_in_4bit=True)
    weights, expected = from_hub(tmp_path / "merged", dtype=dtype, device="cpu"), merge_lora(adapted)
    # In bfloat16 each rounds up or down at random, so the two may be one step apart.
    steps = {"float32": dict(rtol=0, atol=1e-7), "bfloat16": dict(rtol=2**-6, atol=2**-12)}[dtype]
    torch.testing.assert_close(weights.state_dict(), expected.state_dict(), **steps)
    assert float(re.search(r"keep (\S+)% of the trained update", printed)[1]) == pytest.approx(100, abs=1)


def test_a_tied_model_with_token_rows_merges_as_merge_lora_does(tmp_path):
    config = TINY["hunyuan_v1_moe"] | {"tie_word_embeddings": True}
    from_config(config, device="cpu").save_pretrained(tmp_path / "base")
    model = add_lora(from_hub(tmp_path / "base", dtype="auto", device="cpu"), r=2, trainable_token_indices=[7])
    for factor in (value for value in model.parameters() if value.requires_grad):
        torch.nn.init.normal_(factor, std=0.02)
    model.save_pretrained(tmp_path / "adapter")
    Export(tmp_path / "adapter").write(tmp_path / "merged")
    assert_same_weights(from_hub(tmp_path / "merged", dtype="auto"), merge_lora(model))


def test_reading_back_holds_one_layer_at_a_time(pretrained):
    base, ids, held = pretrained("qwen3"), torch.arange(5, 20)[None], []
    model = merged.layer_by_layer(base, torch.float32, torch.device("cpu"))
    for block in model.blocks():
        block.register_forward_pre_hook(
            lambda *_: held.append(sum(not next(each.parameters()).is_meta for each in model.blocks()))
        )
    with torch.no_grad():
        assert torch.equal(model(ids).logits, from_hub(base, device="cpu")(ids).logits)
    assert len(held) > 1 and set(held) == {1}


def test_a_failed_extra_does_not_fail_the_export(pretrained, tmp_path, monkeypatch, capsys):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("the GPU is full")

    base = pretrained("qwen3")
    monkeypatch.setattr(export, "_sample", out_of_memory)
    monkeypatch.setattr(export, "layer_by_layer", out_of_memory)
    run(base, tmp_path, lora_r=2, merge_lora=True, max_steps=2)
    assert capsys.readouterr().out.count("because the GPU is full") == 2
    assert_same_weights(from_hub(tmp_path / "merged"), merge_lora(from_hub(tmp_path, device="cpu")))
