"""Keys and values for generation, allocated once. A layer with a window keeps only that many, in a ring buffer."""

from typing import Any

import torch
from torch import Tensor

from liger_models.architectures.config import FULL, DecoderConfig
from liger_models.architectures.layout import Layout
from liger_models.kernels.runtime import require


class Cache:
    """Takes a batch of prompts in one call, then one token a row in each further call. It holds no padding."""

    def __init__(
        self, config: DecoderConfig, batch_size: int, max_length: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        windows = [config.window(config.layer_type(index)) or max_length for index in range(config.num_hidden_layers)]
        shapes = [
            (batch_size, min(window, max_length), config.num_key_value_heads, config.head_dim) for window in windows
        ]
        self.keys, self.values = ([torch.zeros(shape, dtype=dtype, device=device) for shape in shapes] for _ in "kv")
        self.lengths = torch.zeros(batch_size, dtype=torch.int64, device=device)  # each row's real tokens
        self.columns, self.max_length = 0, max_length  # columns count the prompts' padding too
        self.switch_length = config.rope(FULL).switch_length  # a row that grows past it needs a new prefill

    def begin(self, shape: tuple[int, int], mask: Tensor | None, position_ids: Tensor | None) -> "Cache":
        self.check(shape)
        if self.columns:
            self.layout = self.step_layout(mask, position_ids)
        else:
            self.layout = Layout.build(shape, self.lengths.device, attention_mask=mask, position_ids=position_ids)
            valid = (self.layout.begins.sum() == shape[0]) & self.layout.row_lengths.all()
            require(valid, "with a cache, each row must hold exactly one prompt")
        return self

    def clear(self) -> None:
        """Empties the cache for new prompts, and keeps its memory."""
        self.lengths.zero_()
        self.columns = 0

    def check(self, shape: tuple[int, int]) -> None:
        if torch.is_grad_enabled():
            raise ValueError("a cache carries no gradient; call the model under torch.no_grad()")
        if shape[0] != len(self.lengths) or self.columns + shape[1] > self.max_length:
            raise ValueError(
                f"a cache for {len(self.lengths)} rows of {self.max_length} tokens, {self.columns} of them used, "
                f"has no room for an input of shape {shape}"
            )
        if self.columns and shape[1] != 1:
            raise ValueError("a cache that holds a prompt takes one token a row; use a new cache for a new prompt")

    def step_layout(self, attention_mask: Tensor | None, position_ids: Tensor | None) -> Layout:
        """The layout of a decoding step. A mask may cover the earlier tokens too, as in transformers."""
        if attention_mask is not None:
            require(attention_mask[:, -1].all(), "a token after the prompt cannot be padding")
        positions = self.lengths if position_ids is None else position_ids[:, -1].expand_as(self.lengths)
        if self.switch_length is not None:
            require(
                (positions != self.switch_length).all(),
                f"longrope changes every key once a row exceeds {self.switch_length} tokens; "
                "pass the whole rows to a new cache, as generate does",
            )
        return Layout.for_decoding(positions)

    def fill(self, layer: int, k: Tensor, v: Tensor, layout: Layout) -> None:
        """Keeps what later tokens will see of the prompts' `k` and `v` [tokens, key heads, d]."""
        slots = self.keys[layer].shape[1]
        slot, lengths = torch.arange(min(slots, layout.shape[1]), device=k.device), layout.row_lengths[:, None]
        position = slot + (lengths - 1 - slot) // slots * slots  # the latest that belongs in the slot; < 0 if none
        source = lengths.cumsum(0) - lengths + position.clamp(min=0)
        self.keys[layer][:, : len(slot)], self.values[layer][:, : len(slot)] = k[source], v[source]

    def advance(self, layout: Layout) -> None:
        """Counts `layout`'s tokens. Call it after the last layer."""
        self.lengths += 1 if self.columns else layout.row_lengths
        self.columns += layout.shape[1]


class RowCache(Cache):
    def __init__(self, decoder: Any, batch_size: int, max_length: int) -> None:
        super().__init__(decoder.config, batch_size, max_length, decoder.norm.weight.dtype, decoder.norm.weight.device)
