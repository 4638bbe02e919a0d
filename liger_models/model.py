"""The root module of every family: a backbone, the head, and the loss."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from liger_models.architectures.adaptable import Adaptable, AdaptedLinear, LoraSettings, head_logits, head_operands
from liger_models.architectures.cache import Cache, RowCache
from liger_models.architectures.config import TOKEN_IDS, Config
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Block
from liger_models.architectures.experts import Experts
from liger_models.architectures.fusion import as_projection, is_plain
from liger_models.architectures.layout import IGNORE, Layout
from liger_models.architectures.output import Output
from liger_models.architectures.registry import FAMILIES
from liger_models.architectures.token_rows import TokenRows, active_rows
from liger_models.architectures.vision import VisionLanguageModel, images_in
from liger_models.kernels.experts.routing import balance_loss
from liger_models.kernels.losses.cross_entropy import checked_target, cross_entropy, soft_cap
from liger_models.kernels.losses.fp8_cross_entropy import fp8_head_loss
from liger_models.kernels.losses.linear_cross_entropy import head_loss
from liger_models.kernels.matmul.fp8_projection import ScaleCache
from liger_models.kernels.runtime import require

# What Trainer and PEFT pass, with the values besides None at which each asks for nothing.
INERT_ARGUMENTS = {
    "task_ids": (),
    "use_cache": (False, True),
    "return_dict": (True,),
    "output_attentions": (False,),
}


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a model was loaded from: an absolute path, or a Hub id and its commit."""

    name: str
    revision: str | None
    token: Any = field(repr=False)
    base: str | None = None  # for an adapter, its base model; otherwise the same as `name`
    fingerprint: str | None = None  # of the base's weights, when they were loaded


class Model(nn.Module):
    """Built on the meta device. `from_hub` and `from_config` return the subclass that also generates and saves."""

    low_memory_loss = False  # see `head_loss`
    context_parallel: Any = None  # the trainer's `ContextParallel`, where several ranks share each sequence
    fp8: ScaleCache | None = None  # if set, training runs the head's matmuls in FP8 where `fp8_head_loss` can

    def __init__(self, config: Config, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config = config
        with torch.device("meta"):
            self.model = FAMILIES[config.model_type](config)
            self.lm_head = nn.Linear(config.text.hidden_size, config.text.vocab_size, bias=False)
        self.to(dtype)
        for module in self.modules():
            if getattr(module, "keeps_float32", False):
                module.to(torch.promote_types(dtype, torch.float32))
        self.tie_weights()
        ids = [(key, getattr(part, key)) for part in (config.text, config) for key in TOKEN_IDS]
        self.generation_config: dict[str, Any] = {key: value for key, value in ids if value is not None}
        self.name_or_path: str | None = None
        self.revision: str | None = None
        self.origin: Origin | None = None
        self.lora: LoraSettings | None = None
        self.carried: dict[str, Tensor] = {}  # its checkpoint's unused weights, in host memory, for saving

    @property
    def device(self) -> torch.device:
        return self.model.decoder.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.decoder.norm.weight.dtype

    def get_input_embeddings(self) -> nn.Embedding:
        return self.model.decoder.embed_tokens

    def get_output_embeddings(self) -> nn.Linear:
        return self.lm_head

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.get_input_embeddings().weight

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        tied = self.lm_head.weight is self.get_input_embeddings().weight

        def allocate(x: Tensor) -> Tensor:  # `empty_like` of a meta tensor imports SymPy, which takes seconds
            plain = type(x) in (Tensor, nn.Parameter) and x.is_contiguous()
            return torch.empty(x.shape, dtype=x.dtype, device=device) if plain else torch.empty_like(x, device=device)

        self._apply(allocate, recurse=recurse)  # which makes a new tensor for each owner
        if tied:
            self.tie_weights()
        return self

    @torch.no_grad()
    def materialize(self, device: torch.device | str) -> Self:
        """Allocates the parameters on `device`, and initialises them at random."""
        self.to_empty(device=device)
        self.name_or_path, self.revision, self.carried = None, None, {}
        for name, parameter in self.named_parameters():
            if not parameter.is_floating_point():
                raise ValueError(f"{name} is quantised; initialise the weights before quantising them")
            if name.endswith("bias"):
                parameter.zero_()
            else:
                parameter.normal_(std=self.config.text.initializer_range)
        for module in self.modules():
            if isinstance(module, Adaptable):
                for name in module.lora_scales:
                    module.reset_adapter(name)
            elif hasattr(module, "reset_parameters") and not isinstance(module, nn.Linear | nn.Embedding | nn.Conv2d):
                module.reset_parameters()  # type: ignore[operator]
            if (rows := active_rows(module)) is not None:
                rows.weight.copy_(rows.rows_in(module.get_parameter("weight")))
        return self

    def blocks(self) -> list[Block]:
        """The layers of the vision tower and the decoder, in the order in which they run."""
        return [module for module in self.modules() if isinstance(module, Block)]

    def vision_modules(self) -> list[nn.Module]:
        return self.model.tower_modules() if isinstance(self.model, VisionLanguageModel) else []

    def _scale_logits(self, x: Tensor) -> Tensor:
        """Divides logits, or the head's input or bias, by the config's `logit_divisor`."""
        divisor = self.config.text.logit_divisor
        return x if divisor == 1 else x / divisor

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """`x` and `weight` such that the logits, before any soft cap, are `x @ weight.T`.

        An adapter on the head, or its token rows, become further columns of both, so that they too need no logits.
        """
        return head_operands(self._scale_logits(hidden), self.lm_head, self._head_rows())

    def _head_rows(self) -> TokenRows | None:
        """A tied head without token rows of its own follows the embedding's."""
        tied = active_rows(self.get_input_embeddings()) if self.config.tie_word_embeddings else None
        return active_rows(self.lm_head) or tied

    def _logits(self, hidden: Tensor) -> Tensor:
        """Before any soft cap."""
        return self._scale_logits(head_logits(hidden, self.lm_head, self._head_rows()))

    def gather_labelled(self, values: Tensor) -> Tensor:
        """The `values` of all the labelled tokens, then any padding, from those of the tokens that `score` got."""
        return values if self.context_parallel is None else self.context_parallel.gather(values)

    def sum_over_context(self, total: Tensor) -> Tensor:
        """A sum over the whole batch, from that over this rank's tokens."""
        return total if self.context_parallel is None else self.context_parallel.gather(total[None]).sum(0)

    def new_cache(self, batch_size: int, max_length: int) -> RowCache:
        """An empty `past_key_values`, which each call that is given it extends in place."""
        return RowCache(self.model.decoder, batch_size, max_length)

    def token_logprobs(self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any) -> Tensor:
        """[batch, length - 1]: each next token's log-probability, and 0 at padding and between documents."""
        return self(input_ids, attention_mask, labels=input_ids, return_token_logprobs=True, **inputs).token_logprobs

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        image_position_ids: Tensor | None = None,
        image_sizes: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        max_length_q: int | None = None,
        max_length_k: int | None = None,
        shared_prefixes: bool = False,
        max_forks: int | None = None,
        past_key_values: Cache | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        return_token_accuracy: bool = False,
        return_token_logprobs: bool = False,
        score: Callable[[Tensor, Tensor], dict[str, Any]] | None = None,
        **kwargs: Any,
    ) -> Output:
        """With labels it returns the loss, and never builds the logits; without, it returns the logits.

        Token-wise arguments are [batch, length]. `position_ids` that restart, or `cu_seq_lens_q`, mark packed
        documents; `max_length_q/k` are not needed. `labels` are unshifted, `shift_labels` already shifted, and -100 is
        ignored. `label_index`, the flat places where `shift_labels` counts, spares a host sync. The loss and the
        accuracy are sums over `num_items_in_batch`, which defaults to the number of labels. `logits_to_keep` limits
        the logits to that many last positions, or to a tensor of positions. `score` replaces the cross-entropy: it gets
        the labelled tokens' last hidden states and their labels, while FSDP2 has the head gathered, and returns the
        output's entries. Under context parallelism it gets this rank's part of them: see `gather_labelled`.

        With `shared_prefixes`, the one row is a tree: a document whose `position_ids` restart at p has left out its
        first p tokens, which are those of the document before it. `max_forks`, a bound on the number of such documents,
        spares recurrent layers a host sync.
        """
        # These two are not in the signature, because Trainer requires every argument there whose name has "label".
        shift_labels, label_index = kwargs.pop("shift_labels", None), kwargs.pop("label_index", None)
        for name, value in kwargs.items():
            if name not in INERT_ARGUMENTS or not (value is None or value in INERT_ARGUMENTS[name]):
                raise TypeError(f"this model's forward does not support the argument {name!r}")
        source = input_ids if inputs_embeds is None else inputs_embeds
        if source is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("pass either input_ids or inputs_embeds")
        if source.ndim != (2 if inputs_embeds is None else 3) or 0 in source.shape:
            raise ValueError(f"the input must be a [batch, length] of tokens, not of shape {tuple(source.shape)}")
        if cu_seq_lens_k is not None and cu_seq_lens_k is not cu_seq_lens_q:
            if cu_seq_lens_q is None or cu_seq_lens_q.shape != cu_seq_lens_k.shape:
                raise ValueError("cu_seq_lens_k must equal cu_seq_lens_q")
            require((cu_seq_lens_q == cu_seq_lens_k).all(), "cu_seq_lens_k must equal cu_seq_lens_q")
        if not (isinstance(logits_to_keep, Tensor) or (isinstance(logits_to_keep, int) and logits_to_keep >= 0)):
            raise ValueError(f"logits_to_keep is a number of last positions, not {logits_to_keep!r}")
        if shared_prefixes:
            others = attention_mask, labels, cu_seq_lens_q, past_key_values
            if position_ids is None or len(source) > 1 or return_token_logprobs or any(x is not None for x in others):
                raise ValueError("shared_prefixes takes one row, with position_ids and at most shift_labels")
        sizes = images_in(
            {"image_grid_thw": image_grid_thw, "image_position_ids": image_position_ids, "image_sizes": image_sizes}
        )
        if sizes and (pixel_values is None or not isinstance(self.model, VisionLanguageModel)):
            raise ValueError(f"{min(sizes)} needs pixel_values, and a model with a vision tower")
        if output_hidden_states is None:
            output_hidden_states = self.config.extras.get("output_hidden_states")
        if output_router_logits is None:
            output_router_logits = getattr(self.config.text, "output_router_logits", False)

        shape, cache = (source.shape[0], source.shape[1]), None
        if past_key_values is not None:
            for_training = any(x is not None for x in (labels, shift_labels, cu_seq_lens_q))
            if for_training or not isinstance(past_key_values, Cache):
                raise ValueError(
                    "past_key_values must come from model.new_cache, and does not go with labels or packing"
                )
            cache = past_key_values.begin(shape, attention_mask, position_ids)
            layout = cache.layout
        else:
            layout = Layout.build(
                shape,
                source.device,
                attention_mask=attention_mask,
                position_ids=position_ids,
                cu_seq_lens=cu_seq_lens_q,
                labels=labels,
                shift_labels=shift_labels,
                label_index=label_index,
                static=torch.compiler.is_compiling(),
            )
            layout = layout.with_shared_prefixes(max_forks) if shared_prefixes else layout
        context = Context(
            layout, cache, hidden_states=bool(output_hidden_states), router_logits=bool(output_router_logits)
        )
        if self.context_parallel is not None and cache is None:
            context.shard = self.context_parallel.shard(len(layout.positions))
        context.labelled_mlp = self.model.labelled_mlp(context)
        types = token_type_ids if mm_token_type_ids is None else mm_token_type_ids
        ids, embeds, types = (None if x is None else layout.select(x) for x in (input_ids, inputs_embeds, types))
        hidden = self.model(ids, embeds, context, pixel_values, types, **sizes)

        out = Output()
        fraction: Tensor | float = 1.0
        if layout.targets is None:
            if score is not None:
                raise ValueError("score needs labels")
            kept = logits_to_keep if isinstance(logits_to_keep, Tensor) else slice(-logits_to_keep, None)
            logits = self._logits(_restore(hidden, context)[:, kept])
            out["logits"] = soft_cap(logits, self.config.text.logit_softcap)
        else:
            count = (layout.targets != IGNORE).sum()
            items = count if num_items_in_batch is None else torch.zeros_like(count) + num_items_in_batch
            scale = 1 / items.clamp(min=1).to(torch.promote_types(hidden.dtype, torch.float32))
            if score is None:
                out.update(self._score(hidden, context, scale, return_token_accuracy, return_token_logprobs))
            elif context.shard is not None:
                out.update(score(*context.shard.labelled(hidden, layout)))
            else:
                index = (layout.targets != IGNORE).nonzero()[:, 0] if layout.labelled is None else layout.labelled
                out.update(score(hidden.index_select(0, index), layout.targets[index]))
            fraction = count * scale
        if context.hidden_states is not None:
            out["hidden_states"] = tuple(_restore(x, context) for x in (*context.hidden_states, hidden))
        if context.router_logits is not None:
            self._add_balance_loss(out, context.router_logits, fraction, context)
        return out

    def _score(
        self, hidden: Tensor, context: Context, scale: Tensor, accuracy: bool, per_token: bool
    ) -> dict[str, Tensor]:
        """The loss and what comes with it, from the labelled tokens alone."""
        layout = context.layout
        assert layout.targets is not None
        targets, cap, head = layout.targets, self.config.text.logit_softcap, self.lm_head
        if context.shard is not None:
            hidden, targets = context.shard.labelled(hidden, layout)
        elif layout.labelled is not None:
            hidden, targets = hidden.index_select(0, layout.labelled), targets[layout.labelled]
        adapted = isinstance(head, AdaptedLinear) and is_plain(head, AdaptedLinear)
        if getattr(head, "weight_scales", None) is None and (adapted or as_projection(head) is not None):
            targets = checked_target(targets, targets.shape, head.weight.shape[0], IGNORE, "sum", cap)
            bias = None if head.bias is None else self._scale_logits(head.bias)
            x, weight = self.head_operands(hidden)
            options: dict[str, Any] = {"scale": None if per_token else scale, "softcap": cap, "predict": accuracy}
            bare = weight is head.weight and bias is None and len(x) > 0
            if self.fp8 and self.training and x.requires_grad and bare and not (per_token or self.low_memory_loss):
                loss, predicted = fp8_head_loss(x, weight, targets, self.fp8, **options)
            else:
                loss, predicted = head_loss(x, weight, targets, bias, low_memory=self.low_memory_loss, **options)
        else:  # a wrapped, hooked or quantised head is called, which builds the labelled tokens' logits
            logits = self._logits(hidden)
            loss, predicted = cross_entropy(logits, targets, reduction="none", softcap=cap), logits.argmax(-1)

        results = {"loss": self.sum_over_context(loss.sum() * scale if loss.ndim else loss)}
        if accuracy and predicted is not None:
            results["token_accuracy"] = self.sum_over_context((targets == predicted).sum()) * scale
        if per_token:
            if layout.labelled is not None:
                loss = self.gather_labelled(loss)[: len(layout.labelled)]
                loss = loss.new_zeros(layout.targets.shape).index_copy(0, layout.labelled, loss)
            results["token_logprobs"] = -layout.restore(loss)[:, :-1]
        return results

    def _add_balance_loss(
        self, out: Output, router_logits: dict[nn.Module, Tensor], fraction: Tensor | float, context: Context
    ) -> None:
        """Pooled over layers, as in transformers. It counts for this batch's `fraction` of the step's labels."""
        experts, coefficient = next(iter(router_logits), None), getattr(self.config.text, "router_aux_loss_coef", None)
        if not isinstance(experts, Experts) or coefficient is None:
            raise ValueError(f"output_router_logits: this {self.config.text.model_type} model has no balance loss")
        out["router_logits"], layout = tuple(router_logits.values()), context.layout
        weights = layout.real if layout.tree is None else layout.tree.document_counts()  # as if nothing were shared
        if context.shard is not None:
            weights = context.shard.own(torch.ones_like(layout.begins) if weights is None else weights)
        counted = None if weights is None else weights.repeat(len(router_logits))
        out["aux_loss"] = balance_loss(torch.cat(out["router_logits"]), experts.top_k, counted, self.sum_over_context)
        if "loss" in out:
            out["loss"] = out["loss"] + coefficient * fraction * out["aux_loss"]


def _restore(x: Tensor, context: Context) -> Tensor:
    """What the layers hold, as [batch, length, ...]."""
    return context.layout.restore(x if context.shard is None else context.shard.whole(x))
