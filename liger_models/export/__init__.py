"""Writes a run, an adapter or a checkpoint as one model that a server loads, without ever holding it whole."""

import os
import shutil
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from liger_models.export import llama_cpp, ollama, read_back
from liger_models.export.formats import FORMATS, Dense
from liger_models.loading import Merged, open_merged
from liger_models.saving.card import CARD_FILE, model_card, training_settings
from liger_models.tokenizer import load_tokenizer
from liger_models.tokenizer.originals import FILES as TOKENIZER_FILES
from liger_models.weights import runs, writing
from liger_models.weights.hub import Source, read_json
from liger_models.weights.reading import require_utf8

SHARD_BYTES = 2 * 10**9  # one shard at a time waits in host memory
_REPLACED = {*TOKENIZER_FILES, llama_cpp.GGUF_FILE, ollama.MODELFILE, "config.json", "generation_config.json"}
_REPLACED |= {"preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"}


class Export:
    """Making one checks its arguments and the checkpoint's headers. `write` does the work."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        format: str = "safetensors",
        *,
        dtype: str | None = None,
        revision: str | None = None,
        base_model: str | None = None,
        llama_cpp_folder: str | None = None,
    ) -> None:
        self.converter = llama_cpp.find_converter(llama_cpp_folder) if format == "gguf" else None
        source = Source(model, revision)
        is_adapter = source.format_1.is_adapter if source.format_1 else source.has("adapter_config.json")
        self.folder = source.folder or source.require("adapter_config.json" if is_adapter else "config.json").parent
        self.format, self.settings = format, training_settings(self.folder)
        # A QLoRA run's four-bit codes depend on the dtype that it loaded the base in.
        options: dict[str, Any] = {"base_model": base_model, "dtype": self.settings.get("dtype")}
        self.merged = open_merged(model, revision=revision, **options if is_adapter else {})
        if self.converter and self.merged.model.config.num_labels:
            raise ValueError(f"{model} is a classifier, and --format gguf is for models that generate text.")
        self.dtype = _choose_dtype(dtype, self.merged, format)
        self.named_base = base_model
        self.base = self.merged if is_adapter else self._open_base(base_model)
        self.base_tensors = self.merged.base if is_adapter else self.base.tensors if self.base else None
        self.layout: Dense = FORMATS[format](self.merged, self.base_tensors or {}, self.dtype)

    def write(self, folder: Path, measure: Callable[[Path], list[str]] | None = None) -> list[str]:
        """Returns sentences about the export. `measure` may add some, given a folder with its safetensors.

        The folder changes only once the export has been read back.
        """
        require_utf8(folder)
        facts: list[str] = []

        def fill(staging: Path, _: writing.Tensors) -> None:
            weights = staging / "safetensors" if self.converter else staging
            weights.mkdir(exist_ok=True)
            self._write_side_files(weights)
            modelfile = self._modelfile(weights) if self.converter else ""  # which fails at once without a tokenizer
            writing.write_shards(weights, self.layout.on_disk(), SHARD_BYTES)
            facts.extend(read_back.compare(weights, self.merged.tensors, self.base_tensors))
            facts.extend(self.layout.notes)
            name = folder.resolve().name
            if self.converter:
                llama_cpp.convert(self.converter, weights, staging / llama_cpp.GGUF_FILE, name, self.dtype)
                facts.append(llama_cpp.check(staging / llama_cpp.GGUF_FILE, weights, self.merged.model))
                facts.extend(["It leaves out the vision tower."] * bool(self.merged.model.vision_modules()))
                (staging / ollama.MODELFILE).write_text(modelfile, encoding="utf-8")
            facts.extend(measure(weights) if measure else [])
            if self.converter:
                shutil.rmtree(weights)
            card = model_card(self.folder, name, facts, format=self.format, base=self.named_base)
            (staging / CARD_FILE).write_text(card, encoding="utf-8")
            written.update(path.name for path in staging.iterdir())

        written: set[str] = set()
        writing.save(folder, {}, fill)
        for name in _REPLACED - written:  # of an earlier export
            (folder / name).unlink(missing_ok=True)
        return facts

    def _open_base(self, given: str | None) -> Merged | None:
        """What a whole model was trained from. Unless it is `given`, it counts only if it needs no download."""
        if given:
            return _same_shapes(open_merged(given), self.merged, given)
        name = None if self.settings.get("from_scratch") else self.settings.get("model")
        with suppress(OSError, ValueError):
            if isinstance(name, str) and (found := _at_hand(name, self.settings.get("model_revision"), self.folder)):
                return _same_shapes(open_merged(found), self.merged, name)
        return None

    def _write_side_files(self, folder: Path) -> None:
        self.merged.model.save_config(folder)
        config: dict[str, Any] = read_json(folder / "config.json") | {"dtype": str(self.dtype).removeprefix("torch.")}
        if quantization := self.layout.quantization_config():
            config["quantization_config"] = quantization
        writing.write_json(folder / "config.json", config)
        # Earlier versions rewrote the tokenizer, and dropped files that llama.cpp needs. The base still has them.
        with suppress(OSError, ValueError), warnings.catch_warnings(action="ignore"):
            if self.base:
                tokenizer, source = load_tokenizer(folder), self.base.checkpoint.source
                tokenizer.keep_files_of(load_tokenizer(source.name, source.commit or source.revision))
                tokenizer.save_pretrained(folder)

    def _modelfile(self, folder: Path) -> str:
        return ollama.modelfile(load_tokenizer(folder), self.merged.model.generation_config, self.settings)


def _choose_dtype(given: str | None, merged: Merged, format: str) -> torch.dtype:
    """By default the checkpoint's. Only safetensors keep float32, in which a run on a CPU is saved."""
    name = given or merged.checkpoint.config.dtype or str(merged.checkpoint.stored_dtype()).removeprefix("torch.")
    if not given and name not in ("bfloat16", "float16"):
        name = "float32" if format == "safetensors" else "bfloat16"
    return getattr(torch, name)


def _at_hand(name: str, revision: str | None, run: Path) -> Path | None:
    if found := runs.locate(name, run):
        return found if found.resolve() != run.resolve() else None
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached).parent if isinstance(cached, str) else None


def _same_shapes(base: Merged, trained: Merged, name: str) -> Merged:
    """`base`, if `trained` can have come from it. The vocabulary may have grown, and the head be a new one."""
    for key, tensor in trained.tensors.items():
        other, start = base.tensors.get(key), int(key.endswith(("embed_tokens.weight", "lm_head.weight")))
        if other.shape[start:] != tensor.shape[start:] if other else key not in ("lm_head.weight", "score.weight"):
            raise ValueError(f"{name} is not the base of this model: it has no {key} of shape {list(tensor.shape)}.")
    return base
