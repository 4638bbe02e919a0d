"""The model of a job: frozen, adapted, sharded and filled, in the order that keeps memory low."""

from pathlib import Path
from typing import Any

import torch

from liger_models.kernels.runtime import backend_name
from liger_models.loading import from_config, from_hub, load_weights
from liger_models.lora import add_lora, decoder_matrices, hold_base_in_fp8
from liger_models.lora.saved import BASE
from liger_models.lora.targets import ALL_LINEAR, find_targets
from liger_models.lora.vocabulary import renew_rows, table_changes
from liger_models.model import Model
from liger_models.training import small_models
from liger_models.training.fp8 import enable_fp8
from liger_models.training.job import Job
from liger_models.training.optimizer import AdamW, RMSprop
from liger_models.training.parallel import Ranks, shard
from liger_models.training.parallel.drawing import DrawingWhole
from liger_models.training.tasks.settings import SamplingSettings
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source
from liger_models.weights.reading import CPU

# A base that is held in FP8 is evaluated as rounded, and trains no faster. That is not worth saving under 2 GiB.
LEAST_HELD_WEIGHTS = 2**31


def empty_model(job: Job, ranks: Ranks, model: Model | None = None) -> Model:
    """The model on the meta device, with its new tokens and adapters, and `requires_grad` on what is to be trained.

    A `model` that is passed is given all that instead.
    """
    settings, model = job.settings, model or _skeleton(job)
    renew_rows(model, job.config.text.vocab_size, job.new_rows)
    if settings.lora and not model.lora:
        _add_adapter(model, job, ranks)
    if not settings.from_scratch and settings.dtype == "bfloat16" and job.config.dtype in ("float16", "float32"):
        ranks.say(f"Note: this {job.config.dtype} checkpoint is trained and saved in bfloat16. See --dtype.")

    frozen = model.vision_modules() if settings.freeze_vision_tower else []
    if model.vision_modules() and not job.loader.corpus.report.images:
        ranks.say("Note: the data has no images, so the vision tower and its projector are frozen.")
        frozen = [module for module in model.model.children() if module is not model.model.decoder]
    for module in frozen:
        module.requires_grad_(False)
    if holds_base_in_fp8(job, model):
        hold_base_in_fp8(model)
    if settings.fp8:
        ranks.say(enable_fp8(model, ranks.device))
    return model


def holds_base_in_fp8(job: Job, model: Model) -> bool:
    """Where a checkpoint keeps the original weights, and nothing in the run needs them.

    A second model must round as this one does, a sampler reads 16-bit weights faster, and DoRA starts from their norms.
    """
    settings, lora = job.settings, model.lora
    if not (settings.fp8 and lora) or lora.use_dora or job.given or settings.load_in_4bit:
        return False
    if (job.frozen and not job.frozen.adapter_only) or isinstance(settings.task_settings, SamplingSettings):
        return False
    weights = [getattr(module, name) for _, module, name in decoder_matrices(model)]
    saves_enough = settings.low_memory or sum(weight.numel() for weight in weights) >= LEAST_HELD_WEIGHTS
    return saves_enough and not any(weight.requires_grad for weight in weights)


def _skeleton(job: Job) -> Model:
    settings = job.settings
    if job.given:
        return job.given.empty()
    if small_models.family_named(settings.model):
        return from_config(job.config, dtype=settings.dtype, device="meta")
    options: dict[str, Any] = {"revision": settings.model_revision, "base_model": settings.base_model}
    options |= {"load_in_4bit": settings.load_in_4bit, "num_labels": job.config.num_labels}
    return from_hub(settings.model, dtype=settings.dtype, device="meta", **options)


def _add_adapter(model: Model, job: Job, ranks: Ranks) -> None:
    settings, new = job.settings, table_changes(model).new_rows.keys()
    assert settings.lora_r is not None
    targets = settings.lora_target_modules
    # In 0.1.0, which had no modules_to_save, all-linear took other matrices.
    may_be_older = job.resumed_targets and ALL_LINEAR in targets and not settings.lora_modules_to_save
    if may_be_older and find_targets(model, targets).keys() != {*job.resumed_targets}:
        targets = job.resumed_targets
    add_lora(
        model,
        settings.lora_r,
        settings.lora_alpha,
        settings.lora_dropout,
        targets,
        sorted(new | set(job.trainable_tokens)),
        modules_to_save=settings.lora_modules_to_save,
        use_rslora=settings.use_rslora,
        use_dora=settings.use_dora,
    )
    if names := ", ".join(job.processor.tokenizer.decode(token) for token in job.trainable_tokens if token not in new):
        ranks.say(
            f"The head cannot tell {names} from other tokens, so their embedding and head rows are trained too. "
            "--no-train-special-tokens turns that off."
        )


def build_model(job: Job, ranks: Ranks) -> Model:
    settings = job.settings
    torch.manual_seed(settings.seed)  # for the adapter of a model object
    model = empty_model(job, ranks, job.given.model if job.given else None)
    ranks.say(describe_size(model))
    where = f"{ranks.world_size} × {ranks.device.type} {ranks.layout}" if ranks.world_size > 1 else str(ranks.device)
    ranks.say(
        f"Running on {where}, in {settings.dtype}, on the {backend_name(ranks.device)} back end, "
        f"recomputing {job.plan.recompute.describe(job.config.text.num_hidden_layers)}."
    )
    if job.plan.graphs:
        ranks.say("Micro-batches are replayed as CUDA graphs. --no-cuda-graphs turns that off.")
    torch.manual_seed(settings.seed)
    if job.given:
        if ranks.sharded:
            shard(model, ranks)
        return model
    if not settings.from_scratch:
        return fill(model, settings.model, ranks, settings.model_revision, settings.base_model)
    return _init_weights(model, job, ranks)


def build_optimizer(job: Job, model: Model) -> AdamW:
    settings = job.settings
    kind, betas = AdamW, (settings.adam_beta1, settings.adam_beta2)
    if settings.optim == "rmsprop":
        kind, betas = RMSprop, (0.0, 0.99)  # torch's default, which transformers keeps
    return kind(
        model.named_parameters(),
        betas=betas,
        eps=settings.adam_epsilon,
        weight_decay=settings.weight_decay,
        master_weights=settings.master_weights,
        low_memory=settings.low_memory or settings.has_8bit_optim,
        seed=settings.seed,
    )


def build_frozen(job: Job, ranks: Ranks) -> Model | None:
    """The teacher or the reference, sharded like the trained model."""
    if job.frozen is None or (model := job.frozen.empty(job.config, job.settings.dtype)) is None:
        return None
    if job.frozen.source is not None:
        return fill(model, job.frozen.source, ranks, job.frozen.revision)
    torch.manual_seed(job.settings.seed)
    return _init_weights(model, job, ranks)


def _init_weights(model: Model, job: Job, ranks: Ranks) -> Model:
    """The weights do not depend on the number of ranks."""
    # A resumed run draws its reference again, perhaps on another kind of device, which has other random numbers.
    source = CPU if job.frozen and job.frozen.source is None else ranks.device
    if not ranks.sharded:
        return model.materialize(source).to(ranks.device)
    shard(model, ranks)
    with DrawingWhole(source):
        return model.materialize(ranks.device)


def fill(model: Model, source: str | Path, ranks: Ranks, revision: str | None = None, base: str | None = None) -> Model:
    """Loads a checkpoint into a model on the meta device. Under FSDP2, each rank reads only its own rows."""
    if ranks.sharded:
        shard(model, ranks)
        # Loading an adapter may gather tensors, so no rank starts while another is still downloading.
        ranks.on_each(lambda: Checkpoint(Source(source, revision, base_model=base)).tensors)
    load_weights(model, source, device=ranks.device, revision=revision, base_model=base)
    ranks.wait()
    return model


def describe_size(model: Model) -> str:
    trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
    # A four-bit matrix holds two weights in a byte, and its scales are not parameters of the model.
    weights = (param for name, param in model.named_parameters() if not name.endswith((BASE, "_scales")))
    total = sum(param.numel() * (1 if param.is_floating_point() else 2) for param in weights)
    return f"Model: {model.config.model_type}, {total:,} parameters, {trained:,} of them trained."
