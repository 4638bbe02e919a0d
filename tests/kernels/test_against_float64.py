"""Each kernel, forward and backward, against its reference run in float64 on the same rounded inputs."""

import pytest
import torch

from tests.compare import TOLERANCES, assert_close
from tests.kernels.cases import CASES, build, results
from tests.kernels.checks import check, scattered
from tests.marks import slow_where


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_awkward_sizes(name, dtype, device, triton_backend):
    check(build(name, device), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_published_sizes(name):
    check(build(name, "cuda", published=True), torch.bfloat16)
    torch.cuda.empty_cache()


@pytest.mark.parametrize("name", slow_where(lambda name: name.startswith("attention-"), CASES))
def test_any_layout_and_nothing_is_overwritten(name, device, triton_backend):
    call = build(name, device)
    inputs = [x.clone().requires_grad_() for x in call.inputs]
    outputs = results(call.op, inputs)
    upstream = [torch.randn_like(y) for y in outputs]
    kept = [x.detach().clone() for x in outputs + upstream]
    grads = torch.autograd.grad(outputs, inputs, upstream, retain_graph=True)
    again = torch.autograd.grad(outputs, inputs, [scattered(g) for g in upstream])
    assert all(map(torch.equal, inputs + outputs + upstream, call.inputs + kept))

    views = [scattered(x).requires_grad_() for x in call.inputs]
    view_outputs = results(call.op, views)
    view_grads = torch.autograd.grad(view_outputs, views, upstream)
    for a, b in zip([*again, *view_outputs, *view_grads], [*grads, *outputs, *grads], strict=True):
        assert_close(a, b, 1e-6)


@pytest.mark.parametrize("name", [name for name in CASES if "-" not in name or "lora" in name or "clamped" in name])
def test_each_input_gets_its_gradient_when_the_others_are_frozen(name, device, triton_backend):
    call = build(name, device)

    def gradients(trained):
        inputs = [x.clone().requires_grad_(i in trained) for i, x in enumerate(call.inputs)]
        sum(y.sin().sum() for y in results(call.op, inputs)).backward()
        return [x.grad for x in inputs]

    for index, expected in enumerate(gradients(range(len(call.inputs)))):
        assert_close(gradients([index])[index], expected, 1e-6)
