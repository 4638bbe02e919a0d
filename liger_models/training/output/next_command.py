"""The command, or the Python call, that continues a run."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from liger_models.options import flag
from liger_models.training import resuming
from liger_models.training.output import checkpoint
from liger_models.training.settings import TrainSettings
from liger_models.weights.runs import latest_checkpoint


class NextCommand:
    """`program` is how a shell starts the train command; None for a run that was started in Python.

    `in_python` are the keywords of `train` that are no settings.
    """

    def __init__(
        self, settings: TrainSettings, run: Path, program: Sequence[str] | None, in_python: Sequence[str] = ()
    ) -> None:
        self.run, self.program, self.in_python = run.absolute(), program, in_python
        values = settings.to_dict() | resuming.absolute_paths(settings)
        self.values = {name: value for name, value in values.items() if name not in resuming.PER_COMMAND}
        self.ignore_data_skip = settings.ignore_data_skip

    def resume(self, start: Path) -> str:
        """It names only what differs from the checkpoint's own settings."""
        start, state = start.absolute(), checkpoint.read_state(start)
        if start == latest_checkpoint(self.run):
            options: dict[str, Any] = {"resume_from_checkpoint": str(self.run)}
        else:
            options = {"resume_from_checkpoint": str(start), "output_dir": str(self.run), "overwrite_output_dir": True}
        changes = self._changes(resuming.stored_settings(state, start))
        if self.ignore_data_skip:
            changes["ignore_data_skip"] = True
        return self._write(options | changes)

    def restart(self, weights: Path, steps: int) -> str:
        """A new run of `steps` steps that starts from the model or adapter in `weights`."""
        options = self._changes(resuming.DEFAULTS)
        for name in ("model_revision", "from_scratch", "num_train_epochs", "lora_target_modules"):
            options.pop(name, None)
        new = {"model": str(weights.absolute()), "max_steps": steps, "output_dir": f"{self.run}-continued"}
        return self._write(options | new)

    def _changes(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        changes = {name: value for name, value in self.values.items() if value not in (stored.get(name), [])}
        return changes | dict.fromkeys([*resuming.given_in_python(self.values), *self.in_python], ...)

    def _write(self, options: dict[str, Any]) -> str:
        if self.program is None:
            call = ", ".join(f"{name}={'...' if value is ... else repr(value)}" for name, value in options.items())
            again = "\nEach ... stands for what you passed before, which no file holds." * (... in options.values())
            return f"  liger_models.train({call}){again}"
        words = list(self.program)
        for name, value in options.items():
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [flag(name), *(str(x).lower() if x is None or x is False else str(x) for x in values)]
        ranks, here = os.environ.get("WORLD_SIZE", "1"), os.environ.get("LOCAL_WORLD_SIZE")
        if ranks == "1":
            return f"  {shlex.join(words)}"
        if here == ranks:
            return f"  torchrun --nproc-per-node {ranks} --no-python {shlex.join(words)}"
        return f"  {shlex.join(words)}\nStart it on all {ranks} ranks, with the launcher that you used before."
