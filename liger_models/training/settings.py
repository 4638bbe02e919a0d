"""The settings of a training run, by owner. Each field is a flag of the command and a keyword of `train`."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, ClassVar

from liger_models.options import Options, flag, option
from liger_models.training.memory.settings import MemorySettings
from liger_models.training.output.settings import OutputSettings
from liger_models.training.tasks.flags import TaskFlags

Rows = Iterable[Mapping[str, Any]]
ROW_LENGTH = 1024  # without --max-length, plain text is split and packed rows are filled at this many tokens
IN_PYTHON = _ROWS, _FUNCTION = "<rows given in Python>", "<function given in Python>"  # as they are recorded
_NEED_EVALUATION = ("load_best_model_at_end", "metric_for_best_model", "greater_is_better", "early_stopping_patience")


@dataclass(frozen=True)
class TrainedModelSettings(Options):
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
    freeze_vision_tower: bool = option(False, "leave the vision tower as it is", resume="error")
    output_router_logits: bool | None = option(None, "add the routers' balance loss; default: as the config says")
    chat_template_path: str | None = option(None, "a Jinja file, or a model whose template to take", resume="free")
    chat_template_kwargs: str | None = option(None, """the template's variables, as '{"enable_thinking": false}'""")
    eos_token: str | None = option(None, "a token of the vocabulary that ends texts and replies")
    fp8: bool = option(False, "multiply the decoder's projections in FP8, on Hopper and later GPUs")
    seed: int = option(42, "for new weights, data order, dropout and rounding", least=0, below=2**32, resume="error")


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


@dataclass(frozen=True)
class OptimizerSettings(Options):
    max_steps: int | None = option(None, "optimizer steps, in place of --num-train-epochs", least=1, group="optimizer")
    num_train_epochs: float | None = option(None, "passes over the data; default: 3", least=0, most=10**9)
    learning_rate: float | None = option(None, "default: 2e-5; 2e-4 with LoRA; 3e-4 from scratch", least=0)
    lr_scheduler_type: str = option(
        "linear", "the rate after warm-up", choices=("linear", "cosine", "constant", "constant_with_warmup")
    )
    warmup_steps: float | None = option(None, "steps, or below 1 a fraction of the run; default: 0", least=0)
    weight_decay: float = option(0.0, "never applied to norms and biases", least=0)
    adam_beta1: float = option(0.9, "the decay of AdamW's first moment", least=0, below=1)
    adam_beta2: float = option(0.999, "the decay of AdamW's second moment", least=0, below=1)
    adam_epsilon: float = option(1e-8, "added to AdamW's denominator", least=1e-30)
    master_weights: bool = option(False, "keep fp32 weights and moments beside bf16 weights", resume="error")


@dataclass(frozen=True)
class PeftSettings(Options):
    use_peft: bool = option(False, "train an adapter; implied by --lora-r, --load-in-4bit", group="LoRA", resume="free")
    lora_r: int | None = option(None, "the adapter's rank; default: 16", least=1, most=2**17, resume="error")
    lora_alpha: float | None = option(None, "the update is scaled by alpha / rank", least=0, resume="error")
    lora_dropout: float = option(0.0, "dropout on the adapter's input", least=0, below=1)
    lora_target_modules: tuple[str, ...] = option((), "default: all projections and experts", resume="error")
    train_special_tokens: bool = option(
        True, "also train the rows of special tokens that the head cannot tell apart", resume="error"
    )
    load_in_4bit: bool = option(False, "QLoRA: hold the frozen weights in 4 bits", resume="error")
    merge_lora: bool = option(False, "also write the merged model, to OUTPUT_DIR/merged", resume="free")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.lora:
            self.refuse(
                ("lora_alpha", "lora_dropout", "lora_target_modules", "merge_lora"), "needs an adapter: add --use-peft"
            )

    @property
    def lora(self) -> bool:
        return self.use_peft or self.load_in_4bit or self.lora_r is not None


@dataclass(frozen=True)
class TrainSettings(
    OutputSettings, TaskFlags, PeftSettings, MemorySettings, OptimizerSettings, DataSettings, TrainedModelSettings
):
    """All of them, under TRL's names. `with_defaults` fills in those that depend on the job."""

    NEED_EVAL_DATASET: ClassVar = ("eval_steps", "dataset_test_split", "per_device_eval_batch_size", *_NEED_EVALUATION)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_train_epochs == 0:
            raise ValueError("--num-train-epochs must be above 0. To look at a run without training, use --dry-run.")
        if self.eval_dataset is None:
            epochs = ["eval_strategy"] if self.eval_strategy == "epoch" else []
            self.refuse([*self.NEED_EVAL_DATASET, *epochs], "needs data to evaluate on: add --eval-dataset")
        if self.task_settings.ROWS:
            reason = f"does not apply to --task {self.variant}. It is for sft, distill"
            self.refuse(["packing", "dataset_text_field"], reason)

    def with_defaults(self, **preferred: Any) -> "TrainSettings":
        """Fills the fields left at None from `preferred`, or else with the defaults of fine-tuning."""
        defaults: dict[str, Any] = {"learning_rate": 2e-5, "warmup_steps": 0, "num_train_epochs": 3}
        if self.lora:
            defaults |= {"lora_r": 16, "learning_rate": 2e-4}
        if self.task not in ("sft", "distill"):
            defaults["learning_rate"] = 1e-5 if self.lora else 1e-6
        if self.from_scratch:
            defaults["learning_rate"] = 3e-4
        task = self.task_settings
        defaults |= {name: value for name, value in vars(task).items() if name not in task.unused()}
        if not task.ROWS:
            defaults["packing"] = self.from_scratch
        defaults |= preferred
        if self.num_train_epochs is not None:
            defaults.pop("max_steps", None)
        if self.max_steps or "max_steps" in defaults:
            del defaults["num_train_epochs"]
        missing = {name: value for name, value in defaults.items() if getattr(self, name) in (None, ())}
        return replace(self, use_peft=self.lora, **missing)

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON holds them, and as `--config` reads them."""
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        for name in ("dataset", "eval_dataset"):
            if not isinstance(values[name], str | None):
                values[name] = _ROWS
        values["reward"] = [item if isinstance(item, str) else _FUNCTION for item in self.reward]
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
