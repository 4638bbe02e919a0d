"""A resumed run loads its frozen weights afresh. A checkpoint records which they were, so that a change is noticed."""

from typing import Any

from liger_models.model import Model
from liger_models.training.job import Job
from liger_models.weights import adapters
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.fingerprint import fingerprint, matches
from liger_models.weights.format_1_tensors import trained_tensors
from liger_models.weights.hub import Source
from liger_models.weights.reading import open_files, open_weights


def record(job: Job, model: Model) -> dict[str, Any]:
    """Of the trained model's frozen part, and of a teacher or reference, where they come from files."""
    found = {}
    if model.name_or_path and model.origin and not all(param.requires_grad for param in model.parameters()):
        found["base"] = {
            "name": model.name_or_path,
            "revision": model.revision,
            "fingerprint": model.origin.fingerprint,
        }
    if job.frozen and job.frozen.source:
        found["beside"] = _identify(job.frozen.source, job.frozen.revision)
    return found


def compare(before: dict[str, Any], now: dict[str, Any], step: int) -> list[str]:
    """Raises if the base has changed. Returns notices of the changes that a run can go on with."""
    notices = []
    for role in sorted(before.keys() & now.keys()):
        old, new = before[role], now[role]
        if matches(old["fingerprint"], new["fingerprint"]):
            continue
        change = f"{new['name']} holds other weights than {old['name']} did"
        if role == "base":
            way_back = f"Add --model-revision {old['revision']}" if old["revision"] else "Restore them"
            raise ValueError(f"Cannot resume from step {step}: {change}. {way_back}, or start a new run.")
        notices.append(f"Note: {change}, so this run differs from an unbroken one.")
    return notices


def _identify(name: str, revision: str | None) -> dict[str, str | None]:
    checkpoint = Checkpoint(source := Source(name, revision))
    if checkpoint.adapter is None:
        found = checkpoint.fingerprint
    elif source.format_1:
        found = fingerprint(checkpoint.tensors | trained_tensors(source.format_1))
    else:
        base = checkpoint.tensors if checkpoint.source.format_1 else open_weights(checkpoint.source)
        found = fingerprint(base | open_files([source.require(adapters.WEIGHTS_FILE)]))
    return {"name": name, "revision": source.commit, "fingerprint": found}
