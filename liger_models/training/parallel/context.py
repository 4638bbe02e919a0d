"""Context parallelism, as in DeepSpeed-Ulysses (Jacobs et al., 2023).

The ranks of a group get the same batch, and each runs the layers on its own run of the tokens. Around attention and the
delta rule, an all-to-all trades those for all the tokens of some heads, so masks and kernels are those of one GPU.
The model returns the whole batch's results on every rank.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from liger_models.architectures.config import Config, DecoderConfig
from liger_models.architectures.context import AttentionInputs, Context
from liger_models.architectures.delta_net import GatedDeltaNet
from liger_models.architectures.hybrid import HybridConfig
from liger_models.architectures.layout import IGNORE, Layout
from liger_models.architectures.vision import attend_within_images
from liger_models.kernels.delta.convolution import causal_conv
from liger_models.kernels.delta.rule import gated_delta_rule
from liger_models.kernels.delta.spans import DeltaSpans
from liger_models.kernels.runtime import labels
from liger_models.loading import load_config
from liger_models.model import Model
from liger_models.training.settings import TrainSettings


def _split_counts(config: DecoderConfig) -> dict[str, int]:
    """Key heads are not among them, since they can be repeated."""
    recurrent = {"recurrent heads": config.linear_num_value_heads} if isinstance(config, HybridConfig) else {}
    return {"attention heads": config.num_attention_heads, **recurrent, "hidden channels": config.hidden_size}


def obstacle(config: Config, settings: TrainSettings, size: int) -> str | None:
    """Why the model, or the one that it is compared with, cannot share a sequence among `size` ranks, if it cannot."""
    configs = {"its": config}
    if settings.teacher:
        configs["the teacher's"] = load_config(settings.teacher, revision=settings.teacher_model_revision)
    if settings.ref_model:
        configs["the reference's"] = load_config(settings.ref_model)
    for whose, each in configs.items():
        for name, count in _split_counts(each.text).items():
            if count % size:
                return f"{whose} {count} {name} do not split over {size} ranks"
    return None


def split_context(model: Model, size: int, group: dist.ProcessGroup | None = None) -> None:
    """Makes the `size` ranks of `group` share each batch. On the meta device, no group is needed."""
    if size > 1:
        import torch.distributed._functional_collectives  # noqa: F401  # it gives torch's collectives their gradients

        model.context_parallel = ContextParallel(size, *((group.rank(), group.group_name) if group else ()))
        model.model.decoder.register_forward_pre_hook(_own_inputs)
        for block in model.blocks()[: -model.config.text.num_hidden_layers]:
            block.register_forward_pre_hook(partial(_own_patches, model.context_parallel))
            block.register_forward_hook(_all_patches)


def _own_inputs(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    input_ids, inputs_embeds, context, *rest = args
    if context.shard is None:
        return None
    return *(None if x is None else context.shard.own(x) for x in (input_ids, inputs_embeds)), context, *rest


def _own_patches(group: "ContextParallel", _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Before a layer of a vision tower. It takes a number of images, or their patches' rotary tables and spans."""
    x, residual, images = args
    shard = group.shard(len(x))
    if isinstance(images, int):
        images = _TowerAttention(shard, images)
    else:
        cos, sin, spans = images
        images = type(images)(shard.own(cos), shard.own(sin), _TowerAttention(shard, spans))
    return shard.own(x if residual is None else x + residual), None, images


def _all_patches(_: nn.Module, args: tuple[Any, ...], out: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """After every layer, since a tower may read any layer's output."""
    shard = getattr(args[2], "spans", args[2]).shard
    hidden = shard.whole(out[0] + out[1])
    return hidden, torch.zeros_like(hidden)


@dataclass(frozen=True)
class _TowerAttention:
    shard: "TokenShard"
    images: int | Tensor

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        """A tower's heads do not limit the layout: too few are repeated, and the repeats are dropped."""
        _, heads, head_dim = q.shape
        q, k, v, _ = self.shard.split_heads(q, k, v, None)
        out = self.shard.join_heads(attend_within_images(q, k, v, self.images, scale))
        return out.unflatten(1, (heads, -1))[..., :head_dim].flatten(1)


@dataclass(frozen=True)
class ContextParallel:
    size: int
    rank: int = 0
    group_name: str = ""

    def exchange(self, x: Tensor) -> Tensor:
        """[ranks, ...]: sends entry i to rank i, and returns what each rank sent to this one."""
        collectives, ones = torch.ops._c10d_functional, [1] * self.size
        return collectives.wait_tensor(collectives.all_to_all_single(x.contiguous(), ones, ones, self.group_name))

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's rows, one after another."""
        return self.exchange(x.expand(self.size, *x.shape)).flatten(0, 1)

    def shard(self, tokens: int) -> "TokenShard":
        return TokenShard(self, tokens)


@dataclass(frozen=True)
class TokenShard:
    """This rank's run of a batch's `tokens`. All runs are of one `length`, so the last ones may end in padding."""

    group: ContextParallel
    tokens: int

    @property
    def length(self) -> int:
        return max(-(-self.tokens // self.group.size), 1)

    def own(self, x: Tensor, padding: int = 0) -> Tensor:
        """[tokens, ...] → [length, ...], as a copy, so that the whole can be freed."""
        rows = x[self.group.rank * self.length : (self.group.rank + 1) * self.length]
        return torch.cat([rows, x.new_full((self.length - len(rows), *x.shape[1:]), padding)])

    def whole(self, x: Tensor) -> Tensor:
        """[length, ...] → [tokens, ...]."""
        return self._unpadded(self.group.gather(x))

    def narrow(self, context: Context) -> None:
        """Cuts what the layers read token by token. Spans stay whole, for the kernels that get all the tokens."""
        for kind, inputs in context.attention_inputs.items():
            if isinstance(inputs, AttentionInputs):
                context.attention_inputs[kind] = inputs._replace(cos=self.own(inputs.cos), sin=self.own(inputs.sin))
        if context.query_scales is not None:
            context.query_scales = self.own(context.query_scales)
        context.after_layer = {index: partial(self._in_place, each) for index, each in context.after_layer.items()}

    def _in_place(self, change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`change` takes all the tokens, but treats each alone, so the other ranks' may hold anything."""
        return self.own(change(self._unpadded(x.repeat(self.group.size, 1))))

    def split_heads(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Any, ...]:
        """From [length, heads, head_dim] to [tokens, this rank's heads, head_dim]."""
        own_sinks = None if sinks is None else sinks.chunk(self.group.size)[self.group.rank]
        return *(_recomputed(self._split_heads, x, _is_recomputed(x)) for x in (q, k, v)), own_sinks

    def join_heads(self, x: Tensor) -> Tensor:
        """[tokens, this rank's channels] → [length, channels]. Attention keeps `x`, so the copy need not be kept."""
        return _recomputed(self._join, x, labels.recomputes("qkv"))

    def scan(self, layer: GatedDeltaNet, qkv: Tensor, a: Tensor, b: Tensor, spans: DeltaSpans) -> Tensor:
        """As `layer.scan`. Its convolution mixes no channels, so that too runs on this rank's heads."""
        size, rank, dims = self.group.size, self.group.rank, (layer.key_dim, layer.key_dim, layer.value_dim)

        def by_rank(x: Tensor) -> Tensor:
            parts = (part.unflatten(1, (-1, dim)) for part, dim in zip(x.split(layer.widths, 1), dims, strict=True))
            return torch.cat([self._by_rank(part).flatten(2) for part in parts], 2)

        qkv = _recomputed(lambda x: self._trade(by_rank(x)), qkv, _is_recomputed(qkv))
        qkv, _ = causal_conv(qkv, by_rank(layer.conv1d.weight[:, 0].T)[rank].T.contiguous(), spans)
        a, b = map(self._split_heads, (a, b))
        A_log, dt_bias = (x.chunk(size)[rank] for x in (layer.A_log, layer.dt_bias))
        options: dict[str, Any] = {"key_dim": layer.key_dim, "value_dim": layer.value_dim, "max_beta": layer.max_beta}
        out, _ = gated_delta_rule(qkv, a, b, A_log, dt_bias, spans, **options)
        return self._join(out.flatten(1)).unflatten(1, (-1, layer.value_dim))

    def labelled(self, hidden: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """An equal part of the labelled tokens' hidden states and labels, though one rank may hold all the answers.

        They are picked while each rank has some channels of all the tokens, which takes no host sync.
        """
        assert layout.labelled is not None and layout.targets is not None
        part = self.group.shard(len(layout.labelled))
        picked = self._split_heads(hidden).index_select(0, layout.labelled)
        return part._join(picked), part.own(layout.targets[layout.labelled], IGNORE)

    def _by_rank(self, x: Tensor) -> Tensor:
        """[rows, heads, ...] → [ranks, rows, a rank's heads, ...]. Key heads go wherever their queries do."""
        size, heads = self.group.size, x.shape[1]
        if heads % size:
            x = x.repeat_interleave(math.lcm(heads, size) // heads, 1)
        return x.unflatten(1, (size, -1)).transpose(0, 1)

    def _split_heads(self, x: Tensor) -> Tensor:
        return self._trade(self._by_rank(x))

    def _join(self, x: Tensor) -> Tensor:
        if padding := self.group.size * self.length - self.tokens:
            x = F.pad(x, (0, 0, 0, padding))
        return self.group.exchange(x.unflatten(0, (self.group.size, -1))).transpose(0, 1).flatten(1)

    def _trade(self, parts: Tensor) -> Tensor:
        return self._unpadded(self.group.exchange(parts).flatten(0, 1))

    def _unpadded(self, x: Tensor) -> Tensor:
        return x if len(x) == self.tokens else x[: self.tokens]


def _is_recomputed(x: Tensor) -> bool:
    return labels.recomputes("norm") and labels.is_labelled(x)


def _recomputed(trade: Callable[[Tensor], Tensor], x: Tensor, again: bool) -> Tensor:
    """`trade(x)`. With `again`, backward repeats the trade, instead of keeping its result."""
    traded = trade(x)
    if again:
        labels.label([traded], lambda x: [trade(x)], x)
    return traded
