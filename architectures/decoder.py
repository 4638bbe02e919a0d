"""The decoder stack. Activations are [tokens, hidden].

A layer returns its last output and the residual separately. The next norm adds them, in a fused kernel.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_models.architectures.adaptable import AdaptedEmbedding
from liger_models.architectures.attention import Attention
from liger_models.architectures.config import Config, DecoderConfig
from liger_models.architectures.context import AttentionInputs, Context
from liger_models.architectures.fusion import has_hooks
from liger_models.architectures.norms import RMSNorm, add_and_norm
from liger_models.kernels.attention.flash import suits_dense_attention
from liger_models.kernels.attention.spans import attention_spans
from liger_models.kernels.layers.embedding import embedding
from liger_models.kernels.runtime import use_triton

MOST_LABELLED = 0.875  # of the tokens. With more, picking them out costs what it saves.


class Block(nn.Module):
    """A layer of a decoder or a vision tower: the unit of sharding and of recomputation."""

    # Set from outside to change what backward keeps. It gets `compute` and its arguments, as `checkpointed` does.
    wrapper: Callable[..., tuple[Tensor, Tensor | None]] | None = None

    def compute(self, x: Tensor, residual: Tensor | None, context: Any) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def forward(self, x: Tensor, residual: Tensor | None, context: Any) -> tuple[Tensor, Tensor | None]:
        """The hidden state is `x + residual`, both on the way in and on the way out."""
        if self.wrapper is None or not torch.is_grad_enabled():
            return self.compute(x, residual, context)
        return self.wrapper(self.compute, x, residual, context)


def checkpointed(compute: Callable[..., Any], x: Tensor, residual: Tensor | None, context: Any) -> Any:
    """Keeps only a layer's input, and runs it again in backward. Adding first leaves one tensor to keep, not two."""
    return checkpoint(compute, x if residual is None else x + residual, None, context, use_reentrant=False)


class DecoderLayer(Block):
    """Llama's pre-norm layer: each sublayer reads the normalised residual, and adds its output to the residual."""

    def __init__(self, config: DecoderConfig, attention: Attention, mlp: nn.Module, **norm: Any) -> None:
        super().__init__()
        self.self_attn, self.mlp = attention, mlp
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, **norm)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, **norm)

    def compute(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        x, residual = add_and_norm(self.input_layernorm, x, residual)
        x, residual = add_and_norm(self.post_attention_layernorm, self.self_attn(x, context), residual)
        return self.mlp(x, context), residual


class TokenEmbedding(AdaptedEmbedding):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # on meta, normal_ imports torch's compiler, which takes seconds
            super().reset_parameters()

    def forward(self, input_ids: Tensor) -> Tensor:
        plain = self.max_norm is None and not (self.sparse or self.scale_grad_by_freq)
        if plain and type(self.weight) in (nn.Parameter, Tensor) and use_triton(self.weight):  # not a DTensor
            embeds = embedding(input_ids, self.weight, self.padding_idx)
        else:
            embeds = super().forward(input_ids)
        return self.adapt(input_ids, embeds)


class Backbone(nn.Module):
    """A model without its head. `forward` turns [tokens] ids, or their embeddings, into [tokens, hidden] states."""

    config_class: ClassVar[type[Config]]

    @classmethod
    def unused_weights(cls, config: Any) -> tuple[str, ...]:
        """Patterns for the starts of keys on disk that no layer reads. Saves and exports carry those tensors."""
        return ()

    @property
    def decoder(self) -> "Decoder":
        raise NotImplementedError

    def labelled_mlp(self, context: Context) -> nn.Module | None:
        """The last layer's MLP, if it may skip the tokens without a label: nothing but a loss reads their states."""
        layout, decoder = context.layout, self.decoder
        if layout.labelled is None or context.hidden_states is not None or context.shard is not None:
            return None
        if not 0 < len(layout.labelled) <= MOST_LABELLED * len(layout.positions):
            return None
        readers = self, decoder, decoder.norm, *decoder.layers[-1].modules()
        return None if any(map(has_hooks, readers)) else getattr(decoder.layers[-1], "mlp", None)


class Decoder(Backbone):
    NORM: ClassVar[dict[str, Any]] = {}  # the final norm's settings
    embedding: ClassVar[type[nn.Embedding]] = TokenEmbedding

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        pad = config.pad_token_id  # as in transformers, its embedding is not trained
        pad = pad if pad is not None and 0 <= pad < config.vocab_size else None
        self.config = config
        self.embed_tokens = self.embedding(config.vocab_size, config.hidden_size, pad)
        self.layers = nn.ModuleList(self.layer(config, index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, **self.NORM)
        self.ropes = {kind: config.rope(kind) for kind in map(config.layer_type, range(config.num_hidden_layers))}
        self.has_sinks = any(isinstance(module, Attention) and module.sinks is not None for module in self.modules())

    def layer(self, config: Any, index: int) -> Block:
        raise NotImplementedError

    @property
    def decoder(self) -> "Decoder":
        return self

    def attention_inputs(self, layer_type: str, x: Tensor, context: Context) -> AttentionInputs:
        layout, window, two_way = context.layout, self.config.window(layer_type), context.two_way(layer_type)
        plain = layout.whole_rows and two_way is None and (window is None or window >= layout.shape[1])
        spans, narrow = None, self.ropes[layer_type].head_dim <= 256  # torch builds all the scores of wider heads
        if context.cache is None and not (plain and narrow and not self.has_sinks and suits_dense_attention(x)):
            spans = attention_spans(layout.begins, window=window, two_way=two_way, tree=layout.tree)
        cos, sin = self.ropes[layer_type].tables(layout.positions, layout.begins, context.rope_positions)
        return AttentionInputs(cos, sin, spans)

    def forward(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        context: Context,
        pixel_values: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        if pixel_values is not None:
            raise ValueError(f"a {self.config.model_type} model has no vision tower, so it takes no pixel_values")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        return self.run_layers(x, context)

    def run_layers(self, x: Tensor, context: Context) -> Tensor:
        context.attention_inputs = {kind: self.attention_inputs(kind, x, context) for kind in self.ropes}
        if context.shard is not None:
            context.shard.narrow(context)
        residual = None
        for index, layer in enumerate(self.layers):
            if context.hidden_states is not None:
                context.hidden_states.append(x if residual is None else x + residual)
            x, residual = layer(x, residual, context)
            if index in context.after_layer:
                x = context.after_layer.pop(index)(x)
        return add_and_norm(self.norm, x, residual)[0]
