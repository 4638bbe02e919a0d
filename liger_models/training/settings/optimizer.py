"""The flags of the optimizer and its schedule."""

import math
from dataclasses import dataclass
from typing import Any

from liger_models.options import Options, json_object, option, suggest

# transformers' names. They differ in their kernels and in paging, not in their mathematics, so all run our AdamW.
ADAMW_8BIT = ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit")
ADAMW = (
    *("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused"),
    *("adamw_apex_fused", "adamw_hf", "adamw_anyprecision", "paged_adamw_32bit"),
)

_FLOOR = {"num_cycles": 0.5, "min_lr": None, "min_lr_rate": None}
# transformers' schedulers that follow the step, with the keys of `lr_scheduler_kwargs` and their defaults.
SCHEDULERS: dict[str, dict[str, Any]] = {
    "linear": {},
    "cosine": {"num_cycles": 0.5},
    "constant": {},
    "constant_with_warmup": {},
    "cosine_with_restarts": {"num_cycles": 1},
    "cosine_with_min_lr": _FLOOR,
    "cosine_warmup_with_min_lr": _FLOOR | {"warmup_lr_rate": None},
    "polynomial": {"lr_end": 1e-7, "power": 1.0},
    "inverse_sqrt": {"timescale": None},
    "warmup_stable_decay": {
        "num_decay_steps": None,
        "num_stable_steps": None,
        "warmup_type": "linear",
        "decay_type": "cosine",
        "min_lr_ratio": 0.0,
        "num_cycles": 0.5,
    },
}
_RAMPS = ("linear", "cosine", "1-sqrt")


@dataclass(frozen=True)
class OptimizerSettings(Options):
    max_steps: int | None = option(None, "optimizer steps, in place of --num-train-epochs", least=1, group="optimizer")
    num_train_epochs: float | None = option(None, "passes over the data; default: 3", least=0, most=10**9)
    learning_rate: float | None = option(None, "default: 2e-5; 2e-4 with LoRA; 3e-4 from scratch", least=0)
    lr_scheduler_type: str = option("linear", "the rate after warm-up", choices=tuple(SCHEDULERS))
    lr_scheduler_kwargs: str | None = option(None, """the scheduler's options, as '{"min_lr_rate": 0.1}'""")
    warmup_steps: float | None = option(None, "steps, or below 1 a fraction of the run; default: 0", least=0)
    optim: str = option("adamw_torch", "transformers' AdamWs, such as adamw_8bit; or rmsprop", resume="error")
    weight_decay: float = option(0.0, "never applied to norms and biases", least=0)
    adam_beta1: float = option(0.9, "the decay of AdamW's first moment", least=0, below=1)
    adam_beta2: float = option(0.999, "the decay of AdamW's second moment", least=0, below=1)
    adam_epsilon: float = option(1e-8, "added to AdamW's denominator", least=1e-30)
    master_weights: bool = option(False, "keep fp32 weights and moments beside bf16 weights", resume="error")
    neftune_noise_alpha: float | None = option(None, "NEFTune: add noise to the embeddings; 5 is usual", least=0)

    def __post_init__(self) -> None:
        if self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            raise ValueError(
                f"--lr-scheduler-type {self.lr_scheduler_type} follows a metric, but here the rate follows from the "
                "step alone, so that a run resumes exactly. Use another, with --early-stopping-patience."
            )
        super().__post_init__()
        if self.optim == "rmsprop":
            self.refuse(["weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"], "is for AdamW, not for rmsprop")
        elif self.optim not in ADAMW + ADAMW_8BIT:
            raise ValueError(
                f"--optim {self.optim}: the update is one fused kernel, which computes rmsprop, and AdamW with moments "
                "in the weights' dtype (adamw_torch) or in 8 bits (adamw_8bit). --low-memory saves more memory."
            )
        if self.master_weights and self.has_8bit_optim:
            raise ValueError(f"--master-weights keeps moments in 32 bits, and --optim {self.optim} in 8. Choose one.")
        self.scheduler_options()

    @property
    def has_8bit_optim(self) -> bool:
        return self.optim in ADAMW_8BIT

    def scheduler_options(self) -> dict[str, Any]:
        """`lr_scheduler_kwargs`, checked, with the defaults of the keys that it leaves out."""
        name, given = self.lr_scheduler_type, json_object("lr_scheduler_kwargs", self.lr_scheduler_kwargs)
        known = SCHEDULERS[name]
        if unknown := sorted(given.keys() - known.keys()):
            takes = f"It takes {', '.join(known) or 'none'}.{suggest(unknown[0], known)}"
            raise ValueError(f"--lr-scheduler-kwargs: the {name} scheduler has no option {unknown[0]}. {takes}")
        options = known | {key: _scheduler_value(key, value) for key, value in given.items() if value is not None}
        if "min_lr" in options and (options["min_lr"] is None) == (options["min_lr_rate"] is None):
            raise ValueError(f"--lr-scheduler-kwargs: the {name} scheduler needs either min_lr or min_lr_rate.")
        if options.get("num_decay_steps", 0) is None:
            raise ValueError(f"--lr-scheduler-kwargs: the {name} scheduler needs num_decay_steps.")
        for key in options.keys() & {"min_lr", "lr_end"}:
            if self.learning_rate and (options[key] or 0) > self.learning_rate:
                raise ValueError(f"--lr-scheduler-kwargs: {key} is {options[key]}, which is above --learning-rate.")
        return options


def _scheduler_value(key: str, value: Any) -> Any:
    if key.endswith("_type"):
        if value not in _RAMPS:
            raise ValueError(f"--lr-scheduler-kwargs: {key} takes one of {', '.join(_RAMPS)}, not {value!r}.")
        return value
    least = int(key == "timescale")
    try:
        if least <= (number := float(value)) < math.inf:  # YAML reads 1e-6 as text
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"--lr-scheduler-kwargs: {key} must be a number of at least {least}, not {value!r}.")
