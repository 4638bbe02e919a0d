"""The flags of all tasks together. One that is left out takes its default from the task's own settings."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from liger_models.options import Options, flag, option
from liger_models.training.tasks.settings import ON_POLICY, SAMPLER_WEIGHT_MODES, SMOOTHED, TASKS, TaskSettings

_NAMES = tuple(name for name in TASKS if name != ON_POLICY)
_POSITIVE = ("temperature", "repetition_penalty", "weight_soft_loss", "sapo_temperature_pos", "sapo_temperature_neg")


@dataclass(frozen=True)
class TaskFlags(Options):
    task: str = option("sft", "what to train for", choices=_NAMES, group="post-training", resume="error")
    beta: float | None = option(None, "preferences: the rewards' scale; grpo: the KL penalty; distill: JSD's", least=0)
    loss_type: tuple[str, ...] = option((), "dpo (one or several), cpo, kto, grpo, distill: the variant of the loss")
    loss_weights: tuple[float, ...] = option((), "dpo: a weight for each --loss-type; default: 1")
    label_smoothing: float | None = option(None, "dpo, cpo, simpo: fraction of swapped pairs", least=0, below=0.5)
    ref_model: str | None = option(None, "dpo, kto, grpo: the reference; default: --model as it starts")
    cpo_alpha: float | None = option(None, "the weight of the chosen answer's loss; cpo: 1; simpo: 0", least=0)
    simpo_gamma: float | None = option(None, "simpo: the margin to reach; default: 0.5", least=0)
    desirable_weight: float | None = option(None, "kto: of answers labelled true; default: 1", least=0)
    undesirable_weight: float | None = option(None, "kto: of answers labelled false; default: 1", least=0)
    center_rewards_coefficient: float | None = option(None, "reward: pulls scores towards 0; default: 0", least=0)

    reward: tuple[str | Callable[..., Any], ...] = option(
        (), "FILE.py:FUNCTION, MODULE:FUNCTION or a reward model", alias="reward_funcs", verbatim=True, group="GRPO"
    )
    reward_weights: tuple[float, ...] = option((), "a weight for each --reward; default: 1")
    rewards_see_reasoning: bool = option(False, "give rewards the whole reply as `content`, with its <think> tags")
    scale_rewards: str | None = option(None, "whose spread divides advantages", choices=("group", "batch", "none"))
    num_generations: int | None = option(None, "completions of each prompt; default: 8", least=2, resume="error")
    num_iterations: int | None = option(None, "steps on the same completions; default: 1", least=1, resume="error")
    epsilon: float | None = option(None, "clip the probability ratio this far from 1; default: 0.2", least=0)
    epsilon_high: float | None = option(None, "the same above 1; default: --epsilon; cispo: the cap, 5", least=0)
    sapo_temperature_pos: float | None = option(None, "sapo: for positive advantages; default: 1", least=0)
    sapo_temperature_neg: float | None = option(None, "sapo: for the others; default: 1.05", least=0)
    importance_sampling_level: str | None = option(None, "what has a ratio", choices=("token", "sequence"))
    vllm_importance_sampling_correction: bool | None = option(
        None, "weigh the loss by the trainer's probability over the sampler's; default: true"
    )
    vllm_importance_sampling_mode: str | None = option(
        None, "what has such a weight, and its fate out of range; default: token_truncate", choices=SAMPLER_WEIGHT_MODES
    )
    vllm_importance_sampling_clip_min: float | None = option(None, "the range's lower end; default: 0", least=0)
    vllm_importance_sampling_clip_max: float | None = option(
        None, "its upper end; default: 3", least=0, alias="vllm_importance_sampling_cap"
    )
    use_bias_correction_kl: bool | None = option(None, "weigh the KL penalty by the ratio; default: true")
    mask_truncated_completions: bool | None = option(None, "skip completions that did not end", resume="error")
    log_completions: bool | None = option(None, "print one prompt's completions at each logged step", resume="free")
    tools: tuple[str | Callable[..., Any], ...] = option(
        (), "functions that the model may call: FILE.py:FUNCTION or MODULE:FUNCTION", verbatim=True
    )
    max_tool_calling_iterations: int | None = option(None, "rounds of calls in a completion; default: any", least=0)

    teacher: str | None = option(None, "a Hub id or a folder", alias="teacher_model_name_or_path", group="distillation")
    teacher_model_revision: str | None = option(None, "a branch, tag or commit on the Hub")
    lmbda: float | None = option(None, "0: on the data's tokens; 1: on the student's answers", resume="error")
    weight_soft_loss: float | None = option(None, "of the distance from the teacher; default: 1", least=0)
    weight_hard_loss: float | None = option(None, "of the cross-entropy with the data; default: 0", least=0)

    max_completion_length: int | None = option(None, "default: 512", least=1, group="sampling (grpo and --lmbda 1)")
    temperature: float | None = option(None, "of the samples and the loss, also in --lmbda 0; default: 1", least=0)
    top_k: int | None = option(None, "sample among this many tokens; default: 0, which is all", least=0)
    top_p: float | None = option(None, "sample within this much probability; default: 1", least=0, most=1)
    min_p: float | None = option(None, "skip tokens below this times the likeliest; default: 0", least=0, most=1)
    repetition_penalty: float | None = option(None, "default: 1, which is none", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for spec in fields(TaskFlags)[1:]:
            tasks = [name for name, settings in TASKS.items() if hasattr(settings, spec.name)]
            if self.variant not in tasks:
                self.refuse([spec.name], f"does not apply to --task {self.variant}. It is for {', '.join(tasks)}")
        for name, reason in self.task_settings.unused().items():
            self.refuse([name], reason)
        for name in _POSITIVE:
            if getattr(self, name) == 0:
                raise ValueError(f"{flag(name)} must be above 0.")
        for name, weighed in ("loss_weights", "loss_type"), ("reward_weights", "reward"):
            given, wanted = len(getattr(self, name)), len(getattr(self.task_settings, weighed, ()))
            if given and given != wanted:
                raise ValueError(f"{flag(name)} has {given} values, but {flag(weighed)} has {wanted}.")
        self._check_loss_type()

    def _check_loss_type(self) -> None:
        kinds, known = self.loss_type, self.task_settings.LOSS_TYPES
        for kind in set(kinds) - set(known):
            hint = " Use --task simpo." if kind == "simpo" else ""
            raise ValueError(f"--loss-type of {self.task} takes one of {', '.join(known)}, not {kind!r}.{hint}")
        if len(kinds) > 1 and self.task != "dpo":
            raise ValueError(f"--task {self.task} takes one --loss-type, not {len(kinds)}.")
        if self.label_smoothing and kinds and not set(kinds) & set(SMOOTHED):
            raise ValueError(f"--label-smoothing has no effect on --loss-type {' '.join(kinds)}.")
        if "exo_pair" in kinds and not self.label_smoothing:
            raise ValueError("--loss-type exo_pair needs a --label-smoothing above 0, such as 1e-3.")

    @property
    def variant(self) -> str:
        """The task's key in `TASKS`."""
        return ON_POLICY if self.task == "distill" and self.lmbda else self.task

    @property
    def task_settings(self) -> TaskSettings:
        given = {spec.name: getattr(self, spec.name) for spec in fields(TASKS[self.variant])}
        return TASKS[self.variant](**{name: value for name, value in given.items() if value not in (None, ())})

    @property
    def has_reference(self) -> bool:
        return hasattr(self.task_settings, "ref_model") and getattr(self.task_settings, "beta", 0) > 0
