"""A job's data: read and tokenized as its task needs, and batched."""

import copy
import datetime
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from liger_models import data
from liger_models.architectures.registry import Config
from liger_models.architectures.vision import VisionLanguageConfig
from liger_models.data.encoding import Encoder
from liger_models.data.folders import SplitError
from liger_models.data.mixture import Member, Mixture
from liger_models.data.sequence_loader import SequenceLoader
from liger_models.data.sequences import sequence_texts
from liger_models.data.sources import Selection, has_splits, name_of, read_rows
from liger_models.images.processor import Processor
from liger_models.options import json_object
from liger_models.training import small_models
from liger_models.training.parallel import Ranks
from liger_models.training.settings import ROW_LENGTH, TrainSettings
from liger_models.training.streaming import SequenceStreamLoader, Stream, StreamLoader, reader_of
from liger_models.training.tasks.rows import encoder_for
from liger_models.training.tasks.settings import GRPOSettings
from liger_models.training.tokenizing import shared_corpus

_COLUMNS = {"pairs": "`chosen` and `rejected`", "labelled": "`prompt`, `completion` and `label`", "prompts": "`prompt`"}


def training_rows(settings: TrainSettings, config: Config, ranks: Ranks) -> Selection:
    if settings.dataset_streaming:
        _require_streamable(settings)
    rows: Any = _mixture(settings) if settings.members else settings.dataset
    if rows is None and (kind := settings.task_settings.ROWS):
        raise ValueError(f"--task {settings.variant} needs a --dataset with {_COLUMNS[kind]}.")
    if rows is None and isinstance(config, VisionLanguageConfig):
        ranks.say("No --dataset was given, so the pictures are drawn here: coloured shapes, each with a caption.")
        rows = data.builtin.drawings(1024, size=min(64, getattr(config.vision_config, "image_size", 64)), seed=0)
    elif rows is None:
        ranks.say("No --dataset was given, so the text is Python's own manual.")
        rows = data.builtin.manual()
    elif isinstance(rows, Iterator) and (settings.test_split_size or small_models.family_named(settings.model)):
        rows = list(rows)  # they are read again, to split them or to train a tokenizer
    name = settings.dataset_config
    if settings.test_split_size and not settings.members:
        whole = Member(rows, name, settings.dataset_train_split)
        rows, name = Mixture([whole], settings.seed, test_size=settings.test_split_size), None
    chosen = Selection(rows, name, settings.dataset_text_field, settings.dataset_prompt_column, settings.system_prompt)
    chosen = replace(chosen, streaming=settings.dataset_streaming)
    if _evaluates_on_test_split(settings, chosen):
        ranks.on_first(lambda: _require_test_split(chosen, settings.dataset_test_split))
    return chosen


def _require_streamable(settings: TrainSettings) -> None:
    if not settings.max_steps:
        raise ValueError("--dataset-streaming needs --max-steps, since the length of a stream is not known.")
    for name in "save", "eval":
        if getattr(settings, f"{name}_strategy") == "epoch":
            raise ValueError(f"A stream has no known epochs. Give --{name}-strategy steps, and --{name}-steps.")
    if isinstance(settings.dataset, Iterator):
        raise ValueError(
            "A stream is read again for a resume or a later epoch, and an iterator cannot be. "
            "Pass `datasets.IterableDataset.from_generator`, or an object with `__iter__`."
        )


def _mixture(settings: TrainSettings) -> Mixture:
    members = [
        Member(
            member.get("id") or member["path"],
            member.get("config") or member.get("name"),
            files={key: member[key] for key in ("data_dir", "data_files") if key in member},
            **{key: member[key] for key in ("split", "columns", "weight", "fraction") if key in member},
        )
        for member in settings.members
    ]
    if not (whole := json_object("dataset_mixture", settings.dataset_mixture)):
        return Mixture(members, settings.seed, test_size=settings.test_split_size)
    return Mixture(members, whole["seed"], shuffle=True, test_size=whole["test_split_size"])


def _evaluates_on_test_split(settings: TrainSettings, rows: Selection) -> bool:
    holds_out = isinstance(rows.source, Mixture) and bool(rows.source.test_size)
    asked = holds_out if settings.do_eval is None else settings.do_eval
    return asked and settings.eval_dataset is None and settings.eval_strategy != "no"


def _require_test_split(rows: Selection, split: str) -> None:
    """Before the training data is tokenized, which may take minutes."""
    advice = "To evaluate, add --eval-dataset, or hold rows out with `test_split_size`. Or else give --no-do-eval."
    if not has_splits(rows.source):
        raise ValueError(f"{name_of(rows)} has no test split to evaluate on. {advice}")
    if not isinstance(rows.source, Mixture):
        try:
            next(read_rows(rows, split, data.Report()), None)
        except SplitError as error:
            raise ValueError(f"{error}\n{advice}") from error


def _train_split(settings: TrainSettings, rows: Selection) -> str:
    return "train" if isinstance(rows.source, Mixture) else settings.dataset_train_split


def texts(settings: TrainSettings, rows: Selection) -> Iterator[str]:
    """The words in the training data, or in a stream's first buffer, to train a tokenizer on."""
    kind, split = settings.task_settings.ROWS, _train_split(settings, rows)
    if rows.streaming:
        first, *_ = reader_of(rows, split, settings).read((), settings.shuffle_buffer_size)
        rows, split = Selection([row.value for row, _ in first]), "train"
    return sequence_texts(kind, rows, split) if kind else data.texts(rows, split)


def has_balance_loss(settings: TrainSettings, config: Config) -> bool:
    asked = settings.output_router_logits
    return getattr(config.text, "output_router_logits", False) if asked is None else asked


def make_loaders(
    settings: TrainSettings, rows: Selection, config: Config, processor: Processor, date: datetime.date, ranks: Ranks
) -> tuple[data.Loader, data.Loader | None]:
    """For training and for evaluation. `date` is the day that chat templates print."""
    kind, context = settings.task_settings.ROWS, config.text.max_position_embeddings
    row_length = small_models.ROW_LENGTH if small_models.family_named(settings.model) else ROW_LENGTH
    options: dict[str, Any] = {"image_processor": processor.image_processor, "date": date}
    options["max_length"] = settings.max_length or context
    options["chat_template_kwargs"] = json_object("chat_template_kwargs", settings.chat_template_kwargs)
    if kind:
        options["max_prompt_length"] = settings.max_prompt_length
        options["cut_only_to_fit"] = settings.task in ("orpo", "cpo", "simpo")  # as TRL's trainers of these did
        encoder: Encoder = encoder_for(settings.task_settings)(kind, processor.tokenizer, **options)
    else:
        options["row_length"] = settings.max_length or row_length
        options |= {name: getattr(settings, name) for name in ("assistant_only_loss", "completion_only_loss")}
        encoder = Encoder(processor.tokenizer, **options)

    def load(name: str, source: Selection, split: str, streams: bool, **order: Any) -> data.Loader:
        order |= {"rank": ranks.data_rank, "world_size": ranks.data_ranks}
        order |= {"score_prompts": settings.task == "orpo"} if kind else {"packing": bool(settings.packing)}
        order["whole_batches"] = has_balance_loss(settings, config)
        if streams:
            stream = Stream(copy.copy(encoder), source, split, settings, config.text.vocab_size, ranks)
            stream.limit_length(settings.max_length or row_length)
            loader: data.Loader = (SequenceStreamLoader if kind else StreamLoader)(stream, **order)
            limit = f"Examples are limited to {loader.longest:,} tokens (--max-length)."
            ranks.say(f"{name}, in the stream's first buffer: {loader.corpus.report}\n  {limit}")
        else:
            corpus: Any = shared_corpus(encoder, source, split, ranks)
            ranks.say(f"{name}: {corpus.report}")
            ranks.on_first(lambda: corpus.require_vocabulary(config.text.vocab_size))
            loader = (SequenceLoader if kind else data.Loader)(corpus, **order)
        if (longest := int(loader.corpus.lengths.max()) + (settings.max_completion_length or 0)) > context:
            ranks.say(
                f"Note: documents reach {longest:,} tokens, but the model was made for {context:,} "
                "(max_position_embeddings). See --max-length."
            )
        return loader

    size, accumulate = settings.per_device_train_batch_size, settings.gradient_accumulation_steps
    order = {"batch_size": size, "accumulate": accumulate, "shuffle": settings.shuffle_dataset, "seed": settings.seed}
    if isinstance(task := settings.task_settings, GRPOSettings):
        order |= {"group": task.num_generations, "repeats": task.num_iterations}
    loader = load("Data", rows, _train_split(settings, rows), rows.streaming, **order)
    if settings.eval_dataset is not None and settings.do_eval is not False:
        names = settings.dataset, settings.eval_dataset
        is_same = all(isinstance(name, str) for name in names) and names[0] == names[1]  # two splits of one data set
        rows = replace(rows, source=settings.eval_dataset, config=settings.dataset_config if is_same else None)
    elif not _evaluates_on_test_split(settings, rows):
        return loader, None
    order = {"batch_size": settings.per_device_eval_batch_size or size, "shuffle": False}
    order |= {"accumulate": accumulate, "one_step": True} if kind else {}
    return loader, load("Evaluation data", rows, settings.dataset_test_split, False, **order)
