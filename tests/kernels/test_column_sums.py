import pytest
import torch

from liger_models.kernels.layers.column_sums import column_sums
from tests.compare import assert_close


@pytest.mark.parametrize(
    "shape", [(0, 3), (1, 2, 65), (1027, 70), pytest.param((2**18 + 1, 96), marks=pytest.mark.gpu)]
)
def test_equals_a_sum_in_float64(shape, device, triton_backend):
    x = torch.randn(shape, device=device).bfloat16()
    assert_close(column_sums(x, torch.float32), x.double().sum(0), 1e-6)
