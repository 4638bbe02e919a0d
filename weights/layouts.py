"""Between the keys in checkpoint files and the names of a model's parameters.

Parameters are named as in transformers' models in memory. A text model's files use the same names, so a new text
family needs nothing here. Vision models and experts are spelled differently on disk.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from liger_models.architectures.config import Config
from liger_models.weights import split_conv
from liger_models.weights.reading import Stored

Rules = list[tuple[str, str]]  # patterns and their replacements, applied in order
Stacks = dict[str, tuple[str, ...]]  # a stack of experts -> the matrices that each expert has in it on disk

_VISION_PREFIXES: Rules = [
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^language_model\.model\.", "model.language_model."),
    (r"^(vision_tower|multi_modal_projector)\.", r"model.\1."),
]
_NATIVE_INTERNVL: Rules = [
    (r"^mlp1\.0\.", "multi_modal_projector.layer_norm."),
    (r"^mlp1\.1\.", "multi_modal_projector.linear_1."),
    (r"^mlp1\.3\.", "multi_modal_projector.linear_2."),
    (r"^(vision_model\.embeddings)\.class_embedding$", r"\1.cls_token"),
    (r"^(vision_model\.embeddings)\.position_embedding$", r"\1.position_embeddings"),
    (r"^(vision_model\.embeddings)\.patch_embedding\.", r"\1.patch_embeddings.projection."),
    (r"^(vision_model\..*)\.attn\.proj\.", r"\1.attention.projection_layer."),
    (r"^(vision_model\..*)\.attn\.", r"\1.attention."),
    (r"^(vision_model\..*)\.ls([12])$", r"\1.lambda_\2"),
    (r"^(vision_model\..*)\.norm1\.", r"\1.layernorm_before."),
    (r"^(vision_model\..*)\.norm2\.", r"\1.layernorm_after."),
    (r"^(vision_model\.encoder)\.layers\.", r"\1.layer."),
    (r"^vision_model\.", "vision_tower."),
]
_READ: dict[str, Rules] = {
    # transformers keeps a vision model's prefix when it saves that model's decoder alone.
    **{name: [(r"^model\.language_model\.", "model.")] for name in ("qwen3_5_text", "qwen3_5_moe_text")},
    # AutoModelForCausalLM loads that decoder alone, so an adapter that was trained on it lacks the prefix.
    **{
        name: [(r"^model\.(layers|embed_tokens|norm)\.", r"model.language_model.\1.")]
        for name in ("qwen3_5", "qwen3_5_moe")
    },
    "olmo_hybrid": [
        (r"\.attention_layer_norm\.", ".input_layernorm."),
        (r"\.feedforward_layer_norm\.", ".post_attention_layernorm."),
    ],
    "mixtral": [(r"\.block_sparse_moe\.", ".mlp.")],
    "gemma3": [*_VISION_PREFIXES, (r"^(model\.vision_tower)\.vision_model\.", r"\1.")],
    "internvl": [*_NATIVE_INTERNVL, *_VISION_PREFIXES],
    "mistral3": _VISION_PREFIXES,
    "gemma4_unified": [
        (r"^model\.vision_embedder\.", "model.embed_vision."),
        (r"^(model\.embed_vision)\.(embedding_projection)\.", r"\1.multimodal_embedder.\2."),
    ],
}

_VISION_PREFIXES_ON_DISK: Rules = [
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^model\.", ""),
]
_WRITE: dict[str, Rules] = {
    "mixtral": [(r"\.mlp\.", ".block_sparse_moe.")],
    # The Hub's spelling, since transformers 4 and 5 both read it.
    "gemma3": [*_VISION_PREFIXES_ON_DISK, (r"^vision_tower\.", "vision_tower.vision_model.")],
    "internvl": _VISION_PREFIXES_ON_DISK,
    "mistral3": _VISION_PREFIXES_ON_DISK,
    "gemma4_unified": [(r"\.embed_vision\.(patch|pos)_", r".vision_embedder.\1_"), (r"\.multimodal_embedder\.", ".")],
}
MAKERS_INTERNVL = "internvl_chat"
_DECODER_ON_DISK = _VISION_PREFIXES_ON_DISK[1:2]
# For an adapter's modules. Under their names on disk, PEFT drops adapters on the head and on InternVL's tower.
_ADAPTER: dict[str, Rules] = {
    "gemma3": _DECODER_ON_DISK,
    "internvl": _DECODER_ON_DISK,
    "mistral3": _DECODER_ON_DISK,
    MAKERS_INTERNVL: [
        *_VISION_PREFIXES_ON_DISK,
        (r"^multi_modal_projector\.linear_1\.", "mlp1.1."),
        (r"^multi_modal_projector\.linear_2\.", "mlp1.3."),
        (r"^vision_tower\.encoder\.layer\.(\d+)\.attention\.", r"vision_model.encoder.layers.\1.attn."),
        (r"^vision_tower\.encoder\.layer\.", "vision_model.encoder.layers."),
        (r"\.attn\.projection_layer\.", ".attn.proj."),
    ],
}
_TRANSPOSED_ON_DISK = {"qwen3_vl_moe"}  # stacked as [experts, in, out], which transformers tells by their shapes
_STACKED_ON_DISK = {"gpt_oss", "gemma4_text"}

_DERIVED = re.compile(r"\.(rotary_emb\.inv_freq|embeddings\.position_ids)$")  # tables that old versions saved
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.weight")
_STACKS: Stacks = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_OTHER_STACKS: dict[str, Stacks] = {"mixtral": {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}}


def from_disk(tensors: dict[str, Stored], model_type: str) -> dict[str, Stored]:
    """A checkpoint's tensors by the names, and in the shapes, of the model's parameters."""
    named: dict[str, Stored] = {}
    for key, tensor in _stack_experts(split_conv.join(tensors), _OTHER_STACKS.get(model_type, _STACKS)):
        if _DERIVED.search(key):
            continue
        for name, part in _split_qkv(parameter_name(key, model_type), tensor):
            if name in named:
                raise ValueError(f"The checkpoint holds {name} twice, as {named[name].key} and {part.key}. Remove one.")
            named[name] = part
    return named | dict(_transposed_experts(named)) if model_type in _TRANSPOSED_ON_DISK else named


def parameter_name(key: str, model_type: str) -> str:
    """The name in memory for a key on disk."""
    return _rename(key, _READ.get(model_type, []))


def module_in_adapter(path: str, layout: str) -> str:
    """What an adapter calls the module at `path`, if its base's files have this `layout`."""
    return _rename(f"{path}.", _ADAPTER.get(layout, [])).removesuffix(".")


def stacks_experts(config: Config) -> bool:
    """Whether its files hold a layer's experts in two stacks, and not in three matrices for each."""
    return config.model_type in _TRANSPOSED_ON_DISK or config.text.model_type in _STACKED_ON_DISK


def to_disk(name: str, tensor: Tensor, config: Config) -> Iterator[tuple[str, Tensor]]:
    """The keys and tensors that stand for one parameter in transformers' files."""
    model_type = config.model_type
    if model_type == "olmo_hybrid" and name.endswith(split_conv.JOINED):
        yield from split_conv.split(name, tensor, config)
        return
    key = _rename(name, _WRITE.get(model_type, []))
    prefix, _, leaf = key.rpartition(".")
    if prefix.endswith(".experts") and model_type in _TRANSPOSED_ON_DISK:
        yield key, tensor if tensor.shape[1] == tensor.shape[2] else tensor.mT.contiguous()
        return
    if not prefix.endswith(".experts") or stacks_experts(config):
        yield key, tensor
        return
    projections = _OTHER_STACKS.get(model_type, _STACKS)[leaf]
    for index, expert in enumerate(tensor):
        for projection, matrix in zip(projections, expert.chunk(len(projections)), strict=True):
            yield f"{prefix}.{index}.{projection}.weight", matrix


def _rename(key: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def _split_qkv(name: str, tensor: Stored) -> Iterator[tuple[str, Stored]]:
    """InternViT's fused projection [3 × width, ...] as its query, key and value thirds."""
    if ".attention.qkv." not in name:
        yield name, tensor
        return
    if not tensor.shape or tensor.shape[0] % 3:
        raise ValueError(
            f"{tensor.key} has shape {list(tensor.shape)}, which does not split into query, key and value."
        )
    rows = tensor.shape[0] // 3

    def third(offset: int) -> Stored:
        shape = (rows, *tensor.shape[1:])
        return replace(tensor, shape=shape, copy_to=lambda out, start: tensor.copy_to(out, offset + start))

    for index, projection in enumerate(("q_proj", "k_proj", "v_proj")):
        yield name.replace(".qkv.", f".{projection}."), third(index * rows)


def _stack_experts(tensors: dict[str, Stored], stacks: Stacks) -> Iterator[tuple[str, Stored]]:
    """Per-expert matrices as gate_up_proj [experts, 2 × inner, hidden] and down_proj [experts, hidden, inner]."""
    layers = defaultdict(set)
    for key, tensor in tensors.items():
        if match := _EXPERT.fullmatch(key):
            layers[match[1]].add(match[2])
        else:
            yield key, tensor
    for prefix, experts in layers.items():
        for leaf, projections in stacks.items():
            keys = [f"{prefix}.{index}.{name}.weight" for index in range(len(experts)) for name in projections]
            pattern = f"{prefix}.*.{'/'.join(projections)}.weight"
            yield f"{prefix}.{leaf}", _stack(pattern, _alike(tensors, keys), len(projections))


def _transposed_experts(named: dict[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """Those whose hidden axis, known by the router's, is not where the model has it."""

    def transposed(tensor: Stored) -> Stored:
        def copy_to(out: Tensor, start: int) -> None:
            out.copy_(tensor.read(out.device, out.dtype, start, start + len(out)).mT)

        return replace(tensor, shape=(tensor.shape[0], *tensor.shape[:0:-1]), copy_to=copy_to)

    for name, tensor in named.items():
        layer, _, leaf = name.partition(".experts.")
        router = named.get(f"{layer}.gate.weight") if leaf in _STACKS and len(tensor.shape) == 3 else None
        if router and tensor.shape[2 if leaf == "gate_up_proj" else 1] != router.shape[-1]:
            yield name, transposed(tensor)


def _alike(tensors: dict[str, Stored], keys: list[str]) -> list[Stored]:
    for key in keys:
        if key not in tensors:
            raise ValueError(f"The checkpoint lacks {key}, though it has that layer's other experts.")
        tensor, first = tensors[key], tensors[keys[0]]
        if len(tensor.shape) != 2 or (tensor.shape, tensor.dtype) != (first.shape, first.dtype):
            raise ValueError(
                f"Experts must be matrices of one shape and dtype, but {key} is {tensor.dtype} {list(tensor.shape)} "
                f"and {first.key} is {first.dtype} {list(first.shape)}."
            )
    return [tensors[key] for key in keys]


def _stack(key: str, matrices: list[Stored], per_expert: int) -> Stored:
    rows, columns = matrices[0].shape

    def copy_to(out: Tensor, start: int) -> None:
        for index, slot in enumerate(out.view(-1, rows, columns), start * per_expert):
            matrices[index].copy_to(slot, 0)

    return Stored(key, (len(matrices) // per_expert, per_expert * rows, columns), matrices[0].dtype, copy_to)
