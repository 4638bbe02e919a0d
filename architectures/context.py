"""What the layers of one forward pass share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from liger_models.architectures.cache import CachedPass
from liger_models.architectures.layout import Layout


class AttentionInputs(NamedTuple):
    """The rotary tables and key spans of all layers of one type."""

    cos: Tensor  # [tokens, head_dim / 2]
    sin: Tensor
    spans: Tensor | None  # None: whole rows of plain causal attention, or a pass with a cache


class Context:
    def __init__(self, layout: Layout, cache: CachedPass | None, *, hidden_states: bool, router_logits: bool) -> None:
        self.layout, self.cache = layout, cache
        # Under context parallelism, the layers hold this `TokenShard` of the layout's tokens. The trainer defines it.
        self.shard: Any = None
        self.attention_inputs: dict[str, AttentionInputs] = {}  # by layer type; the decoder fills it
        self.bidirectional: Tensor | None = None  # bool [tokens]: attention within a run of these is not causal
        self.causal_types: tuple[str, ...] = ()  # the types of layer that ignore `bidirectional`
        self.shared_kv: dict[str, tuple[Any, Tensor, Tensor]] = {}  # by type: a layer, and the keys and values it lends
        self.layer_inputs: tuple[Tensor, ...] = ()  # each layer's own embedding of the tokens, if it has one
        self.segments: Any = None  # where recurrent layers restart and fork; a decoder that has them fills it
        self.rope_positions: Tensor | None = None  # see `by_pair` of `Rope.tables`
        self.query_scales: Tensor | None = None  # [tokens, 1]; a decoder that scales queries by position fills it
        self.after_layer: dict[int, Callable[[Tensor], Tensor]] = {}  # by its index: what changes a layer's output
        self.labelled_mlp: nn.Module | None = None  # see `Backbone.labelled_mlp`
        self.hidden_states: list[Tensor] | None = [] if hidden_states else None
        # By module, so that a layer which is recomputed in backward neither counts twice nor has its graph kept.
        self.router_logits: dict[nn.Module, Tensor] | None = {} if router_logits else None

    def two_way(self, layer_type: str) -> Tensor | None:
        return None if layer_type in self.causal_types else self.bidirectional
