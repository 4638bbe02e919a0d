"""The kernels that only decoding uses, against float64."""

import numpy as np
import pytest
import torch

from liger_models.kernels.attention.decode import DecodePlan, decode_attention, rows_per_split
from liger_models.kernels.attention.splits import most_splits, plan_splits
from liger_models.kernels.experts.grouped_matmul import grouped_matmul, grouped_matmul_reference
from liger_models.kernels.losses.sampling import sample, sample_reference
from liger_models.kernels.matmul import skinny
from liger_models.kernels.matmul.dequantize import dequantize_reference, quantize_nf4
from liger_models.kernels.matmul.matvec import matvec
from liger_models.kernels.matmul.projection import Projection
from tests.compare import TOLERANCES, assert_close


def published(*values):
    return pytest.param(*values, torch.bfloat16, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("groups", "window", "heads", "kv_heads", "size", "dtype"),
    [
        ([(0, [0]), (3, [1]), (330, [0, 5, 170]), (64, [70])], None, 6, 1, 20, torch.float32),
        ([(300, [0, 9, 200]), (10, [2])], 150, 2, 1, 16, torch.bfloat16),
        ([(5, [0])], 1, 1, 1, 16, torch.float16),
        published([(4000, [0])], None, 32, 8, 128),
        published([(480, range(0, 400, 50)), (1024, [3] * 8), (20, [700] * 3)] * 3, None, 16, 8, 128),
        published([(700, [0, 100, 128, 700])] * 8, 128, 64, 8, 64),
        published([(511, [0]), (9000, [1, 300])], 512, 4, 1, 256),
        published([(511, [0]), (3000, [1, 300, 7])], None, 16, 2, 512),
    ],
)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_decode_attention(groups, window, heads, kv_heads, size, dtype, has_sinks, device, triton_backend):
    """A group is a prompt's length and its answers'. The plan is made two tokens early, as the engine's may be."""
    tables, described, used = [], [], 0
    for number, (prompt, answers) in enumerate(groups):
        shared, used = np.arange(used, used + prompt // 64), used + prompt // 64
        for answer in answers:
            own = (prompt + answer + 2) // 64 + 1 - len(shared)
            tables.append(np.concatenate([shared, np.arange(used, used := used + own)]))
            described.append((prompt + answer, number, len(shared) * 64))
    (lengths, numbers, shared), rows = np.array(described).T, len(tables)
    starts, options = np.cumsum([0, *map(len, tables[:-1])]), dict(window=window, wanted=50, parts=8)
    splits, parts = plan_splits(lengths, starts, numbers, shared, tile=rows_per_split(heads // kv_heads), **options)
    assert len(splits) <= most_splits(rows, 50) and parts.max() <= 8
    assert splits[:, 1].max() > 1 or rows == 1
    arrays = lengths + 2, starts, np.concatenate(tables), np.pad(splits, [(0, 1), (0, 0)]), parts
    plan = DecodePlan(*(torch.tensor(x, dtype=torch.int32, device=device) for x in arrays), 8, window)

    shapes = [(rows, heads, size), *[(rows, kv_heads, size)] * 2, (used, kv_heads, 2, 64, size), (heads,)]
    q, k, v, pages, sinks = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    expected_pages, address = pages.clone(), torch.tensor([pages.data_ptr()], device=device)
    out = decode_attention(q, k, v, pages, address, plan, scale=size**-0.5, sinks=sinks if has_sinks else None)
    for row, (length, table) in enumerate(zip(lengths + 2, tables, strict=True)):
        expected_pages[table[length // 64], :, :, length % 64] = torch.stack([k[row], v[row]], 1)
        seen = expected_pages[table].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, : length + 1].double()
        keys, values = seen[:, :, -(window or 0) :].repeat_interleave(heads // kv_heads, 1)
        weights = (keys @ q[row].double()[..., None] * size**-0.5).exp()
        total = weights.sum(1) + has_sinks * sinks.double().exp()[:, None]
        assert_close(out[row], (weights * values).sum(1) / total, TOLERANCES[dtype])
    assert torch.equal(pages, expected_pages)


def random_weight(shape, kind, dtype, device):
    """The stored weight, its scales, and the float64 matrix that they stand for."""
    weight = torch.randn(shape, device=device).to(dtype)
    if kind == "dense":
        return weight, None, weight.double()
    codes, scales = quantize_nf4(weight)
    if kind == "mxfp4":
        codes = codes.view(*shape[:-1], -1, 16)
        scales = torch.randint(124, 128, codes.shape[:-1], device=device, dtype=torch.uint8)
    return codes, scales, dequantize_reference(codes, scales, torch.float64)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "kind", "rank", "dtype"),
    [
        (1, 1100, [9, 4, 6], "dense", 0, torch.float32),
        (1, 25, [7], "dense", 0, torch.bfloat16),
        (1, 192, [9, 4, 3], "nf4", 5, torch.float32),
        (3, 1100, [40, 6], "dense", 5, torch.float32),
        (35, 192, [9], "nf4", 20, torch.bfloat16),
        (2, 64, [9], "mxfp4", 0, torch.float16),
        published(1, 4096, [4096, 1024, 1024], "dense", 0),
        published(1, 12288, [4096], "nf4", 0),
        published(1, 4096, [4096, 1024, 1024], "nf4", 16),
        published(9, 4096, [4096], "nf4", 16),
        published(64, 6144, [2048], "dense", 16),
        published(40, 2880, [4096, 512, 512], "nf4", 64),
        published(200, 1024, [3072, 3072], "dense", 8),
    ],
)
def test_projections(rows, inputs, outputs, kind, rank, dtype, device, monkeypatch):
    def random(*shape):
        return torch.randn(shape, device=device).to(dtype)

    if device == "cpu":
        monkeypatch.setattr(skinny, "depth_splits", lambda *_: 3 if inputs > 64 else 1)
    x, maps, exact = random(rows, inputs), [], []
    for index, size in enumerate(outputs):
        weight, scales, matrix = random_weight((size, inputs), kind, dtype, device)
        bias, adapter = None if index else random(size), (random(rank, inputs), random(size, rank), 0.3)
        maps.append(Projection(weight, bias, scales, *(adapter if rank and index != 1 else ())))
        matrix = matrix + adapter[1].double() @ adapter[0].double() * 0.3 * (index != 1)
        exact.append(x.double() @ matrix.T + (0 if index else bias))
    with torch.inference_mode():  # where launches overlap
        runs = [(matvec if rows == 1 else skinny.skinny_matmul)(x, maps) for _ in range(2)]
    for first, second, expected in zip(*runs, exact, strict=True):
        assert_close(first, expected, TOLERANCES[dtype])
        assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "kind", "dtype"),
    [
        (4, 50, 70, "dense", torch.float32),
        (3, 192, 10, "mxfp4", torch.float32),
        (17, 192, 10, "nf4", torch.float32),
        published(128, 2880, 5760, "dense"),
        published(4, 2880, 2880, "mxfp4"),
        published(64, 2048, 1536, "nf4"),
    ],
)
def test_a_few_rows_among_many_experts(rows, inputs, outputs, kind, dtype, device):
    x = torch.randn(rows, inputs, device=device).to(dtype)
    weight, scales, matrices = random_weight((32, outputs, inputs), kind, dtype, device)
    ends = torch.randint(32, (rows,), device=device).bincount(minlength=32).cumsum(0).int()
    ours = grouped_matmul(x, weight.mT if scales is None else weight, ends, scales)
    assert_close(ours, grouped_matmul_reference(x.double(), matrices.mT, ends), TOLERANCES[dtype])


@pytest.mark.parametrize(("vocab", "dtype"), [(300, torch.float32), (9000, torch.bfloat16), published(151936)])
@pytest.mark.parametrize(
    ("seeded", "top_k", "top_p", "min_p"),
    [(False, 0, 1, 0), (True, 0, 1, 0), (True, 0, 0.3, 0), (True, 20, 0.8, 0.1), (True, 0, 0, 1)],
)
def test_sampling_draws_what_a_sort_would(vocab, dtype, seeded, top_k, top_p, min_p, device, triton_backend):
    rows = 64 if vocab > 9000 else 3
    logits = (3 * torch.randn(rows, vocab, device=device)).to(dtype)
    scores = logits.scatter(1, logits.argmax(1, keepdim=True), -torch.inf)
    seeds, counters = torch.randint(2**62, (2, rows), device=device)
    seeds, floors = seeds if seeded else None, scores.topk(top_k).values[:, -1] if top_k else None
    tokens, logprobs = sample(logits, scores, seeds, counters, temperature=0.8, top_k=top_k, top_p=top_p, min_p=min_p)
    expected = sample_reference(logits.double(), scores.double(), floors, seeds, counters, 0.8, top_p, min_p)
    assert torch.equal(tokens, expected[0])
    assert_close(logprobs, expected[1], 1e-5)
