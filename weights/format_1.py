"""Training checkpoints of format 1, which hold only the trained tensors and trainer_state.json.

The rest of a model comes from the export beside the checkpoint, or else from what the run started with.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from liger_models.architectures.registry import FAMILIES
from liger_models.weights import runs

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja")
_FAMILY_ALIASES = ("hunyuan", "hunyuan_moe", "gemma3_vision")
_KEYS = {"step": int, "settings": dict, "config": dict, "files": dict}

Place = tuple[str, str | None]  # a folder or a Hub id, and a revision


@dataclass(frozen=True)
class Format1:
    folder: Path
    state: dict[str, Any]

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        state = None if runs.holds_a_model(folder) else runs.read_state(folder)
        if state is None or state["format_version"] != 1:
            return None
        for key, kind in _KEYS.items():
            if not isinstance(state.get(key), kind):
                raise ValueError(f"{folder / runs.STATE_FILE} has no valid `{key}`. Use an earlier checkpoint.")
        return cls(folder, state)

    @property
    def settings(self) -> dict[str, Any]:
        return self.state["settings"]

    @property
    def is_adapter(self) -> bool:
        return self.settings["lora_r"] is not None

    @property
    def export(self) -> Path | None:
        """The run's folder, if it holds an export of any step."""
        run = self.folder.resolve().parent
        return run if runs.holds_a_model(run) and (run / runs.SETTINGS_FILE).exists() else None

    @property
    def base(self) -> Place | None:
        """Where the frozen weights came from, if there were any and they came from files."""
        return self._frozen("base")

    @property
    def start(self) -> Place | None:
        """The run's --model, or the teacher whose tokenizer a family took. None for a family with its own."""
        model = self.settings["model"]
        if self.settings["from_scratch"] and model in (*FAMILIES, *_FAMILY_ALIASES):
            return self._frozen("beside")
        if self.base and not self.continues_an_adapter:
            return self.base  # the same, by its absolute path or its commit
        return self._located(model), self.settings["model_revision"]

    @property
    def continues_an_adapter(self) -> bool:
        """Then the base is not --model."""
        model = Path(self.settings["model"]).expanduser().parts
        base = Path(self.state["frozen_weights"]["base"]["name"]).parts if self.is_adapter else model
        return base[len(base) - len(model) :] != model

    def template(self) -> Path | str | None:
        """The run's --chat-template-path: a file, or a model's folder or Hub id."""
        if not (name := self.settings["chat_template_path"]):
            return None
        path = Path(located := self._located(name))
        if path.suffix in (".jinja", ".j2", ".json") and not path.exists():
            raise FileNotFoundError(f"{self.folder} was trained with the chat template {name}, which is gone.")
        return path if path.is_file() else located

    def needs_its_data(self, what: str) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self.folder} was trained from scratch, and its format does not hold {what}. Resume the run once to "
            "export it, with its training data in place."
        )

    def _frozen(self, role: str) -> Place | None:
        found = self.state.get("frozen_weights", {}).get(role)
        return found and (self._located(found["name"]), found["revision"])

    def _located(self, name: str) -> str:
        return str(runs.locate(name, self.folder) or name)


def template_role(path: Path) -> str:
    """Which of a checkpoint's files a --chat-template-path stands for."""
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return "chat_template.jinja"
    return "chat_template.json"
