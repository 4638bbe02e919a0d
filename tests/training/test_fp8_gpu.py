"""What only a GPU shows of FP8: its own rounding, cuBLASLt's rules and sums, and that nothing waits for it."""

import pytest
import torch

from liger_models.kernels.matmul.fp8_projection import ScaleCache, project_fp8
from liger_models.kernels.matmul.fp8_quantize import E4M3, E5M2, quantize, quantize_reference
from tests.compare import assert_close
from tests.training.fp8_cases import draw, needs_fp8, same_codes, three_ways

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
    ],
)
def test_the_products_equal_the_emulation(case, rows, inputs, outputs):
    ways = three_ways(case, "cuda", rows=rows, inputs=inputs, outputs=outputs)
    for i, (fused, emulated, exact) in enumerate(zip(*ways, strict=True)):
        # The emulation sums in float32. The tensor cores' shorter sums must cost less than one rounding to E4M3.
        assert_close(fused, emulated, 0.025, f"result {i}")
        assert_close(fused, exact, 0.08, f"result {i}")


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
