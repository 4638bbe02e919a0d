"""What a task decides before any weight is loaded: whether its flags agree, and how its data is read and dealt."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from liger_models import data
from liger_models.data.sequence_loader import SequenceLoader
from liger_models.data.sequences import SequenceKind, Sequences, prepare_sequences, sequence_texts
from liger_models.data.sources import DataSource
from liger_models.losses.grpo import LOSS_TYPES
from liger_models.losses.preference import DPO_LOSSES
from liger_models.options import flag, json_object
from liger_models.training.parallel import Ranks
from liger_models.training.settings import TrainSettings
from liger_models.training.tasks.flags import FLAGS, ON_POLICY
from liger_models.training.tasks.formulas import SMOOTHED
from liger_models.training.tasks.rewards import Rewards

KINDS: dict[str, SequenceKind] = {
    "dpo": "pairs",
    "orpo": "pairs",
    "cpo": "pairs",
    "simpo": "pairs",
    "kto": "labelled",
    "grpo": "prompts",
    ON_POLICY: "prompts",
}
_COLUMNS = {"pairs": "`chosen` and `rejected`", "labelled": "`prompt`, `completion` and `label`", "prompts": "`prompt`"}
_LOSS_TYPES = {
    "dpo": (*DPO_LOSSES, "sft"),
    "cpo": ("sigmoid", "hinge", "ipo"),
    "kto": ("kto", "apo_zero_unpaired"),
    "grpo": LOSS_TYPES,
    "distill": ("jsd", "cosine"),
}


def has_reference(settings: TrainSettings) -> bool:
    return "ref_model" in FLAGS[settings.variant] and bool(settings.beta)


def settle(settings: TrainSettings, ranks: Ranks) -> TrainSettings:
    """Checks the task's flags against each other, and fills in the defaults that depend on others."""
    _check_loss(settings)
    if settings.dataset is None and settings.variant in KINDS:
        raise ValueError(f"--task {settings.variant} needs a --dataset with {_COLUMNS[KINDS[settings.variant]]}.")
    for name in ("temperature", "repetition_penalty"):
        if getattr(settings, name) == 0:
            raise ValueError(f"{flag(name)} must be above 0.")
    rows = settings.per_device_train_batch_size * settings.gradient_accumulation_steps * ranks.world_size
    if settings.loss_type == ("kto",) and rows < 2:
        raise ValueError("KTO compares a step's rows with each other. Raise batch size × accumulation to 2 or more.")
    if settings.task == "grpo":
        return _settle_grpo(settings, rows, ranks)
    return _settle_distillation(settings) if settings.task == "distill" else settings


def _check_loss(settings: TrainSettings) -> None:
    task, kinds, smoothing = settings.task, settings.loss_type, settings.label_smoothing
    for kind in kinds:
        if kind not in _LOSS_TYPES[task]:
            hint = " Use --task simpo." if kind == "simpo" else ""
            raise ValueError(f"--loss-type of {task} takes one of {', '.join(_LOSS_TYPES[task])}, not {kind!r}.{hint}")
    if len(kinds) > 1 and task != "dpo":
        raise ValueError(f"--task {task} takes one --loss-type, not {len(kinds)}.")
    for name, weighed in (("loss_weights", "loss_type"), ("reward_weights", "reward")):
        given, wanted = len(getattr(settings, name)), len(getattr(settings, weighed))
        if given and given != wanted:
            raise ValueError(f"{flag(name)} has {given} values, but {flag(weighed)} has {wanted}.")
    if smoothing and kinds and not set(kinds) & set(SMOOTHED):
        raise ValueError(f"--label-smoothing has no effect on --loss-type {' '.join(kinds)}.")
    if "exo_pair" in kinds and not smoothing:
        raise ValueError("--loss-type exo_pair needs a --label-smoothing above 0, such as 1e-3.")
    if settings.beta == 0 and task not in ("grpo", "distill"):
        raise ValueError(f"--beta must be above 0 for --task {task}.")


def _settle_grpo(settings: Any, rows: int, ranks: Ranks) -> TrainSettings:
    if not settings.reward:
        raise ValueError("--task grpo needs a reward function: add --reward FILE.py:FUNCTION.")
    if rows % settings.num_generations:
        raise ValueError(
            f"A step has {rows} completions (batch size × accumulation × ranks), which must be a multiple of "
            f"--num-generations {settings.num_generations}."
        )
    for name in ("ref_model", "use_bias_correction_kl"):
        if getattr(settings, name) is not None and not settings.beta:
            raise ValueError(f"{flag(name)} is for the KL penalty, which is off: add a --beta above 0.")
    for name in ("epsilon", "epsilon_high", "importance_sampling_level"):
        if settings.num_iterations == 1 and getattr(settings, name) != FLAGS["grpo"][name]:
            ranks.say(f"Note: {flag(name)} matters only with --num-iterations above 1. With 1, every ratio is 1.")
    unset = settings.beta and settings.use_bias_correction_kl is None
    return replace(settings, use_bias_correction_kl=True) if unset else settings


def _settle_distillation(settings: TrainSettings) -> TrainSettings:
    if settings.teacher is None:
        raise ValueError("--task distill needs a model to learn from: add --teacher.")
    if settings.weight_soft_loss == 0:
        raise ValueError("--weight-soft-loss 0 leaves the teacher out. That is --task sft.")
    if settings.loss_type == ("cosine",):
        for name in ("beta",) if settings.lmbda else ("beta", "temperature"):
            if getattr(settings, name) is not None:
                raise ValueError(f"{flag(name)} has no effect on --loss-type cosine.")
        return settings
    beta = 0.5 if settings.beta is None else settings.beta
    if beta > 1:
        raise ValueError(f"--beta of --task distill lies between 0 and 1, not at {beta}.")
    return replace(settings, beta=beta, temperature=settings.temperature or 1.0)


def texts(settings: TrainSettings, source: DataSource) -> Iterator[str]:
    """The words in the training data, to train a tokenizer on."""
    kind, split = KINDS.get(settings.variant), settings.dataset_train_split
    return data.texts(source, split) if kind is None else sequence_texts(kind, source, split)


def prepare(settings: TrainSettings, *args: Any, row_length: int, **options: Any) -> data.Corpus:
    """As `data.prepare`, for the rows that the task takes."""
    options["chat_template_kwargs"] = json_object("chat_template_kwargs", settings.chat_template_kwargs)
    if kind := KINDS.get(settings.variant):
        return prepare_sequences(kind, *args, **options)
    return data.prepare(*args, row_length=row_length, **options)


def deal(settings: TrainSettings, corpus: data.Corpus, *, evaluating: bool, **options: Any) -> data.Loader:
    if not isinstance(corpus, Sequences):
        return data.Loader(corpus, packing=bool(settings.packing), **options)
    options |= {"accumulate": settings.gradient_accumulation_steps, "score_prompts": settings.task == "orpo"}
    if evaluating:
        return SequenceLoader(corpus, one_step=True, **options)
    return SequenceLoader(corpus, group=settings.num_generations or 1, repeats=settings.num_iterations or 1, **options)


def find_rewards(settings: TrainSettings, *loaders: data.Loader | None) -> Rewards | None:
    corpora = [loader.corpus for loader in loaders if isinstance(loader, SequenceLoader)]
    if not settings.reward:
        return None
    columns = [dict.fromkeys(str(name) for row in corpus.notes for name in row) for corpus in corpora]
    rewards = Rewards(settings.reward, {name: None for names in columns for name in names})
    for names, which in zip(columns, ("data", "evaluation data"), strict=False):
        rewards.require(names, which)
    return rewards
