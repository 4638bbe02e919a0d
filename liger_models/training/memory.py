"""Predicting a training step's peak GPU memory from the model's shapes, by counting what each op keeps for backward."""

import math
from bisect import bisect_left
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from liger_models.architectures.adaptable import Adaptable
from liger_models.architectures.attention import Attention
from liger_models.architectures.experts import Experts
from liger_models.architectures.mlp import MLP, TILE_ROWS
from liger_models.architectures.norms import RMSNorm
from liger_models.architectures.recompute import RUNGS, Recompute
from liger_models.architectures.vision import VisionLanguageConfig
from liger_models.kernels.losses.linear_cross_entropy import CHUNK_ROWS, LEAN_CHUNK_ROWS, LEAN_CHUNKS
from liger_models.kernels.optim.adamw_8bit import block_size
from liger_models.kernels.runtime import next_power_of_2
from liger_models.kernels.runtime.rebuild import Kind
from liger_models.model import Model
from liger_models.training.early_updates import waiting_size
from liger_models.training.gradient_sums import PLAIN_ADDITIONS, extra_bytes
from liger_models.training.parallel import SHARDS_INTEGERS

WORKSPACE = 2**27  # of cuBLAS and cuDNN, and small tensors
USABLE = 0.96  # of the free memory. The rest is for fragmentation, and for the prediction's error.


def _bytes(module: nn.Module, *, trained_only: bool = False) -> int:
    return sum(p.numel() * p.element_size() for p in module.parameters() if p.requires_grad or not trained_only)


def _drops(module: nn.Module) -> bool:
    return isinstance(module, Adaptable) and module.lora_dropout > 0 and bool(module.lora_scales)


def _in_fp8(linear: nn.Module) -> bool:
    return bool(getattr(linear, "fp8", None))


def _layer_values(layer: nn.Module, hidden: int, rebuilt: Collection[Kind] = (), tile: float = 1.0) -> tuple[int, int]:
    """Values for each token that a layer keeps for backward, and that its backward needs on top for a moment.

    `tile` is the share of the tokens on which the MLP runs at a time.
    """
    norms = sum(isinstance(child, RMSNorm) for child in layer.children())
    normed = 2 * hidden * hasattr(layer, "input_layernorm")  # the sublayers' inputs, where a norm makes them
    kept, passing = hidden * (2 + norms) - normed * ("norm" in rebuilt), 0

    def halved(linear: nn.Linear, kind: Kind) -> int:
        """What is saved by keeping this projection's input in FP8."""
        whole = kind in rebuilt or (normed and "norm" in rebuilt) or not linear.weight.requires_grad
        return hidden // 2 * (_in_fp8(linear) and not whole)

    for module in layer.modules():
        if isinstance(module, Attention):
            kept -= halved(module.first_proj, "qkv")
            queries, keys = module.widths[:2]
            has_norms = any(isinstance(child, RMSNorm) for child in module.children())
            whole = (queries + keys) * (2 + has_norms)
            own = whole - (queries + keys) * (has_norms and "norm" in rebuilt)
            own = queries if "qkv" in rebuilt and not _drops(module.first_proj) else own
            if (padded := next_power_of_2(module.head_dim)) != module.head_dim:  # attention keeps padded copies
                own = whole = 2 * (queries + keys) * padded // module.head_dim + queries
            kept, passing = kept + own, max(passing, whole - own + 2 * (queries + keys) - 2 * hidden)
        elif isinstance(module, MLP):
            width, fused = module.down_proj.in_features, not any(map(_drops, module.children()))
            kept -= halved(module.first_proj, "mlp") * (tile == 1)
            own = 0 if tile < 1 or (fused and "mlp" in rebuilt) else width * (2 if fused else 3)
            at_once = 5.5 if _in_fp8(module.down_proj) and module.down_proj.weight.requires_grad else 6
            kept, passing = kept + own, max(passing, int(at_once * width * tile) - own)
        elif isinstance(module, Experts):
            kept += 3 * module.top_k * module.width + _drops(module) * (3 * hidden + module.top_k * module.width) // 2
            passing = max(passing, module.top_k * (2 * hidden + module.width))
    return kept, passing + 2 * hidden


def _moment_bytes(param: Tensor, master_weights: bool, low_memory: bool) -> int:
    if low_memory and (block := block_size(param.shape)):
        return 2 * param.numel() + 8 * param.numel() // block
    return param.numel() * (12 if master_weights and param.element_size() < 4 else 2 * param.element_size())


def _head_bytes(model: Model, tokens: int, lean: bool) -> int:
    """What the loss needs for a moment: the sum of the head's gradient, and a chunk of logits or that sum rounded."""
    size, classes, rows = model.dtype.itemsize, model.config.text.vocab_size, LEAN_CHUNK_ROWS if lean else CHUNK_ROWS
    adapted = bool(getattr(model.lm_head, "lora_scales", None))
    head = _bytes(model.lm_head) if adapted or model.lm_head.weight.requires_grad else 0
    adapted |= bool(model.lora and model.lora.trainable_token_indices)
    joined = adapted * (_bytes(model.lm_head) + tokens * model.config.text.hidden_size * size)
    wide = size < 4 and tokens > rows * (LEAN_CHUNKS if lean else 1)
    logits = min(tokens, rows) * classes * size
    return (2 * head if wide else head) + max(joined + logits, head if wide or not lean else 0)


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
    model: Model,
    tokens: int,
    recompute: Recompute,
    *,
    accumulate: int = 1,
    master_weights: bool = False,
    world_size: int = 1,
    images: int = 0,
    frozen: Model | None = None,
    sampled: tuple[int, int] | None = None,
    low_memory: bool = False,
    clipped: bool = False,
    graphed: bool = False,
) -> int:
    """Bytes allocated at the peak, on each of `world_size` GPUs, for micro-batches of `tokens` and `images`.

    `frozen` is a teacher or a reference. `sampled` is the [rows, length] of what a step generates first.
    With `low_memory`, gradients are freed inside backward unless they are `clipped`, accumulated or sharded.
    Layers that are `graphed` hold their own peak, with any gradients that they keep, for the whole step.
    """
    size, config, layers = model.dtype.itemsize, model.config.text, list(model.model.decoder.layers)
    gradients = _bytes(model, trained_only=True)
    moments = sum(_moment_bytes(p, master_weights, low_memory) for p in model.parameters() if p.requires_grad)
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
        hooked = world_size == 1 and not graphed
        state += (gradients + sum(extra_bytes(p, accumulate, hooked=hooked) for p in model.parameters())) // world_size
    packed = [
        math.prod(module.matrix_shape(name))
        for module in model.modules()
        if isinstance(module, Adaptable)
        for name in module.MATRICES
        if module.part(name, "scales") is not None
    ]
    rounded = [m.in_features * m.out_features for m in model.modules() if isinstance(m, nn.Linear) and _in_fp8(m)]
    # FP8 takes gate and up at once.
    dequantized = size * max(packed, default=0) * (2 if rounded else 1) + 2 * max(rounded, default=0)

    tile = min(1.0, TILE_ROWS / tokens)
    values = [
        [tokens * size * n for n in _layer_values(layer, config.hidden_size, recompute.kinds(index), share)]
        for index, layer in enumerate(layers)
        for share in [tile if index < recompute.tiled else 1.0]
    ]
    stream = tokens * size * config.hidden_size
    kept = [stream if index < recompute.layers else whole for index, (whole, _) in enumerate(values)]
    kept = [held - stream * (index < recompute.offloaded - 1) for index, held in enumerate(kept)]  # the last stays
    held = state + sum(kept) + images * size * _tower_values(model, recompute.tower)
    peak = held + (3 if low_memory else 4) * stream + _head_bytes(model, tokens, low_memory)

    freed = low_memory and not clipped and world_size == 1 and accumulate == 1
    piles_up = not freed and (graphed or accumulate == 1)  # a graph has gradients of its own
    growth = size * waiting_size(gradients // size) * freed  # since the layers' backward began
    most = 0
    for index in reversed(range(len(layers))):  # backward frees activations, and adds gradients
        whole, passing = values[index]
        layer_gradients = _bytes(layers[index], trained_only=True)
        fetched = stream * (0 < index < min(recompute.layers, recompute.offloaded))  # the input of the layer below
        at_once = passing + dequantized + layer_gradients if graphed else max(passing + dequantized, layer_gradients)
        most = max(most, growth + whole - kept[index] + fetched + at_once)
        growth += (layer_gradients // world_size if piles_up else 0) - kept[index]

    head = _bytes(model.lm_head, trained_only=True)
    tied = head if model.config.tie_word_embeddings else 0  # its two gradients are added only at the end
    embedding = _bytes(model.get_input_embeddings(), trained_only=True)
    if graphed:
        return max(peak, state + sum(kept) + embedding + 2 * tied + 3 * stream) + most
    last = gradients // world_size if piles_up else embedding
    return max(peak, held + (head if piles_up else tied) + most, sampling, state + last + 2 * tied + stream)


def least_effort(model: Model, low_memory: bool) -> int:
    """For `Recompute.at`. With `low_memory`, layers keep only the stream and attention's output."""
    return model.config.text.num_hidden_layers * (RUNGS.index("qkvs") + 1) * low_memory


def most_effort(model: Model, tokens: int) -> int:
    return model.config.text.num_hidden_layers * (len(RUNGS) - (tokens <= TILE_ROWS))


def available_bytes(device: torch.device) -> int:
    """What is free on a GPU, and what this process holds there."""
    free, _ = torch.get_device_module(device).mem_get_info(device.index)
    return free + torch.accelerator.memory_reserved(device)


def fits(model: Model, tokens: int, recompute: Recompute, budget: int, **shape: Any) -> bool:
    return predict_peak(model, tokens, recompute, **shape) <= USABLE * budget


def choose_recompute(model: Model, tokens: int, *, budget: int, offloaded: int = 0, **shape: Any) -> Recompute:
    """The least recomputation with which the step fits in `budget` bytes; all of it, if it cannot fit."""
    efforts = range(least_effort(model, shape.get("low_memory", False)), most_effort(model, tokens) + 1)
    plans = [Recompute.at(effort, model.config.text.num_hidden_layers, offloaded) for effort in efforts]

    def enough(plan: Recompute) -> bool:
        return fits(model, tokens, plan, budget, **shape)

    return plans[0 if enough(plans[0]) else bisect_left(plans, True, hi=len(plans) - 1, key=enough)]


def accumulation_plans(
    model: Model, tokens: int, rest: Recompute, *, budget: int, **shape: Any
) -> tuple[Recompute, ...]:
    """`Model.recompute_plans` for the plan `rest`. The first micro-batch's gradients take its activations' place."""
    if not 1 < shape.get("accumulate", 1) <= PLAIN_ADDITIONS or shape.get("world_size", 1) > 1:
        return ()
    shape |= {"accumulate": 1, "clipped": True}  # which holds all gradients to the end
    first = choose_recompute(model, tokens, budget=budget, offloaded=rest.offloaded, **shape)
    return (first, rest) if sum(first) < sum(rest) else ()
