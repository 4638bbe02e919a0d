import copy
import io
import json
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from liger_models.training import schedule
from liger_models.training.optimizer import AdamW
from liger_models.training.settings import TrainSettings
from tests.tiny import build
from tests.training.runs import run
from tests.training.steps import train_step


def parameters(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = {"proj.weight": (5, 7), "proj.bias": (5,), "norm.weight": (7,), "experts.down_proj_bias": (2, 7)}
    return {name: nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for name, shape in shapes.items()}


def give_gradients(params, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in params.values():
        param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)


def clipped_step(optimizer, max_norm):
    """On the gradients that are there. Returns their norm."""
    return train_step(build("llama"), optimizer, [], num_labels=1, max_grad_norm=max_norm)["grad_norm"]


def test_equals_torch_with_clipping_and_decays_only_matrices():
    ours, theirs = parameters(), parameters()
    optimizer = AdamW(ours.items(), lr=0.01, weight_decay=0.3)
    matrix, *others = theirs.values()
    oracle = torch.optim.AdamW([{"params": [matrix]}, {"params": others, "weight_decay": 0}], 0.01, weight_decay=0.3)
    for step, max_norm in enumerate([0.5, 100.0, 2.0]):
        give_gradients(ours, step)
        give_gradients(theirs, step)
        norm = clipped_step(optimizer, max_norm)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs.values(), max_norm))
        oracle.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("max_norm", [1.0, math.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(bad, max_norm):
    params = parameters()
    optimizer = AdamW(params.items(), weight_decay=0.1)
    give_gradients(params, 0)
    params["proj.bias"].grad[2] = bad
    clipped_step(optimizer, max_norm)
    torch.testing.assert_close(params, parameters(), rtol=0, atol=0)
    assert not any(tensor.any() for state in optimizer.state.values() for tensor in state.values())


@pytest.mark.parametrize("master_weights", [False, True])
def test_small_updates_survive_in_bf16(master_weights):
    weight = nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    optimizer = AdamW([("weight", weight)], lr=1e-4, master_weights=master_weights)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    exact = optimizer.state[weight]["master"] if master_weights else weight
    assert exact.float().mean().item() == pytest.approx(0.99, abs=5e-4)


def test_a_state_dict_keeps_master_weights_in_fp32():
    params = parameters(torch.bfloat16)
    optimizer, fresh = (AdamW(params.items(), master_weights=True) for _ in range(2))
    give_gradients(params, 0)
    optimizer.step()
    fresh.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    assert [group["step"] for group in fresh.param_groups] == [1, 1]


def test_frozen_parameters_get_no_state():
    params = parameters()
    params["proj.weight"].requires_grad_(False)
    assert len(AdamW(params.items()).state) == 3
    with pytest.raises(ValueError, match="nothing to train"):
        AdamW([("proj.weight", params["proj.weight"])])


def test_it_is_torchs_adamw_with_groups_closures_schedulers_and_missing_gradients():
    results = []
    for kind in AdamW, torch.optim.AdamW:
        params = parameters()
        first, second, late, thawed = params.values()
        thawed.requires_grad_(False)
        groups = [{"params": first, "betas": (0.5, 0.9)}, {"params": [second, thawed], "lr": 0.03}]
        optimizer = kind(groups, 0.01, (0.8, 0.99), 1e-6, 0.3)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for step in range(6):
            if step == 2:
                optimizer.add_param_group({"params": [late], "weight_decay": 0})
                thawed.requires_grad_(True)

            def closure(used=[first, late, thawed] + [second] * (step % 2), optimizer=optimizer):
                optimizer.zero_grad()
                loss = sum(param.sin().sum() for param in used)
                loss.backward()
                return loss

            results.append(optimizer.step(closure).detach())
            scheduler.step()
        results += params.values()
    torch.testing.assert_close(results[:10], results[10:])


@pytest.mark.parametrize(
    ("saving", "loading", "options"),
    [
        (AdamW, AdamW, {}),
        (AdamW, AdamW, dict(low_memory=True)),
        (torch.optim.AdamW, AdamW, dict(weight_decay=0.1)),
        (AdamW, torch.optim.AdamW, dict(weight_decay=0.1)),
    ],
)
def test_a_saved_state_continues(saving, loading, options):
    params = parameters() | {"wide": nn.Parameter(torch.ones(2, 32))}
    optimizer, file = saving(params.values(), **options), io.BytesIO()
    for step in range(3):
        give_gradients(params, step)
        params["proj.bias"].grad = params["proj.bias"].grad if step else None
        optimizer.step()
    torch.save(optimizer.state_dict(), file)
    copies = copy.deepcopy(params)
    loaded = loading(copies.values(), lr=5, **options)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    cloned, clone = copy.deepcopy((params, optimizer))
    for each, its_params in (optimizer, params), (loaded, copies), (clone, cloned):
        give_gradients(its_params, 9)
        each.step()
    torch.testing.assert_close([copies, cloned], [params, params])


WSD = [dict(warmup_type=ramp, decay_type=ramp, min_lr_ratio=0.2) for ramp in ("linear", "cosine", "1-sqrt")]
SCHEDULES = {
    "linear": [{}],
    "constant_with_warmup": [{}],
    "cosine": [{}, dict(num_cycles=1.5)],
    "cosine_with_restarts": [{}, dict(num_cycles=3)],
    "cosine_with_min_lr": [dict(min_lr=0.02), dict(min_lr_rate=0.1, num_cycles=0.4), dict(min_lr=0)],
    "cosine_warmup_with_min_lr": [dict(min_lr=0.02), dict(min_lr_rate=0.1, warmup_lr_rate=0.3)],
    "polynomial": [{}, dict(lr_end=0.01, power=2.5)],
    "inverse_sqrt": [{}, dict(timescale=7)],
    "warmup_stable_decay": [
        dict(num_decay_steps=4, **more) for more in ({}, dict(num_stable_steps=2), dict(num_cycles=1), *WSD)
    ],
}


@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(("warmup", "steps"), [(0, 0), (1, 1), (3, 3), (0.25, 5), (15, 15)])
def test_schedules_equal_those_of_transformers(name, warmup, steps):
    for options in SCHEDULES[name]:
        settings = TrainSettings(
            "llama", learning_rate=0.1, lr_scheduler_type=name, warmup_steps=warmup, lr_scheduler_kwargs=options
        )
        oracle = transformers.get_scheduler(name, torch.optim.SGD(parameters().values(), 0.1), steps, 17, options)
        for done in range(17):
            assert schedule.learning_rate(settings, done, 17) == pytest.approx(0.1 * oracle.lr_lambdas[0](done))


def test_each_of_transformers_schedulers_is_compared_or_refused():
    for name in {each.value for each in transformers.SchedulerType} - {*SCHEDULES, "constant"}:
        with pytest.raises(ValueError, match="follows a metric"):
            TrainSettings("llama", lr_scheduler_type=name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(lr_scheduler_kwargs={"min_lr": 1e-6}), "linear scheduler has no option min_lr"),
        (dict(lr_scheduler_type="cosine_with_min_lr"), "either min_lr or min_lr_rate"),
        (dict(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs='{"min_lr": "1e-2"}'), "above --learning"),
        (dict(lr_scheduler_type="inverse_sqrt", lr_scheduler_kwargs={"timescale": 0}), "at least 1"),
        (dict(lr_scheduler_type="warmup_stable_decay"), "needs num_decay_steps"),
        (dict(optim="adafactor"), "one fused kernel"),
        (dict(optim="adamw_8bit", master_weights=True), "Choose one"),
    ],
)
def test_bad_optimizer_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        TrainSettings("llama", learning_rate=1e-3, **options)


def test_an_8_bit_optim_changes_the_moments_and_nothing_else(pretrained, tmp_path):
    run(pretrained("llama"), tmp_path, optim="paged_adamw_8bit", max_steps=1)
    (file,) = tmp_path.glob("checkpoint-1/optimizer/*.safetensors")
    assert load_file(file)["exp_avg_codes.model.layers.0.mlp.up_proj.weight"].any()
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert (settings["low_memory"], settings["max_grad_norm"]) == (False, 1)
