"""Steps of 8-bit AdamW, on both back ends."""

import torch

from liger_models.kernels.optim.adamw_8bit import ByteUpdate, adamw_8bit_update, block_size
from tests.compare import assert_close

OPTIONS = dict(lr=1e-2, betas=(0.9, 0.999), eps=1e-12, weight_decay=0.1)


def new_state(param):
    scales = param.new_zeros(len(param), param[0].numel() // block_size(param.shape), dtype=torch.float32)
    return [*(torch.zeros_like(param, dtype=torch.uint8) for _ in range(2)), scales, scales.clone()]


def update(*tensors, key=0, offset=0, **options):
    adamw_8bit_update([ByteUpdate(*tensors, key, offset)], **options, **OPTIONS)


def compare_back_ends(shape, dtype, device, monkeypatch):
    """Each step starts from the same state. A product that is rounded differently may move a rare code by one."""
    param = torch.randn(shape, device=device).to(dtype)
    state, scale = new_state(param), torch.tensor(0.5, device=device)
    for step in (1, 2, 3):
        grad = (torch.randn_like(param) * (4 * torch.randn_like(param)).exp()).index_fill(0, scale.long()[None], 0)
        ours, reference = [x.clone() for x in (param, *state)], (param, *state)
        for backend, tensors in (("triton", ours), ("reference", reference)):
            monkeypatch.setenv("LIGER_MODELS_BACKEND", backend)
            update(tensors[0], grad, *tensors[1:], step=step, grad_scale=scale, key=3, offset=64)
        assert_close(ours[0], param, 1e-6 if dtype == torch.float32 else 1e-3)
        for codes, expected in zip(ours[1:3], state[:2], strict=True):
            assert (codes != expected).float().mean() < 1e-3
        torch.testing.assert_close(ours[3:], state[2:], rtol=1e-4, atol=0)
