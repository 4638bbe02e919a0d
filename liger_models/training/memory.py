"""Predicting a training step's peak GPU memory from the model's shapes, by counting what each op keeps for backward."""

import math

from torch import nn

from liger_models.architectures.adaptable import Adaptable
from liger_models.architectures.attention import Attention
from liger_models.architectures.experts import Experts
from liger_models.architectures.mlp import MLP
from liger_models.architectures.norms import RMSNorm
from liger_models.architectures.vision import VisionLanguageConfig
from liger_models.kernels.linear_cross_entropy import CHUNK_ROWS
from liger_models.model import Model

WORKSPACE = 2**27  # of cuBLAS and cuDNN, and small tensors


def _bytes(module: nn.Module, *, trained_only: bool = False) -> int:
    return sum(p.numel() * p.element_size() for p in module.parameters() if p.requires_grad or not trained_only)


def _layer_values(layer: nn.Module, hidden: int) -> tuple[int, int]:
    """Values for each token that a layer keeps for backward, and that its backward needs on top for a moment."""
    kept = hidden * (2 + sum(isinstance(child, RMSNorm) for child in layer.children()))
    passing = 0
    for module in layer.modules():
        if isinstance(module, Attention):
            width = module.q_proj.out_features + module.k_proj.out_features
            kept += width * (3 if any(isinstance(child, RMSNorm) for child in module.children()) else 2)
        elif isinstance(module, MLP):
            kept += 2 * module.up_proj.out_features
            passing = max(passing, 4 * module.up_proj.out_features)
        elif isinstance(module, Experts):
            kept += 3 * module.top_k * module.width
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


def predict_peak(
    model: Model, tokens: int, *, recomputed_layers: int = 0, accumulate: int = 1, master_weights: bool = False,
    world_size: int = 1, images: int = 0,
) -> int:  # fmt: skip
    """Bytes allocated at the peak, on each of `world_size` GPUs, for micro-batches of `tokens` and `images`."""
    size, config, layers = model.dtype.itemsize, model.config.text, list(model.model.decoder.layers)
    gradients = _bytes(model, trained_only=True)
    moments = gradients // size * 12 if master_weights and size < 4 else 2 * gradients
    state = (_bytes(model) + moments) // world_size + WORKSPACE
    if world_size > 1:  # what lies outside the layers stays gathered, beside two layers and one's whole gradient
        state += _bytes(model) - sum(map(_bytes, model.blocks())) + 3 * max(map(_bytes, layers))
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

    values = [[tokens * size * n for n in _layer_values(layer, config.hidden_size)] for layer in layers]
    stream = tokens * size * config.hidden_size
    kept = [stream if index < recomputed_layers else whole for index, (whole, _) in enumerate(values)]
    held = state + sum(kept) + images * size * _tower_values(model, recomputed_layers > 0)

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
    return max(peak, state + (gradients // world_size if accumulate == 1 else head) + tied + stream)


def choose_recomputed_layers(
    model: Model, tokens: int, *, budget: int, accumulate: int = 1, master_weights: bool = False, world_size: int = 1,
    images: int = 0,
) -> int:  # fmt: skip
    """The fewest layers to recompute for the step to fit in `budget` bytes; all of them, if it cannot fit."""
    layers = model.config.text.num_hidden_layers
    for count in range(layers):
        peak = predict_peak(
            model, tokens, recomputed_layers=count, accumulate=accumulate, master_weights=master_weights,
            world_size=world_size, images=images,
        )  # fmt: skip
        if peak <= 0.96 * budget:  # the rest is for fragmentation, and for the prediction's error
            return count
    return layers
