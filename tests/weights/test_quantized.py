"""The decoders alone. test_layouts.py loads whole quantised checkpoints."""

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from liger_models import from_hub
from liger_models.weights.quantized import check_quantization, decode
from liger_models.weights.reading import open_files

MXFP4 = {"quant_method": "mxfp4"}
FP8 = {"quant_method": "fp8", "weight_block_size": [2, 4]}


@pytest.fixture
def decoded(tmp_path):
    def write_and_decode(tensors, quantization):
        save_file(tensors, tmp_path / "model.safetensors")
        return decode(open_files([tmp_path / "model.safetensors"]), quantization)

    return write_and_decode


def uint8(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def test_mxfp4_by_hand(decoded, backend, device):
    blocks = torch.zeros(3, 16, dtype=torch.uint8)
    blocks[:, :4] = torch.tensor([0x21, 0xF7, 0x5B, 0x64])
    scales = torch.tensor([127, 130, 0], dtype=torch.uint8)
    stored = decoded({"w_blocks": blocks.view(1, 3, 1, 16), "w_scales": scales.view(1, 3, 1)}, MXFP4)
    values = stored["w"].read(device, torch.float32)[0].T
    assert values[0, :8].tolist() == [0.5, 1, 6, -6, -1.5, 3, 2, 4]  # the low nibble comes first
    assert values[1, :8].tolist() == [4, 8, 48, -48, -12, 24, 16, 32]
    assert values[2, :2].tolist() == [2.0**-128, 2.0**-127]
    assert not values[:, 8:].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("out_features", [64, 10])  # the first is square, where a missed transpose keeps the shape
def test_mxfp4_equals_transformers(decoded, device, dtype, out_features):
    blocks, scales = uint8(3, out_features, 2, 16), uint8(3, out_features, 2, low=2, high=253)
    stored = decoded({"w_blocks": blocks, "w_scales": scales}, MXFP4)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=dtype).to(device)
    assert list(stored) == ["w"]
    assert torch.equal(stored["w"].read(device, dtype), expected)
    assert torch.equal(stored["w"].read(device, dtype, 1, 3), expected[1:])


def test_fp8_by_hand_with_partial_blocks(decoded):
    codes = torch.tensor([[0x38, 0x7E, 0x01, 0xB8, 0x3C]] * 3, dtype=torch.uint8)  # 1, 448, 2^-9, -1, 1.5
    scales = torch.tensor([[2.0, 10.0], [0.5, -1.0]])
    stored = decoded({"w.weight": codes.view(torch.float8_e4m3fn), "w.weight_scale_inv": scales}, FP8)
    top, bottom = [2, 896, 2**-8, -2, 15], [0.5, 224, 2**-10, -0.5, -1.5]
    assert list(stored) == ["w.weight"]
    assert stored["w.weight"].read("cpu", torch.float32).tolist() == [top, top, bottom]
    assert stored["w.weight"].read("cpu", torch.float32, 1, 3).tolist() == [top, bottom]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float32])
def test_fp8_equals_transformers(decoded, device, dtype, scale_dtype):
    weight, scales = (50 * torch.randn(256, 384)).to(torch.float8_e4m3fn), torch.rand(2, 3).to(scale_dtype)
    stored = decoded({"weight": weight, "weight_scale_inv": scales}, {**FP8, "weight_block_size": [128, 128]})
    expected = Fp8Dequantize(None)._dequantize_one(weight, scales, dtype)
    assert torch.equal(stored["weight"].read(device, dtype).cpu(), expected)


@pytest.mark.parametrize(
    ("tensors", "quantization", "message"),
    [
        ({"w_blocks": uint8(1, 2, 1, 16)}, MXFP4, "lacks w_scales"),
        ({"w_blocks": uint8(1, 2, 1, 16), "w_scales": uint8(1, 1, 2)}, MXFP4, r"w_scales has shape \[1, 1, 2\]"),
        ({"w_blocks": uint8(1, 2, 1, 8), "w_scales": uint8(1, 2, 1)}, MXFP4, "w_blocks must be uint8"),
        ({"w": torch.ones(4, 4).to(torch.float8_e4m3fn)}, FP8, "lacks w_scale_inv"),
        ({"w": torch.ones(4, 4).to(torch.float8_e4m3fn), "w_scale_inv": torch.ones(1, 2)}, FP8, r"needs \[2, 1\]"),
    ],
)
def test_malformed_tensors_are_named(decoded, tensors, quantization, message):
    with pytest.raises(ValueError, match=message):
        decoded(tensors, quantization)


@pytest.mark.parametrize(
    ("file", "content", "maker"),
    [
        ("hf_quant_config.json", '{"quantization": {"quant_algo": "NVFP4"}}', "NVIDIA"),
        ("hf_quant_config.json", '{"quantization": {"quant_algo": "FP8"}}', "NVIDIA"),
        ("quantize_config.json", '{"bits": 4}', "GPTQ"),
        ("quant_config.json", '{"w_bit": 4}', "AWQ"),
    ],
)
def test_a_quantisers_own_file_is_refused_before_any_weights_are_downloaded(file, content, maker, hub, checkpoint):
    folder = checkpoint("llama")[0]
    (folder / file).write_text(content)
    hub.push("maker/model", folder)
    with pytest.raises((ValueError, OSError), match=f"quantised with {maker}.*Load the unquantised original"):
        from_hub("maker/model")
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_fp8_with_one_scale_for_a_tensor(decoded):
    """As Ministral 3 and Devstral are published."""
    quantization = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    check_quantization(quantization)
    weight, scale = torch.randn(5, 3).to(torch.float8_e4m3fn), torch.tensor(0.25, dtype=torch.bfloat16)
    stored = decoded({"w.weight": weight, "w.weight_scale_inv": scale, "w.activation_scale": 2 * scale}, quantization)
    assert list(stored) == ["w.weight"]
    assert torch.equal(stored["w.weight"].read("cpu", torch.float32, 1, 4), weight[1:4].float() / 4)
