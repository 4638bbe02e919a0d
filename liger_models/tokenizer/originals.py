"""The files that a tokenizer was read from. A save changes only those whose content has changed.

Other programs read more of them than we do: llama.cpp's converter wants `tokenizer.model`, and recognises a
vocabulary by what its `tokenizer_class` makes of a test text.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer

from liger_models.tokenizer.files import named_tokens, tokenizer_json
from liger_models.tokenizer.pipelines import class_in_transformers, pipeline_class
from liger_models.weights.hub import Source, read_json

_CONFIG, _MAP, _ADDED, _FAST = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.json"
_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt", "hy.tiktoken")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja")
FILES = (_CONFIG, _MAP, _ADDED, _FAST, *_VOCABULARIES, *_TEMPLATES)


@dataclass(frozen=True)
class Originals:
    """The files' bytes, and what was read from them."""

    files: dict[str, bytes]
    pipeline: str  # the class whose pipeline was used; empty for tokenizer.json's own
    named: dict[str, str]
    added: dict[str, dict[str, Any]]
    templates: dict[str, str]

    @classmethod
    def read(cls, source: Source, backend: Tokenizer, settings: dict[str, Any], templates: dict[str, str]) -> Self:
        files = {}
        for name in () if source.format_1 else FILES:  # format 1 overrides them with its settings
            with suppress(OSError):  # the tokenizer has loaded without this one
                if path := source.get(name):
                    files[name] = tokenizer_json(path, source) if name == _FAST else path.read_bytes()
        pipeline = pipeline_class(settings, source.read_json("config.json") or {})
        return cls(files, pipeline, named_tokens(settings), _added_tokens(backend), dict(templates))

    def updated(
        self, rewritten: Mapping[str, str], backend: Tokenizer, named: dict[str, str], same_templates: bool, into: Path
    ) -> dict[str, bytes]:
        """The files to save `into` a folder. `rewritten` are those that describe the tokenizer from scratch."""
        files, fresh = dict(self.files), {name: text.encode() for name, text in rewritten.items()}
        config = json.loads(files.get(_CONFIG, b"{}"))
        if not config or "auto_map" in config or "hy.tiktoken" in files:  # these may need code, which is not saved
            return {name: files[name] for name in _VOCABULARIES if name in files} | fresh

        changed = {key: named.get(key) for key in self.named | named if named.get(key) != self.named.get(key)}
        edited = config | changed
        if changed and _MAP in files:
            files[_MAP] = _dump(json.loads(files[_MAP]) | changed)
        if (added := _added_tokens(backend)) != self.added:
            edited |= named | {"added_tokens_decoder": added}  # with this key, special_tokens_map.json is not read
            listed = [{"id": int(index)} | token for index, token in added.items()]
            files[_FAST] = _dump(json.loads(files.get(_FAST, fresh[_FAST])) | {"added_tokens": listed})
            if _ADDED in files:
                new = {token["content"]: int(index) for index, token in added.items() if index not in self.added}
                files[_ADDED] = _dump(json.loads(files[_ADDED]) | new)
        # AutoTokenizer would prefer the config's template to chat_template.json, which is the one that was trained.
        named_there = config.get("chat_template") if "chat_template.jinja" not in files else None
        if not same_templates or (isinstance(named_there, str) and named_there != self.templates.get("default")):
            edited.pop("chat_template", None)
            files = {name: content for name, content in files.items() if name not in _TEMPLATES}
            files |= {name: content for name, content in fresh.items() if name.endswith(".jinja")}
        # For some families config.json overrules the class. Without one, as beside an adapter, the ids would change.
        beside = read_json(into / "config.json") if (into / "config.json").is_file() else {}
        if class_in_transformers(config, beside) != self.pipeline:
            edited["tokenizer_class"] = self.pipeline or "PreTrainedTokenizerFast"
        stops = json.loads(fresh[_CONFIG]).get("stop_tokens", [])
        if set(stops) - {named.get("eos_token")} and not (beside or (into / "generation_config.json").is_file()):
            edited["stop_tokens"] = stops  # no other file there names them
        return files if edited == config else files | {_CONFIG: _dump(edited)}


def remove_others(folder: Path, written: Mapping[str, bytes], has_template: bool) -> None:
    """Deletes what an earlier tokenizer left in the folder, and would be read along with the `written` files."""
    for name in set(FILES) - written.keys() - set(() if has_template else _TEMPLATES):
        (folder / name).unlink(missing_ok=True)


def only_adds_tokens(backend: Tokenizer, base: Tokenizer) -> bool:
    """Whether `backend` is `base`, or differs from it only by more added tokens."""
    ours, theirs = (json.loads(each.to_str()) for each in (backend, base))
    ours["added_tokens"] = ours["added_tokens"][: len(theirs["added_tokens"])]
    return ours == theirs


def _added_tokens(backend: Tokenizer) -> dict[str, dict[str, Any]]:
    """As tokenizer_config.json lists them."""
    return {str(index): token.__getstate__() for index, token in sorted(backend.get_added_tokens_decoder().items())}


def _dump(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
