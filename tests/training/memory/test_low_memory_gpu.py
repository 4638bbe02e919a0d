"""Low-memory training on a GPU: the 8-bit kernel, the copies on a second stream, and the peak."""

import gc
import math

import pytest
import torch

from benchmarks.ours import build_model, plan_for, step_spec
from benchmarks.workloads import Workload, decoder
from liger_models import add_lora, from_config
from liger_models.training.memory.activations import Recompute, apply_recompute
from liger_models.training.memory.embeddings import is_mapped, place_embeddings
from liger_models.training.memory.measure import predict_peak
from liger_models.training.memory.offload import Offloader
from liger_models.training.memory.plan import StepPlan
from liger_models.training.optimizer import AdamW
from liger_models.training.step import TrainStep
from tests.compare import assert_close, gradients
from tests.kernels.adamw_8bit_steps import compare_back_ends

pytestmark = pytest.mark.gpu

CONFIG = decoder("qwen3", 32768, 1024, 4096, 6, 8, 4, 128, tie_word_embeddings=True)
TOKENS = 16384


@pytest.fixture
def model():
    gc.collect()
    return from_config(CONFIG, dtype="bfloat16", device="cuda").train()


@pytest.fixture
def batch():
    ids = torch.randint(1000, (4, TOKENS // 4), device="cuda")
    return dict(input_ids=ids, shift_labels=ids, label_index=torch.arange(TOKENS, device="cuda"))


def measured_step(model, optimizer, batch, plan):
    """The second step's peak, beyond what is not the model's. That step must not wait for the GPU."""
    own = sum(x.nbytes for x in (*model.parameters(), *(x for s in optimizer.state.values() for x in s.values())))
    step = TrainStep(model, optimizer, plan, max_grad_norm=math.inf)
    first = step([batch], TOKENS)
    others = torch.cuda.memory_allocated() - own
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step([batch], TOKENS)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second["loss"] < first["loss"] and 0 < second["grad_norm"] < math.inf
    return torch.cuda.max_memory_allocated() - others


@pytest.mark.parametrize("shape", [(1031, 4096), (1031, 2880)])
def test_the_8_bit_kernel_equals_its_reference(shape, monkeypatch):
    compare_back_ends(shape, torch.bfloat16, "cuda", monkeypatch)


def test_offloaded_memory_is_not_reused_while_it_is_copied():
    """Each fill is far quicker than the copy before it, and takes the block that was freed last."""
    offloader, shape = Offloader(), [3 * 2**22]
    for start in (0, 8):  # the second round pins nothing new, so the host runs ahead
        sent, same = [], []
        for n in range(8):
            x = torch.full(shape, start + n, device="cuda")
            layer = offloader.for_layer(x, 1, carry=False)
            sent.append((layer, layer.send(x)))
            layer.end_forward()
        for n in reversed(range(8)):
            layer, offloaded = sent.pop()
            layer.begin_backward()
            same.append((offloaded.get().view(x.dtype) == start + n).all())
        assert torch.stack(same).all()


@pytest.mark.parametrize(("effort", "offloaded"), [(0, 60), (18, 6), (18, 18), (27, 9)])
def test_recomputing_and_offloading_change_no_gradient(effort, offloaded, model, batch):
    expected = gradients(model, model(**batch).loss)
    apply_recompute(model, Recompute.at(effort, 6, offloaded))
    model.low_memory_loss = True
    for ours, plain in zip(gradients(model, model(**batch).loss), expected, strict=True):
        assert_close(ours, plain, 2**-5)  # bf16 sums in another order, through six layers


def test_the_low_memory_peak_is_as_predicted(model, batch):
    plan = plan_for(Workload(CONFIG, 4, TOKENS // 4), 5 * 2**30, low_memory=True, graphs=False)
    assert plan.recompute == Recompute.at(18, 6, offloaded=6)
    peak = measured_step(model, AdamW(model.named_parameters(), lr=1e-4, low_memory=True), batch, plan)
    assert 0.85 * plan.peak_bytes < peak < 1.02 * plan.peak_bytes  # less cuBLAS's workspace


def test_a_mapped_embedding_trains_and_generates_as_one_on_the_gpu(batch):
    results = []
    for on_host in (False, True):
        torch.manual_seed(0)
        model = from_config(CONFIG | dict(tie_word_embeddings=False, num_hidden_layers=2), dtype="bfloat16").train()
        table = add_lora(model, 16).get_input_embeddings().weight
        plan = StepPlan(TOKENS, recompute=Recompute(2, offloaded=2 * on_host), embeddings_on_host=on_host, graphs=True)
        optimizer, before = AdamW(model.named_parameters(), lr=1e-4), torch.cuda.memory_allocated()
        step = TrainStep(model, optimizer, plan, max_grad_norm=1.0)
        assert before - torch.cuda.memory_allocated() == pytest.approx(table.nbytes * on_host, abs=2**20)
        gc.collect()
        losses = [step([batch | dict(position_ids=torch.arange(4096).repeat(4, 1))], TOKENS)["loss"] for _ in range(3)]
        tokens = model.eval().generate(batch["input_ids"][:1, :8], max_new_tokens=4, do_sample=False)
        stored = table.cpu()
        place_embeddings(model, on_host=False)
        assert not is_mapped(table) and torch.equal(table.cpu(), stored)
        results.append([*losses, tokens, stored])
        del model, optimizer, step, table
        gc.collect()
    assert all(map(torch.equal, *results))


def test_tiles_lower_the_peak(model, batch):
    optimizer, peaks = AdamW(add_lora(model, 16).named_parameters(), lr=1e-4), []
    work = Workload(CONFIG, 4, TOKENS // 4, lora_rank=16)
    for recompute in (Recompute(6), Recompute(6, tiled=6)):
        plan = StepPlan(TOKENS, recompute=recompute)
        peaks.append(measured_step(model, optimizer, batch, plan))
        assert peaks[-1] < 1.05 * predict_peak(step_spec(work, build_model(work, "meta"), False), plan)
    assert peaks[1] < 0.9 * peaks[0]
