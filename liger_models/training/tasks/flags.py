"""Which flags each task has, with their defaults. A flag that is listed only for other tasks is refused."""

from typing import Any

ON_POLICY = "distill --lmbda 1"  # it takes other data and flags than distillation on the data's own tokens

_SAMPLING = {
    "max_completion_length": 512,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
_TEACHER = {"teacher": None, "teacher_model_revision": None, "lmbda": 0, "loss_type": ("jsd",), "beta": None}

FLAGS: dict[str, dict[str, Any]] = {
    "sft": {"packing": False},
    "dpo": {"ref_model": None, "beta": 0.1, "loss_type": ("sigmoid",), "loss_weights": (), "label_smoothing": 0.0},
    "orpo": {"beta": 0.1},
    "cpo": {"beta": 0.1, "loss_type": ("sigmoid",), "label_smoothing": 0.0, "cpo_alpha": 1.0},
    "simpo": {"beta": 0.1, "simpo_gamma": 0.5, "label_smoothing": 0.0, "cpo_alpha": 0.0},
    "kto": {"ref_model": None, "beta": 0.1, "loss_type": ("kto",), "desirable_weight": 1.0, "undesirable_weight": 1.0},
    "grpo": _SAMPLING
    | {
        "ref_model": None,
        "beta": 0.0,
        "loss_type": ("dapo",),
        "reward": (),
        "reward_weights": (),
        "num_generations": 8,
        "num_iterations": 1,
        "epsilon": 0.2,
        "epsilon_high": None,
        "scale_rewards": "group",
        "importance_sampling_level": "token",
        "mask_truncated_completions": False,
        "use_bias_correction_kl": None,
        "log_completions": False,
    },
    "distill": _TEACHER | {"packing": False, "temperature": None, "weight_soft_loss": 1.0, "weight_hard_loss": 0.0},
    ON_POLICY: _TEACHER | _SAMPLING,
}
TASKS = tuple(name for name in FLAGS if name != ON_POLICY)


def tasks_with(name: str) -> list[str]:
    """The tasks that have the setting `name`; none, if it is common to all."""
    found = [task for task, flags in FLAGS.items() if name in flags]
    return [task for task in found if task != ON_POLICY or "distill" not in found]
