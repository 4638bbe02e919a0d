"""Qwen3-VL's ViT, which takes each image at its own size. `pixel_values` are patches, in blocks that become a token."""

import math
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_models.architectures.config import Section, config_dataclass
from liger_models.architectures.decoder import Block
from liger_models.architectures.fusion import apply_joined, apply_linears
from liger_models.architectures.grids import Cells
from liger_models.architectures.norms import LayerNorm, add_and_norm
from liger_models.architectures.vision import attend_within_images, image_spans
from liger_models.kernels.layers.activation import ACTIVATIONS
from liger_models.kernels.layers.rope import rope
from liger_models.kernels.runtime import require

EPS = 1e-6


@config_dataclass
class QwenTowerConfig(Section):
    model_type = "qwen3_vl_vision"
    ALIASES: ClassVar[dict[str, str]] = {"num_attention_heads": "num_heads"}
    FIXED: ClassVar[dict[str, Any]] = {"rope_parameters": {"rope_type": "axial", "rope_theta": 10_000.0}}
    INERT = frozenset({"initializer_range", "tie_word_embeddings"})

    depth: int = 27
    hidden_size: int = 1152
    intermediate_size: int = 4304
    out_hidden_size: int = 3584
    num_heads: int = 16
    hidden_act: str = "gelu_pytorch_tanh"
    in_channels: int = 3
    patch_size: int = 16
    temporal_patch_size: int = 2
    spatial_merge_size: int = 2
    num_position_embeddings: int = 2304
    deepstack_visual_indexes: list[int] = (8, 16, 24)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self._require_positive("depth", "hidden_size", "intermediate_size", "num_heads", "num_position_embeddings")
        self._require_positive("in_channels", "patch_size", "temporal_patch_size", "spatial_merge_size")
        self._require_one_of("hidden_act", *ACTIVATIONS)
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("the tower's config key 'hidden_size' must be a multiple of 4 × 'num_heads'")
        object.__setattr__(self, "deepstack_visual_indexes", list(self.deepstack_visual_indexes))

    @property
    def patch_shape(self) -> tuple[int, int, int]:
        return self.temporal_patch_size, self.patch_size, self.patch_size

    @property
    def patch_values(self) -> int:
        return self.in_channels * math.prod(self.patch_shape)


class Geometry(NamedTuple):
    cos: Tensor
    sin: Tensor
    spans: Tensor


class QwenPatches(nn.Conv3d):
    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches.to(self.weight.dtype), self.weight.flatten(1), self.bias)


class QwenTowerAttention(nn.Module):
    def __init__(self, config: QwenTowerConfig) -> None:
        super().__init__()
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.proj = nn.Linear(config.hidden_size, config.hidden_size)
        self.heads = config.num_heads

    def forward(self, x: Tensor, geometry: Geometry) -> Tensor:
        q, k, v = (y.unflatten(1, (self.heads, -1)) for y in apply_joined(x, self.qkv, [x.shape[1]] * 3, kind="qkv"))
        q, k = rope(q, k, geometry.cos, geometry.sin)
        return apply_linears(attend_within_images(q, k, v, geometry.spans), self.proj)[0]


class QwenTowerMLP(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int, activation: str) -> None:
        super().__init__()
        self.linear_fc1, self.linear_fc2 = nn.Linear(inputs, inner), nn.Linear(inner, outputs)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return apply_linears(self.linear_fc1(x), self.linear_fc2, activation=self.activation)[0]


class QwenTowerLayer(Block):
    def __init__(self, config: QwenTowerConfig) -> None:
        super().__init__()
        self.norm1, self.norm2 = LayerNorm(config.hidden_size, EPS), LayerNorm(config.hidden_size, EPS)
        self.attn = QwenTowerAttention(config)
        self.mlp = QwenTowerMLP(config.hidden_size, config.intermediate_size, config.hidden_size, config.hidden_act)

    def compute(self, x: Tensor, residual: Tensor | None, geometry: Geometry) -> tuple[Tensor, Tensor]:
        x, residual = add_and_norm(self.norm1, x, residual)
        x, residual = add_and_norm(self.norm2, self.attn(x, geometry), residual)
        return self.mlp(x), residual


class QwenMerger(QwenTowerMLP):
    """Joins a block of patches into one of the decoder's tokens."""

    def __init__(self, config: QwenTowerConfig, *, norm_joined: bool) -> None:
        joined = config.hidden_size * config.spatial_merge_size**2
        super().__init__(joined, joined, config.out_hidden_size, "gelu")
        self.joined, self.normalized = joined, joined if norm_joined else config.hidden_size
        self.norm = LayerNorm(self.normalized, EPS)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.norm(x.view(-1, self.normalized)).view(-1, self.joined))


class QwenTower(nn.Module):
    def __init__(self, config: QwenTowerConfig) -> None:
        super().__init__()
        self.config, width, patch = config, config.hidden_size, config.patch_shape
        self.patch_embed = nn.ModuleDict({"proj": QwenPatches(config.in_channels, width, patch, stride=patch)})
        self.pos_embed = nn.Embedding(config.num_position_embeddings, width)
        self.blocks = nn.ModuleList(QwenTowerLayer(config) for _ in range(config.depth))
        self.merger = QwenMerger(config, norm_joined=False)
        self.deepstack_merger_list = nn.ModuleList(
            QwenMerger(config, norm_joined=True) for _ in config.deepstack_visual_indexes
        )

    def forward(self, patches: Tensor, grids: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The image tokens' embeddings, and DeepStack's features for them from earlier blocks.

        If the last grid is empty, patches beyond the grids are padding, which no image attends to.
        """
        merge, taps = self.config.spatial_merge_size, self.config.deepstack_visual_indexes
        sizes, index = grids[:, 1:], torch.arange(len(patches), device=patches.device)
        empty, blank = ~grids.bool().any(1), len(patches) - sizes.prod(1).sum()
        one_frame = (empty | (grids[:, 0] == 1)).all()
        require(one_frame, "image_grid_thw must give each image one frame: videos are not supported")
        valid = (empty[:, None] | (sizes > 0) & (sizes % merge == 0)).all() & ((blank == 0) | (blank > 0) & empty[-1])
        require(valid, f"image_grid_thw must count the rows of pixel_values, in sides that are multiples of {merge}")
        blocks, within = Cells.locate(index // merge**2, sizes // merge), index % merge**2
        places = torch.stack([blocks.row * merge + within // merge, blocks.column * merge + within % merge], 1)
        places *= ~empty[blocks.image, None]

        x = self.patch_embed["proj"](patches)
        x, residual = x + self._positions(places, sizes[blocks.image]).to(x.dtype), None
        pairs = self.config.hidden_size // self.config.num_heads // 4  # for each axis
        frequencies = 1.0 / 10_000 ** (torch.arange(pairs, dtype=torch.float32, device=x.device) / pairs)
        angles = (places[..., None] * frequencies).flatten(1)
        geometry = Geometry(angles.cos(), angles.sin(), image_spans((blocks.place == 0) & (within == 0)))
        deep = []
        for number, block in enumerate(self.blocks):
            x, residual = block(x, residual, geometry)
            if number in taps:
                deep.append(self.deepstack_merger_list[taps.index(number)](x + residual))
        return self.merger(x + residual), deep

    def _positions(self, places: Tensor, sizes: Tensor) -> Tensor:
        """The square table, stretched bilinearly from corner to corner of each image. Both are [patches, 2]."""
        side = math.isqrt(self.config.num_position_embeddings)
        exact = places.float() * (side - 1) / (sizes - 1).clamp(min=1)
        low, share = exact.floor().long(), exact.frac()
        neighbours = [(low, 1 - share), ((low + 1).clamp(max=side - 1), share)]
        corners = (
            self.pos_embed(rows[:, 0] * side + columns[:, 1]) * (down[:, :1] * across[:, 1:])
            for rows, down in neighbours
            for columns, across in neighbours
        )
        return sum(corners, next(corners))
