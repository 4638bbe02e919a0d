"""The frozen weights of a model object. No file may hold them, so a resumed run must be given them again."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from liger_models.loading import from_config
from liger_models.lora import saved
from liger_models.model import Model, Origin
from liger_models.saving import save_pretrained
from liger_models.training.job import Job
from liger_models.training.output.frozen_weights import FrozenWeights
from liger_models.training.parallel import Ranks
from liger_models.training.tasks.reference import Reference
from liger_models.weights import four_bit
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source


class GivenWeights(FrozenWeights):
    """`record` also has what was "given": which tensors are trained, and the values of those that no checkpoint has."""

    def __init__(self, job: Job, model: Model, ranks: Ranks) -> None:
        super().__init__(job, model, ranks)
        assert job.given is not None
        trained = {name for name, param in model.named_parameters() if param.requires_grad}
        frozen = [value for name, value in job.given.fingerprints.items() if name not in trained]
        is_reference = job.settings.has_reference and not job.settings.ref_model
        first = _hash(job.given.fingerprints.values()) if is_reference else None
        self.record["given"] = {"trained": _hash(sorted(trained)), "frozen": _hash(frozen), "reference": first}
        self.lacks_base = bool(model.lora and not model.name_or_path)
        if self.lacks_base and any(four_bit.packed_matrices(model)):
            raise ValueError(
                "An adapter cites its base, but these weights are no checkpoint's, and four-bit ones are not saved. "
                "Save the model with save_pretrained before it is quantised, and load that with load_in_4bit=True."
            )

    def compare(self, state: dict[str, Any], start: Path) -> None:
        before = state["frozen_weights"]
        changes = {
            "trained": "other parameters are trainable than were",
            "frozen": "the model's frozen weights are not those that it had",
            "reference": "the reference is the model as it was before step 1, and this one has other weights",
        }
        for key, change in changes.items():
            if before["given"][key] != self.record["given"][key]:
                raise ValueError(f"Cannot resume from step {state['step']}: {change}. Build it again as you did then.")
        super().compare(state | {"frozen_weights": {role: before[role] for role in before.keys() & {"beside"}}}, start)

    def to_copy(self, run: Path | None) -> list[str]:
        return ["base"] if self.lacks_base else super().to_copy(run)

    def copy_to(self, run: Path, reference: Reference | None) -> None:
        if not self.lacks_base:
            return super().copy_to(run, reference)
        model, copy = self.model, run.absolute() / f"base-{self.record['given']['frozen'][:8]}"
        dense, params = from_config(model.config, dtype=model.dtype, device="meta"), dict(model.named_parameters())
        dense.generation_config, dense.carried = model.generation_config, model.carried
        self.ranks.on_first(lambda: self.job.processor.save_pretrained(copy))
        state = {name: params.get(name + saved.BASE, params[name]) for name, _ in dense.named_parameters()}
        save_pretrained(dense, copy, state_dict=state | dict(model.named_buffers()), process_group=self.ranks.hosts)
        self.ranks.say(f"Saved the adapter's base to {copy}, since no checkpoint has these weights.")
        fingerprint = self.ranks.on_first(lambda: Checkpoint(Source(copy)).fingerprint)
        self.record["base"] = {"name": str(copy), "revision": None, "fingerprint": fingerprint, "had_adapter": False}
        model.name_or_path, self.lacks_base = str(copy), False
        model.origin = replace(model.origin or Origin(str(copy), None, None), base=str(copy), fingerprint=fingerprint)


def _hash(texts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(texts).encode()).hexdigest()[:16]
