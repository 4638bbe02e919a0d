from functools import partial

import pytest
import torch

from liger_models.kernels.optim import adamw
from liger_models.kernels.optim.adamw import Update, adamw_update
from liger_models.kernels.optim.update_table import DeviceTable, StepOptions
from tests.compare import assert_close

OPTIONS = dict(lr=1e-2, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.1)


@pytest.mark.parametrize("size", [2051, pytest.param(12288 * 4096, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", ["float32", "master", "bfloat16"])
def test_equals_torch_in_float64(size, mode, backend, device):
    param = torch.randn(size, device=device).to(torch.float32 if mode == "float32" else torch.bfloat16)
    master = param.float() if mode == "master" else None
    moments = [torch.zeros_like(param if master is None else master) for _ in range(2)]
    exact = param.double()
    optimizer = torch.optim.AdamW([exact], **OPTIONS)
    for step in (1, 2, 3):
        grad, scale = torch.randn_like(param), torch.tensor(0.5 / step, device=device)
        exact.grad = grad.double() * scale
        optimizer.step()
        adamw_update([Update(param, grad, *moments, master)], step=step, grad_scale=scale, **OPTIONS)
    tolerance = 8e-3 if mode == "bfloat16" else 1e-6
    assert_close(param if master is None else master, exact, tolerance)
    for ours, name in zip(moments, ["exp_avg", "exp_avg_sq"], strict=True):
        assert_close(ours, optimizer.state[exact][name], tolerance)
    assert master is None or torch.equal(param, master.bfloat16())


def test_small_updates_survive_in_bfloat16(backend, device):
    param, grad = (torch.ones(2048, dtype=torch.bfloat16, device=device) for _ in range(2))
    moments = [torch.zeros_like(param) for _ in range(2)]
    for step in range(1, 101):
        adamw_update(
            [Update(param, grad, *moments)], step=step, lr=1e-4, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0
        )
    assert param.float().mean().item() == pytest.approx(0.99, abs=5e-4)


def test_a_shard_is_rounded_as_the_whole_is(backend, device):
    whole = [torch.rand(300, device=device).bfloat16() for _ in range(4)]
    shard, other = ([x[101:].clone() for x in whole] for _ in range(2))
    updates = Update(*shard, key=7, offset=101), Update(*whole, key=7), Update(*other, key=8, offset=101)
    adamw_update(updates, step=5, **OPTIONS)
    assert all(torch.equal(a[101:], b) for a, b in zip(whole, shard, strict=True))
    assert not torch.equal(shard[0], other[0])


def test_a_non_finite_scale_changes_nothing_and_a_nan_gradient_shows(backend, device):
    tensors = [torch.rand(9, device=device).bfloat16() for _ in range(4)]
    before = [x.clone() for x in tensors]
    adamw_update([Update(*tensors)], step=1, grad_scale=torch.tensor(torch.nan, device=device), **OPTIONS)
    assert all(map(torch.equal, tensors, before))
    tensors[1].fill_(torch.nan)
    adamw_update([Update(*tensors)], step=1, **OPTIONS)
    assert tensors[0].isnan().all()


def test_tensors_of_any_size_dtype_and_alignment_are_updated_together_as_alone(triton_backend, device):
    kinds = [(32, 0, torch.bfloat16), (5, 0, torch.bfloat16), (32, 0, torch.float32), (32, 1, torch.bfloat16)] * 2
    together = [
        [torch.rand(size + skip, device=device).to(dtype)[skip:] for _ in range(4)] for size, skip, dtype in kinds
    ]
    alone = [[x.clone() for x in tensors] for tensors in together]
    updates, scales = [Update(*tensors, key=key) for key, tensors in enumerate(together)], torch.rand(8, device=device)
    adamw_update(updates, step=2, grad_scale=scales, **OPTIONS)
    for key, tensors in enumerate(alone):
        before = tensors[2].clone()
        adamw_update([Update(*tensors, key=key)], step=2, grad_scale=scales[key].clone(), **OPTIONS)
        assert not torch.equal(tensors[2], before)
        for found, expected in zip(together[key], tensors, strict=True):
            assert_close(found, expected, 1e-6)


def test_a_scale_is_for_all_updates_or_for_each(backend, device):
    updates = [Update(*torch.zeros(4, 8, device=device)) for _ in range(3)]
    for update in updates:
        update.grad.fill_(1)
    scales = torch.tensor([0.5, 7, 9], device=device)
    adamw_update(updates, step=1, grad_scale=scales[:1], **OPTIONS)
    assert [update.exp_avg[0].item() for update in updates] == pytest.approx([0.05] * 3)
    with pytest.raises(ValueError, match="one value, or 3"):
        adamw_update(updates, step=1, grad_scale=scales[:2], **OPTIONS)


def test_recorded_launches_follow_the_uploaded_step(triton_backend, device, monkeypatch):
    plain = [Update(*torch.rand(4, size, device=device).bfloat16(), key=size) for size in (16, 40)]
    replayed = [Update(*(x.clone() for x in update[:4]), key=update.key) for update in plain]
    rows, launches, launch = DeviceTable(2, torch.device(device)), [], adamw.launch
    with monkeypatch.context() as patch:
        patch.setattr(adamw, "launch", lambda *args, **options: launches.append(partial(launch, *args, **options)))
        adamw_update(replayed, step=1, recorded=rows, **OPTIONS)
    for step, lr in ((2, 0.1), (3, 0.5)):
        adamw_update(plain, step=step, **OPTIONS | dict(lr=lr))
        rows.upload(StepOptions(step, **OPTIONS | dict(lr=lr)))
        for recorded in launches:
            recorded()
    assert all(
        torch.equal(x, y) for a, b in zip(plain, replayed, strict=True) for x, y in zip(a[:4], b[:4], strict=True)
    )
