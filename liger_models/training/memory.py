"""Predicting a training step's peak GPU memory from the model's shapes, by counting what each op keeps for backward."""

import math
from bisect import bisect_left
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from liger_models.architectures.adaptable import Adaptable
from liger_models.architectures.attention import Attention
from liger_models.architectures.experts import Experts
from liger_models.architectures.mlp import MLP
from liger_models.architectures.norms import RMSNorm
from liger_models.architectures.recompute import Recompute
from liger_models.architectures.vision import VisionLanguageConfig
from liger_models.kernels.linear_cross_entropy import CHUNK_ROWS
from liger_models.kernels.rebuild import Kind
from liger_models.model import Model
from liger_models.training.distributed import SHARDS_INTEGERS

WORKSPACE = 2**27  # of cuBLAS and cuDNN, and small tensors


def _bytes(module: nn.Module, *, trained_only: bool = False) -> int:
    return sum(p.numel() * p.element_size() for p in module.parameters() if p.requires_grad or not trained_only)


def _drops(module: nn.Module) -> bool:
    return isinstance(module, Adaptable) and module.lora_dropout > 0 and bool(module.lora_scales)


def _layer_values(layer: nn.Module, hidden: int, rebuilt: Collection[Kind] = ()) -> tuple[int, int]:
    """Values for each token that a layer keeps for backward, and that its backward needs on top for a moment."""
    norms = sum(isinstance(child, RMSNorm) for child in layer.children())
    normed = 2 * hidden * hasattr(layer, "input_layernorm")  # the sublayers' inputs, where a norm makes them
    kept, passing = hidden * (2 + norms) - normed * ("norm" in rebuilt), 0
    for module in layer.modules():
        if isinstance(module, Attention):
            width = module.q_proj.out_features + module.k_proj.out_features
            has_norms = any(isinstance(child, RMSNorm) for child in module.children())
            kept += width * (3 if has_norms and "norm" not in rebuilt else 2)
        elif isinstance(module, MLP) and any(map(_drops, module.children())):  # not fused, so nothing is rebuilt
            kept += 3 * module.up_proj.out_features
            passing = max(passing, 3 * module.up_proj.out_features)
        elif isinstance(module, MLP):
            kept += 2 * module.up_proj.out_features * ("mlp" not in rebuilt)
            passing = max(passing, module.up_proj.out_features * (6 if "mlp" in rebuilt else 4))
        elif isinstance(module, Experts):
            kept += 3 * module.top_k * module.width + _drops(module) * (3 * hidden + module.top_k * module.width) // 2
            passing = max(passing, module.top_k * (2 * hidden + module.width))
    return kept, passing + 2 * hidden


def _tower_values(model: Model, recomputed: bool) -> int:
    """Values that the vision tower keeps for each entry of `pixel_values`."""
    if not isinstance(model.config, VisionLanguageConfig):
        return 0
    tower = model.config.vision_config
    layer = 9 * tower.hidden_size + tower.intermediate_size
    if not any(_bytes(module, trained_only=True) for module in model.vision_modules()):
        return 0
    return tower.side**2 * tower.num_hidden_layers * (tower.hidden_size if recomputed else layer)


def _frozen_bytes(model: Model, tokens: int, world_size: int) -> int:
    """Its weights, and what a teacher adds to the loss: its hidden states and a chunk of its logits."""
    config, gathered = model.config.text, _bytes(model) - sum(map(_bytes, model.blocks()))
    values = tokens * config.hidden_size + min(tokens, CHUNK_ROWS) * config.vocab_size
    return _bytes(model) // world_size + gathered * (world_size > 1) + values * model.dtype.itemsize


def _sampling_bytes(model: Model, rows: int, length: int, world_size: int) -> int:
    """The cache, one layer's pass over all the rows, the sorted logits, and a sharded model's gathered copy."""
    config = model.config.text
    slots = sum(min(config.window(config.layer_type(i)) or length, length) for i in range(config.num_hidden_layers))
    passing = max(_layer_values(layer, config.hidden_size)[1] for layer in model.model.decoder.layers)
    values = 2 * slots * config.num_key_value_heads * config.head_dim + length * passing
    return rows * (values * model.dtype.itemsize + 40 * config.vocab_size) + _bytes(model) * (world_size > 1)


def predict_peak(
    model: Model, tokens: int, recompute: Recompute, *, accumulate: int = 1, master_weights: bool = False,
    world_size: int = 1, images: int = 0, frozen: Model | None = None, sampled: tuple[int, int] | None = None,
) -> int:  # fmt: skip
    """Bytes allocated at the peak, on each of `world_size` GPUs, for micro-batches of `tokens` and `images`.

    `frozen` is a teacher or a reference. `sampled` is the [rows, length] of what a step generates first.
    """
    size, config, layers = model.dtype.itemsize, model.config.text, list(model.model.decoder.layers)
    gradients = _bytes(model, trained_only=True)
    moments = gradients // size * 12 if master_weights and size < 4 else 2 * gradients
    state = (_bytes(model) + moments) // world_size + WORKSPACE
    if world_size > 1:  # what lies outside the layers stays gathered, beside two layers and one's whole gradient
        state += _bytes(model) - sum(map(_bytes, model.blocks())) + 3 * max(map(_bytes, layers))
        if not SHARDS_INTEGERS:
            state += (
                sum(p.numel() for p in model.parameters() if p.dtype == torch.uint8) * (world_size - 1) // world_size
            )
    state += 0 if frozen is None else _frozen_bytes(frozen, tokens, world_size)
    sampling = 0 if sampled is None else state + _sampling_bytes(model, *sampled, world_size)
    if accumulate > 1:
        state += gradients // world_size
    packed = [
        math.prod(module.matrix_shape(name))
        for module in model.modules()
        if isinstance(module, Adaptable)
        for name in module.MATRICES
        if module.part(name, "scales") is not None
    ]
    dequantized = size * max(packed, default=0)

    values = [
        [tokens * size * n for n in _layer_values(layer, config.hidden_size, recompute.kinds(index))]
        for index, layer in enumerate(layers)
    ]
    stream = tokens * size * config.hidden_size
    kept = [stream if index < recompute.layers else whole for index, (whole, _) in enumerate(values)]
    held = state + sum(kept) + images * size * _tower_values(model, recompute.layers > 0)

    head = _bytes(model.lm_head, trained_only=True)
    head_sum = head // size * 4 if tokens > CHUNK_ROWS else head
    logits = min(tokens, CHUNK_ROWS) * config.vocab_size * size
    peak = held + 4 * stream + head_sum + max(logits, head)

    tied = head if model.config.tie_word_embeddings else 0  # its two gradients are added only at the end
    held += head if accumulate == 1 else tied
    for index in reversed(range(len(layers))):  # backward frees activations, and adds gradients
        whole, passing = values[index]
        layer_gradients = _bytes(layers[index], trained_only=True)
        peak = max(peak, held + whole - kept[index] + max(passing + dequantized, layer_gradients))
        held += (layer_gradients // world_size if accumulate == 1 else 0) - kept[index]
    return max(peak, sampling, state + (gradients // world_size if accumulate == 1 else head) + tied + stream)


def choose_recompute(model: Model, tokens: int, *, budget: int, **shape: Any) -> Recompute:
    """The least recomputation with which the step fits in `budget` bytes; all of it, if it cannot fit."""
    layers = model.config.text.num_hidden_layers

    def fits(effort: int) -> bool:  # the margin is for fragmentation, and for the prediction's error
        return predict_peak(model, tokens, Recompute.at(effort, layers), **shape) <= 0.96 * budget

    return Recompute.at(0 if fits(0) else bisect_left(range(3 * layers), True, key=fits), layers)
