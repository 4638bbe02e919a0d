"""The base, reference and teacher, which a resumed run loads again.

A checkpoint records them, so that a change is noticed. The run keeps a copy of those that may not last.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from liger_models.export import Export
from liger_models.model import Model
from liger_models.training.job import Job
from liger_models.training.output.export import save_model
from liger_models.training.parallel import Ranks
from liger_models.training.tasks.reference import Reference
from liger_models.weights import adapters, runs
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.fingerprint import fingerprint, matches
from liger_models.weights.format_1_tensors import trained_tensors
from liger_models.weights.hub import Source
from liger_models.weights.reading import open_files, open_weights

_COPY = re.compile(r"(base|reference)-[0-9a-f]{8}")


class FrozenWeights:
    """`record` has the name, revision and fingerprint of the "base", and of the reference or teacher "beside" it."""

    def __init__(self, job: Job, model: Model, ranks: Ranks) -> None:
        self.job, self.model, self.ranks = job, model, ranks
        self.record: dict[str, dict[str, Any]] = {}
        if model.name_or_path and model.origin and not all(param.requires_grad for param in model.parameters()):
            base = {"name": model.name_or_path, "revision": model.revision, "fingerprint": model.origin.fingerprint}
            self.record["base"] = base | {"had_adapter": model.origin.name != model.name_or_path}
        if (frozen := job.frozen) and (source := frozen.source):
            self.record["beside"] = ranks.on_first(lambda: _identify(source, frozen.revision, frozen.base_model))
        self.reference_is_model = "beside" in self.record and not (job.settings.teacher or job.settings.ref_model)

    def compare(self, state: dict[str, Any], start: Path) -> None:
        """Raises if weights that came from --model have changed. A changed --teacher or --ref-model draws a note."""
        before = state.get("frozen_weights", {})
        for role in sorted(before.keys() & self.record.keys()):
            old, new = before[role], self.record[role]
            if matches(old["fingerprint"], new["fingerprint"]) or new["name"] == str(start.resolve()):
                continue
            change = f"{new['name']} holds other weights than {old['name']} did"
            if role == "base" or self.reference_is_model:
                way_out = f"Add --model-revision {old['revision']}" if old["revision"] else "Restore them"
                raise ValueError(f"Cannot resume from step {state['step']}: {change}. {way_out}, or start a new run.")
            self.ranks.say(f"Note: {change}, so this run differs from an unbroken one.")

    def to_copy(self, run: Path | None) -> list[str]:
        """The roles whose weights another run may delete or train further."""
        roles = ["base"] * bool(self.model.lora) + ["beside"] * self.reference_is_model
        paths = {role: Path(self.record[role]["name"]) for role in roles}
        return [
            role
            for role, path in paths.items()
            if (path / runs.STATE_FILE).exists() or _COPY.fullmatch(path.name) or (role == "beside" and self.model.lora)
            if not (run and path.parent.resolve() == run.resolve())
        ]

    def copy_to(self, run: Path, reference: Reference | None) -> None:
        roles = self.to_copy(run)
        if "base" in roles:
            self._copy_base(run.absolute() / f"base-{self.record['base']['fingerprint'][:8]}")
        if "beside" in roles and reference:
            copy = run.absolute() / f"reference-{self.record['beside']['fingerprint'][:8]}"
            with reference() as model:
                save_model(self.job, model, copy, self.ranks)
            self.record["beside"] = self.ranks.on_first(lambda: _identify(str(copy)))
            if "base" in self.record and not self.model.lora:  # a frozen vision tower, which is in the copy too
                self.record["base"] |= self.record["beside"]

    def _copy_base(self, copy: Path) -> None:
        model, base = self.model, self.record["base"]

        def write() -> dict[str, Any]:
            if not runs.holds_a_model(copy):
                Export(base["name"]).write(copy)
                self.ranks.say(f"Saved the base to {copy}, so that the adapter does not depend on {base['name']}.")
            return _identify(str(copy))

        base |= self.ranks.on_first(write)
        assert model.origin
        model.name_or_path = base["name"]
        model.origin = replace(model.origin, base=base["name"], fingerprint=base["fingerprint"])


def _identify(name: str, revision: str | None = None, base_model: str | None = None) -> dict[str, Any]:
    checkpoint = Checkpoint(source := Source(name, revision, base_model=base_model))
    if checkpoint.adapter is None:
        found = checkpoint.fingerprint
    elif source.format_1:
        found = fingerprint(checkpoint.tensors | trained_tensors(source.format_1))
    else:
        base = checkpoint.tensors if checkpoint.source.format_1 else open_weights(checkpoint.source)
        found = fingerprint(base | open_files([source.require(adapters.WEIGHTS_FILE)]))
    name = str(source.folder.absolute()) if source.folder else name
    return {"name": name, "revision": source.commit, "fingerprint": found}
