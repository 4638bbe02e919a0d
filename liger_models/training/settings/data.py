"""The flags that say what a run trains on, and in which batches."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from liger_models.options import Options, flag, option
from liger_models.training.settings.mixture import checked_mixture, checked_test_size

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
    dataset_mixture: str | None = option(
        None,
        """the part of each data set to keep, as '{"datasets": [{"id": "a.jsonl", "weight": 0.5}, ...]}'""",
        resume="free",
    )
    datasets: str | None = option(
        None,
        """each data set's share of the whole, as '[{"path": "a.jsonl", "fraction": 0.7}, ...]'""",
        resume="free",
    )
    dataset_config: str | None = option(None, "the configuration of a Hub data set", resume="free")
    dataset_streaming: bool = option(False, "read the data while training; needs --max-steps", resume="data")
    shuffle_buffer_size: int = option(
        10_000, "with --dataset-streaming, rows that are shuffled and packed together", least=1, resume="data"
    )
    dataset_text_field: str | None = option(None, "train on this column, as plain text", resume="free")
    dataset_prompt_column: tuple[str, ...] = option(
        (),
        "the column that holds the user's message; of several, the first that a row has",
        resume="free",
        verbatim=True,
    )
    system_prompt: str | None = option(None, "for rows without a system message", resume="free", verbatim=True)
    assistant_only_loss: bool | None = option(None, "false also trains on a chat's other turns", resume="free")
    completion_only_loss: bool | None = option(None, "false also trains on the prompt", resume="free")
    dataset_train_split: str = option("train", "the split of a Hub data set to train on", resume="free")
    eval_dataset: str | Rows | None = option(None, "a file or a Hub data set", resume="free")  # noqa: RUF009
    do_eval: bool | None = option(
        None, "without --eval-dataset, evaluate on the test split; implied by --eval-steps and the like", resume="free"
    )
    test_split_size: float | None = option(None, "rows to hold out as the test split, or a fraction", resume="free")
    dataset_test_split: str = option("test", "the split of a Hub data set to evaluate on", resume="free")
    max_length: int | None = option(
        None,
        "cut examples at this many tokens; default: the model's context, with text split and rows packed at 1024",
        least=2,
        resume="data",
    )
    max_prompt_length: int | None = option(
        None, "post-training: keep this many of a prompt's last tokens", least=2, resume="data"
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
        settled: dict[str, Any] = {"test_split_size": checked_test_size(self.test_split_size, "--test-split-size")}
        for name in ("dataset_mixture", "datasets"):  # --dataset overrides them
            settled[name] = checked_mixture(name, getattr(self, name)) if self.dataset is None else None
        if self.eval_dataset is not None and self.do_eval:  # so that `--eval-dataset none` ends it in a later command
            settled["do_eval"] = None
        for name, value in settled.items():
            object.__setattr__(self, name, value)
        if self.dataset_mixture:
            self.refuse(["datasets"], "and --dataset-mixture are two ways to write a mixture. Give one")
            self.refuse(["test_split_size"], "belongs inside --dataset-mixture, as its `test_split_size`")
        if self.members:
            self.refuse(
                ["dataset_config", "dataset_train_split"], "is for --dataset. Each part of a mixture has its own"
            )
        if (self.members or self.test_split_size) and self.eval_dataset is None:
            self.refuse(["dataset_test_split"], "cannot name the rows that `test_split_size` holds out")
        if not self.dataset_streaming:
            self.refuse(["shuffle_buffer_size"], "is for --dataset-streaming. Without it, all rows are shuffled")
        elif self.test_split_size or json.loads(self.dataset_mixture or "{}").get("test_split_size"):
            raise ValueError("`test_split_size` needs the number of rows, which a stream lacks. Use --eval-dataset.")
        if self.dataset_text_field not in (None, "text"):
            self.refuse(["dataset_prompt_column", "system_prompt"], "is for chats, and --dataset-text-field for text")

    @property
    def members(self) -> list[dict[str, Any]]:
        """The data sets of the mixture, in either spelling."""
        return (
            json.loads(self.dataset_mixture)["datasets"] if self.dataset_mixture else json.loads(self.datasets or "[]")
        )

    @property
    def has_data(self) -> bool:
        return self.dataset is not None or bool(self.members)
