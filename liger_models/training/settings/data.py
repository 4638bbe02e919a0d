"""The flags that say what a run trains on, and in which batches."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from liger_models.options import Options, flag, option

Rows = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class DataSettings(Options):
    dataset: str | Rows | None = option(  # noqa: RUF009
        None,
        "a file or a Hub data set; from scratch, the default is Python's manual, or drawn pictures",
        alias="dataset_name",
        group="data",
        resume="free",  # a resumed run compares the tokens instead
    )
    dataset_config: str | None = option(None, "the configuration of a Hub data set", resume="free")
    dataset_text_field: str | None = option(None, "train on this column, as plain text", resume="free")
    dataset_train_split: str = option("train", "the split of a Hub data set to train on", resume="free")
    eval_dataset: str | Rows | None = option(None, "a file or a Hub data set", resume="free")  # noqa: RUF009
    dataset_test_split: str = option("test", "the split of a Hub data set to evaluate on", resume="free")
    max_length: int | None = option(
        None,
        "cut examples at this many tokens; default: the model's context, with text split and rows packed at 1024",
        least=2,
        resume="data",
    )
    packing: bool | None = option(
        None, "fill rows with examples that never see each other; default: only from scratch", resume="data"
    )
    shuffle_dataset: bool = option(True, "take the rows in a new order each epoch", resume="data")
    per_device_train_batch_size: int = option(8, "examples in a batch; with --packing, rows", least=1, resume="free")
    per_device_eval_batch_size: int | None = option(None, "default: as in training", least=1, resume="free")
    gradient_accumulation_steps: int = option(1, "batches in a step", least=1, resume="free")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, source in ("dataset", self.dataset), ("eval_dataset", self.eval_dataset):
            if isinstance(source, str) and not source.strip():
                raise ValueError(f"{flag(name)} is empty. Give it a file, a folder or a Hub data set.")
