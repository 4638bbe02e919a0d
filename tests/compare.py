"""How tests measure a difference."""

import torch


def relative_error(actual, expected):
    """‖actual − expected‖ / ‖expected‖, in float64. NaN never passes a comparison."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().to(actual.device, torch.float64)
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def assert_close(actual, expected, tolerance, what=""):
    error = relative_error(actual, expected)
    assert error <= tolerance, f"{what}: relative error {error:.2e} is above {tolerance:.0e}"
