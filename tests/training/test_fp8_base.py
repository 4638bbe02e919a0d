"""LoRA with --fp8 holds the frozen base in FP8. What the run writes still belongs to the original weights."""

import pytest
import torch

from liger_models import add_lora, enable_fp8, from_hub, merge_lora
from liger_models.loading import load_weights
from liger_models.lora import adapters_off, decoder_matrices, hold_base_in_fp8, holds_fp8
from liger_models.lora.files import factors
from liger_models.weights import fp8_base
from tests.compare import assert_close, gradients, relative_error
from tests.training.fp8_cases import needs_fp8
from tests.training.runs import before_step, run, sentences, weights

pytestmark = needs_fp8
IDS = torch.arange(3, 24)[None]
LORA = dict(fp8=True, lora_r=4, max_steps=2, low_memory=True)


@pytest.mark.parametrize("family", ["phi3", "gpt_oss"])
def test_it_is_rounded_as_it_loads_and_computes_nearly_the_same(family, pretrained, monkeypatch):
    monkeypatch.setattr(fp8_base, "_PIECE", 2**12)
    plain = add_lora(from_hub(pretrained(family), device="cpu"), 4)
    model = hold_base_in_fp8(add_lora(from_hub(pretrained(family), dtype="float32", device="meta"), 4))
    load_weights(model, pretrained(family), device="cpu")
    for (_, held, name), (_, dense, _) in zip(decoder_matrices(model), decoder_matrices(plain), strict=True):
        assert getattr(held, name).nbytes == getattr(dense, name).numel()
        assert_close(held.matrix(name, torch.float32), dense.matrix(name, torch.float32), 0.03)
    assert 0 < relative_error(model.eval()(IDS).logits, plain(IDS).logits) < 0.1
    assert model.generate(IDS, max_new_tokens=2, do_sample=False)[0, -2] == model(IDS).logits[0, -1].argmax()

    enable_fp8(model.train())
    with adapters_off(model):
        reference = model(IDS).logits
    assert torch.equal(model(IDS).logits, reference)
    for factor in factors(plain).values():
        factor.detach().normal_(std=0.05)
    model.load_state_dict(factors(plain), strict=False)
    found = [torch.cat([g.flatten() for g in gradients(m, m(IDS, labels=IDS).loss)]) for m in (model, plain)]
    assert_close(*found, 0.3)
    with pytest.raises(ValueError, match="original weights"):
        merge_lora(model)


def test_a_run_resumes_exactly_and_merges_onto_the_original_weights(pretrained, tmp_path, monkeypatch, capsys):
    base, seen = pretrained("qwen3"), []
    before_step(monkeypatch, 1, lambda model: seen.append(holds_fp8(model)))
    options = LORA | dict(save_steps=1, merge_lora=True, lora_target_modules=["q_proj"], eval_dataset=sentences(4, 1))
    capsys.readouterr()
    run(base, tmp_path / "whole", **options)
    assert "Read back, it gives the same loss" in capsys.readouterr().out  # in FP8 again, as 16 bits may not fit
    run(base, tmp_path / "resumed", resume_from_checkpoint=tmp_path / "whole" / "checkpoint-1", **options)
    assert seen == [True]
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"), rtol=0, atol=0)

    original, merged = (from_hub(folder, device="cpu").state_dict() for folder in (base, tmp_path / "whole" / "merged"))
    reloaded = merge_lora(from_hub(tmp_path / "whole", device="cpu")).state_dict()
    for name, tensor in merged.items():
        assert torch.equal(tensor, original[name]) != name.endswith("q_proj.weight")
        assert_close(tensor, reloaded[name], 1e-6, name)


@pytest.mark.parametrize(
    "options", [dict(low_memory=False), dict(use_dora=True), dict(lora_modules_to_save=["up_proj"])]
)
def test_a_small_base_and_one_that_the_run_needs_stay_in_16_bits(options, pretrained, tmp_path, monkeypatch):
    seen = []
    before_step(monkeypatch, 1, lambda model: seen.append(holds_fp8(model)))
    run(pretrained("qwen3"), tmp_path, **LORA | options | dict(max_steps=1, save_steps=0))
    assert seen == [False]


def test_a_large_base_is_held_without_being_asked(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr("liger_models.training.building.LEAST_HELD_WEIGHTS", 1000)
    seen = []
    before_step(monkeypatch, 1, lambda model: seen.append(holds_fp8(model)))
    run(pretrained("qwen3"), tmp_path, **LORA | dict(max_steps=1, save_steps=0, low_memory=False))
    assert seen == [True]


@pytest.mark.parametrize("layout", [dict(dp_replicate_size=1), pytest.param(dict(ep_size=2), marks=pytest.mark.slow)])
def test_sharded_ranks_stay_near_one_process(layout, world, pretrained, tmp_path):
    world.compare(pretrained("gpt_oss"), tmp_path, layout, dtype="bfloat16", **LORA)
