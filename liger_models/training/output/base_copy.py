"""An adapter must outlive the training checkpoint that it is trained on, so its run keeps a copy of that model."""

from dataclasses import replace
from pathlib import Path

from liger_models.loading import from_hub
from liger_models.model import Model
from liger_models.training.parallel import Ranks
from liger_models.weights import runs
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source


def is_needed(model: Model) -> bool:
    return bool(model.lora and model.name_or_path and Path(model.name_or_path, runs.STATE_FILE).exists())


def keep(run: Path, model: Model, ranks: Ranks) -> None:
    """If the base is a checkpoint, saves its model in the run's folder, and has the adapter cite that."""
    if not is_needed(model):
        return
    base, origin = model.name_or_path, model.origin
    assert base and origin and origin.fingerprint
    copy = run.absolute() / f"base-{origin.fingerprint[:8]}"

    def write() -> str:
        if not runs.holds_a_model(copy):
            from_hub(base, dtype="auto", device="cpu").save_pretrained(copy)
            ranks.say(f"Saved the base to {copy}, so that the adapter does not depend on {base} being kept.")
        return Checkpoint(Source(copy)).fingerprint

    model.origin = replace(origin, base=str(copy), fingerprint=ranks.on_first(write))
    model.name_or_path = str(copy)
