"""Updates inside backward equal those after it, and --low-memory explains itself and resumes."""

import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

from liger_models.training import clipping
from liger_models.training.memory.activations import Recompute
from liger_models.training.objective import next_token_loss
from liger_models.training.optimizer import AdamW
from liger_models.training.output import checkpoint
from liger_models.training.parallel import Ranks
from liger_models.training.settings import TrainSettings
from tests.compare import assert_close
from tests.tiny import IDS, build
from tests.training.runs import assert_same_run, metrics, run
from tests.training.steps import tensors, train_step

BATCHES = [dict(input_ids=row, labels=row) for row in IDS.split(1)]


@pytest.mark.parametrize(
    ("name", "plan", "batches"), [("gemma3_text", (2,), 1), ("qwen3_moe", (0,), 2), ("llama", (0, 2, 2, 2, 0, 2), 1)]
)
def test_updating_inside_backward_equals_updating_after_it(name, plan, batches, device, monkeypatch):
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "triton" if name == "llama" else "reference")
    results, held = [], []
    for in_backward in (True, False):
        torch.manual_seed(0)
        model = build(name, device, hidden_size=32, tie_word_embeddings=True)
        how = dict(recompute=Recompute(*plan), update_in_backward=in_backward)
        optimizer = AdamW(model.named_parameters(), lr=0.01, weight_decay=0.1, low_memory=True)
        optimizer.register_step_pre_hook(lambda own, *_: held.append(sum(p.grad is not None for p in own.state)))
        found = train_step(model, optimizer, BATCHES[:batches], num_labels=14, max_grad_norm=math.inf, **how)
        results.append((found, tensors(optimizer)))
    assert held == [sum(param.ndim == 1 for param in optimizer.state), len(optimizer.state)]
    assert any("exp_avg_codes" in state for state in optimizer.state.values())
    assert_close(results[0][0]["grad_norm"], results[1][0]["grad_norm"], 1e-6)
    assert all(map(torch.equal, results[0][1], results[1][1]))


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_what_is_not_finite_never_reaches_a_weight(fault, device, monkeypatch):
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "reference")
    model = build("llama", device, hidden_size=32)
    optimizer = AdamW(model.named_parameters(), weight_decay=0.1, low_memory=True)
    before, spoiled = tensors(optimizer), model.blocks()[0].mlp.up_proj.weight
    spoiled.register_hook(lambda grad: grad * math.inf if fault == "gradient" else grad)

    def objective(*args):
        return {"loss": next_token_loss(*args)["loss"] + (math.inf if fault == "loss" else 0)}

    found = train_step(
        model,
        optimizer,
        BATCHES[:1],
        num_labels=7,
        max_grad_norm=math.inf,
        objective=objective,
        update_in_backward=True,
    )
    assert not (found["loss"] + found["grad_norm"]).isfinite()
    assert all(tensor.isfinite().all() for tensor in tensors(optimizer))
    assert all(map(torch.equal, tensors(optimizer), before)) == (fault == "loss")


@pytest.mark.parametrize("waiting", [1, 100])
def test_each_matrix_is_clipped_to_its_share(waiting, backend, device, monkeypatch):
    monkeypatch.setattr("liger_models.training.memory.updates.gathered_size", lambda _: waiting)
    shapes = dict(spiking=(9, 5), calm=(10, 5), bias=(5,))  # 100 weights, and none with 8-bit moments
    params = {name: torch.nn.Parameter(torch.zeros(shape, device=device)) for name, shape in shapes.items()}
    optimizer = AdamW(params.items(), betas=(0.0, 0.9), low_memory=True)
    loss = sum(factor * param.sum() for factor, param in zip((30.0, 0.1, 1.0), params.values(), strict=True))
    options = dict(max_grad_norm=2.0, objective=lambda *_: {"loss": loss}, update_in_backward=True)
    norm = train_step(build("llama", device), optimizer, [{}], num_labels=1, **options)["grad_norm"]
    assert norm.item() == pytest.approx((45 * 900 + 50 * 0.01 + 5) ** 0.5)
    for param, gradient in zip(params.values(), (2.0 / 100**0.5, 0.1, 2.0 / norm.item()), strict=True):
        assert_close(optimizer.state[param]["exp_avg"], torch.full_like(param, gradient), 1e-6)


def test_missing_gradients_share_their_zeros(monkeypatch):
    seen = []
    monkeypatch.setattr("liger_models.training.optimizer.adamw_8bit_update", lambda updates, **_: seen.extend(updates))
    AdamW([torch.nn.Parameter(torch.ones(2, 32)) for _ in range(5)], low_memory=True).step(missing_as_zero=True)
    assert len(seen) == 5 and len({update.grad.data_ptr() for update in seen}) == 1 and not seen[0].grad.any()


def test_the_optimizer_refuses_what_would_be_lost():
    weight = torch.nn.Parameter(torch.ones(2, 32))
    optimizer = AdamW([("weight", weight)], low_memory=True)
    with pytest.raises(ValueError, match="listed twice"):
        AdamW([("weight", weight), ("tied", weight)])
    with pytest.raises(ValueError, match="another value of low_memory"):
        optimizer.load_state_dict(AdamW([("weight", weight)]).state_dict())


@pytest.mark.parametrize(
    ("options", "norm", "said"),
    [
        ({}, 0, "its share of a norm of 1"),
        (dict(max_grad_norm=0), 0, "gradients are not clipped"),
        (dict(max_grad_norm=0.5), 0.5, "--max-grad-norm 0.5 needs them all"),
        (dict(gradient_accumulation_steps=2), 1, "--gradient-accumulation-steps has to sum them"),
        (dict(lora_r=4), 1, "an adapter's are small"),
        (dict(lora_r=4, max_grad_norm=0), 0, "inside backward"),
    ],
)
def test_clipping_is_never_dropped_in_silence(options, norm, said, capsys):
    ranks = Ranks(torch.device("cpu"))
    assert clipping.settle(TrainSettings("llama", low_memory=True, **options), ranks).max_grad_norm == norm
    assert said in capsys.readouterr().out
    assert clipping.settle(TrainSettings("llama", **options), ranks).max_grad_norm == options.get("max_grad_norm", 1)
    with pytest.raises(ValueError, match="Choose one"):
        clipping.settle(TrainSettings("llama", low_memory=True, master_weights=True, **options), ranks)


def test_a_run_resumes_bit_for_bit_and_only_in_its_own_mode(pretrained, tmp_path, capsys):
    base, options = pretrained("llama"), dict(dtype="bfloat16", max_steps=3, save_steps=2)
    run(base, tmp_path / "whole", low_memory=True, **options)
    saved = tmp_path / "whole" / "checkpoint-2"
    with safe_open(next(saved.glob("optimizer/*.safetensors")), "pt") as file:
        assert file.get_tensor("exp_avg_sq_codes.model.embed_tokens.weight").dtype == torch.uint8
    run(base, tmp_path / "resumed", low_memory=True, resume_from_checkpoint=saved, **options)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert metrics(tmp_path / "whole")[-1]["grad_norm"] > 0
    recorded = TrainSettings(**json.loads((tmp_path / "whole" / "settings.json").read_text()))
    for shared in (recorded.shared_grad_norm, None):  # a file from before this setting goes on without clipping
        settled = clipping.settle(replace(recorded, shared_grad_norm=shared), Ranks(torch.device("cpu")))
        assert (settled.max_grad_norm, settled.shared_grad_norm) == (0, shared and 1)
    run(base, tmp_path / "unclipped", low_memory=True, max_grad_norm=0, **options)
    assert metrics(tmp_path / "unclipped")[-1]["loss"] != metrics(tmp_path / "whole")[-1]["loss"]
    for conflict in (dict(low_memory=True, max_grad_norm=1), {}):
        with pytest.raises(ValueError, match="--shared-grad-norm"):
            run(base, tmp_path / "refused", shared_grad_norm=1, **conflict)
    with pytest.raises(ValueError, match="--low-memory was True"):
        run(base, tmp_path / "other", resume_from_checkpoint=saved, low_memory=False, **options)
    capsys.readouterr()
    run(base, tmp_path / "dry", low_memory=True, dry_run=True)
    assert (
        "MLPs and norms of 2, with up to 1.00 activations a layer in host memory (this run)" in capsys.readouterr().out
    )


def test_a_checkpoint_that_knows_no_such_flag_still_resumes(pretrained, tmp_path):
    run(pretrained("llama"), tmp_path / "whole", max_steps=2, save_steps=1)
    saved = tmp_path / "whole" / "checkpoint-1"
    state = json.loads((saved / checkpoint.STATE_FILE).read_text())
    del state["settings"]["low_memory"], state["settings"]["activation_offloading"]
    (saved / checkpoint.STATE_FILE).write_text(json.dumps(state))
    with pytest.raises(ValueError, match="--low-memory was False"):
        run(pretrained("llama"), tmp_path / "other", max_steps=2, resume_from_checkpoint=saved, low_memory=True)
    run(pretrained("llama"), tmp_path / "resumed", max_steps=2, resume_from_checkpoint=saved)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
