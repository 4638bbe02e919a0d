"""Each format keeps what was trained, and other programs read it as we do."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from liger_models import add_lora, from_config, from_hub, merge_lora
from liger_models.export import Export, pieces, rounding
from liger_models.kernels.matmul.dequantize import dequantize_reference
from liger_models.weights.reading import Stored
from tests.tiny import IDS, TINY, auto_class

SIZES = dict(hidden_size=128, intermediate_size=128, initializer_range=0.05)
# format -> a config, and the matrices that it rounds
CASES = {
    "safetensors": (TINY["qwen3"] | SIZES, None),
    "fp8": (TINY["qwen3"] | SIZES, None),
    "mxfp4": (TINY["gpt_oss"] | SIZES, ["experts.gate_up_proj", "experts.down_proj"]),
}


def loss(model, ids):
    return model(ids, labels=ids).loss


def fine_tune(format, folder, on_grid=True):
    """An adapter whose update is far below the format's step. Returns its data, and the loss before and after."""
    (config, targets), base = CASES[format], folder / "dense"
    from_config(config, dtype="bfloat16", device="cpu").save_pretrained(base)
    if on_grid:
        Export(base, format).write(folder / "base")
        base = folder / "base"
    model, ids = add_lora(from_hub(base, device="cpu"), target_modules=targets), torch.randint(3, 101, (1, 32))
    optimizer = torch.optim.Adam(model.parameters(), lr={"safetensors": 3e-5, "fp8": 2e-4, "mxfp4": 1e-3}[format])
    before = loss(model, ids).item()
    for _ in range(2 if on_grid else 8):
        loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "adapter")
    return ids, before, loss(model, ids).item()


@pytest.mark.parametrize(("format", "on_grid"), [*((format, True) for format in CASES), ("fp8", False)])
def test_a_format_keeps_nine_tenths_of_the_gain_in_loss(format, on_grid, export, tmp_path):
    ids, before, trained = fine_tune(format, tmp_path, on_grid)
    printed = export(tmp_path / "adapter", tmp_path / "out", "--format", format)
    exported = loss(from_hub(tmp_path / "out", device="cpu"), ids).item()
    assert before - exported > 0.9 * (before - trained) > 0.01
    assert 95 < float(re.search(r"keep (\S+)% of the trained update", printed)[1]) < 105


@pytest.mark.parametrize("format", CASES)
def test_rounding_to_nearest_would_undo_it_and_that_is_an_error(format, export, tmp_path, monkeypatch):
    fine_tune(format, tmp_path)
    monkeypatch.setattr(rounding, "_EVENLY_SPREAD", -1)
    monkeypatch.setattr(rounding, "_balance", lambda *_: None)
    with pytest.raises(ValueError, match=r"would keep only \S+% of the trained update"):
        export(tmp_path / "adapter", tmp_path / "out", "--format", format)
    assert list((tmp_path / "out").iterdir()) == []


def test_the_report_gives_the_noise_beside_the_kept_fraction(export, tmp_path):
    fine_tune("fp8", tmp_path)
    printed = export(tmp_path / "adapter", tmp_path / "out", "--format", "fp8")
    models = from_hub(tmp_path / "base", device="cpu"), merge_lora(from_hub(tmp_path / "adapter", device="cpu"))
    base, trained, written = (
        torch.cat([weight.flatten() for weight in model.state_dict().values()])
        for model in (*models, from_hub(tmp_path / "out", device="cpu"))
    )
    noise = ((written - trained).norm() / (trained - base).norm()).item()
    assert float(re.search(r"noise of (\S+) times", printed)[1]) == pytest.approx(noise, rel=0.01)
    assert noise > 1 and "in loss was not measured" in printed


def test_many_cores_do_not_hold_many_large_pieces(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    experts, started = {"experts": Stored("experts", (32, 2**14, 2**13), "BF16", None)}, []
    ahead = [len(started) - piece.start for piece, _ in pieces.map_pieces(started.append, experts, "")]
    assert len(ahead) == 32 and max(ahead) <= 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_values_off_the_grid_go_to_the_nearest(dtype):
    exact = torch.randn(200_000) * torch.logspace(-2, 1, 200_000)
    assert torch.equal(rounding.to_float(exact, 0 * exact, dtype, torch.Generator()).float(), exact.to(dtype).float())


@pytest.mark.parametrize("size", [0.003, 0.03, 0.3])
def test_mxfp4_is_unbiased_without_knowing_the_update(size):
    def rounded(exact):
        return dequantize_reference(*rounding.to_mxfp4(exact, 0 * exact, torch.default_generator), torch.float32)

    base = rounded(torch.randn(1024, 1024))
    update = size * torch.randn_like(base)
    assert ((rounded(base + update) - base) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.03)


def test_a_small_update_is_not_lost_to_chance_and_that_adds_no_noise():
    """Rounding to nearest leaves it at 100% ± 40% here."""
    for _ in range(5):
        exact, update = torch.randn(128, 128), 5e-4 * torch.randn(128, 128)
        error = rounding.to_float(exact, update, torch.float8_e4m3fn, torch.Generator()).float() - exact
        assert abs((error * update).sum() / update.square().sum()) < 0.05
        assert error.norm() < 1.001 * (exact.to(torch.float8_e4m3fn).float() - exact).norm()


def test_mxfp4_gives_back_what_is_on_its_grid():
    codes = torch.randint(256, (64, 8, 16), dtype=torch.uint8)
    codes[:32] &= torch.randint(256, (32, 8, 1), dtype=torch.uint8)  # blocks that do not use their whole range
    values = dequantize_reference(codes, torch.randint(110, 130, (64, 8), dtype=torch.uint8), torch.float32)
    assert torch.equal(
        dequantize_reference(*rounding.to_mxfp4(values, values, torch.Generator()), torch.float32), values
    )


@pytest.mark.parametrize(
    ("family", "sizes", "format", "block"),
    [
        ("qwen3", dict(intermediate_size=256), "fp8", 128),
        ("qwen3_moe", dict(moe_intermediate_size=192, head_dim=16), "fp8", 64),
        ("gemma3", {}, "fp8", 128),
        ("gpt_oss", dict(hidden_size=64, intermediate_size=32), "mxfp4", None),
    ],
)
def test_transformers_reads_the_same_weights(family, sizes, format, block, export, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "ELEMENTS", 1000)
    original = from_config(TINY[family] | sizes, dtype="bfloat16", device="cpu")
    original.save_pretrained(tmp_path / "model")
    export(tmp_path / "model", out := tmp_path / "out", "--format", format)
    stated, keys = (
        json.loads((out / "config.json").read_text())["quantization_config"],
        load_file(out / "model.safetensors"),
    )
    assert stated.get("weight_block_size") == (block and [block, block])
    scaled = [key for key in keys if key.endswith(("_scale_inv", "_scales"))]
    assert scaled and not any(re.search("vision|lm_head|embed|router|gate[.]", key) for key in scaled)

    decoding = (transformers.FineGrainedFP8Config if block else transformers.Mxfp4Config)(dequantize=True)
    theirs = auto_class(TINY[family]).from_pretrained(out, quantization_config=decoding, dtype=torch.bfloat16)
    ours, before = from_hub(out, dtype="bfloat16", device="cpu").state_dict(), original.state_dict()
    for name, weight in theirs.named_parameters():
        torch.testing.assert_close(weight, ours[name], rtol=2**-7, atol=0)
        assert (weight - before[name]).norm() <= (0.04 if block else 0.2) * before[name].norm()


@pytest.mark.parametrize(("family", "width"), [("gemma4", 32), ("qwen3_vl_moe", 32), ("qwen3_vl_moe", 24)])
def test_transformers_reads_stacked_experts_in_fp8(family, width, export, tmp_path, monkeypatch):
    """As it does on a GPU with FP8, where it keeps the codes and their scales. A width of 24 makes a square stack."""
    monkeypatch.setattr(pieces, "ELEMENTS", 1000)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    config = TINY[family] | dict(text_config=TINY[family]["text_config"] | dict(moe_intermediate_size=width))
    original = from_config(config, dtype="bfloat16", device="cpu")
    original.save_pretrained(tmp_path / "model")
    export(tmp_path / "model", out := tmp_path / "out", "--format", "fp8")
    assert "only on a GPU with FP8" in (out / "README.md").read_text()

    theirs, report = auto_class(config).from_pretrained(out, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(report.values())
    (block, _), before = theirs.config.quantization_config.weight_block_size, original.state_dict()
    theirs = theirs.state_dict()
    for name, weight in from_hub(out, dtype="float32", device="cpu").state_dict().items():
        scales = theirs.get(f"{name}_scale_inv")
        assert scales is not None or ".experts." not in name
        if scales is not None:
            scales = scales.repeat_interleave(block, -2).repeat_interleave(block, -1)
            scales = scales[..., : weight.shape[-2], : weight.shape[-1]]
            torch.testing.assert_close(theirs[name].float() * scales, weight)
            assert (weight - before[name]).norm() <= 0.04 * before[name].norm()


def test_the_result_does_not_depend_on_the_number_of_cores(export, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "ELEMENTS", 1000)
    fine_tune("mxfp4", tmp_path)
    for cores in 1, 5:
        monkeypatch.setattr("os.sched_getaffinity", lambda _, cores=cores: range(cores), raising=False)
        export(tmp_path / "adapter", tmp_path / str(cores), "--format", "mxfp4")
    assert (tmp_path / "1/model.safetensors").read_bytes() == (tmp_path / "5/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("family", "format", "message"),
    [
        ("qwen3", "mxfp4", "is for GPT-OSS"),
        ("gpt_oss", "fp8", "Use --format mxfp4"),
        ("gpt_oss", "mxfp4", "of 32"),
    ],
)
def test_a_format_that_does_not_suit_the_model_is_refused(family, format, message, export, tmp_path):
    from_config(TINY[family], device="cpu").save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        export(tmp_path / "model", tmp_path / "out", "--format", format)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("value", "message"), [(1e5, "does not fit the export's dtype"), (torch.nan, "holds NaN")])
def test_a_weight_that_is_not_finite_is_an_error(value, message, export, tmp_path):
    model = from_config(TINY["olmo2"], device="cpu")
    model.lm_head.weight.data[3, 3] = value
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match=f"lm_head.weight {message}"):
        export(tmp_path / "model", tmp_path / "out", "--dtype", "float16")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("hunyuan_v1_moe", dict(trainable_token_indices=[9])),
        ("internvl-gpt_oss", dict(use_rslora=True)),
        ("phi3", dict(use_dora=True)),
        ("olmo2", dict(use_dora=True, target_modules=["embed_tokens"])),
        ("qwen3", dict(modules_to_save=["lm_head"])),  # which unties the head
    ],
)
def test_an_export_gives_the_adapters_logits(family, options, export, tmp_path):
    from_config(TINY[family], device="cpu").save_pretrained(tmp_path / "base")
    model = add_lora(from_hub(tmp_path / "base", device="cpu"), r=2, **options)
    for factor in (value for value in model.parameters() if value.requires_grad):
        torch.nn.init.normal_(factor, std=0.05)
    model.save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "out")
    torch.testing.assert_close(
        from_hub(tmp_path / "out", device="cpu")(IDS).logits, model(IDS).logits, rtol=0, atol=1e-4
    )
