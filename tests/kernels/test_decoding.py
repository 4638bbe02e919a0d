"""The kernels that only decoding uses, against float64."""

import pytest
import torch

from liger_models.kernels.attention.decode import decode_attention, decode_attention_reference
from liger_models.kernels.experts.grouped_matmul import grouped_matmul, grouped_matmul_reference
from liger_models.kernels.matmul.matvec import matvec, matvec_reference
from tests.compare import TOLERANCES, assert_close


def published(*values):
    return pytest.param(*values, torch.bfloat16, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("lengths", "slots", "heads", "kv_heads", "size", "dtype"),
    [
        ([0, 3, 69, 70, 151], 70, 6, 2, 20, torch.float32),
        ([140], 150, 2, 1, 16, torch.bfloat16),
        ([5], 1, 1, 1, 16, torch.float16),
        published([4000], 4099, 32, 8, 128),
        published([0, 100, 128, 700] * 8, 128, 64, 8, 64),
        published([511, 9000], 512, 4, 1, 256),
    ],
)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_decode_attention(lengths, slots, heads, kv_heads, size, dtype, has_sinks, device, triton_backend):
    rows, lengths = len(lengths), torch.tensor(lengths, device=device)
    shapes = [(rows, heads, size), *[(rows, kv_heads, size)] * 2, *[(rows, slots, kv_heads, size)] * 2, (heads,)]
    *ours, sinks = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    exact, sinks = [x.double() for x in ours], sinks if has_sinks else None
    out = decode_attention(*ours, lengths, scale=size**-0.5, sinks=sinks)
    assert_close(out, decode_attention_reference(*exact, lengths, size**-0.5, sinks), TOLERANCES[dtype])
    assert all(torch.equal(a.double(), b) for a, b in zip(ours, exact, strict=True))  # both wrote the same slots


@pytest.mark.parametrize(
    ("inputs", "outputs", "dtype"),
    [(1100, [9, 4, 6], torch.float32), (25, [7], torch.bfloat16), published(4096, [4096, 1024, 1024])],
)
def test_matvec(inputs, outputs, dtype, device):
    x, *weights = (torch.randn(rows, inputs, device=device).to(dtype) for rows in [1, *outputs])
    biases = [torch.randn(outputs[0], device=device).to(dtype), None, None][: len(outputs)]
    exact = matvec_reference(
        x.double(), [w.double() for w in weights], [b if b is None else b.double() for b in biases]
    )
    for a, b in zip(matvec(x, weights, biases), exact, strict=True):
        assert_close(a, b, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype"), [(4, 50, 70, torch.float32), published(128, 2880, 5760)]
)
def test_a_few_rows_among_many_experts(rows, inputs, outputs, dtype, device):
    x, weight = (torch.randn(shape, device=device).to(dtype) for shape in [(rows, inputs), (32, inputs, outputs)])
    ends = torch.randint(32, (rows,), device=device).bincount(minlength=32).cumsum(0).int()
    exact = grouped_matmul_reference(x.double(), weight.double(), ends)
    assert_close(grouped_matmul(x, weight, ends), exact, TOLERANCES[dtype])
