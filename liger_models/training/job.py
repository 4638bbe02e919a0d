"""Everything that a run's settings decide before any weight is loaded: the config, the tokenizer and the data."""

import datetime
import json
import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from liger_models import data
from liger_models.architectures.adaptable import LoraSettings
from liger_models.architectures.registry import Config
from liger_models.architectures.vision import VisionLanguageConfig
from liger_models.images.processor import Processor, load_processor
from liger_models.kernels.runtime import has_bfloat16
from liger_models.loading import check_weights, from_config, from_hub, load_config
from liger_models.lora.targets import find_modules, find_targets, is_inside
from liger_models.lora.vocabulary import with_vocab_size
from liger_models.model import Model
from liger_models.options import flag
from liger_models.training import clipping, frozen, loaders, schedule, small_models, tokens
from liger_models.training.frozen import Frozen
from liger_models.training.given_model import GivenModel
from liger_models.training.memory.plan import StepPlan
from liger_models.training.new_tokens import NewTokens
from liger_models.training.output.directory import find_checkpoint
from liger_models.training.parallel import Ranks
from liger_models.training.parallel.choosing import require_possible
from liger_models.training.settings import TrainSettings
from liger_models.training.tasks.reward_modeling import config_for_task
from liger_models.training.tasks.rewards import Rewards, find_rewards
from liger_models.training.tasks.settings import GRPOSettings
from liger_models.training.token_rows import untrained_special_tokens
from liger_models.weights import adapters, four_bit
from liger_models.weights.hub import Source
from liger_models.weights.resizing import NewRows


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
    new_rows: NewRows = field(default_factory=dict)  # of the tokens that the run adds to the vocabulary
    trainable_tokens: tuple[int, ...] = ()  # the others that get trainable rows beside a new adapter
    resumed_targets: tuple[str, ...] = ()  # the matrices that a resumed run's adapter has
    given: GivenModel | None = None  # a model object to train in place
    plan: StepPlan = StepPlan()  # `with_plan` makes it  # noqa: RUF009

    @cached_property
    def total_steps(self) -> int:
        epochs = self.settings.num_train_epochs or 0
        return self.settings.max_steps or math.ceil(epochs * self.loader.steps_per_epoch)

    @property
    def has_balance_loss(self) -> bool:
        return loaders.has_balance_loss(self.settings, self.config)

    @property
    def rows_per_step(self) -> int:
        micro_batches = self.settings.gradient_accumulation_steps * self.loader.world_size
        return self.settings.per_device_train_batch_size * micro_batches

    def describe_steps(self) -> str:
        rows = f"{self.rows_per_step} examples of up to {self.loader.longest:,} tokens"
        if self.settings.packing:
            rows = (
                f"{self.rows_per_step} rows of up to {max(self.loader.corpus.row_length, self.loader.longest):,} tokens"
            )
        if answer := self.settings.max_completion_length:
            rows = f"{self.rows_per_step} completions of up to {answer:,} tokens"
        epochs = (
            ", streamed" if self.loader.streams else f": {self.total_steps / self.loader.steps_per_epoch:.3g} epochs"
        )
        return f"{self.total_steps:,} steps of {rows}{epochs}."

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps of the job, to recognise it again."""
        return {
            "settings": self.settings.to_dict(),
            "config": json.loads(json.dumps(self.config.to_dict())),  # as it reads back, with lists for tuples
            "data_fingerprint": self.loader.corpus.fingerprint,
            "rows_per_step": self.rows_per_step,
            "date": self.date.isoformat(),
        }


def prepare_job(
    settings: TrainSettings,
    ranks: Ranks,
    date: datetime.date,
    resumed: Path | None = None,
    given: GivenModel | None = None,
) -> Job:
    """Prepares the job, and says what it is. What the data chose for the model comes from a `resumed` checkpoint."""
    if resumed and settings.base_model and settings.lora:
        settings = _with_moved_base(settings)
    family = None if given else small_models.family_named(settings.model)
    settings, model = _new_model(family, settings, ranks) if family else _stored_model(settings, ranks, given)
    bf16 = (ranks.device.type != "cpu" or settings.dry_run) and has_bfloat16(ranks.device)
    settings = clipping.settle(settings.with_defaults(dtype="bfloat16" if bf16 else "float32"), ranks)
    second, config = frozen.choose(settings, model.lora is not None, ranks), model.config
    is_other_model = bool(settings.teacher or settings.ref_model)
    if given and second and not is_other_model:
        second = replace(second, source=None)  # the object's own weights
    _check_model_flags(settings, config)
    require_possible(ranks, config, settings)
    _check_step_flags(settings, ranks)
    rows = loaders.training_rows(settings, config, ranks)
    if not (settings.from_scratch or given):  # before the data, which may take minutes
        _check_weights(settings.model, settings.model_revision, settings.base_model, settings, ranks)
    if second and second.source and is_other_model:
        _check_weights(second.source, second.revision, None, settings, ranks)

    if given:
        processor = given.processor
    elif not family:
        processor = load_processor(settings.model, settings.model_revision, base_model=settings.base_model)
    elif resumed:
        config, processor = load_config(resumed), load_processor(resumed)
    elif second and second.source:
        config, processor = frozen.student_of(family, second)
    else:
        config, processor = ranks.on_first(lambda: small_models.fit_to_texts(family, loaders.texts(settings, rows)))
    added = tokens.adjust_tokenizer(processor.tokenizer, settings)
    if added.rows:
        config = _with_room_for(added, config, processor, settings, model.lora is not None, ranks)
    config = config_for_task(settings, config, processor.tokenizer)

    loader, eval_loader = loaders.make_loaders(settings, rows, config, processor, date, ranks)
    corpora = [each.corpus for each in (loader, eval_loader) if each]
    if second and is_other_model:
        second = frozen.with_tokens(second, added.rows, settings)
        frozen.check_fit(second, config, processor, any(corpus.report.images for corpus in corpora), ranks)
    elif second:
        second = replace(second, new_rows=added.rows)
    rewards = find_rewards(settings, corpora, ranks.device) if settings.reward else None
    generation = (from_config(config, device="meta") if family else model).generation_config
    stop_ids = tokens.extended_stop_ids(generation, loader.corpus, added, settings, ranks)
    job = Job(
        settings, config, processor, loader, eval_loader, date, second, rewards, stop_ids, added.rows, given=given
    )
    _require_an_update(settings, job.total_steps, ranks)
    return _with_adapter_choices(job, model, resumed, ranks) if settings.lora and not model.lora else job


def _with_moved_base(settings: TrainSettings) -> TrainSettings:
    """A run that made its adapter resumes from the base itself, so --base-model says where that is now."""
    with suppress(OSError):
        if _is_adapter(settings.model, settings.model_revision):
            return settings
    return replace(settings, model=settings.base_model or settings.model, model_revision=None, base_model=None)


def _is_adapter(name: str | Path, revision: str | None = None) -> bool:
    source = Source(name, revision)
    return source.format_1.is_adapter if source.format_1 else source.has(adapters.CONFIG_FILE)


def _new_model(family: str, settings: TrainSettings, ranks: Ranks) -> tuple[TrainSettings, Model]:
    """A family's small model on the meta device, and the settings with its defaults."""
    if settings.model_revision:
        raise ValueError(f"--model-revision is for a Hub id, and {family} is a family.")
    if settings.base_model:
        raise ValueError(f"--base-model is for an adapter, and {family} is a family.")
    ranks.say(small_models.introduction(family, settings.teacher or settings.ref_model))
    settings = replace(settings, model=family, from_scratch=True)
    model = from_config(small_models.config(family), device="meta")
    return settings.with_defaults(**small_models.defaults(family, settings)), model


def _stored_model(settings: TrainSettings, ranks: Ranks, given: GivenModel | None) -> tuple[TrainSettings, Model]:
    """The checkpoint on the meta device, and the settings with what it dictates."""
    where: dict[str, Any] = {"revision": settings.model_revision, "base_model": settings.base_model}
    model = given.empty() if given else from_hub(settings.model, device="meta", **where)
    settings = _continue_adapter(settings, model, model.lora) if model.lora else settings
    settings = replace(settings, load_in_4bit=settings.load_in_4bit or any(four_bit.packed_matrices(model)))
    if settings.from_scratch:
        ranks.say(f"Training from scratch, with the config and tokenizer of {settings.model}.")
    else:
        method = "QLoRA" if settings.load_in_4bit else "LoRA"
        ranks.say(f"Fine-tuning {settings.model}{f' with {method}' if settings.lora else ''}.")
    return settings, model


def _with_room_for(
    added: NewTokens, config: Config, processor: Processor, settings: TrainSettings, is_adapter: bool, ranks: Ranks
) -> Config:
    """New tokens take the rows that pad a vocabulary, if it has any. Otherwise it grows by just as many as needed."""
    names, size = ", ".join(map(processor.tokenizer.decode, added.rows)), config.text.vocab_size
    if is_adapter:
        raise ValueError(
            f"{settings.model} is an adapter, whose vocabulary cannot gain {names}. Start from its base, or merge it "
            "first with `liger-models export`."
        )
    needed = max(size, max(added.rows) + 1)
    where = f"The embedding grows from {size:,} to {needed:,} rows" if needed > size else "They take spare rows"
    ranks.say(f"The vocabulary gains {names}. {where}, and their rows are trained.")
    return with_vocab_size(config, needed)


def _with_adapter_choices(job: Job, model: Model, resumed: Path | None, ranks: Ranks) -> Job:
    """What the weights and the data decide about a new adapter, or did decide when the run began."""
    settings = job.settings
    moved = model.name_or_path if model.revision is None else None  # a folder may be elsewhere by now
    start = resumed or find_checkpoint(settings.resume_from_checkpoint or False, settings.output_dir)  # of format 1
    if start and _is_adapter(start) and (adapter := from_hub(start, device="meta", base_model=moved).lora):
        return replace(job, trainable_tokens=adapter.trainable_token_indices, resumed_targets=adapter.target_modules)
    trains_head = "lm_head" in (*settings.lora_target_modules, *settings.lora_modules_to_save)
    if trains_head or settings.task == "reward" or not (settings.train_special_tokens and model.name_or_path):
        return job

    def untrained() -> tuple[int, ...]:
        known = [token for token in job.loader.corpus.trained_ids() if token not in job.new_rows]
        source = settings.model, settings.model_revision, job.processor.tokenizer, known
        return untrained_special_tokens(*source, dry_run=settings.dry_run)

    return replace(job, trainable_tokens=ranks.on_first(untrained))


def _require_an_update(settings: TrainSettings, total_steps: int, ranks: Ranks) -> None:
    if settings.learning_rate == 0 or settings.lora_alpha == 0:
        cause = f"{flag('lora_alpha' if settings.learning_rate else 'learning_rate')} is 0. Raise it"
    elif total_steps == 1 and not schedule.learning_rate(settings, 0, 1):
        cause = "its only step is a warm-up step, with a learning rate of 0. Take more steps, or --warmup-steps 0"
        if settings.dry_run:  # which is often given a sample of the data
            ranks.say(f"Note: on this data the run would be refused, because {cause}.")
            return
    else:
        return
    raise ValueError(f"This run could not change any weight: {cause}.")


def _continue_adapter(settings: TrainSettings, model: Model, adapter: LoraSettings) -> TrainSettings:
    """`--model` is an adapter, which is trained further as it is. The settings may repeat its shape."""
    kept: dict[str, Any] = {"lora_r": adapter.r, "lora_alpha": adapter.lora_alpha, "lora_dropout": adapter.lora_dropout}
    kept |= {"use_rslora": adapter.use_rslora, "use_dora": adapter.use_dora}
    named = find_targets(model, settings.lora_target_modules)
    targets = {path for path in named if not is_inside(path, adapter.modules_to_save)}
    whole = find_modules(model, settings.lora_modules_to_save)
    same = {name: getattr(settings, name) == value for name, value in kept.items()} | {
        "lora_target_modules": targets == {*adapter.target_modules},
        "lora_modules_to_save": all(is_inside(path, adapter.modules_to_save) for path in whole),
        "from_scratch": False,
    }
    if changed := [flag(name) for name, is_same in same.items() if getattr(settings, name) and not is_same]:
        raise ValueError(
            f"{settings.model} is an adapter, which {' and '.join(changed)} cannot change. Train it further as it is, "
            "or give a new adapter to its base, or to the merged model that `liger-models export` writes."
        )
    return replace(settings, **kept)


def _check_weights(source: str, revision: str | None, base: str | None, settings: TrainSettings, ranks: Ranks) -> None:
    """A dry run only notes a folder's faults, since a config and a tokenizer are enough to plan for."""
    if not settings.dry_run:
        check_weights(source, revision=revision, base_model=base)
    elif Path(source).expanduser().is_dir():
        try:
            check_weights(source, base_model=base)
        except (OSError, ValueError) as error:
            ranks.say(f"Note: a real run would stop before its first step: {error}")


def _check_model_flags(settings: TrainSettings, config: Config) -> None:
    settings.require_adapter_for_its_flags()
    if settings.lora and settings.from_scratch:
        raise ValueError("LoRA adapts trained weights. Give --model a Hub id or a folder, without --from-scratch.")
    if settings.freeze_vision_tower and not isinstance(config, VisionLanguageConfig):
        raise ValueError(f"--freeze-vision-tower: {settings.model} has no vision tower.")
    if settings.output_router_logits and not getattr(config.text, "router_aux_loss_coef", 0):
        raise ValueError(f"--output-router-logits: {settings.model} has no router with a router_aux_loss_coef.")


def _check_step_flags(settings: TrainSettings, ranks: Ranks) -> None:
    if settings.max_steps and settings.num_train_epochs:
        ranks.say("Note: --max-steps overrides --num-train-epochs.")
    rows = settings.per_device_train_batch_size * settings.gradient_accumulation_steps * ranks.data_ranks
    if settings.loss_type == ("kto",) and rows < 2:
        raise ValueError("KTO compares a step's rows with each other. Raise batch size × accumulation to 2 or more.")
    if not isinstance(task := settings.task_settings, GRPOSettings):
        return
    if rows % task.num_generations:
        raise ValueError(
            f"A step has {rows} completions (batch size × accumulation × ranks), which must be a multiple of "
            f"--num-generations {task.num_generations}."
        )
    for name in ("epsilon", "epsilon_high", "importance_sampling_level"):
        if task.num_iterations == 1 and getattr(task, name) != getattr(GRPOSettings, name):
            ranks.say(f"Note: {flag(name)} matters only with --num-iterations above 1. With 1, every ratio is 1.")
