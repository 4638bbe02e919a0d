"""The flags of the optimizer and its schedule."""

from dataclasses import dataclass

from liger_models.options import Options, option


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
