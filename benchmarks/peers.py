"""The peers' training steps.

`transformers` and `liger` are as they come; `liger-tuned` has larger loss chunks; `compiled` is torch.compile on every
layer with Liger's tuned loss. The last two get the fastest attention that torch has for each layer, and checkpoint no
more layers than they must. All get FlashAttention-2 for packed documents. `graphed` is `compiled` with CUDA graphs.
"""

import functools
import sys
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from benchmarks.workloads import Workload


def fastest_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """cuDNN for plain causal layers, torch's bundled FlashAttention-2 for windows and documents."""
    batch, heads, length, size = query.shape
    if not sliding_window and cu_seq_lens_q is None:
        if size > 256:  # only the memory-efficient kernel takes such heads, and only without groups
            key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
        out = nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2), None
    starts = cu_seq_lens_q
    if starts is None:
        starts = torch.arange(batch + 1, device=query.device, dtype=torch.int32) * length
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    return flash_attention(q, k, v, starts, max_length_q or length, sliding_window, scaling).unflatten(
        0, (batch, length)
    ), None


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, window: int | None, scale: float | None = None
) -> Any:
    """Causal FlashAttention-2 over [tokens, heads, d], as torch 2.11 bundles it."""
    return varlen_attn(q, k, v, starts, starts, longest, longest, scale=scale, window_size=((window or 0) - 1, 0))


@functools.cache
def _keep_out_of_graphs(module: ModuleType, function: str) -> None:
    """torch 2.11's compiler claims to be exporting, so transformers would give it the delta rule's slow reference."""
    setattr(module, function, torch.compiler.disable(getattr(module, function)))


class PeerStep:
    uncounted_bytes = 0

    def __init__(self, work: Workload, peer: str) -> None:
        self.work, self.notes = work, dict[str, Any]()
        self.compiled, tuned = peer in ("compiled", "graphed"), peer not in ("transformers", "liger")
        config = transformers.AutoConfig.for_model(**work.config)
        if "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ()):
            import fla  # without it, transformers would silently run its slow reference of the delta rule

            self.notes |= {"fla": fla.__version__, "causal_conv1d": find_spec("causal_conv1d") is not None}
        if peer != "transformers":
            self._patch(config.model_type)
        transformers.AttentionInterface.register("fastest", fastest_attention)
        if config.model_type == "gpt_oss":
            attention = "flex_attention" if tuned else "eager"
        else:
            attention = "fastest" if work.documents or (tuned and "sliding_window" in work.config) else "sdpa"
        auto = transformers.AutoModelForImageTextToText if work.image_tokens else transformers.AutoModelForCausalLM
        with torch.device("cuda"):
            model = auto.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
        if work.recompute:
            model.gradient_checkpointing_enable()
            for layer in model.model.layers[-work.kept_layers :] if tuned else []:
                layer.gradient_checkpointing = False
        if work.lora_rank:
            import peft

            lora = peft.LoraConfig(r=work.lora_rank, target_modules=list(work.lora_targets) or "all-linear")
            model = peft.get_peft_model(model, lora, autocast_adapter_dtype=not tuned)
        for layer in model.modules() if self.compiled else []:
            if type(layer).__name__.endswith("GatedDeltaNet"):
                _keep_out_of_graphs(sys.modules[type(layer).__module__], "torch_chunk_gated_delta_rule")
            if type(layer).__name__.endswith(("DecoderLayer", "VisionLayer", "VisionBlock")):
                layer.compile(dynamic=False, mode="reduce-overhead" if peer == "graphed" else None)
        self.model, self.options = model.train(), {"use_cache": False} | ({"chunk_mem_const": 16} if tuned else {})
        self.optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6, fused=True)

    def _patch(self, model_type: str) -> None:
        from liger_kernel.transformers.monkey_patch import _apply_liger_kernel

        loss_only = dict.fromkeys(["rope", "rms_norm", "geglu", "swiglu", "layer_norm"], False) if self.compiled else {}
        _apply_liger_kernel(model_type, **loss_only)
        if model_type == "internvl" and not self.compiled:
            _apply_liger_kernel("qwen2", fused_linear_cross_entropy=False)

    def collate(self, batch: dict[str, Any]) -> dict[str, Any]:
        if "position_ids" not in batch:
            return batch
        starts = torch.cat([(batch["position_ids"][0] == 0).nonzero()[:, 0], torch.tensor([self.work.length])]).int()
        longest = max(int(starts.diff().max()), 8192 if self.compiled else 0)  # a new value would compile again
        return batch | {
            "cu_seq_lens_q": starts,
            "cu_seq_lens_k": starts,
            "max_length_q": longest,
            "max_length_k": longest,
        }

    def __call__(self, batch: dict[str, Any]) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        for _ in range(self.work.accumulate):
            (loss := self.model(**batch, **self.options).loss).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()
