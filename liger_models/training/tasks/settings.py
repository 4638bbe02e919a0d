"""Each task's own settings. The fields of its class are the flags that it takes, with their defaults."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

RowKind = Literal["pairs", "labelled", "prompts"]
SMOOTHED = ("sigmoid", "robust", "exo_pair")  # the pair losses that have label smoothing
SAMPLER_WEIGHT_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
_UNSMOOTHED = ("hinge", "ipo", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "discopop", "sft")


@dataclass(frozen=True)
class TaskSettings:
    """Supervised fine-tuning has no settings of its own."""

    ROWS: ClassVar[RowKind | None] = None  # None: any that fine-tuning takes
    LOSS_TYPES: ClassVar[tuple[str, ...]] = ()

    def unused(self) -> dict[str, str]:
        """The settings that others leave without effect, each with the reason."""
        return {}


@dataclass(frozen=True)
class PreferenceSettings(TaskSettings):
    """ORPO has no more than these."""

    ROWS: ClassVar[RowKind] = "pairs"
    beta: float = 0.1

    def __post_init__(self) -> None:
        if self.beta == 0:
            raise ValueError("--beta must be above 0 for a preference task.")


@dataclass(frozen=True)
class DPOSettings(PreferenceSettings):
    LOSS_TYPES = (*SMOOTHED, *_UNSMOOTHED)
    ref_model: str | None = None
    loss_type: tuple[str, ...] = ("sigmoid",)
    loss_weights: tuple[float, ...] = ()
    label_smoothing: float = 0.0


@dataclass(frozen=True)
class CPOSettings(PreferenceSettings):
    LOSS_TYPES = ("sigmoid", "hinge", "ipo")
    loss_type: tuple[str, ...] = ("sigmoid",)
    label_smoothing: float = 0.0
    cpo_alpha: float = 1.0


@dataclass(frozen=True)
class SimPOSettings(PreferenceSettings):
    simpo_gamma: float = 0.5
    label_smoothing: float = 0.0
    cpo_alpha: float = 0.0


@dataclass(frozen=True)
class KTOSettings(PreferenceSettings):
    ROWS, LOSS_TYPES = "labelled", ("kto", "apo_zero_unpaired")
    ref_model: str | None = None
    loss_type: tuple[str, ...] = ("kto",)
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0


@dataclass(frozen=True)
class RewardSettings(TaskSettings):
    ROWS = "pairs"
    center_rewards_coefficient: float = 0.0


@dataclass(frozen=True)
class SamplingSettings(TaskSettings):
    ROWS = "prompts"
    max_completion_length: int = 512
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class GRPOSettings(SamplingSettings):
    LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo")
    reward: tuple[str | Callable[..., Any], ...] = ()
    reward_weights: tuple[float, ...] = ()
    rewards_see_reasoning: bool = False
    scale_rewards: str = "group"
    num_generations: int = 8
    num_iterations: int = 1
    loss_type: tuple[str, ...] = ("dapo",)
    epsilon: float = 0.2
    epsilon_high: float | None = None  # None: as epsilon; for cispo, 5
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    importance_sampling_level: str = "token"
    vllm_importance_sampling_correction: bool = True
    # Not TRL's sequence_mask: a sequence's weight multiplies its tokens' rounding errors, so it drops long answers.
    vllm_importance_sampling_mode: str = "token_truncate"
    vllm_importance_sampling_clip_min: float = 0.0
    vllm_importance_sampling_clip_max: float = 3.0
    beta: float = 0.0
    ref_model: str | None = None
    use_bias_correction_kl: bool = True
    mask_truncated_completions: bool = False
    log_completions: bool = False
    tools: tuple[str | Callable[..., Any], ...] = ()
    max_tool_calling_iterations: int | None = None  # None: until max_completion_length

    def __post_init__(self) -> None:
        if not self.reward:
            raise ValueError("--task grpo needs a reward function: add --reward FILE.py:FUNCTION.")
        if self.vllm_importance_sampling_clip_min >= self.vllm_importance_sampling_clip_max:
            raise ValueError("--vllm-importance-sampling-clip-min must be below --vllm-importance-sampling-clip-max.")

    @property
    def upper_epsilon(self) -> float | None:
        """None leaves CISPO's cap, which is no distance from 1, to the loss."""
        return self.epsilon if self.epsilon_high is None and self.loss_type != ("cispo",) else self.epsilon_high

    def unused(self) -> dict[str, str]:
        found, kind = dict[str, str](), self.loss_type[0]
        if not self.beta:
            reason = "is for the KL penalty, which is off: add a --beta above 0"
            found |= dict.fromkeys(["ref_model", "use_bias_correction_kl"], reason)
        if not self.vllm_importance_sampling_correction:
            names = [f"vllm_importance_sampling_{end}" for end in ("mode", "clip_min", "clip_max")]
            found |= dict.fromkeys(names, "has no effect without --vllm-importance-sampling-correction")
        if not self.tools:
            found["max_tool_calling_iterations"] = "needs --tools"
        names = ["epsilon", "epsilon_high"] if kind == "sapo" else ["sapo_temperature_pos", "sapo_temperature_neg"]
        return found | dict.fromkeys(names + ["epsilon"] * (kind == "cispo"), f"has no effect on --loss-type {kind}")


@dataclass(frozen=True)
class TeacherSettings(TaskSettings):
    """What both kinds of distillation have."""

    LOSS_TYPES = ("jsd", "cosine")
    teacher: str | None = None
    teacher_model_revision: str | None = None
    lmbda: float = 0
    loss_type: tuple[str, ...] = ("jsd",)
    beta: float = 0.5
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if self.teacher is None:
            raise ValueError("--task distill needs a model to learn from: add --teacher.")
        if self.lmbda not in (0, 1):
            raise ValueError(f"--lmbda takes 0 (the data's tokens) or 1 (the student's answers), not {self.lmbda}.")
        if self.beta > 1:
            raise ValueError(f"--beta of --task distill must be between 0 and 1, not {self.beta}.")

    def unused(self) -> dict[str, str]:
        names = ["beta"] if self.lmbda else ["beta", "temperature"]
        return dict.fromkeys(names, "has no effect on --loss-type cosine") if self.loss_type == ("cosine",) else {}


@dataclass(frozen=True)
class DistillSettings(TeacherSettings):
    weight_soft_loss: float = 1.0
    weight_hard_loss: float = 0.0


@dataclass(frozen=True)
class OnPolicyDistillSettings(TeacherSettings, SamplingSettings):
    """Distillation on the student's own answers."""


ON_POLICY = "distill --lmbda 1"
TASKS: dict[str, type[TaskSettings]] = {
    "sft": TaskSettings,
    "dpo": DPOSettings,
    "orpo": PreferenceSettings,
    "cpo": CPOSettings,
    "simpo": SimPOSettings,
    "kto": KTOSettings,
    "reward": RewardSettings,
    "grpo": GRPOSettings,
    "distill": DistillSettings,
    ON_POLICY: OnPolicyDistillSettings,
}
