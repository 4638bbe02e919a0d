"""Kernels against float64 at sizes that Hypothesis draws, from a fixed seed."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.kernels.cases import CASES
from tests.kernels.checks import check

ROWS, WIDTHS, FEW = st.integers(3, 70), st.integers(8, 300), st.integers(1, 3)
HEADS = st.tuples(FEW, st.integers(1, 2)).map(lambda pair: (pair[0] * pair[1], pair[1]))
ATTENDING = st.tuples(st.integers(20, 70), HEADS, st.integers(2, 40)).map(lambda s: (s[0], *s[1], 2 * s[2]))
SIZES = {
    "add_rms_norm-gemma": st.tuples(ROWS, WIDTHS),
    "add_layer_norm": st.tuples(ROWS, WIDTHS),
    "geglu": st.tuples(ROWS, WIDTHS),
    "qk_norm_rope": ATTENDING,
    "attention-sinks": ATTENDING,
    "linear_cross_entropy": st.tuples(st.integers(3, 9), WIDTHS, WIDTHS),
    "project-gated-lora": st.tuples(ROWS, WIDTHS, WIDTHS),
}


@pytest.mark.parametrize("name", SIZES)
@settings(max_examples=4, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_drawn_sizes(name, device, triton_backend, data):
    make, _, _, options = CASES[name]
    torch.manual_seed(0)
    with torch.device(device):
        call = make(*data.draw(SIZES[name]), **options)
    check(call, torch.float32)
