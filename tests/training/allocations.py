"""Counts what a training step allocates, on the meta device: `python -m tests.training.allocations [WORKLOAD...]`."""

import sys
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import liger_models
from benchmarks.workloads import WORKLOADS
from liger_models.lora import quantize_base
from liger_models.training import low_memory
from liger_models.training.memory import accumulation_plans, choose_recompute, predict_peak
from liger_models.training.optimizer import AdamW
from liger_models.training.step import train_step


class Allocations(TorchDispatchMode):
    """The most bytes that meta tensors made inside it hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.total, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.live:
                    self.live[id(storage)] = storage.nbytes()
                    self.total += storage.nbytes()
                    weakref.finalize(storage, self.free, id(storage))
        self.peak = max(self.peak, self.total)
        return result

    def free(self, key):
        self.total -= self.live.pop(key)


def count_step(work, prepare, max_grad_norm=None, **lora):
    """The peak of a step of `work` on the Triton path. `prepare(model)` returns the optimizer."""
    with pytest.MonkeyPatch.context() as patch, Allocations() as allocations, torch.device("meta"):
        patch.setenv("LIGER_MODELS_BACKEND", "triton")
        patch.setattr("triton.runtime.jit.JITFunction.run", lambda *_, **__: None)
        patch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
        patch.setattr("liger_models.kernels.losses.head.add_product", lambda *_, **__: None)  # as on CUDA
        patch.setattr(
            "liger_models.kernels.runtime.offload.start_copy", lambda *_: None
        )  # host pages are never touched
        patch.setattr("liger_models.architectures.vision.suits_dense_attention", lambda _: False)  # it builds scores
        model = liger_models.from_config(work.config, dtype=torch.bfloat16, device="meta").train()
        if work.four_bit:
            quantize_base(model)
        if work.lora_rank:
            liger_models.add_lora(model, work.lora_rank, **lora)
        optimizer, ids = prepare(model), torch.zeros(1, work.batch * work.length, dtype=torch.int64)
        batch = dict(input_ids=ids, position_ids=ids, shift_labels=ids, label_index=ids[0])
        if work.tiles_per_row:
            batch["pixel_values"] = torch.empty(work.batch * work.tiles_per_row, 3, 448, 448, dtype=torch.bfloat16)
        allocations.peak = 0
        train_step(model, optimizer, [batch] * min(work.accumulate, 3), num_labels=1, max_grad_norm=max_grad_norm)
    return allocations.peak


def as_chosen(work, low):
    """The counted peak, the predicted one and the recomputation, with the settings that a run picks by itself."""
    tokens, found = work.batch * work.length, []
    shape = dict(accumulate=work.accumulate, images=work.batch * work.tiles_per_row)

    def prepare(model):
        if low:
            optimizer, plan, predicted = low_memory.set_up(model, tokens, budget=work.memory, **shape)
        else:
            plan = choose_recompute(model, tokens, budget=work.memory, **shape)
            optimizer, predicted = AdamW(model.named_parameters()), predict_peak(model, tokens, plan, **shape)
            model.recompute_layers(*plan)
            model.recompute_plans = accumulation_plans(model, tokens, plan, budget=work.memory, **shape)
        found.extend([predicted, plan])
        return optimizer

    return count_step(work, prepare), *found


if __name__ == "__main__":
    for name in sys.argv[1:] or [name for name, work in WORKLOADS.items() if not work.four_bit]:
        for low in (False, True):
            counted, predicted, plan = as_chosen(WORKLOADS[name], low)
            mode = "low memory" if low else "default"
            print(f"{name:22} {mode:10} counted {counted / 2**30:5.2f}, predicted {predicted / 2**30:5.2f} GiB", plan)
