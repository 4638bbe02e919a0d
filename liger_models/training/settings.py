"""What a training run can be told. Each field is a flag of the command and a keyword of `train`."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any

Rows = Iterable[Mapping[str, Any]]


def option(default: Any, help: str, *, resume: str = "notice", **rules: Any) -> Any:
    """A field with its help text and its `rules`: `choices`, `least`, `below`, an `alias`, a `group` that it opens.

    `resume` says what a change to it means for a resumed run: an "error", a "notice", or nothing ("free").
    """
    return field(default=default, metadata={"help": help, "resume": resume, **rules})


@dataclass(frozen=True)
class Settings:
    """The settings of a training run, under TRL's names. `with_defaults` fills in those that depend on the job."""

    model: str = option(
        MISSING,
        "a Hub id or a folder; or a family, such as gemma3, to train a small one from scratch",
        alias="model_name_or_path",
        group="model",
    )
    model_revision: str | None = option(None, "a branch, tag or commit on the Hub")
    from_scratch: bool = option(False, "take only the config and the tokenizer from --model", resume="error")
    dtype: str | None = option(
        None, "default: bfloat16 on a GPU, float32 on a CPU", choices=("bfloat16", "float32"), resume="error"
    )
    device: str | None = option(None, "cpu, cuda, cuda:1, ...; default: the GPU if there is one", resume="free")
    freeze_vision_tower: bool = option(False, "train the projector and the decoder only", resume="error")
    output_router_logits: bool | None = option(None, "add the routers' balance loss; default: as the config says")

    dataset: str | Rows | None = option(  # noqa: RUF009
        None,
        "a file or a Hub data set; default: Python's manual, or drawn pictures for a vision model",
        alias="dataset_name",
        group="data",
        resume="free",  # a resumed run compares the tokens instead
    )
    dataset_train_split: str = option("train", "the split of a Hub data set to train on", resume="free")
    eval_dataset: str | Rows | None = option(None, "a file or a Hub data set", resume="free")  # noqa: RUF009
    dataset_test_split: str = option("test", "the split of a Hub data set to evaluate on", resume="free")
    max_length: int | None = option(None, "tokens in a row; default: 1024", least=2, resume="error")
    packing: bool = option(True, "fill each row with examples, which never see each other", resume="error")
    shuffle_dataset: bool = option(True, "take the rows in a new order each epoch", resume="error")

    max_steps: int | None = option(None, "optimizer steps, in place of --num-train-epochs", least=1, group="optimizer")
    num_train_epochs: float | None = option(None, "passes over the data; default: 3", least=0)
    per_device_train_batch_size: int = option(8, "rows in a micro-batch", least=1, resume="free")
    per_device_eval_batch_size: int | None = option(None, "default: as in training", least=1, resume="free")
    gradient_accumulation_steps: int = option(1, "micro-batches in a step", least=1, resume="free")
    learning_rate: float | None = option(None, "default: 2e-5; 2e-4 with LoRA; 3e-4 from scratch", least=0)
    lr_scheduler_type: str = option(
        "linear", "the rate after warm-up", choices=("linear", "cosine", "constant", "constant_with_warmup")
    )
    warmup_steps: float | None = option(None, "steps, or below 1 a share of the run; default: 0", least=0)
    weight_decay: float = option(0.0, "never applied to norms and biases", least=0)
    adam_beta1: float = option(0.9, "the decay of AdamW's first moment", least=0, below=1)
    adam_beta2: float = option(0.999, "the decay of AdamW's second moment", least=0, below=1)
    adam_epsilon: float = option(1e-8, "added to AdamW's denominator", least=1e-30)
    max_grad_norm: float = option(1.0, "clip the gradient to this norm; 0 does not clip", least=0)
    master_weights: bool = option(False, "keep fp32 weights and moments beside bf16 weights", resume="error")
    gradient_checkpointing: bool | int | None = option(
        None, "layers to recompute: true (all), false, a number, or auto (the least that fits)", least=0, resume="free"
    )
    seed: int = option(42, "for new weights, data order, dropout and rounding", least=0, below=2**32, resume="error")

    use_peft: bool = option(False, "train a LoRA adapter; --lora-r and --load-in-4bit imply it", group="LoRA")
    lora_r: int | None = option(None, "the adapter's rank; default: 16", least=1, resume="error")
    lora_alpha: float | None = option(None, "the update is scaled by alpha / rank", least=0, resume="error")
    lora_dropout: float = option(0.0, "dropout on the adapter's input", least=0, below=1)
    lora_target_modules: tuple[str, ...] = option((), "default: all projections and experts", resume="error")
    load_in_4bit: bool = option(False, "QLoRA: hold the frozen weights in 4 bits", resume="error")
    merge_lora: bool = option(False, "also write the merged model, to OUTPUT_DIR/merged", resume="free")

    output_dir: str | None = option(None, "default: a new folder under runs/", group="output", resume="free")
    overwrite_output_dir: bool = option(False, "replace an earlier run in --output-dir", resume="free")
    resume_from_checkpoint: bool | str = option(
        False, "a checkpoint or a run's folder; with no value, the latest in --output-dir", resume="free"
    )
    save_steps: float = option(500, "steps between checkpoints; 0 saves only if interrupted", least=0, resume="free")
    save_total_limit: int | None = option(None, "keep only this many checkpoints", least=1, resume="free")
    logging_steps: float = option(10, "steps between lines of metrics", least=0, resume="free")
    eval_steps: float = option(0.25, "steps between evaluations; below 1, a share of the run", least=0, resume="free")
    report_to: tuple[str, ...] = option(
        (), "where else to send the metrics", choices=("tensorboard", "wandb", "none"), resume="free"
    )
    dry_run: bool = option(False, "show the data and predict GPU memory, without loading weights", resume="free")

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            elif isinstance(spec.default, tuple):
                value = (value,) if isinstance(value, str) else tuple(value or ())
            object.__setattr__(self, spec.name, value)
            check_option(spec.name, value, spec.metadata)
        for name in ("warmup_steps", "save_steps", "logging_steps", "eval_steps"):
            if (steps := getattr(self, name) or 0) > 1 and steps % 1:
                raise ValueError(f"{flag(name)} is a whole number of steps or a share below 1, not {steps}.")
        if self.num_train_epochs == 0:
            raise ValueError("--num-train-epochs must be above 0. To look at a run without training, use --dry-run.")
        for name in ("lora_alpha", "lora_dropout", "lora_target_modules", "merge_lora"):
            if getattr(self, name) and not self.lora:
                raise ValueError(f"{flag(name)} needs an adapter: add --use-peft.")
        for name in ("eval_steps", "dataset_test_split", "per_device_eval_batch_size"):
            if self.eval_dataset is None and getattr(self, name) != getattr(Settings, name):
                raise ValueError(f"{flag(name)} needs data to evaluate on: add --eval-dataset.")

    @property
    def lora(self) -> bool:
        return self.use_peft or self.load_in_4bit or self.lora_r is not None

    def with_defaults(self, **preferred: Any) -> "Settings":
        """Fills the fields left at None from `preferred`, or else with the defaults of fine-tuning."""
        defaults: dict[str, Any] = {"max_length": 1024, "learning_rate": 2e-5, "warmup_steps": 0, "num_train_epochs": 3}
        if self.lora:
            defaults |= {"lora_r": 16, "learning_rate": 2e-4}
        if self.from_scratch:
            defaults["learning_rate"] = 3e-4
        defaults |= preferred
        if self.num_train_epochs is not None:
            defaults.pop("max_steps", None)
        if self.max_steps or "max_steps" in defaults:
            del defaults["num_train_epochs"]
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON holds them, and as `--config` reads them."""
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        for name in ("dataset", "eval_dataset"):
            if not isinstance(values[name], str | None):
                values[name] = "<rows given in Python>"
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_option(name: str, value: Any, rules: Mapping[str, Any]) -> None:
    if value is None:
        return
    if "choices" in rules:
        for item in value if isinstance(value, tuple) else (value,):
            if item not in rules["choices"]:
                raise ValueError(f"{flag(name)} takes one of {', '.join(rules['choices'])}, not {item!r}.")
    if "least" in rules:
        least, below = rules["least"], rules.get("below", math.inf)
        if not (isinstance(value, int | float) and least <= value < below):
            limit = f" and below {below}" if below < math.inf else ""
            raise ValueError(f"{flag(name)} must be a number of at least {least}{limit}, not {value!r}.")
