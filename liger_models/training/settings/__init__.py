"""The settings of a training run, by owner. Each field is a flag of the command and a keyword of `train`."""

from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from liger_models.training.memory.settings import MemorySettings
from liger_models.training.output.settings import OutputSettings
from liger_models.training.settings.data import DataSettings
from liger_models.training.settings.model import PeftSettings, TrainedModelSettings
from liger_models.training.settings.optimizer import OptimizerSettings
from liger_models.training.settings.parallel import ParallelSettings
from liger_models.training.tasks.flags import TaskFlags

ROW_LENGTH = 1024  # without --max-length, plain text is split and packed rows are filled at this many tokens
IN_PYTHON = _ROWS, _FUNCTION = "<rows given in Python>", "<function given in Python>"  # as they are recorded
_OF_EVALUATION = ("do_eval", "eval_steps", "dataset_test_split", "per_device_eval_batch_size")
_OF_THE_BEST = ("load_best_model_at_end", "metric_for_best_model", "greater_is_better", "early_stopping_patience")


@dataclass(frozen=True)
class TrainSettings(
    OutputSettings,
    ParallelSettings,
    TaskFlags,
    PeftSettings,
    MemorySettings,
    OptimizerSettings,
    DataSettings,
    TrainedModelSettings,
):
    """All of them, under TRL's names. `with_defaults` fills in those that depend on the job."""

    NEED_EVAL_DATASET: ClassVar = (*_OF_EVALUATION, *_OF_THE_BEST)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_train_epochs == 0:
            raise ValueError("--num-train-epochs must be above 0. To look at a run without training, use --dry-run.")
        if not self.dry_run:
            self.refuse(
                ["world_size", "gpu_memory"], "goes with --dry-run. A real run has the GPUs that torchrun gives"
            )
        if self.do_eval is False:
            needing = "load_best_model_at_end", "early_stopping_patience"
            self.refuse(needing, "needs evaluations, which --do-eval false turns off")
        if self.task_settings.ROWS:
            reason = f"does not apply to --task {self.variant}. It is for sft, distill"
            self.refuse(["packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss"], reason)
        if not self.task_settings.ROWS or self.task == "reward":
            self.refuse(["max_prompt_length"], f"does not apply to --task {self.variant}")

    def with_defaults(self, **preferred: Any) -> "TrainSettings":
        """Fills the fields left at None from `preferred`, or else with the defaults of fine-tuning."""
        defaults: dict[str, Any] = {"learning_rate": 2e-5, "warmup_steps": 0, "num_train_epochs": 3}
        if self.lora:
            defaults |= {"lora_r": 16, "learning_rate": 2e-4}
        if self.task not in ("sft", "distill", "reward"):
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
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)} | {"hub_token": None}  # a secret
        for name in ("dataset", "eval_dataset"):
            if not isinstance(values[name], str | None):
                values[name] = _ROWS
        for name in ("reward", "tools"):
            values[name] = [item if isinstance(item, str) else _FUNCTION for item in getattr(self, name)]
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
