"""What a training run can be told. Each field is a flag of the command and a keyword of `train`."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, ClassVar

from liger_models.options import check_option, flag, option
from liger_models.training.tasks.flags import FLAGS, ON_POLICY, TASKS, tasks_with

Rows = Iterable[Mapping[str, Any]]
ROW_LENGTH = 1024  # without --max-length, plain text is split and packed rows are filled at this many tokens
IN_PYTHON = _ROWS, _FUNCTION = "<rows given in Python>", "<function given in Python>"  # as they are recorded
_STRATEGIES = ("steps", "epoch", "no")
_NEED_ADAPTER = ("lora_alpha", "lora_dropout", "lora_target_modules", "merge_lora")
_NEED_EVALUATION = ("load_best_model_at_end", "metric_for_best_model", "greater_is_better", "early_stopping_patience")


@dataclass(frozen=True)
class Settings:
    """The settings of a training run, under TRL's names. `with_defaults` fills in those that depend on the job."""

    NEED_EVAL_DATASET: ClassVar = ("eval_steps", "dataset_test_split", "per_device_eval_batch_size", *_NEED_EVALUATION)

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

    max_steps: int | None = option(None, "optimizer steps, in place of --num-train-epochs", least=1, group="optimizer")
    num_train_epochs: float | None = option(None, "passes over the data; default: 3", least=0, most=10**9)
    per_device_train_batch_size: int = option(8, "examples in a batch; with --packing, rows", least=1, resume="free")
    per_device_eval_batch_size: int | None = option(None, "default: as in training", least=1, resume="free")
    gradient_accumulation_steps: int = option(1, "batches in a step", least=1, resume="free")
    max_tokens_per_micro_batch: int | None = option(
        None, "split a batch that has more tokens; default: the most that fit in memory", least=1, resume="free"
    )
    learning_rate: float | None = option(None, "default: 2e-5; 2e-4 with LoRA; 3e-4 from scratch", least=0)
    lr_scheduler_type: str = option(
        "linear", "the rate after warm-up", choices=("linear", "cosine", "constant", "constant_with_warmup")
    )
    warmup_steps: float | None = option(None, "steps, or below 1 a share of the run; default: 0", least=0)
    weight_decay: float = option(0.0, "never applied to norms and biases", least=0)
    adam_beta1: float = option(0.9, "the decay of AdamW's first moment", least=0, below=1)
    adam_beta2: float = option(0.999, "the decay of AdamW's second moment", least=0, below=1)
    adam_epsilon: float = option(1e-8, "added to AdamW's denominator", least=1e-30)
    max_grad_norm: float | None = option(
        None, "clip the gradient to this norm; 0 does not clip; default: 1, but see --low-memory", least=0
    )
    shared_grad_norm: float | None = option(
        None, "with --low-memory: clip each matrix to its share of this norm; 0 does not; default: 1", least=0
    )
    master_weights: bool = option(False, "keep fp32 weights and moments beside bf16 weights", resume="error")
    low_memory: bool = option(
        False, "8-bit moments, more recomputation, offloading, and updates inside backward", resume="error"
    )
    activation_offloading: bool | None = option(
        None, "keep each layer's input in host memory; default: with --low-memory", resume="free"
    )
    fp8: bool = option(False, "multiply the decoder's projections in FP8, on Hopper and later GPUs")
    gradient_checkpointing: bool | int | None = option(
        None, "layers to recompute: true (all), false, a number, or auto (the least that fits)", least=0, resume="free"
    )
    cuda_graphs: bool = option(True, "replay the layers as CUDA graphs where that is faster and fits", resume="free")
    seed: int = option(42, "for new weights, data order, dropout and rounding", least=0, below=2**32, resume="error")

    use_peft: bool = option(
        False,
        "train a LoRA adapter; --lora-r and --load-in-4bit imply it; --no-use-peft overrides this group in --config",
        implied_by=("lora_r", "load_in_4bit"),
        needed_by=_NEED_ADAPTER,
        group="LoRA",
    )
    lora_r: int | None = option(None, "the adapter's rank; default: 16", least=1, most=2**17, resume="error")
    lora_alpha: float | None = option(None, "the update is scaled by alpha / rank", least=0, resume="error")
    lora_dropout: float = option(0.0, "dropout on the adapter's input", least=0, below=1)
    lora_target_modules: tuple[str, ...] = option((), "default: all projections and experts", resume="error")
    train_special_tokens: bool = option(
        True, "also train the rows of special tokens that the head cannot tell apart", resume="error"
    )
    load_in_4bit: bool = option(False, "QLoRA: hold the frozen weights in 4 bits", resume="error")
    merge_lora: bool = option(False, "also write the merged model, to OUTPUT_DIR/merged", resume="free")

    task: str = option("sft", "what to train for", choices=TASKS, group="post-training", resume="error")
    beta: float | None = option(None, "preferences: the rewards' scale; grpo: the KL penalty; distill: JSD's", least=0)
    loss_type: tuple[str, ...] = option((), "dpo (one or several), cpo, kto, grpo, distill: the variant of the loss")
    loss_weights: tuple[float, ...] = option((), "dpo: a weight for each --loss-type; default: 1")
    label_smoothing: float | None = option(None, "dpo, cpo, simpo: the share of swapped pairs", least=0, below=0.5)
    ref_model: str | None = option(None, "dpo, kto, grpo: the reference; default: --model as it starts")
    cpo_alpha: float | None = option(None, "the weight of the chosen answer's loss; cpo: 1; simpo: 0", least=0)
    simpo_gamma: float | None = option(None, "simpo: the margin to reach; default: 0.5", least=0)
    desirable_weight: float | None = option(None, "kto: of answers labelled true; default: 1", least=0)
    undesirable_weight: float | None = option(None, "kto: of answers labelled false; default: 1", least=0)

    reward: tuple[str | Callable[..., Any], ...] = option(
        (), "one or several FILE.py:FUNCTION or MODULE:FUNCTION", alias="reward_funcs", verbatim=True, group="GRPO"
    )
    reward_weights: tuple[float, ...] = option((), "a weight for each --reward; default: 1")
    scale_rewards: str | None = option(None, "whose spread divides advantages", choices=("group", "batch", "none"))
    num_generations: int | None = option(None, "completions of each prompt; default: 8", least=2, resume="error")
    num_iterations: int | None = option(None, "steps on the same completions; default: 1", least=1, resume="error")
    epsilon: float | None = option(None, "clip the probability ratio this far from 1; default: 0.2", least=0)
    epsilon_high: float | None = option(None, "the same above 1; default: --epsilon", least=0)
    importance_sampling_level: str | None = option(None, "what has a ratio", choices=("token", "sequence"))
    use_bias_correction_kl: bool | None = option(None, "weigh the KL penalty by the ratio; default: true")
    mask_truncated_completions: bool | None = option(None, "skip completions that did not end", resume="error")
    log_completions: bool | None = option(None, "print one prompt's completions at each logged step", resume="free")

    teacher: str | None = option(None, "a Hub id or a folder", alias="teacher_model_name_or_path", group="distillation")
    teacher_model_revision: str | None = option(None, "a branch, tag or commit on the Hub")
    lmbda: float | None = option(None, "0: on the data's tokens; 1: on the student's answers", resume="error")
    weight_soft_loss: float | None = option(None, "of the distance from the teacher; default: 1", least=0)
    weight_hard_loss: float | None = option(None, "of the cross-entropy with the data; default: 0", least=0)

    max_completion_length: int | None = option(None, "default: 512", least=1, group="sampling (grpo and --lmbda 1)")
    temperature: float | None = option(None, "of the samples and the loss, also in --lmbda 0; default: 1", least=0)
    top_k: int | None = option(None, "sample among this many tokens; default: 0, which is all", least=0)
    top_p: float | None = option(None, "sample within this much probability; default: 1", least=0, most=1)
    min_p: float | None = option(None, "skip tokens below this share of the likeliest; default: 0", least=0, most=1)
    repetition_penalty: float | None = option(None, "default: 1, which is none", least=0)

    output_dir: str | None = option(None, "default: a new folder under runs/", group="output", resume="free")
    overwrite_output_dir: bool = option(False, "replace an earlier run in --output-dir", resume="free")
    resume_from_checkpoint: bool | str = option(
        False, "a checkpoint or a run's folder; with no value, the latest in --output-dir", resume="free"
    )
    ignore_data_skip: bool = option(False, "resume the weights and the optimizer on changed data", resume="free")
    save_strategy: str = option("steps", "when to save checkpoints", choices=_STRATEGIES, resume="free")
    save_steps: float = option(500, "steps between checkpoints; 0 saves only if interrupted", least=0, resume="free")
    save_total_limit: int | None = option(None, "keep this many: the best and the latest", least=1, resume="free")
    logging_steps: float = option(10, "steps between lines of metrics", least=0, resume="free")
    eval_strategy: str = option("steps", "when to evaluate on --eval-dataset", choices=_STRATEGIES, resume="free")
    eval_steps: float = option(0.25, "steps between evaluations; below 1, a share of the run", least=0, resume="free")
    metric_for_best_model: str | None = option(None, "default: loss; grpo: reward", resume="free")
    greater_is_better: bool | None = option(None, "default: unless the metric's name ends in loss", resume="free")
    load_best_model_at_end: bool = option(False, "export the best evaluated weights, not the last", resume="free")
    early_stopping_patience: int | None = option(
        None, "stop after this many evaluations in a row without a new best", least=1, resume="free"
    )
    report_to: tuple[str, ...] = option(
        (), "where else to send the metrics", choices=("tensorboard", "wandb", "none"), resume="free"
    )
    dry_run: bool = option(False, "show the data and predict GPU memory, without loading weights", resume="free")

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            elif spec.name == "chat_template_kwargs" and isinstance(value, Mapping):
                value = json.dumps(dict(value))
            elif isinstance(spec.default, tuple):
                value = (value,) if isinstance(value, str | float | int) or callable(value) else tuple(value or ())
                value = _numbers(spec.name, value) if spec.type == tuple[float, ...] else value
            object.__setattr__(self, spec.name, value)
            check_option(spec.name, value, spec.metadata)
        for name in ("warmup_steps", "save_steps", "logging_steps", "eval_steps"):
            if (steps := getattr(self, name) or 0) > 1 and steps % 1:
                raise ValueError(f"{flag(name)} is a whole number of steps or a share below 1, not {steps}.")
        if self.num_train_epochs == 0:
            raise ValueError("--num-train-epochs must be above 0. To look at a run without training, use --dry-run.")
        for name in _NEED_ADAPTER:
            if getattr(self, name) and not self.lora:
                raise ValueError(f"{flag(name)} needs an adapter: add --use-peft.")
        for name in self.NEED_EVAL_DATASET:
            if self.eval_dataset is None and getattr(self, name) != getattr(Settings, name):
                raise ValueError(f"{flag(name)} needs data to evaluate on: add --eval-dataset.")
        if self.eval_dataset is None and self.eval_strategy == "epoch":
            raise ValueError("--eval-strategy needs data to evaluate on: add --eval-dataset.")
        for name in ("load_best_model_at_end", "early_stopping_patience"):
            if getattr(self, name) and self.eval_strategy == "no":
                raise ValueError(f"{flag(name)} needs evaluations, which --eval-strategy no turns off.")
        for name in ("dataset", "eval_dataset"):
            if isinstance(getattr(self, name), str) and not getattr(self, name).strip():
                raise ValueError(f"{flag(name)} is empty. Give it a file, a folder or a Hub data set.")
        for strategy, name in (("save_strategy", "save_steps"), ("eval_strategy", "eval_steps")):
            if getattr(self, strategy) != "steps" and getattr(self, name) != getattr(Settings, name):
                raise ValueError(f"{flag(name)} has no effect with {flag(strategy)} {getattr(self, strategy)}.")
        if self.dataset_text_field and self.variant not in ("sft", "distill"):
            raise ValueError(f"--dataset-text-field does not apply to --task {self.variant}. It is for sft, distill.")
        if self.lmbda not in (None, 0, 1):
            raise ValueError(f"--lmbda takes 0 (the data's tokens) or 1 (the student's answers), not {self.lmbda}.")
        for name, value in vars(self).items():
            if (tasks := tasks_with(name)) and name not in FLAGS[self.variant] and value not in (None, ()):
                raise ValueError(f"{flag(name)} does not apply to --task {self.variant}. It is for {', '.join(tasks)}.")

    @property
    def variant(self) -> str:
        """The task's key in `FLAGS`."""
        return ON_POLICY if self.task == "distill" and self.lmbda else self.task

    @property
    def lora(self) -> bool:
        return self.use_peft or self.load_in_4bit or self.lora_r is not None

    def with_defaults(self, **preferred: Any) -> "Settings":
        """Fills the fields left at None from `preferred`, or else with the defaults of fine-tuning."""
        defaults: dict[str, Any] = {"learning_rate": 2e-5, "warmup_steps": 0, "num_train_epochs": 3}
        if self.lora:
            defaults |= {"lora_r": 16, "learning_rate": 2e-4}
        if self.task not in ("sft", "distill"):
            defaults["learning_rate"] = 1e-5 if self.lora else 1e-6
        if self.from_scratch:
            defaults["learning_rate"] = 3e-4
        defaults |= FLAGS[self.variant]
        if "packing" in defaults:
            defaults["packing"] = self.from_scratch
        defaults |= {name: value for name, value in preferred.items() if name in defaults or not tasks_with(name)}
        if self.num_train_epochs is not None:
            defaults.pop("max_steps", None)
        if self.max_steps or "max_steps" in defaults:
            del defaults["num_train_epochs"]
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) in (None, ())})

    def given(self) -> dict[str, Any]:
        """The fields that do not have their default."""
        plain = str | int | float | tuple | None  # a table of rows cannot be compared
        values = ((spec, getattr(self, spec.name)) for spec in fields(self))
        return {spec.name: value for spec, value in values if not (isinstance(value, plain) and value == spec.default)}

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON holds them, and as `--config` reads them."""
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        for name in ("dataset", "eval_dataset"):
            if not isinstance(values[name], str | None):
                values[name] = _ROWS
        values["reward"] = [item if isinstance(item, str) else _FUNCTION for item in self.reward]
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _numbers(name: str, values: tuple[Any, ...]) -> tuple[float, ...]:
    try:
        if all(math.isfinite(float(value)) for value in values):
            return tuple(map(float, values))
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{flag(name)} takes numbers, not {' '.join(map(str, values))}.")
