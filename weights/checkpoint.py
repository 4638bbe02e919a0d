"""A checkpoint as a whole: its config, its tensors by parameter name, and the adapter that may sit on top."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from liger_models.architectures.config import TOKEN_IDS
from liger_models.architectures.registry import Config, parse_config
from liger_models.weights import carried, layouts, limits, quantized, runs
from liger_models.weights.adapter_base import AdapterBase
from liger_models.weights.adapters import read_adapter
from liger_models.weights.fingerprint import fingerprint, matches
from liger_models.weights.format_1 import Format1
from liger_models.weights.format_1_tensors import adapter_of, trained_tensors
from liger_models.weights.hub import Source
from liger_models.weights.reading import FLOATS, USE_UNQUANTIZED, Stored, explain_absence, open_weights

_IMAGE_TOKEN = "<IMG_CONTEXT>"
_NAME_A_BASE = "Name the base with --base-model, or base_model= in Python."
_MODEL_OPTIMIZER_FILE = "hf_quant_config.json"  # config.json beside it often says nothing of the quantisation


class Checkpoint:
    """Opening one reads only configs. `top` is what was opened. If that is an adapter, `source` is its base model."""

    def __init__(self, source: Source) -> None:
        self.top, self.source = source, source
        if source.format_1 is None:
            self.adapter = read_adapter(source)
        else:
            self.adapter = adapter_of(source, source.format_1) if source.format_1.is_adapter else None
        if source.base_model is not None and self.adapter is None and source.has("config.json"):
            raise ValueError(f"{source} is a whole model, and only an adapter takes --base-model. Leave that out.")
        self.trained_on = AdapterBase.read(source) if self.adapter else AdapterBase()
        try:
            if self.adapter:
                self.source = self.adapter.base()
                if self.source.folder:  # it was trained on the folder's own weights, as PEFT reads them
                    self.source = Source(self.adapter.options["base_model_name_or_path"], follow_run=False)
            raw = _read_config(self.source)
        except OSError as error:
            if self.adapter is None:
                raise
            if source.base_model is not None:
                raise type(error)(f"--base-model: {error}") from error
            raise type(error)(
                f"{source} is an adapter, and its base_model_name_or_path fails: {error} {_NAME_A_BASE}"
            ) from error
        self.quantization: dict[str, Any] = raw.get("quantization_config") or {}
        if self.adapter and self.quantization:
            try:
                quantized.check_quantization(self.quantization)
            except ValueError as error:
                raise ValueError(
                    f"The base of the adapter {source}, {self.source}, is quantised in a format that is not read, such "
                    "as bitsandbytes'. Name its unquantised original with --base-model, or base_model= in Python. "
                    "--load-in-4bit quantises that to NF4."
                ) from error
        try:
            self.config = decoded_config(raw)
        except ValueError as error:
            other = "'model_type'" in str(error)
            advice = ". Use a checkpoint of one of these, or add its family (docs/adding-a-family.md)." * other
            raise ValueError(f"Cannot load {self.source}: {error}{advice}") from error
        if self.adapter and (labels := self.adapter.num_labels()):
            pad = (source.read_json("tokenizer_config.json") or {}).get("pad_token")
            self.config = self.config.as_classifier(labels, _added_token_id(source, pad) if type(pad) is str else None)

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """The base model's tensors, by the names of its parameters. This downloads them."""
        if self.source.format_1:
            return self._with_frozen(self.source.format_1)
        used = {key: tensor for key, tensor in self._decoded.items() if key not in self.carried}
        return layouts.from_disk(used, self.config.model_type)

    @cached_property
    def carried(self) -> dict[str, Stored]:
        """The base model's tensors that no layer uses, by their keys on disk. This downloads them."""
        return {} if self.source.format_1 else carried.select(self._decoded, self.config)

    @cached_property
    def fingerprint(self) -> str:
        """Of the base model's weights. This downloads them."""
        return fingerprint(self.tensors if self.source.format_1 else self._on_disk)

    def check_base(self) -> None:
        """Raises if this is an adapter whose base no longer has the weights that it was trained on.

        A base that the user has named may differ on purpose, so that only draws a warning.
        """
        if not self.trained_on.fingerprint or matches(self.trained_on.fingerprint, self.fingerprint):
            return
        change = f"The adapter {self.top} was trained on other weights than {self.source} holds now."
        if self.top.base_model is None:
            raise ValueError(
                f"{change} Restore them, or name a copy with --base-model (base_model= in Python). That also applies "
                "the adapter to other weights on purpose."
            )
        warnings.warn(change, stacklevel=2)

    def check_export(self, tensors: Mapping[str, Stored]) -> None:
        """A run of format 1 that was extended, and stopped at its very last step, looks finished but for its weights.

        `tensors` are the model's and the adapter's, by their parameters' names.
        """
        run = self.top.folder
        last = run and runs.checkpoint_of_export(run)
        if last and (checkpoint := Format1.find(last)):
            try:
                trained = trained_tensors(checkpoint)
            except OSError:
                return  # a damaged checkpoint must not cost the export
            if fingerprint({name: tensors[name] for name in trained if name in tensors}) != fingerprint(trained):
                raise ValueError(
                    f"The weights in {run} are not those of the run's last step. Open {last} for those, or move the "
                    "checkpoints out of the folder to use its own."
                )

    def stored_dtype(self) -> Any:
        """The dtype of the largest tensor, for a config that names none."""
        largest = max(self.tensors.values(), key=lambda tensor: tensor.shape, default=None)
        return largest and FLOATS.get(largest.dtype)

    def generation_config(self) -> dict[str, Any] | None:
        if self.top.format_1 and not (self.top.format_1.export or self.top.format_1.start):
            return None  # a family's token ids are in its config
        on_top = self.adapter and self.adapter.source.read_json("generation_config.json")
        found = on_top or self.source.read_json("generation_config.json")
        for key in "bos_token_id", "eos_token_id", "pad_token_id":
            value = (found or {}).get(key)
            given = value if isinstance(value, list) and key != "pad_token_id" else [value]
            if value is not None and not all(type(token_id) is int for token_id in given):
                raise ValueError(f"generation_config.json of {self.source} has {key} {value!r}. Give one token id.")
        if not found and self.config.text.model_type.startswith("qwen3_5"):  # whose config ends texts, but not chats
            stated = {key: getattr(self.config.text, key) for key in TOKEN_IDS}
            found = {key: value for key, value in stated.items() if value is not None} | {"eos_token_id": None}
        if found and found.get("eos_token_id") is None:  # InternVL3's has none, and its chats end on the tokenizer's
            token = (self.source.read_json("tokenizer_config.json") or {}).get("eos_token")
            own = self.config.eos_token_id or self.config.text.eos_token_id
            ids = [_added_token_id(self.source, token) if isinstance(token, str) else None]
            ids += own if isinstance(own, list) else [own]
            if stops := [token_id for token_id in dict.fromkeys(ids) if token_id is not None]:
                found = found | {"eos_token_id": stops}
        return found

    @cached_property
    def _on_disk(self) -> dict[str, Stored]:
        return open_weights(self.source)

    @cached_property
    def _decoded(self) -> dict[str, Stored]:
        return quantized.decode(self._on_disk, self.quantization)

    def _with_frozen(self, checkpoint: Format1) -> dict[str, Stored]:
        """Format 1 leaves out a frozen vision tower."""
        trained = trained_tensors(checkpoint)
        if not hasattr(self.config, "vision_config") or any(".vision_tower." in name for name in trained):
            return trained
        if checkpoint.export:
            frozen = Checkpoint(Source(checkpoint.export, follow_run=False))
        elif checkpoint.base and not checkpoint.settings["from_scratch"]:
            frozen = Checkpoint(Source(*checkpoint.base, self.source.token, follow_run=False))
            if not matches(AdapterBase.of_run(checkpoint.state).fingerprint or "", frozen.fingerprint):
                raise ValueError(f"{self.source} takes its vision tower from {frozen.source}, whose weights changed.")
        else:
            raise checkpoint.needs_its_data("its frozen vision tower")
        return {name: tensor for name, tensor in frozen.tensors.items() if name != "lm_head.weight"} | trained


def decoded_config(raw: dict[str, Any]) -> Config:
    """The config of the model once its weights are decoded."""
    # Some tools save the "auto" that they loaded with, which names no dtype.
    raw = {key: value for key, value in raw.items() if key not in ("dtype", "torch_dtype") or value != "auto"}
    limits.check(raw)
    if (quantization := raw.pop("quantization_config", None)) is not None:
        quantized.check_quantization(quantization)
        if not (raw.get("dtype") or raw.get("torch_dtype")):
            raw["dtype"] = "bfloat16"  # GPT-OSS's config names none
    return parse_config(raw)


def _read_config(source: Source) -> dict[str, Any]:
    if source.format_1:
        return source.format_1.state["config"] | {"dtype": source.format_1.settings["dtype"]}
    raw = source.read_json("config.json")
    if raw is None:
        raise explain_absence(source, "config.json")
    if source.has(_MODEL_OPTIMIZER_FILE):
        raise ValueError(
            f"{source} is quantised with NVIDIA's Model Optimizer ({_MODEL_OPTIMIZER_FILE}); {USE_UNQUANTIZED}"
        )
    return with_internvl_defaults(raw, source)


def with_internvl_defaults(raw: dict[str, Any], beside: Source | None) -> dict[str, Any]:
    """A config's content with what InternVL's two layouts leave out, from the files `beside` it."""
    raw = dict(raw)
    if raw.get("model_type") == "internvl" and isinstance(text := raw.get("text_config"), dict):
        # transformers 4 kept the tie in the decoder's config alone. A model built on meta has no tensors to ask.
        raw.setdefault("tie_word_embeddings", text.get("tie_word_embeddings", False))
    if raw.get("model_type") == "internvl_chat" and "image_token_id" not in raw:
        if beside and (token_id := _added_token_id(beside, _IMAGE_TOKEN)) is not None:
            raw["image_token_id"] = token_id
        else:
            warnings.warn(
                f"No tokenizer file beside the config has {_IMAGE_TOKEN}, so InternVL3's id is assumed. InternVL3.5's "
                "differs: set image_token_id in config.json.",
                stacklevel=4,
            )
    return raw


def _added_token_id(source: Source, token: str) -> int | None:
    """Looks in the small files first, as tokenizer.json has many megabytes."""
    listed = (source.read_json("tokenizer_config.json") or {}).get("added_tokens_decoder") or {}
    for token_id, added in listed.items():
        if added.get("content") == token:
            return int(token_id)
    if token in (ids := source.read_json("added_tokens.json") or {}):
        return ids[token]
    added_tokens = (source.read_json("tokenizer.json") or {}).get("added_tokens", [])
    return next((added["id"] for added in added_tokens if added.get("content") == token), None)
