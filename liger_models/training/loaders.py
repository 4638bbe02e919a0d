"""A job's data: read and tokenized as its task needs, and batched."""

import datetime
from collections.abc import Iterator
from typing import Any

from liger_models import data
from liger_models.architectures.registry import Config
from liger_models.architectures.vision import VisionLanguageConfig
from liger_models.data.sequence_loader import SequenceLoader
from liger_models.data.sequences import prepare_sequences, sequence_texts
from liger_models.data.sources import Selection
from liger_models.images.processor import Processor
from liger_models.options import json_object
from liger_models.training import small_models
from liger_models.training.parallel import Ranks
from liger_models.training.settings import ROW_LENGTH, TrainSettings
from liger_models.training.tasks.settings import GRPOSettings

_COLUMNS = {"pairs": "`chosen` and `rejected`", "labelled": "`prompt`, `completion` and `label`", "prompts": "`prompt`"}


def training_rows(settings: TrainSettings, config: Config, ranks: Ranks) -> Selection:
    rows = settings.dataset
    if rows is None and (kind := settings.task_settings.ROWS):
        raise ValueError(f"--task {settings.variant} needs a --dataset with {_COLUMNS[kind]}.")
    if rows is None and isinstance(config, VisionLanguageConfig):
        ranks.say("No --dataset was given, so the pictures are drawn here: coloured shapes, each with a caption.")
        rows = data.builtin.drawings(1024, size=min(64, config.vision_config.image_size), seed=0)
    elif rows is None:
        ranks.say("No --dataset was given, so the text is Python's own manual.")
        rows = data.builtin.manual()
    elif isinstance(rows, Iterator) and small_models.family_named(settings.model):
        rows = list(rows)  # training a tokenizer reads them too
    return Selection(rows, settings.dataset_config, settings.dataset_text_field)


def texts(settings: TrainSettings, rows: Selection) -> Iterator[str]:
    """The words in the training data, to train a tokenizer on."""
    kind, split = settings.task_settings.ROWS, settings.dataset_train_split
    return sequence_texts(kind, rows, split) if kind else data.texts(rows, split)


def make_loaders(
    settings: TrainSettings, rows: Selection, config: Config, processor: Processor, date: datetime.date, ranks: Ranks
) -> tuple[data.Loader, data.Loader | None]:
    """For training and for evaluation. `date` is the day that chat templates print."""
    kind, context = settings.task_settings.ROWS, config.text.max_position_embeddings
    row_length = small_models.ROW_LENGTH if small_models.family_named(settings.model) else ROW_LENGTH
    options: dict[str, Any] = {"image_processor": processor.image_processor, "date": date}
    options["max_length"] = settings.max_length or context
    options["chat_template_kwargs"] = json_object("chat_template_kwargs", settings.chat_template_kwargs)

    def load(name: str, source: Selection, split: str, **order: Any) -> data.Loader:
        if kind:
            corpus: Any = prepare_sequences(kind, source, processor.tokenizer, split=split, **options)
        else:
            length = settings.max_length or row_length
            corpus = data.prepare(source, processor.tokenizer, split=split, row_length=length, **options)
        ranks.say(f"{name}: {corpus.report}")
        corpus.require_vocabulary(config.text.vocab_size)
        if (longest := int(corpus.lengths.max()) + (settings.max_completion_length or 0)) > context:
            ranks.say(
                f"Note: documents reach {longest:,} tokens, but the model was made for {context:,} "
                "(max_position_embeddings). See --max-length."
            )
        order |= {"rank": ranks.rank, "world_size": ranks.world_size}
        if kind:
            return SequenceLoader(corpus, score_prompts=settings.task == "orpo", **order)
        return data.Loader(corpus, packing=bool(settings.packing), **order)

    size, accumulate = settings.per_device_train_batch_size, settings.gradient_accumulation_steps
    order = {"batch_size": size, "accumulate": accumulate, "shuffle": settings.shuffle_dataset, "seed": settings.seed}
    if isinstance(task := settings.task_settings, GRPOSettings):
        order |= {"group": task.num_generations, "repeats": task.num_iterations}
    loader = load("Data", rows, settings.dataset_train_split, **order)
    if settings.eval_dataset is None:
        return loader, None
    names = settings.dataset, settings.eval_dataset
    if not (all(isinstance(name, str) for name in names) and names[0] == names[1]):  # else two splits of one data set
        rows = Selection(settings.eval_dataset, text_field=settings.dataset_text_field)
    order = {"batch_size": settings.per_device_eval_batch_size or size, "shuffle": False}
    order |= {"accumulate": accumulate, "one_step": True} if kind else {}
    return loader, load("Evaluation data", rows, settings.dataset_test_split, **order)
