"""Everything that a run's settings decide before any weight is loaded: the config, the tokenizer and the data."""

import datetime
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from liger_models import data
from liger_models.architectures.adaptable import LoraSettings
from liger_models.architectures.registry import Config
from liger_models.architectures.vision import VisionLanguageConfig
from liger_models.data.sources import Selection
from liger_models.images.processor import Processor, load_processor
from liger_models.kernels.runtime import has_bfloat16
from liger_models.loading import check_weights, from_config, from_hub, load_config
from liger_models.options import flag
from liger_models.training import clipping, schedule, small_models, tokens
from liger_models.training.memory.plan import StepPlan
from liger_models.training.parallel import Ranks
from liger_models.training.settings import ROW_LENGTH, Rows, TrainSettings
from liger_models.training.tasks import frozen, planning
from liger_models.training.tasks.frozen import Frozen
from liger_models.training.tasks.rewards import Rewards
from liger_models.training.token_rows import untrained_special_tokens
from liger_models.weights import four_bit


@dataclass(frozen=True)
class Job:
    settings: TrainSettings  # with every default filled in
    config: Config
    processor: Processor
    loader: data.Loader
    eval_loader: data.Loader | None
    date: datetime.date  # the day that chat templates print, which a resumed run keeps
    frozen: Frozen | None = None
    rewards: Rewards | None = None
    stop_ids: list[int] | None = None  # for the export, if the checkpoint's own lack one
    trainable_tokens: tuple[int, ...] = ()  # those that get trainable rows beside a new adapter
    plan: StepPlan = StepPlan()  # `with_plan` makes it  # noqa: RUF009

    @cached_property
    def total_steps(self) -> int:
        epochs = self.settings.num_train_epochs or 0
        return self.settings.max_steps or math.ceil(epochs * self.loader.steps_per_epoch)

    @property
    def has_balance_loss(self) -> bool:
        asked = self.settings.output_router_logits
        return getattr(self.config.text, "output_router_logits", False) if asked is None else asked

    @property
    def rows_per_step(self) -> int:
        micro_batches = self.settings.gradient_accumulation_steps * self.loader.world_size
        return self.settings.per_device_train_batch_size * micro_batches

    def describe_steps(self) -> str:
        corpus = self.loader.corpus
        rows = f"{self.rows_per_step} examples of up to {corpus.lengths.max():,} tokens"
        if self.settings.packing:
            rows = f"{self.rows_per_step} rows of up to {max(corpus.row_length, corpus.lengths.max()):,} tokens"
        if answer := self.settings.max_completion_length:
            rows = f"{self.rows_per_step} completions of up to {answer:,} tokens"
        return f"{self.total_steps:,} steps of {rows}: {self.total_steps / self.loader.steps_per_epoch:.3g} epochs."

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps of the job, to recognise it again."""
        return {
            "settings": self.settings.to_dict(),
            "config": json.loads(json.dumps(self.config.to_dict())),  # as it reads back, with lists for tuples
            "data_fingerprint": self.loader.corpus.fingerprint,
            "rows_per_step": self.rows_per_step,
            "date": self.date.isoformat(),
        }


def prepare_job(settings: TrainSettings, ranks: Ranks, date: datetime.date, resumed: Path | None = None) -> Job:
    """Prepares the job, and says what it is. What the data chose for the model comes from a `resumed` checkpoint."""
    family, is_adapter = small_models.family_named(settings.model), False
    if settings.lora and (family or settings.from_scratch):
        raise ValueError("LoRA adapts trained weights. Give --model a Hub id or a folder, without --from-scratch.")
    if family and settings.model_revision:
        raise ValueError(f"--model-revision is for a Hub id, and {family} is a family.")
    if family:
        ranks.say(small_models.introduction(family, settings.teacher or settings.ref_model))
        settings = replace(settings, model=family, from_scratch=True).with_defaults(
            **small_models.defaults(family, settings)
        )
        config, found = small_models.config(family), None
    else:
        found = from_hub(settings.model, revision=settings.model_revision, device="meta")
        config, settings = found.config, _continue_adapter(settings, found.lora) if found.lora else settings
        is_adapter = found.lora is not None
        settings = replace(settings, load_in_4bit=settings.load_in_4bit or any(four_bit.packed_matrices(found)))
        ranks.say(_introduction(settings))
    bf16 = (ranks.device.type != "cpu" or settings.dry_run) and has_bfloat16(ranks.device)
    settings = planning.settle(settings.with_defaults(dtype="bfloat16" if bf16 else "float32"), ranks)
    settings = clipping.settle(settings, ranks)
    beside = frozen.choose(settings, is_adapter, ranks)
    _check_options(settings, config, found.lora if found else None)
    if settings.max_steps and settings.num_train_epochs:
        ranks.say("Note: --max-steps overrides --num-train-epochs.")
    if not settings.from_scratch:  # before the data, which may take minutes
        _check_weights(settings.model, settings.model_revision, settings, ranks)
    if beside and beside.source:
        _check_weights(beside.source, beside.revision, settings, ranks)

    rows = _training_rows(settings, config, ranks)
    rows = list(rows) if family and isinstance(rows, Iterator) else rows  # they are read twice
    selection = Selection(rows, settings.dataset_config, settings.dataset_text_field)
    if family and resumed:
        config, processor = load_config(resumed), load_processor(resumed)
    elif family and beside and beside.source:
        config, processor = frozen.student_of(family, beside)
    elif family:
        config, processor = small_models.fit_to_texts(family, planning.texts(settings, selection))
    else:
        processor = load_processor(settings.model, settings.model_revision)
    tokens.adjust_tokenizer(processor.tokenizer, settings)

    def load(name: str, source: Selection, split: str, batch_size: int, **order: Any) -> data.Loader:
        options: dict[str, Any] = {"image_processor": processor.image_processor, "split": split, "date": date}
        options["max_length"] = settings.max_length or config.text.max_position_embeddings
        options["row_length"] = settings.max_length or (small_models.ROW_LENGTH if family else ROW_LENGTH)
        corpus = planning.prepare(settings, source, processor.tokenizer, **options)
        ranks.say(f"{name}: {corpus.report}")
        _check_fit(corpus, settings, config, ranks)
        shape: dict[str, Any] = {"batch_size": batch_size, "evaluating": name != "Data"}
        return planning.deal(settings, corpus, rank=ranks.rank, world_size=ranks.world_size, **shape, **order)

    order = {"accumulate": settings.gradient_accumulation_steps, "shuffle": settings.shuffle_dataset}
    size = settings.per_device_train_batch_size
    loader = load("Data", selection, settings.dataset_train_split, size, seed=settings.seed, **order)
    eval_loader = None
    if settings.eval_dataset is not None:
        size = settings.per_device_eval_batch_size or size
        held_out = Selection(settings.eval_dataset, text_field=settings.dataset_text_field)
        if isinstance(rows, str) and isinstance(settings.eval_dataset, str) and settings.eval_dataset == rows:
            held_out = selection  # another split of one data set
        eval_loader = load("Evaluation data", held_out, settings.dataset_test_split, size, shuffle=False)
    if beside and (settings.teacher or settings.ref_model):
        has_images = any(each.corpus.report.images for each in (loader, eval_loader) if each)
        frozen.check_fit(beside, config, processor, has_images, ranks)
    rewards = planning.find_rewards(settings, loader, eval_loader)
    defaults = (found or from_config(config, device="meta")).generation_config
    stop_ids = tokens.extended_stop_ids(defaults, loader.corpus, settings, ranks)
    job = Job(settings, config, processor, loader, eval_loader, date, beside, rewards, stop_ids)
    _require_an_update(settings, job.total_steps)
    if is_adapter or not (settings.lora and settings.train_special_tokens) or "lm_head" in settings.lora_target_modules:
        return job
    if resumed and (adapter := from_hub(resumed, device="meta").lora):
        return replace(job, trainable_tokens=adapter.trainable_token_indices)
    source = settings.model, settings.model_revision, processor.tokenizer, loader.corpus.trained_ids()
    found_tokens = ranks.on_first(lambda: untrained_special_tokens(*source, dry_run=settings.dry_run))
    return replace(job, trainable_tokens=found_tokens)


def _require_an_update(settings: TrainSettings, total_steps: int) -> None:
    if settings.learning_rate == 0 or settings.lora_alpha == 0:
        cause = f"{flag('lora_alpha' if settings.learning_rate else 'learning_rate')} is 0. Raise it"
    elif total_steps == 1 and not schedule.learning_rate(settings, 0, 1):
        cause = "its only step is a warm-up step, with a learning rate of 0. Take more steps, or --warmup-steps 0"
    else:
        return
    raise ValueError(f"This run could not change any weight: {cause}.")


def _continue_adapter(settings: TrainSettings, adapter: LoraSettings) -> TrainSettings:
    """`--model` is an adapter, which is trained further as it is."""
    kept: dict[str, Any] = {"lora_r": adapter.r, "lora_alpha": adapter.lora_alpha, "lora_dropout": adapter.lora_dropout}
    for name in (*kept, "lora_target_modules", "from_scratch"):
        if getattr(settings, name) and getattr(settings, name) != kept.get(name):
            raise ValueError(f"{settings.model} is an adapter, which {flag(name)} cannot change. Start from its base.")
    return replace(settings, **kept)


def _introduction(settings: TrainSettings) -> str:
    if settings.from_scratch:
        return f"Training from scratch, with the config and tokenizer of {settings.model}."
    method = "QLoRA" if settings.load_in_4bit else "LoRA"
    return f"Fine-tuning {settings.model}{f' with {method}' if settings.lora else ''}."


def _check_fit(corpus: data.Corpus, settings: TrainSettings, config: Config, ranks: Ranks) -> None:
    corpus.require_vocabulary(config.text.vocab_size)
    longest = int(corpus.lengths.max()) + (settings.max_completion_length or 0)
    if longest > (limit := config.text.max_position_embeddings):
        ranks.say(
            f"Note: documents reach {longest:,} tokens, but the model was made for {limit:,} "
            "(max_position_embeddings). See --max-length."
        )


def _check_weights(source: str, revision: str | None, settings: TrainSettings, ranks: Ranks) -> None:
    """A dry run only notes a folder's faults, since a config and a tokenizer are enough to plan for."""
    if not settings.dry_run:
        check_weights(source, revision=revision)
    elif Path(source).expanduser().is_dir():
        try:
            check_weights(source)
        except (OSError, ValueError) as error:
            ranks.say(f"Note: a real run would stop before its first step: {error}")


def _check_options(settings: TrainSettings, config: Config, adapter: LoraSettings | None) -> None:
    targets = adapter.target_modules if adapter else settings.lora_target_modules
    if settings.merge_lora and "lm_head" in targets and config.tie_word_embeddings:
        raise ValueError(
            f"--merge-lora: the head of {settings.model} is tied to its embedding, so an adapter on lm_head cannot "
            "be merged. Leave out one of the two."
        )
    if settings.freeze_vision_tower and not isinstance(config, VisionLanguageConfig):
        raise ValueError(f"--freeze-vision-tower: {settings.model} has no vision tower.")
    if settings.output_router_logits and not getattr(config.text, "router_aux_loss_coef", 0):
        raise ValueError(f"--output-router-logits: {settings.model} has no router with a router_aux_loss_coef.")


def _training_rows(settings: TrainSettings, config: Config, ranks: Ranks) -> str | Rows:
    if settings.dataset is not None:
        return settings.dataset
    if not isinstance(config, VisionLanguageConfig):
        ranks.say("No --dataset was given, so the text is Python's own manual.")
        return data.builtin.manual()
    ranks.say("No --dataset was given, so the pictures are drawn here: coloured shapes, each with a caption.")
    return data.builtin.drawings(1024, size=min(64, config.vision_config.image_size), seed=0)
