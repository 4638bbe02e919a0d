import pytest
import torch

from liger_models.kernels.optim.adamw_8bit import ByteUpdate, adamw_8bit_update, decode_reference
from tests.compare import assert_close
from tests.kernels.adamw_8bit_steps import OPTIONS, compare_back_ends, new_state, update


def moments(state):
    return [decode_reference(state[i], state[i + 2], signed=i == 0).view(state[i].shape) for i in range(2)]


@pytest.mark.parametrize(("shape", "dtype"), [((9, 512), torch.bfloat16), ((5, 3, 32), torch.float32)])
def test_the_kernel_equals_its_reference(shape, dtype, device, monkeypatch):
    compare_back_ends(shape, dtype, device, monkeypatch)


def test_it_follows_adamw_with_gradients_of_very_different_sizes(device, monkeypatch):
    """The gradients shrink halfway, and rounding to nearest would then never let the second moment decay."""
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "reference")
    param, sizes = torch.zeros(8, 256, device=device), torch.logspace(-3, 0, 256, device=device)
    exact, state = param.double(), new_state(param)
    oracle = torch.optim.AdamW([exact], **OPTIONS)
    for step in range(1, 301):
        grad = (torch.randn_like(param) + 0.3) * sizes * (1.0 if step < 100 else 0.1)
        exact.grad = grad.double()
        oracle.step()
        update(param, grad, *state, step=step)
    assert_close(param, exact, 0.08)
    assert (moments(state)[1] / oracle.state[exact]["exp_avg_sq"]).mean().item() == pytest.approx(1, abs=0.02)


def test_rounding_errors_cancel_within_a_block(backend, device):
    """Equal values between two codes must not all go the same way."""
    param = torch.zeros(32, 256, device=device)
    state, grad = new_state(param), torch.full_like(param, 0.59).index_fill(1, torch.tensor(0, device=device), 1)
    update(param, grad, *state, step=1)
    for moment, exact in zip(moments(state), (0.1 * grad, 0.001 * grad**2), strict=True):
        assert ((moment / exact).mean(1) - 1).abs().max() < 0.003


def test_an_outlier_makes_no_update_explode(backend, device):
    param = torch.zeros(2, 256, device=device)
    state, grad = new_state(param), torch.logspace(-12, 3, 256, device=device).repeat(2, 1)
    for step in (1, 2, 3):
        update(param, grad * (step == 1), *state, step=step)
    assert param.abs().max() < 3 * OPTIONS["lr"]


def test_a_shard_is_rounded_as_the_whole_is(backend, device):
    param, grad = torch.randn(2, 5, 96, device=device).bfloat16()
    whole = [param, grad, *new_state(param)]
    shard, other = ([x[3:].clone() for x in whole] for _ in range(2))
    update(*whole, step=5, key=7)
    update(*shard, step=5, key=7, offset=3 * 96)
    update(*other, step=5, key=8, offset=3 * 96)
    assert all(torch.equal(a[3:], b) for a, b in zip(whole, shard, strict=True))
    assert not torch.equal(shard[2], other[2])


def test_a_non_finite_scale_changes_nothing_and_a_nan_gradient_shows(backend, device):
    param, grad = torch.randn(2, 2, 32, device=device).bfloat16()
    tensors = [param, grad, *new_state(param)]
    before = [x.clone() for x in tensors]
    update(*tensors, step=1, grad_scale=torch.tensor(torch.nan, device=device))
    assert all(map(torch.equal, tensors, before))
    grad.fill_(torch.nan)
    update(*tensors, step=1)
    assert param.isnan().all()


def test_tensors_are_updated_together_as_alone_and_each_by_its_own_scale(backend, device):
    pairs = [torch.randn(2, *shape, device=device).bfloat16() for shape in [(2, 64), (4, 32), (3, 64), (2, 64)] * 2]
    together = [[*pair, *new_state(pair[0])] for pair in pairs]
    alone, scales = [[x.clone() for x in tensors] for tensors in together], torch.rand(8, device=device)
    scales[3] = torch.nan
    updates = [ByteUpdate(*tensors, key) for key, tensors in enumerate(together)]
    adamw_8bit_update(updates, step=2, grad_scale=scales, **OPTIONS)
    for key, tensors in enumerate(alone):
        update(*tensors, step=2, key=key, grad_scale=scales[key].clone())
        assert all(map(torch.equal, together[key], tensors))
        assert tensors[2].any() == (key != 3)


def test_state_that_does_not_fit_is_an_error():
    param = torch.zeros(4, 64)
    with pytest.raises(ValueError, match="4 float32 scales"):
        update(param, param, *new_state(param)[:2], param, param, step=1)
    with pytest.raises(ValueError, match="multiple of 32"):
        update(param[0], param[0], *new_state(param), step=1)
