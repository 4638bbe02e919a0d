"""What only a GPU shows of FP8: its own rounding, cuBLASLt's rules and sums, and that nothing waits for it."""

import pytest
import torch

from liger_models.kernels.matmul.fp8_projection import ScaleCache, project_fp8
from liger_models.kernels.matmul.fp8_quantize import E4M3, E5M2, quantize, quantize_reference
from tests.compare import assert_close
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

pytestmark = [pytest.mark.gpu, needs_fp8]


@pytest.mark.parametrize(("format", "widths"), [(E4M3, [4112]), (E5M2, [4096, 1040])])
def test_codes_are_torchs(format, widths):
    x = torch.randn(2, 4099, sum(widths), device="cuda")
    x = (x[0] * x[1].mul(3).exp2()).bfloat16()
    (codes, scale), guess = quantize_reference(x, format), torch.ones((), device="cuda")
    for _ in ("wrong guess", "right guess"):
        out = quantize([part.contiguous() for part in x.split(widths, 1)], format, guess, transposed=True)
        assert out.scale == scale and same_codes(out.codes, codes)
        assert same_codes(out.transposed[:, : len(x)], codes.T) and not out.transposed[:, len(x) :].float().any()


@pytest.mark.parametrize(
    ("case", "rows", "inputs", "outputs"),
    [
        ("full", 2051, 4096, (12288, 12288)),
        ("full", 1, 576, (576, 192)),
        ("silu", 2051, 11008, (4096,)),
        ("frozen lora", 2051, 4096, (4096, 1024, 1040)),
        ("frozen held lora", 2051, 4096, (4096, 1024, 1040)),
    ],
)
def test_the_products_equal_the_emulation(case, rows, inputs, outputs):
    ways = three_ways(case, "cuda", rows=rows, inputs=inputs, outputs=outputs)
    for i, (fused, emulated, exact) in enumerate(zip(*ways, strict=True)):
        # The emulation sums in float32. The tensor cores' shorter sums must cost less than one rounding to E4M3.
        assert_close(fused, emulated, 0.025, f"result {i}")
        assert_close(fused, exact, 0.08, f"result {i}")


@pytest.mark.parametrize("outputs", [(1024,), (3072, 3072), (2048, 1024, 1040)])
def test_keeping_codes_changes_nothing(outputs):
    torch.testing.assert_close(*kept_ways("cuda", rows=2051, inputs=1024, outputs=outputs), rtol=0, atol=0)


@pytest.mark.parametrize(("width", "activation"), [(6912, "gelu_pytorch_tanh"), (1040, "silu")])
def test_fusing_the_activations_backward_changes_nothing(width, activation):
    for fused, apart in zip(*mlp_ways("cuda", 2051, 1152, width, activation), strict=True):
        assert_close(fused, apart, 2e-3)  # the two kernels may contract other multiplies and adds


@pytest.mark.parametrize(
    ("case", "tokens", "k", "experts", "inputs", "outputs"),
    [
        ("gather transposed", 2051, 4, 32, 2880, 1456),
        ("sum", 4099, 8, 128, 768, 2048),
        ("gather", 32768, 1, 3, 512, 512),  # the longest sums for a weight's gradient
        ("frozen held gather", 515, 2, 8, 1024, 512),
        ("sum", 1, 2, 4, 16, 16),
    ],
)
def test_the_experts_equal_the_emulation(case, tokens, k, experts, inputs, outputs):
    ways = expert_ways(case, "cuda", tokens, k, experts, inputs, outputs)
    for i, (fused, emulated, exact) in enumerate(zip(*ways, strict=True)):
        assert_close(fused, emulated, 0.025, f"result {i}")
        assert_close(fused, exact, 0.08 if tokens > 1 else 0.12, f"result {i}")


@pytest.mark.parametrize(
    ("case", "k", "experts", "hidden", "width"),
    [("kept", 8, 128, 512, 768), ("clamped kept", 4, 32, 512, 2880), ("clamped held", 2, 8, 256, 208)],
)
def test_fusing_the_experts_activation_changes_nothing(case, k, experts, hidden, width):
    for i, pair in enumerate(zip(*gated_expert_ways(case, "cuda", 2051, k, experts, hidden, width), strict=True)):
        assert_close(*pair, 2e-3, f"result {i}")  # the kernels may contract other multiplies and adds


@pytest.mark.parametrize(("rows", "width", "classes", "softcap"), [(8300, 576, 10001, None), (1, 1152, 151674, 30.0)])
def test_the_head_equals_the_emulation(rows, width, classes, softcap):
    ways, predictions = head_ways(*draw_head("cuda", rows, width, classes), softcap)
    for i, (fused, emulated, exact) in enumerate(zip(*ways, strict=True)):
        assert_close(fused, emulated, 0.025 if i else 2e-3, f"result {i}")
        assert_close(fused, exact, 0.06 if i else 0.02, f"result {i}")
    assert torch.eq(*predictions).float().mean() > 0.95


def test_a_large_vocabulary_of_small_probabilities_adds_up():
    """Every row of the head has the same first entry, so the hidden states' gradient there cancels to 0."""
    hidden, weight, target = draw_head("cuda", 256, 256, 262144)
    weight.detach()[:, 0] = 0.125
    dhidden = head_ways(hidden, weight, target)[0][0][1]
    assert dhidden[:, 0].float().mean().abs() < 0.01 * (3 * 0.01 * 0.125)  # of the target's own term


def test_a_recorded_pass_follows_its_inputs():
    """Recording fails on any wait for the GPU, and the replay meets scales that it was not recorded with."""
    (x, _, maps, trained), guesses = draw("full", "cuda", rows=300, inputs=256, outputs=(256, 128)), ScaleCache()

    def run():
        ys = project_fp8(x, maps, guesses)
        return [*(y.detach() for y in ys), *torch.autograd.grad(ys, trained, [y.detach() for y in ys])]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        recorded = run()
    x.detach().mul_(1000)
    graph.replay()
    for replayed, expected in zip(recorded, run(), strict=True):
        assert_close(replayed, expected, 1e-3)
