"""Checks that several of the kernels' test files use."""

import torch

from tests.compare import TOLERANCES, assert_close
from tests.kernels.cases import results


def check(call, dtype):
    inputs = [x.to(dtype).requires_grad_() for x in call.inputs]
    exact_inputs = [x.detach().double().requires_grad_() for x in inputs]
    outputs, exact_outputs = results(call.op, inputs), results(call.reference, exact_inputs)
    # A loss is scaled, as under a GradScaler, so that float16 can hold its gradients.
    upstream = [torch.randn_like(y) if y.ndim else y.new_tensor(6.0 if len(inputs[0]) < 99 else 60.0) for y in outputs]
    grads = torch.autograd.grad(outputs, inputs, upstream)
    exact_grads = torch.autograd.grad(exact_outputs, exact_inputs, [g.double() for g in upstream])
    for what, ours, exact in (("output", outputs, exact_outputs), ("gradient", grads, exact_grads)):
        for index, (a, b) in enumerate(zip(ours, exact, strict=True)):
            assert_close(a, b, TOLERANCES[dtype], f"{what} {index}")


def scattered(x):
    """The same values, with no axis contiguous and an odd offset."""
    storage = x.new_zeros(*reversed(x.shape), 2).movedim(-1, 0)[1]
    return storage.permute(*reversed(range(x.ndim))).copy_(x) if x.ndim else x
