"""A checkpoint holds no frozen weights. It records which ones they were, so that resuming on others is noticed."""

import hashlib
from typing import Any

import torch

from liger_models.model import Model
from liger_models.training.job import Job
from liger_models.weights import adapters
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source
from liger_models.weights.reading import open_files, open_weights

_SAMPLE = 1024  # values of each tensor


def record(job: Job, model: Model) -> dict[str, Any]:
    """Of the trained model's frozen part, and of a teacher or reference, where they come from files."""
    found = {}
    if model.name_or_path and not all(param.requires_grad for param in model.parameters()):
        found["base"] = _identify(model.name_or_path, model.revision)
    if job.frozen and job.frozen.source:
        found["beside"] = _identify(job.frozen.source, job.frozen.revision)
    return found


def compare(before: dict[str, Any], now: dict[str, Any], step: int) -> list[str]:
    """Raises if the base has changed. Returns notices of the changes that a run can go on with."""
    notices = []
    for role in sorted(before.keys() & now.keys()):
        old, new = before[role], now[role]
        if old["fingerprint"] == new["fingerprint"]:
            continue
        change = f"{new['name']} holds other weights than {old['name']} did"
        if role == "base":
            way_back = f"Add --model-revision {old['revision']}" if old["revision"] else "Restore them"
            raise ValueError(f"Cannot resume from step {step}: {change}. {way_back}, or start a new run.")
        notices.append(f"Note: {change}, so this run differs from an unbroken one.")
    return notices


def _identify(name: str, revision: str | None) -> dict[str, str | None]:
    """Hashes a part of each stored tensor's middle row, which depends on no device, dtype or number of ranks."""
    checkpoint = Checkpoint(source := Source(name, revision))
    tensors = open_weights(checkpoint.source)
    if checkpoint.adapter:
        tensors |= open_files([source.require(adapters.WEIGHTS_FILE)])
    digests = []
    for key, tensor in tensors.items():  # file by file
        if tensor.shape:
            middle, rows = tensor.shape[0] // 2, _SAMPLE if len(tensor.shape) == 1 else 1
            values = tensor.read(torch.device("cpu"), torch.float32, middle, middle + rows).flatten()[:_SAMPLE]
            digests.append(hashlib.sha256(key.encode() + values.numpy().tobytes()).digest())
    fingerprint = hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
    return {"name": name, "revision": source.commit, "fingerprint": fingerprint}
