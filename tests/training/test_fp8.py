"""FP8 training: the kernel against torch's own rounding, the fused products against the emulation, and the model."""

import copy
from types import SimpleNamespace

import pytest
import torch

import liger_models
from liger_models.kernels.losses import fp8_cross_entropy
from liger_models.kernels.losses.fp8_cross_entropy import fp8_head_loss
from liger_models.kernels.matmul import fp8_quantize
from liger_models.kernels.matmul.fp8_projection import ScaleCache, project_fp8, project_fp8_reference
from liger_models.kernels.matmul.fp8_quantize import E4M3, E5M2, quantize, quantize_reference
from liger_models.kernels.matmul.projection import Projection
from liger_models.lora import hold_base_in_fp8
from liger_models.training.fp8 import enable_fp8
from liger_models.training.memory.activations import Recompute, apply_recompute
from liger_models.training.memory.gradients import accumulating_in_place
from tests.compare import assert_close, relative_error
from tests.tiny import TINY
from tests.training.fp8_cases import (
    draw,
    draw_head,
    expert_ways,
    gated_expert_ways,
    head_ways,
    kept_ways,
    mlp_ways,
    needs_fp8,
    same_codes,
    three_ways,
)

pytestmark = needs_fp8
SIZES = dict(hidden_size=32, intermediate_size=48, head_dim=16, num_attention_heads=2, num_key_value_heads=1)
IDS = torch.randint(3, 80, (1, 21), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("format", "stacked"), [(E4M3, True), (E5M2, False)])
def test_codes_are_torchs_whatever_the_guess(format, stacked, device, monkeypatch):
    monkeypatch.setitem(fp8_quantize.TILES, "plain", fp8_quantize.Tile(64, 64, 4, 3, waves=2))  # programs have to loop
    x = (torch.randn(80, 160) * torch.randn(80, 160).mul(4).exp2()).to(device, torch.bfloat16)  # subnormals too
    x = x if stacked else x[:67]
    parts = [part.contiguous() for part in (x.split([64, 16]) if stacked else x.split([80, 16, 64], 1))]
    codes, scale = quantize_reference(x, format)
    assert format.largest / 2**format.stride <= codes.float().abs().max() <= format.largest
    for guess in (scale.clone(), scale / 2**20, torch.full_like(scale, torch.inf)):
        out = quantize(parts, format, guess, transposed=True, stacked=stacked)
        assert out.scale == scale == guess
        assert same_codes(out.codes, codes) and same_codes(out.transposed[:, : len(x)], codes.T)
        assert out.transposed.shape[1] % 16 == 0 and not out.transposed[:, len(x) :].float().any()


CASES = ["full", "silu", "frozen lora silu", "frozen lora first", "nf4 lora", "frozen held lora silu", "frozen held"]


@pytest.mark.parametrize("case", CASES)
def test_the_fused_products_equal_the_emulation(case, device, triton_backend):
    for i, (fused, emulated, exact) in enumerate(zip(*three_ways(case, device), strict=True)):
        assert_close(fused, emulated, 8e-3, f"result {i}")
        # One rounding errs by 2.7% in E4M3 and 5.3% in E5M2, as a root mean square, and a gradient has one of each.
        assert_close(fused, exact, 0.08, f"result {i}")
        assert i > 1 or relative_error(fused, exact) > 0.01


def test_fusing_the_activations_backward_changes_nothing(device, triton_backend):
    for fused, apart in zip(*mlp_ways(device), strict=True):
        assert_close(fused, apart, 1e-6)
    x, _, maps, _ = draw("full", device, rows=1, inputs=16, outputs=(16, 16))
    gate, up = project_fp8(x, [p._replace(bias=None) for p in maps], ScaleCache())
    (y,) = project_fp8(gate, maps[:1], ScaleCache(), activation="silu", up=up)
    with pytest.raises(RuntimeError, match="only the down projection"):
        (y + up).sum().backward()


@pytest.mark.parametrize("outputs", [(32,), (32, 16)])
def test_keeping_codes_changes_nothing(outputs, device, triton_backend):
    torch.testing.assert_close(*kept_ways(device, outputs=outputs), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [0, 1])
def test_few_rows(rows, device, triton_backend):
    for fused, emulated, _ in zip(*three_ways("full", device, rows=rows), strict=True):
        assert_close(fused, emulated, 8e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy
@pytest.mark.parametrize("value", [0.0, torch.inf])
def test_zero_stays_zero_and_a_bad_gradient_stays_bad(value, device, backend):
    x, _, maps, _ = draw("full", device, outputs=[16])
    (y,) = project_fp8(x, maps, ScaleCache())
    dy = torch.zeros_like(y)
    dy[3, 5] = value
    for gradient in torch.autograd.grad(y, [x, maps[0].weight], dy):
        assert not (gradient.any() if value == 0 else gradient.isfinite().all())


def test_an_adapter_far_below_the_rounding_still_acts():
    """On average over the weights, and to within a tenth of bfloat16's spacing."""
    weight = torch.randn(512, 1024).mul(0.02).bfloat16()
    a, b = torch.randn(1, 1024).sign().bfloat16(), torch.randn(512, 1).sign().bfloat16()
    for size in (3e-5, 1e-4, 3e-4):  # around 0.02, bfloat16 values lie 1.2e-4 apart, and E4M3 values 2e-3
        ys = [project_fp8_reference(a.float(), [Projection(weight, None, None, a, b, s)])[0] for s in (size, 0)]
        assert ((ys[0] - ys[1]) @ b.float()).item() / weight.numel() == pytest.approx(size, abs=1.2e-5)


@pytest.mark.parametrize("case", ["gather", "sum transposed", "frozen nf4 gather", "frozen held sum"])
def test_the_experts_equal_the_emulation(case, device, triton_backend):
    ways = expert_ways(case, device, inputs=64 if "nf4" in case else 80)
    for i, (fused, emulated, exact) in enumerate(zip(*ways, strict=True)):
        assert_close(fused, emulated, 8e-3, f"result {i}")
        assert 0.01 < relative_error(fused, exact) < 0.08


@pytest.mark.parametrize(("case", "tokens"), [("kept", 9), ("clamped kept", 140), ("held", 9), ("clamped", 0)])
def test_fusing_the_experts_activation_changes_nothing(case, tokens, device, triton_backend):
    for i, (fused, apart) in enumerate(zip(*gated_expert_ways(case, device, tokens), strict=True)):
        assert_close(fused, apart, 1e-6 if device == "cpu" else 2e-3, f"result {i}")


def test_experts_without_rows_get_no_gradient(device, triton_backend):
    y, dx, dweight = expert_ways("sum", device, tokens=0)[0]
    assert len(y) == len(dx) == 0 and not dweight.any()


@pytest.mark.parametrize(("softcap", "frozen"), [(None, False), (3.0, True)])
def test_the_head_equals_the_emulation(softcap, frozen, device, triton_backend, monkeypatch):
    monkeypatch.setattr(fp8_cross_entropy, "CHUNK_ROWS", 128)
    monkeypatch.setattr(fp8_cross_entropy, "SPAN_ROWS", 256)
    hidden, weight, target = draw_head(device, rows=20 if frozen else 270, classes=150)
    ways, predictions = head_ways(hidden, weight.requires_grad_(not frozen), target, softcap)
    for i, (fused, emulated, exact) in enumerate(zip(*ways, strict=True)):
        assert_close(fused, emulated, 8e-3, f"result {i}")
        assert_close(fused, exact, 0.06 if i else 5e-3, f"result {i}")
    assert torch.equal(*predictions) and not ways[0][1][target < 0].any()


def test_small_probabilities_keep_their_gradient(device, backend):
    """Classes that are never a label, with probabilities down to a ten-millionth, each get theirs without bias."""
    hidden, weight, target = draw_head(device, rows=48, classes=128, sharpness=0.3)
    with torch.no_grad():
        hidden[:, 0], weight[:, 0] = 4.0, torch.linspace(0, -3.5, 128)
    fused, _, exact = head_ways(hidden, weight, target % 4)[0]
    ratios = fused[2][4:, 0].double() / exact[2][4:, 0]
    assert exact[2][-1, 0] / (3 * 0.01 * 4 * 48) < 2e-7
    assert (ratios - 1).abs().max() < 1 / 8  # the worst of one rounding to E5M2
    assert abs(ratios.mean() - 1) < 0.01


def test_the_heads_rounding_averages_out_over_batches(device, monkeypatch):
    """So that training cannot adapt to it. A row's logits are compared through the same label's loss."""
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "reference")
    hidden, weight, _ = draw_head(device, rows=64, sharpness=3.0)
    hidden = torch.cat([hidden.detach().sign(), -hidden.detach().sign()])  # which E4M3 holds exactly
    target, scale = torch.randint(300, (128,), device=device), torch.ones((), device=device)
    exact = torch.nn.functional.cross_entropy(hidden.double() @ weight.double().T, target, reduction="none")[1:]
    losses = []
    for label in range(32):
        target[0] = label
        losses.append(fp8_cross_entropy.fp8_cross_entropy_reference(hidden, weight, target, -100, None, scale)[0][1:])
    assert relative_error(torch.stack(losses).mean(0), exact) < 0.3 * relative_error(losses[0], exact)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy
def test_a_bad_hidden_state_spoils_the_loss_unless_it_is_ignored(device, backend):
    hidden, weight, target = draw_head(device, rows=3, classes=16)
    for row, finite in ((1, True), (0, False)):
        hidden.detach()[row, 0] = torch.inf
        loss, _ = fp8_head_loss(hidden, weight, target, ScaleCache(), scale=torch.ones((), device=device))
        assert [bool(x.isfinite().all()) for x in (loss, *torch.autograd.grad(loss, [hidden, weight]))] == [finite] * 3


def build(name, device, **sizes):
    config = TINY[name] | SIZES | sizes
    if "text_config" in config:
        config = TINY[name] | dict(text_config=config["text_config"] | SIZES)
        config["vision_config"] = config["vision_config"] | dict(hidden_size=32, intermediate_size=48)
    # The same weights on every device: so tiny a model's error in FP8 varies almost twofold from draw to draw.
    return liger_models.from_config(config, dtype=torch.bfloat16, device="cpu").to(device).train()


def gradients(model):
    """Added onto any that are there."""
    ids = IDS.to(model.device)
    with accumulating_in_place(list(model.parameters())):
        loss = model(ids, labels=ids).loss
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("name", ["olmo3", "gpt_oss", "hunyuan_v1_moe", "internvl"])
def test_only_training_changes(name, device):
    plain = build(name, device)
    model, ids = copy.deepcopy(plain), IDS.to(device)
    said = enable_fp8(model)
    assert ("experts" in said) == (name in ("gpt_oss", "hunyuan_v1_moe")) and ("vision" in said) == (name == "internvl")
    chosen = [path for path, module in model.named_modules() if path and getattr(module, "fp8", None)]
    assert any(path.endswith("experts") for path in chosen) == ("experts" in said)
    assert any("vision" in path for path in chosen) == (name == "internvl")
    chosen = [path for path in chosen if not path.endswith("experts") and "vision" not in path]
    assert f" {len(chosen)} projections" in said
    assert all(path.endswith("_proj") for path in chosen)
    assert 0.02 < relative_error(gradients(model), gradients(plain)) < 0.3
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(model.eval()(ids).logits, plain.eval()(ids).logits)


def test_experts_of_odd_sizes_stay_in_16_bits(device):
    model = hold_base_in_fp8(liger_models.add_lora(build("gpt_oss", device, intermediate_size=20), 4))
    assert "experts" not in enable_fp8(model) and gradients(model).isfinite().all()
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16


def test_a_frozen_tower_is_in_fp8_only_as_the_reference_of_a_trained_one(device):
    policy, ids = build("internvl", device), IDS.to(device)
    frozen, reference = (copy.deepcopy(policy).requires_grad_(False) for _ in range(2))
    enable_fp8(policy), enable_fp8(reference, like=policy)
    assert "vision" not in enable_fp8(frozen)
    images = policy.config.example_images(1)["pixel_values"].shape
    ids = ids.index_fill(1, torch.arange(policy.config.tokens_per_image, device=device), policy.config.image_token_id)
    pixels = torch.randn(images, device=device)
    trained, same, other = (model(ids, pixel_values=pixels).logits for model in (policy, reference, frozen))
    assert torch.equal(trained, same) and not torch.equal(trained, other)


@pytest.mark.parametrize("name", ["qwen3", pytest.param("llama-biased-tied", marks=pytest.mark.slow)])
def test_recomputing_and_accumulating_change_nothing(name, device, triton_backend):
    model = build(name, device, num_hidden_layers=1)
    enable_fp8(model)
    once = gradients(model)
    apply_recompute(model, Recompute(0, 1, 1))
    assert_close(gradients(model), 2 * once, 1e-6)
    model.zero_grad()
    apply_recompute(model, Recompute(1))
    assert_close(gradients(model), once, 1e-6)


@pytest.mark.parametrize("case", ["full", "frozen lora"])
def test_backward_keeps_the_input_once_and_no_rounded_weight(case, device, triton_backend):
    x, _, maps, _ = draw(case, device, rows=128, inputs=16, outputs=(16, 16))
    y = project_fp8(x, maps, ScaleCache())[0]
    saved = [t for t in y.grad_fn.saved_tensors if t is not None and t.ndim]
    own = [t for t in saved if not any(t is part for p in maps for part in p)]
    assert [t.nbytes for t in own] == [x.nbytes // 2 if case == "full" else x.nbytes]


def test_refusals(monkeypatch):
    odd = liger_models.from_config(TINY["qwen3"], device="meta")
    with pytest.raises(ValueError, match=r"multiples of 16.*k_proj is 40 × 48"):
        enable_fp8(odd)
    assert not any(getattr(module, "fp8", None) for module in odd.modules())
    model, card = build("qwen3", "meta"), SimpleNamespace(name="NVIDIA A100", major=8, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    with pytest.raises(ValueError, match=r"9\.0 or later.*A100 \(8\.0\)"):
        enable_fp8(model, "cuda")
    card.major = 9
    with pytest.raises(ValueError, match=r"bfloat16 model.*float32"):
        enable_fp8(model.float(), "cuda")
    mlp = model.model.layers[1].mlp
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj has been wrapped"):
        enable_fp8(model)
