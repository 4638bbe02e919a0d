import pytest
import torch

from liger_models.kernels.matmul.dequantize import dequantize, dequantize_reference, quantize_nf4
from tests.compare import relative_error


def test_mxfp4_values(backend, device):
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2, dtype=torch.uint8, device=device)
    scales = torch.tensor([127, 130, 100], dtype=torch.uint8, device=device)
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    block = (magnitudes + [-value for value in magnitudes]) * 2
    decoded = dequantize(codes.expand(3, 16), scales, torch.bfloat16)
    assert decoded.tolist() == [value * factor for factor in (1, 8, 2**-27) for value in block]


@pytest.mark.parametrize("shape", [(5, 192), pytest.param((12288, 4096), marks=pytest.mark.gpu)])
def test_nf4_is_near_the_weight_and_stable(shape, backend, device):
    weight = torch.randn(shape, device=device)
    weight[0, :64] = 0
    codes, scales = quantize_nf4(weight)
    decoded = dequantize(codes, scales, torch.float32)
    assert torch.equal(decoded, dequantize_reference(codes, scales, torch.float32))
    assert relative_error(decoded, weight) < 0.1  # 16 levels on a normal distribution leave about 9%
    assert not decoded[0, :64].any() and torch.equal(quantize_nf4(decoded)[0], codes)


def test_nf4_levels_are_those_of_the_qlora_paper():
    codes = torch.tensor([0x10, 0x76, 0x98, 0xFE], dtype=torch.uint8).repeat(1, 8)
    levels = dequantize_reference(codes, torch.ones(1), torch.float32)[:8]
    assert levels.tolist() == pytest.approx([-1, -0.69619, -0.09105, 0, 0.07958, 0.16093, 0.72296, 1], abs=1e-5)
