"""What an adapter was trained on, beyond its base's name. PEFT warns of unknown keys, so this has a file of its own."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from liger_models.weights import runs
from liger_models.weights.hub import Source


@dataclass(frozen=True)
class AdapterBase:
    load_in_4bit: bool = False
    fingerprint: str | None = None  # of the base's stored weights

    @classmethod
    def read(cls, adapter: Source) -> Self:
        """A run of format 1 has the same facts in its settings and its checkpoints. PEFT's adapters have none."""
        if adapter.format_1:
            return cls.of_run(adapter.format_1.state)
        if (record := adapter.read_json(runs.BASE_FILE)) is not None:
            four_bit, fingerprint = record.get("load_in_4bit", False), record.get("fingerprint")
            if not isinstance(four_bit, bool) or not isinstance(fingerprint, str | None):
                raise ValueError(
                    f"In {runs.BASE_FILE} of {adapter}, load_in_4bit must be true or false, and fingerprint text."
                )
            return cls(four_bit, fingerprint)
        saved = runs.checkpoints(adapter.folder) if adapter.folder else {}
        with suppress(ValueError):  # a damaged checkpoint must not cost the export
            if saved and (state := runs.read_state(saved[max(saved)])):
                return cls.of_run(state)
        return cls((adapter.read_json(runs.SETTINGS_FILE) or {}).get("load_in_4bit") is True)

    @classmethod
    def of_run(cls, state: dict[str, Any]) -> Self:
        """`state` is a checkpoint's trainer_state.json."""
        base = state.get("frozen_weights", {}).get("base", {})
        return cls(state.get("settings", {}).get("load_in_4bit") is True, base.get("fingerprint"))
