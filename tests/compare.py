"""How tests measure a difference."""

import torch

# For a kernel against float64. One rounding errs by up to 2^-8 in bfloat16 and 2^-11 in float16, and no op
# chains more than a few. Float32 is allowed its long sums, and a GPU's approximate exp and rsqrt.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}


def relative_error(actual, expected):
    """‖actual − expected‖ / ‖expected‖, in float64. NaN never passes a comparison."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().to(actual.device, torch.float64)
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def assert_close(actual, expected, tolerance, what=""):
    error = relative_error(actual, expected)
    assert error <= tolerance, f"{what}: relative error {error:.2e} is above {tolerance:.0e}"


def gradients(model, loss):
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def assert_same_step(first, second, tolerance=1e-5):
    """Each is a model and its loss."""
    assert_close(first[1], second[1], tolerance, "loss")
    flat = [torch.cat([g.flatten() for g in gradients(*pair)]) for pair in (first, second)]
    assert_close(*flat, tolerance, "gradients")
