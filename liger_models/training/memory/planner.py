"""Makes the fastest `StepPlan` that is predicted to fit. The trainer, --dry-run and the benchmark use it."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from liger_models.architectures.experts import Experts
from liger_models.kernels.runtime import cdiv, next_power_of_2
from liger_models.lora import holds_fp8
from liger_models.training.memory.activations import LEVELS, TILE_TOKENS, Recompute
from liger_models.training.memory.embeddings import movable_embeddings
from liger_models.training.memory.gradients import PLAIN_ADDITIONS
from liger_models.training.memory.measure import (
    StepSpec,
    peak_bound,
    predict_peak,
    predict_prepare,
    predict_reserved,
    state_bytes,
)
from liger_models.training.memory.plan import StepPlan
from liger_models.training.memory.settings import MemorySettings
from liger_models.weights.four_bit import packed_matrices

USABLE = 0.96  # of the free memory. The rest is for fragmentation, and for the prediction's error.
USABLE_WITH_GRAPHS = 0.92  # their pool cannot be defragmented
PLENTIFUL = 0.8  # a step that takes no more than this has room for anything
FRAGMENTATION = 1.025  # of that pool: none in dense models, and up to 7% with experts
SATURATING = 8192  # tokens that keep a GPU busy. Splitting down to this many costs less than recomputing MLPs does.
HOST_BOUND = 4e11  # below this many weights × tokens, an H100 runs a layer faster than Python launches it
SLOW_HOST = 2  # a busy or virtual machine launches kernels this many times slower
LONG = 4  # in an example of more tiles than this, they cost little beside attention, so --low-memory takes them
WEIGHTS_A_BYTE = 8000  # PCIe moves one byte while a GPU multiplies a token by this many weights: 40 GB/s, 640 TFLOP/s


def make_plan(
    spec: StepSpec, settings: MemorySettings, *, budget: int | None, host_budget: int, graphs: bool
) -> StepPlan:
    """`budget` is the GPU's free bytes, or None to predict nothing. `host_budget` is for offloading.

    `graphs` says whether the device has them. If nothing fits, the plan is the smallest, and its `peak_bytes` shows it.
    """
    planner = _Planner(spec, settings, budget, host_budget, graphs)
    asked = settings.max_tokens_per_micro_batch
    return planner.plan(asked, planner.efforts(asked)[0]) if budget is None else planner.fit(asked)


def plans_by_level(spec: StepSpec, settings: MemorySettings, plan: StepPlan) -> list[StepPlan]:
    """`plan` with all its layers at each level of recomputation, and with `peak_bytes`."""
    layers, offloaded = spec.model.config.text.num_hidden_layers, plan.recompute.offloaded
    levels = range((LEVELS.index("qkvs") + 1) * settings.low_memory, len(LEVELS) + _has_tiles(spec, plan.tokens))
    options = [Recompute.at(level * layers, layers, offloaded) for level in levels]
    by_text = {recompute.describe(layers): recompute for recompute in (*options, plan.recompute)}
    ordered = sorted(by_text.values(), key=lambda recompute: [getattr(recompute, level) for level in LEVELS[::-1]])
    plans = [replace(plan, recompute=each, keep_codes=plan.keep_codes and not any(each)) for each in ordered]
    between = predict_prepare(spec, plan)
    return [replace(each, peak_bytes=_total(spec, each, predict_peak(spec, each), between)) for each in plans]


def _has_tiles(spec: StepSpec, tokens: int) -> bool:
    return cdiv(tokens, spec.layout.cp) > TILE_TOKENS


def _active_weights(layer: nn.Module) -> float:
    """How many weights a token is multiplied by."""
    total = 0.0
    for module in layer.modules():
        own = sum(p.numel() * (1 if p.is_floating_point() else 2) for p in module.parameters(recurse=False))
        total += own * module.top_k / module.count if isinstance(module, Experts) else own
    return total


def _buckets_per_doubling(micro_batches: int, load: float) -> int:
    """Recording costs the host's time and padding the GPU's, so a short or light run does better with fewer sizes."""
    return 2 if micro_batches * load < 25 else 4 if micro_batches * load < 100 else 8


def _total(spec: StepSpec, plan: StepPlan, step: int, between: int) -> int:
    """The peak of the `step` and of what comes `between` steps, during which graphs keep their memory."""
    return int(step * FRAGMENTATION) + between if plan.graphs else max(step, state_bytes(spec) + between)


class _Planner:
    def __init__(
        self, spec: StepSpec, settings: MemorySettings, budget: int | None, host_budget: int, graphs: bool
    ) -> None:
        self.spec, self.settings, self.budget, self.host_budget = spec, settings, budget or 0, host_budget
        self.layers = spec.model.config.text.num_hidden_layers
        # The balance loss would count the padding.
        self.graphs = graphs and settings.cuda_graphs and spec.layout.fsdp == 1 and not spec.balance_loss
        self.most_load = 1  # the `_load` below which a plan has graphs
        self.four_bit = any(packed_matrices(spec.model)) and not holds_fp8(spec.model)
        self.fp8 = any(getattr(module, "fp8", None) for module in spec.model.blocks()[-1].modules())
        self.weights = _active_weights(spec.model.blocks()[-1])
        pinned = sum(next_power_of_2(table.nbytes) for table in movable_embeddings(spec.model))  # as torch rounds them
        self.embedding_bytes = pinned if pinned <= host_budget // 2 and spec.layout.fsdp == 1 else 0
        if (asked := settings.gradient_checkpointing) is not None and asked > self.layers:
            raise ValueError(f"--gradient-checkpointing is {asked}, but the model has {self.layers} layers.")

    def tokens(self, limit: int | None) -> int:
        return min(self.spec.batch_tokens, max(limit or self.spec.batch_tokens, self.spec.longest_example))

    def efforts(self, limit: int | None) -> list[int]:
        """The arguments of `plan` to choose from, fastest first. See `_recompute`."""
        layers, settings, tokens = self.layers, self.settings, self.tokens(limit)
        (least, most), tiles = self._offloaded(tokens), _has_tiles(self.spec, tokens)
        if (asked := settings.gradient_checkpointing) is not None:
            return [0, *[1] * bool(asked and least < most), *[2] * bool(asked and tiles)]
        first = (LEVELS.index("qkvs") + 2) * layers * settings.low_memory
        if settings.low_memory and _has_tiles(self.spec, self.spec.longest_example // LONG):
            first = (len(LEVELS) + 1) * layers - min(max(most - layers, 0), layers - 1)  # all that is kept is offloaded
        efforts = range(first, (len(LEVELS) + tiles) * layers + 1)
        return [effort for effort in efforts if least < most or not layers < effort <= 2 * layers]

    def _recompute(self, tokens: int, effort: int) -> Recompute:
        """As `Recompute.at`, but with a level that offloads after the norms'.

        With --gradient-checkpointing, 1 offloads and 2 adds tiles.
        """
        (least, most), layers = self._offloaded(tokens), self.layers
        if (asked := self.settings.gradient_checkpointing) is not None:
            whole = layers if asked is True else int(asked)
            return Recompute(whole, tiled=whole * (effort == 2), offloaded=most if effort else least)
        offloading = min(max(effort - layers, 0), layers)
        return Recompute.at(effort - offloading, layers, max(least, most * offloading // layers))

    def plan(self, limit: int | None, effort: int) -> StepPlan:
        spec, settings, tokens = self.spec, self.settings, self.tokens(limit)
        recompute = self._recompute(tokens, effort)
        # Best-fit packing leaves no two parts that would fit in one, so there are under twice the fewest possible.
        total = spec.split_tokens or spec.batch_tokens
        parts = 2 * math.ceil(total / limit) - 1 if limit and limit < spec.batch_tokens else 1
        plan = StepPlan(
            tokens=tokens,
            token_limit=limit,
            micro_batches=spec.batches * min(parts, spec.examples or parts),
            recompute=recompute,
            update_in_backward=settings.low_memory and not settings.max_grad_norm and spec.layout.world_size == 1,
            low_memory_loss=settings.low_memory or (self.four_bit and not spec.model.lm_head.weight.requires_grad),
            host_bytes=self.host_budget - self.embedding_bytes,
            embeddings_on_host=bool(recompute.offloaded and self.embedding_bytes),
        )
        load = self._load(plan)
        buckets = _buckets_per_doubling(spec.steps * spec.batches, load)
        return replace(plan, graphs=self._recordable(plan) and load < self.most_load, buckets_per_doubling=buckets)

    def fit(self, asked: int | None) -> StepPlan:
        """A full batch gets graphs in case the host is slow, unless their pool costs a split or recomputed matmuls."""
        plan = self._fit(asked)
        if plan.graphs or plan.micro_batches > 1 or not self._needs_no_padding(plan) or self._load(plan) >= SLOW_HOST:
            return plan
        self.most_load = SLOW_HOST
        graphed = self._fit(asked)
        costs = {(each.token_limit, each.recompute._replace(norms=0, offloaded=0)) for each in (plan, graphed)}
        return graphed if len(costs) == 1 else plan

    def _fit(self, asked: int | None) -> StepPlan:
        plan = self._keeping_codes(asked) or self._split(asked)
        step, between = self.peak(plan), predict_prepare(self.spec, plan)
        if plan.graphs and step + between > USABLE_WITH_GRAPHS * self.budget:
            self.graphs = False
            return self._fit(asked)
        if self._needs_no_padding(plan) and not any(plan.recompute) and step + between <= PLENTIFUL * self.budget:
            plan = replace(plan, graphs=True)  # even a fast host's launches cost about 3%
        elif not plan.graphs:
            plan = replace(plan, first_recompute=self._first_recompute(plan))
        return replace(plan, peak_bytes=_total(self.spec, plan, step, between))

    def _keeping_codes(self, asked: int | None) -> StepPlan | None:
        """A full fine-tune in FP8, if there is memory to spare. Under FSDP2 that does more for the gathered weights."""
        spec = self.spec
        if not spec.model.fp8 or spec.model.lora or spec.layout.fsdp > 1:
            return None
        plan = replace(self.plan(asked, self.efforts(asked)[0]), keep_codes=True)
        if any(plan.recompute):
            return None
        return plan if self.peak(plan) + predict_prepare(spec, plan) <= PLENTIFUL * self.budget else None

    def _split(self, asked: int | None) -> StepPlan:
        """The whole batch, unless a split saves recomputation or nothing else fits."""
        spec, efforts = self.spec, self.efforts(asked)
        # Recomputing only the norms costs less than a split, so that is tried first.
        fitting = self._least(asked, efforts[: 1 + self.layers * (efforts[0] == 0)])
        limit = min(self.tokens(asked), max(SATURATING * spec.layout.cp, spec.longest_example))
        if fitting is None and limit < self.tokens(asked) and not spec.balance_loss:  # which a split would change
            split = self._least(limit, self.efforts(limit))
            if split is not None and not self._fits(self.plan(asked, min(split, efforts[-1]))):
                return self.plan(limit, split)
        if (fitting := self._least(asked, efforts) if fitting is None else fitting) is not None:
            return self.plan(asked, fitting)
        plans = [self.plan(asked, efforts[-1])]
        while plans[-1].tokens > spec.longest_example:
            limit = max(min(limit, plans[-1].tokens // 2), spec.longest_example)
            plans.append(self.plan(limit, self.efforts(limit)[-1]))
            if self._fits(plans[-1]):
                return self.plan(limit, self._least(limit, self.efforts(limit)) or 0)
        return min(plans, key=self.peak)  # a split holds all gradients, which may take more than it saves

    def peak(self, plan: StepPlan) -> int:
        """A first trial takes two seconds, so a step that plainly fits gets none."""
        bound = peak_bound(self.spec, plan)
        return bound if bound is not None and bound <= PLENTIFUL * self.budget else predict_peak(self.spec, plan)

    def _fits(self, plan: StepPlan) -> bool:
        return self._excess(plan) <= 0

    def _excess(self, plan: StepPlan) -> float:
        needed = predict_reserved(self.spec, plan) if self.spec.layout.fsdp > 1 else self.peak(plan)
        return needed - (USABLE_WITH_GRAPHS if plan.graphs else USABLE) * self.budget

    def _least(self, limit: int | None, efforts: list[int]) -> int | None:
        return _first_root(lambda effort: self._excess(self.plan(limit, effort)), efforts, self.layers)

    def _first_recompute(self, plan: StepPlan) -> Recompute | None:
        """The first micro-batch's gradients take its activations' place, so it may recompute less."""
        if not 1 < plan.micro_batches <= PLAIN_ADDITIONS or self.spec.layout.fsdp > 1:
            return None
        if self.settings.gradient_checkpointing is not None:
            return None

        def first(effort: int) -> StepPlan:
            alone = replace(self.plan(plan.token_limit, effort), micro_batches=1, graphs=False)
            return replace(alone, update_in_backward=False, embeddings_on_host=plan.embeddings_on_host)

        efforts = self.efforts(plan.token_limit)
        if first(efforts[0]).recompute == plan.recompute:
            return None
        effort = _first_root(lambda effort: self._excess(first(effort)), efforts, self.layers)
        return None if effort is None else first(effort).recompute

    def _offloaded(self, tokens: int) -> tuple[int, int]:
        """The least and the most for `Recompute.offloaded`: what the bus moves while the layers run, or as asked."""
        settings, model, layout = self.settings, self.spec.model, self.spec.layout
        if settings.activation_offloading is False:
            return 0, 0
        asked, width = settings.activation_offloading or settings.low_memory, model.config.text.hidden_size
        hidden = self.weights / WEIGHTS_A_BYTE / (width * model.dtype.itemsize)
        if layout.world_size > 1:  # ranks share the bus
            hidden = 0
        elif self.fp8:
            hidden /= 1.5
        room = (self.host_budget - self.embedding_bytes) // (cdiv(tokens, layout.cp) * width * model.dtype.itemsize)
        most = min(int(max(hidden, asked) * self.layers), room)
        return most if asked or (self.four_bit and settings.gradient_checkpointing) else 0, most

    def _recordable(self, plan: StepPlan) -> bool:
        """A graph cannot know whether its micro-batch is a step's last, which alone may update weights."""
        return self.graphs and not (plan.update_in_backward and plan.micro_batches > 1)

    def _load(self, plan: StepPlan) -> float:
        """The GPU's time over the time to launch its kernels. Adapters, recomputation and FP8 each add launches."""
        config = self.spec.model.config.text
        weights = self.weights + config.vocab_size * config.hidden_size / self.layers  # with its part of the head's
        layers, qkvs, offloaded = plan.recompute.layers, plan.recompute.qkvs, plan.recompute.offloaded
        launches = 1 + bool(self.spec.model.lora) + bool(layers or qkvs or offloaded) + 2 * self.fp8
        return weights * min(plan.tokens, self.spec.fill * self.spec.batch_tokens) / (launches * HOST_BOUND)

    def _needs_no_padding(self, plan: StepPlan) -> bool:
        """Whether graphs could record full batches, few enough that their sums need no remainders."""
        full = self.spec.fill >= 0.97 and plan.micro_batches == self.spec.batches
        return self._recordable(plan) and full and plan.micro_batches <= PLAIN_ADDITIONS


def _first_root(excess: Callable[[int], float], efforts: list[int], layers: int) -> int | None:
    """The least of `efforts` with no `excess`, in few calls: within a level, each layer saves about the same.

    A level's last layers may save nothing, as backward needs them first. Then it may take one or two too many.
    """
    tiles = len(LEVELS) * layers + 1  # the first effort with them, which keeps more than the one before it
    ends = [i for i, effort in enumerate(efforts) if effort % layers == 0 or effort in (efforts[0], tiles, efforts[-1])]
    high = next((i for i in ends if excess(efforts[i]) <= 0), None)
    if high is None:
        return None
    low, interpolations = ends[max(ends.index(high) - 1, 0)], 2
    while high - low > 1:
        above, below = excess(efforts[low]), excess(efforts[high])
        if interpolations < 2 and -below < (above - below) / (high - low):  # there is no room for one more layer
            break
        fraction = above / (above - below) if interpolations > 0 else 0.5
        middle = min(max(low + math.ceil(fraction * (high - low)), low + 1), high - 1)
        low, high = (low, middle) if excess(efforts[middle]) <= 0 else (middle, high)
        interpolations -= 1
    return efforts[high]
