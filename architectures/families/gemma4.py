"""Gemma 4's language model.

Against Gemma3: norms scale by their plain weight, scores are not scaled, and values are normalised too; full layers
have wider heads, and may take their values from the keys' projection; and each layer's output has a saved scale.
Some sizes add experts beside the MLP, an embedding for each layer, or last layers that borrow their keys and values.
"""

import dataclasses
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from liger_models.architectures.attention import Attention, norm_and_rotate
from liger_models.architectures.config import FULL, SLIDING, Config, DecoderConfig, WindowedConfig, config_dataclass
from liger_models.architectures.constants import constant
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Block, Decoder
from liger_models.architectures.experts import Experts
from liger_models.architectures.families.gemma3 import ScaledEmbedding
from liger_models.architectures.fusion import apply_linears
from liger_models.architectures.mlp import MLP
from liger_models.architectures.norms import RMSNorm, add_and_norm
from liger_models.architectures.rope import Rope
from liger_models.kernels.experts.routing import route, schedule
from liger_models.kernels.layers.rms_norm import rms_norm

ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}


@config_dataclass
class Gemma4TextConfig(WindowedConfig):
    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    ALIASES: ClassVar[dict[str, str]] = {
        "hidden_activation": "hidden_act",
        "expert_intermediate_size": "moe_intermediate_size",
    }
    INERT = frozenset({"per_layer_config"})  # `from_dict` has read it

    vocab_size: int = 262144
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 30
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    global_head_dim: int = 512
    num_global_key_value_heads: int | None = None  # counts only with `attention_k_eq_v`
    attention_k_eq_v: bool = False
    attention_bias: bool = False
    use_bidirectional_attention: str | None = None
    sliding_window: int | None = 512
    num_kv_shared_layers: int = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: int = 262144
    hidden_size_per_layer_input: int = 256
    enable_moe_block: bool = False
    num_experts: int | None = None
    top_k_experts: int | None = None
    moe_intermediate_size: int | None = None
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: int = 131072
    final_logit_softcapping: float | None = None
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 2
    eos_token_id: int | list[int] | None = 1
    pad_token_id: int | None = 0

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> Self:
        """transformers saves the full layers' sizes as `per_layer_config`, which then wins over the published keys."""
        config = super().from_dict(raw)
        if "per_layer_config" not in raw:
            return config
        stated = config.extras.pop("per_layer_config") or {}
        usual = {"head_dim": config.head_dim, "num_key_value_heads": config.num_key_value_heads}
        try:
            by_index = {int(index): usual | keys for index, keys in stated.items()}
            layers = [by_index.get(index, usual) for index in range(config.num_hidden_layers)]
            full = {"global_head_dim": layers[-1]["head_dim"]}
            full["num_global_key_value_heads"] = layers[-1]["num_key_value_heads"]
            config = dataclasses.replace(config, **full)
        except (AttributeError, TypeError, ValueError):
            layers = []
        if layers != [config.heads(config.layer_type(index)) for index in range(config.num_hidden_layers)]:
            raise ValueError(
                "config key 'per_layer_config' may only give all full layers one head_dim and, with attention_k_eq_v, "
                "one num_key_value_heads"
            )
        return config

    def __post_init__(self) -> None:
        self._require_positive("global_head_dim")
        self._require_one_of("use_bidirectional_attention", None, "vision")
        self._derive("rope_parameters", {kind: dict(keys) for kind, keys in ROPES.items()})
        if self.rope_theta or self.rope_scaling or not set(self.rope_parameters or ()) <= {FULL, SLIDING}:
            raise ValueError(f"a {self.model_type} model's rope is set in 'rope_parameters', keyed by layer type")
        super().__post_init__()
        full_heads = self.heads(FULL)["num_key_value_heads"]
        if full_heads < 1 or self.num_attention_heads % full_heads:
            raise ValueError("config key 'num_attention_heads' must be a multiple of 'num_global_key_value_heads'")
        if self.num_kv_shared_layers < 0 or self.lenders.keys() != set(map(self.layer_type, self.indices)):
            raise ValueError("config key 'num_kv_shared_layers' must leave each type of layer one with its own keys")
        if self.enable_moe_block and not (
            0 < (self.top_k_experts or 0) <= (self.num_experts or 0) and (self.moe_intermediate_size or 0) > 0
        ):
            raise ValueError("enable_moe_block needs 'moe_intermediate_size', and 'top_k_experts' of 'num_experts'")
        if self.hidden_size_per_layer_input:
            self._require_positive("hidden_size_per_layer_input")
            if self.vocab_size > self.vocab_size_per_layer_input:
                raise ValueError(
                    f"A vocabulary of {self.vocab_size:,} tokens exceeds 'vocab_size_per_layer_input', "
                    f"{self.vocab_size_per_layer_input:,}: per-layer embeddings cannot grow. Use the tokenizer's "
                    "unused tokens in place of new ones."
                )

    @property
    def logit_softcap(self) -> float | None:
        return self.final_logit_softcapping

    @property
    def indices(self) -> range:
        return range(self.num_hidden_layers)

    @property
    def first_borrower(self) -> int:
        return max(0, self.num_hidden_layers - self.num_kv_shared_layers)

    @property
    def lenders(self) -> dict[str, int]:
        """For each type of layer, the last that has its own keys and values."""
        return {self.layer_type(index): index for index in range(self.first_borrower)}

    def slides(self, index: int) -> bool:
        return (index + 1) % 6 != 0

    def layer_type(self, index: int) -> str:
        return FULL if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def heads(self, layer_type: str) -> dict[str, int]:
        if layer_type == SLIDING:
            return {"head_dim": self.head_dim, "num_key_value_heads": self.num_key_value_heads}
        count = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return {"head_dim": self.global_head_dim, "num_key_value_heads": count or self.num_key_value_heads}

    def rope(self, layer_type: str) -> Rope:
        default = {"rope_theta": ROPES[layer_type]["rope_theta"]}
        stated = (self.rope_parameters or {}).get(layer_type)
        return Rope.parse(self.heads(layer_type)["head_dim"], self.max_position_embeddings, default, stated)

    def to_dict(self) -> dict[str, Any]:
        values = super(DecoderConfig, self).to_dict()  # transformers would take the older rope keys for both types
        values["hidden_activation"] = values.pop("hidden_act")
        return values | {"use_bidirectional_attention": self.use_bidirectional_attention}


def norm(size: int, config: Any) -> RMSNorm:
    return RMSNorm(size, config.rms_norm_eps, casting="gemma")


def query_norm(size: int, config: Any) -> RMSNorm:
    """Nothing else scales the scores, so from scratch its weight does. At 1, one key would get all the attention."""
    module = norm(size, config)
    module.initial = size**-0.5
    return module


def unweighted_norm(x: Tensor, eps: float) -> Tensor:
    return rms_norm(x, constant((1.0,) * x.shape[-1], torch.float32, x.device), eps, casting="gemma")


class Gemma4Attention(Attention):
    def __init__(self, config: Gemma4TextConfig, index: int) -> None:
        kind = config.layer_type(index)
        own = dataclasses.replace(config, **config.heads(kind))  # type: ignore[arg-type]
        super().__init__(own, index, bias=config.attention_bias)
        self.q_norm, self.k_norm, self.scale = query_norm(self.head_dim, config), norm(self.head_dim, config), 1.0
        self.keys_are_values, self.eps = config.attention_k_eq_v and kind == FULL, config.rms_norm_eps
        if self.keys_are_values:
            del self.v_proj
        self.lends_kv = config.num_kv_shared_layers > 0 and config.lenders[kind] == index

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        if not self.keys_are_values:
            return super().project(x)
        q, k = apply_linears(x, self.q_proj, self.k_proj, kind="qkv")
        return q, k, k

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        cos, sin, _ = context.attention_inputs[self.layer_type]
        q, k, v = (y.unflatten(1, (-1, self.head_dim)) for y in (q, k, v))
        (q, k), v = norm_and_rotate(q, k, self.q_norm, self.k_norm, cos, sin), unweighted_norm(v, self.eps)
        if self.lends_kv:  # a recomputation in backward must not replace them
            context.shared_kv.setdefault(self.layer_type, (self, k, v))
        return self.mix(q, k, v, context)


class BorrowingAttention(nn.Module):
    """Its own queries, on an earlier layer's keys and values. It caches nothing."""

    def __init__(self, config: Gemma4TextConfig, index: int) -> None:
        super().__init__()
        self.layer_type = config.layer_type(index)
        self.head_dim = config.heads(self.layer_type)["head_dim"]
        width = config.num_attention_heads * self.head_dim
        self.q_proj = nn.Linear(config.hidden_size, width, bias=config.attention_bias)
        self.o_proj = nn.Linear(width, config.hidden_size, bias=config.attention_bias)
        self.q_norm = query_norm(self.head_dim, config)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        (cos, sin, _), (lender, k, v) = context.attention_inputs[self.layer_type], context.shared_kv[self.layer_type]
        q = apply_linears(x, self.q_proj, kind="qkv")[0].unflatten(1, (-1, self.head_dim))
        no_key = q.new_zeros(len(q), 1, self.head_dim)  # the fused kernel takes at least one head of keys
        q, _ = norm_and_rotate(q, no_key, self.q_norm, self.q_norm, cos, sin)
        return apply_linears(lender.mix(q, k, v, context), self.o_proj)[0]


class Router(nn.Module):
    def __init__(self, hidden_size: int, count: int, top_k: int, eps: float) -> None:
        super().__init__()
        self.proj = nn.Linear(hidden_size, count, bias=False)
        self.scale, self.per_expert_scale = nn.Parameter(torch.ones(hidden_size)), nn.Parameter(torch.ones(count))
        self.top_k, self.eps = top_k, eps

    def reset_parameters(self) -> None:
        nn.init.ones_(self.scale)
        nn.init.ones_(self.per_expert_scale)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts."""
        gain = self.scale.to(torch.promote_types(x.dtype, torch.float32)) * x.shape[1] ** -0.5
        weights, chosen = route(self.proj(rms_norm(x, gain, self.eps, casting="gemma")), self.top_k, normalize=True)
        # A token's experts are distinct, so this gather's backward has no collisions, as indexing's would.
        return weights * self.per_expert_scale.expand(len(x), -1).gather(1, chosen.long()), chosen


class Gemma4Experts(Experts):
    def forward(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:  # type: ignore[override]
        return self.mix(x, weights, chosen, schedule(chosen, self.count))


class Gemma4Layer(Block):
    layer_scalar: Tensor

    def __init__(self, config: Gemma4TextConfig, index: int) -> None:
        super().__init__()
        hidden, borrows = config.hidden_size, index >= config.first_borrower
        self.index, self.has_experts, self.activation = index, config.enable_moe_block, config.hidden_act
        self.self_attn = (BorrowingAttention if borrows else Gemma4Attention)(config, index)
        self.mlp = MLP(config, width=config.intermediate_size * (2 if borrows and config.use_double_wide_mlp else 1))
        self.input_layernorm, self.post_attention_layernorm = norm(hidden, config), norm(hidden, config)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(hidden, config), norm(hidden, config)
        self.register_buffer("layer_scalar", torch.ones(1))
        if width := config.hidden_size_per_layer_input:
            self.per_layer_input_gate = nn.Linear(hidden, width, bias=False)
            self.per_layer_projection = nn.Linear(width, hidden, bias=False)
            self.post_per_layer_input_norm = norm(hidden, config)
        if self.has_experts:
            assert config.num_experts and config.top_k_experts and config.moe_intermediate_size
            count, top_k = config.num_experts, config.top_k_experts
            self.router = Router(hidden, count, top_k, config.rms_norm_eps)
            self.experts = Gemma4Experts(count, hidden, config.moe_intermediate_size, top_k=top_k)
            self.experts.activation = config.hidden_act
            self.post_feedforward_layernorm_1 = norm(hidden, config)
            self.pre_feedforward_layernorm_2 = norm(hidden, config)
            self.post_feedforward_layernorm_2 = norm(hidden, config)

    def reset_parameters(self) -> None:
        self.layer_scalar.fill_(1)

    def compute(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, None]:
        x, residual = add_and_norm(self.input_layernorm, x, residual)
        x = self.post_attention_layernorm(self.self_attn(x, context))
        x, residual = add_and_norm(self.pre_feedforward_layernorm, x, residual)
        x, routed = self.mlp(x, context), None
        if self.has_experts:
            x = self.post_feedforward_layernorm_1(x)
            routed = self.experts(self.pre_feedforward_layernorm_2(residual), *self.router(residual))
            routed = self.post_feedforward_layernorm_2(routed)
        x = residual + add_and_norm(self.post_feedforward_layernorm, x, routed)[0]
        if context.layer_inputs:
            gate, own = apply_linears(x, self.per_layer_input_gate)[0], context.layer_inputs[self.index]
            added = apply_linears(gate, self.per_layer_projection, activation=self.activation, up=own.to(gate.dtype))
            x = x + self.post_per_layer_input_norm(added[0])
        return x * self.layer_scalar, None


class Gemma4Text(Decoder):
    config_class: ClassVar[type[Config]] = Gemma4TextConfig
    config: Gemma4TextConfig
    NORM: ClassVar[dict[str, Any]] = {"casting": "gemma"}
    embedding = ScaledEmbedding

    def __init__(self, config: Gemma4TextConfig) -> None:
        super().__init__(config)
        if width := config.hidden_size_per_layer_input:
            joined, pad = config.num_hidden_layers * width, self.embed_tokens.padding_idx
            self.embed_tokens_per_layer = ScaledEmbedding(config.vocab_size_per_layer_input, joined, pad, width)
            self.per_layer_model_projection = nn.Linear(config.hidden_size, joined, bias=False)
            self.per_layer_projection_norm = norm(width, config)

    @classmethod
    def unused_weights(cls, config: Gemma4TextConfig) -> tuple[str, ...]:
        borrowers = config.indices[config.first_borrower :]
        return tuple(rf"model\.(language_model\.)?layers\.{index}\.self_attn\.[kv]_" for index in borrowers)

    def layer(self, config: Gemma4TextConfig, index: int) -> Gemma4Layer:
        return Gemma4Layer(config, index)

    def forward(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        context: Context,
        pixel_values: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        if self.config.hidden_size_per_layer_input:
            if input_ids is None:
                raise ValueError("this model has per-layer embeddings, so it needs input_ids, not inputs_embeds")
            inputs_embeds = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
            context.layer_inputs = self.layer_inputs(input_ids, inputs_embeds)
        context.causal_types = (FULL,)
        hidden = super().forward(input_ids, inputs_embeds, context, pixel_values)
        # Recomputation needs only their values. With their graph, which holds the context, they would form a cycle.
        for kind, (lender, *both) in context.shared_kv.items():
            if not torch.compiler.is_compiling():
                k, v = (x.detach().requires_grad_(x.requires_grad) for x in both)
                context.shared_kv[kind] = lender, k, v
        return hidden

    def layer_inputs(self, input_ids: Tensor, embeds: Tensor) -> tuple[Tensor, ...]:
        shape = self.config.num_hidden_layers, self.config.hidden_size_per_layer_input
        projected = self.per_layer_model_projection(embeds) * self.config.hidden_size**-0.5
        projected = self.per_layer_projection_norm(projected.unflatten(1, shape))
        joined = (projected + self.embed_tokens_per_layer(input_ids).unflatten(1, shape)) * 2**-0.5
        return joined.transpose(0, 1).contiguous().unbind()
