"""The flags that say where a run writes, and when it saves, evaluates and logs."""

from dataclasses import dataclass, field

from liger_models.options import Options, option

_STRATEGIES = ("steps", "epoch", "no")
_HUB_STRATEGIES = ("end", "every_save", "checkpoint", "all_checkpoints")


@dataclass(frozen=True)
class OutputSettings(Options):
    output_dir: str | None = option(None, "default: a new folder under runs/", group="output", resume="free")
    overwrite_output_dir: bool = option(False, "replace an earlier run in --output-dir", resume="free")
    resume_from_checkpoint: bool | str = option(
        False, "a checkpoint or a run's folder; with no value, the latest in --output-dir", resume="free"
    )
    ignore_data_skip: bool = option(False, "resume the weights and the optimizer on changed data", resume="free")
    save_strategy: str = option("steps", "when to save checkpoints", choices=_STRATEGIES, resume="free")
    save_steps: float = option(500, "steps between checkpoints; 0 saves only if interrupted", least=0, resume="free")
    save_total_limit: int | None = option(None, "keep this many: the best and the latest", least=1, resume="free")
    save_only_model: bool = option(False, "no optimizer in checkpoints, unless the run is interrupted", resume="free")
    logging_steps: float = option(10, "steps between lines of metrics", least=0, resume="free")
    eval_strategy: str = option("steps", "when to evaluate", choices=_STRATEGIES, resume="free")
    eval_steps: float = option(0.25, "steps between evaluations, or a fraction of the run", least=0, resume="free")
    metric_for_best_model: str | None = option(None, "default: loss; grpo: reward", resume="free")
    greater_is_better: bool | None = option(None, "default: unless the metric's name ends in loss", resume="free")
    load_best_model_at_end: bool = option(False, "export the best evaluated weights, not the last", resume="free")
    early_stopping_patience: int | None = option(
        None, "stop after this many evaluations in a row without a new best", least=1, resume="free"
    )
    report_to: tuple[str, ...] = option(
        (), "where else to send the metrics", choices=("tensorboard", "wandb", "none"), resume="free"
    )
    run_name: str | None = option(None, "in W&B, and of a new folder; default: the folder's name", resume="free")
    wandb_project: str | None = option(None, "default: $WANDB_PROJECT", resume="free")
    wandb_entity: str | None = option(None, "default: $WANDB_ENTITY", resume="free")
    wandb_run_group: str | None = option(None, "default: $WANDB_RUN_GROUP", resume="free")
    dry_run: bool = option(False, "show the data and predict GPU memory, without loading weights", resume="free")

    # The hub_* and wandb_* settings are never refused, so that one flag can turn off what a config file turns on.
    push_to_hub: bool = option(False, "upload the model to the Hugging Face Hub", group="Hub", resume="free")
    hub_model_id: str | None = option(None, "the repository; default: the name of --output-dir", resume="free")
    hub_strategy: str = option("every_save", "what to push during the run", choices=_HUB_STRATEGIES, resume="free")
    hub_always_push: bool = option(False, "wait for the last upload, and never skip a save", resume="free")
    hub_private_repo: bool | None = option(None, "only false allows a public repository", resume="free")
    hub_revision: str | None = option(None, "the branch to push to", resume="free")
    hub_token: str | None = field(
        default=None,
        repr=False,
        metadata={"help": "never recorded; default: that of `hf auth login`", "resume": "free"},
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_strategy == "no":
            needing = "load_best_model_at_end", "early_stopping_patience"
            self.refuse(needing, "needs evaluations, which --eval-strategy no turns off")
        if self.eval_strategy != "steps":
            self.refuse(["eval_steps"], f"has no effect with --eval-strategy {self.eval_strategy}")
        if self.save_strategy != "steps":
            self.refuse(["save_steps"], f"has no effect with --save-strategy {self.save_strategy}")
