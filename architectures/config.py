"""Configs: frozen dataclasses with `config.json`'s names, and the rules for keys that are not among their fields."""

import copy
import dataclasses
import json
import types
import typing
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from huggingface_hub import hf_hub_download

from liger_models.architectures.rope import Rope
from liger_models.kernels.layers.activation import ACTIVATIONS

FULL, SLIDING = "full_attention", "sliding_attention"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
MAX_LABELS = 2**20
MAX_INTEGER = 10**18  # JSON has integers of any length, and torch takes none beyond 64 bits
T = TypeVar("T")
_CLASSIFIER = "ForSequenceClassification"

# Bookkeeping and decoding defaults that transformers has written into configs over the years.
BOOKKEEPING = frozenset(
    """
    architectures auto_map bad_words_ids begin_suppress_tokens cache_implementation chunk_size_feed_forward
    cross_attention_hidden_size decoder_start_token_id diversity_penalty do_sample early_stopping
    encoder_no_repeat_ngram_size exponential_decay_length_penalty finetuning_task forced_bos_token_id
    forced_eos_token_id gradient_checkpointing id2label is_decoder is_llama_config label2id length_penalty max_length
    min_length model_type no_repeat_ngram_size num_beam_groups num_beams num_labels num_return_sequences
    output_attentions output_hidden_states output_scores prefix pretraining_tp problem_type remove_invalid_values
    repetition_penalty return_dict return_dict_in_generate suppress_tokens task_specific_params temperature
    tie_encoder_decoder tokenizer_class top_k top_p torchscript transformers.js_config transformers_version typical_p
    unsloth_fixed unsloth_version use_bfloat16 use_cache attn_implementation tf_legacy_loss
    """.split()  # noqa: SIM905
)


def _fits(value: Any, kind: Any) -> bool:
    if isinstance(kind, types.UnionType):
        return any(_fits(value, option) for option in typing.get_args(kind))
    if typing.get_origin(kind) is list:
        return isinstance(value, list | tuple) and all(_fits(item, typing.get_args(kind)[0]) for item in value)
    if (isinstance(value, bool) and kind is not bool) or (isinstance(value, int) and abs(value) > MAX_INTEGER):
        return False
    return isinstance(value, (int | float) if kind is float else typing.get_origin(kind) or kind)


def _check_sign(key: str, value: Any) -> None:
    if key.endswith("_eps") and value < 0:
        raise ValueError(f"config key {key!r} must be at least 0, not {value!r}")
    if key in ("rope_theta", "rope_local_base_freq") and value is not None and value <= 0:
        raise ValueError(f"config key {key!r} must be positive, not {value!r}")


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field,))
def config_dataclass(cls: type[T]) -> type[T]:
    """A frozen dataclass, except for the keys that transformers' Trainer assigns. No built layer reads those."""

    def assign(config: T, name: str, value: Any) -> None:
        if name not in (*TOKEN_IDS, "use_cache"):
            raise dataclasses.FrozenInstanceError(f"cannot assign to {name!r}: configs are frozen")
        object.__setattr__(config, name, value)

    cls = dataclass(frozen=True, kw_only=True)(cls)
    cls.__setattr__ = assign  # type: ignore[assignment]
    return cls


@config_dataclass
class Section:
    """One JSON object of a config file. Keys that are no field are checked, and kept for saving."""

    model_type: ClassVar[str]
    ALIASES: ClassVar[dict[str, str]] = {}  # another spelling → the field
    FIXED: ClassVar[dict[str, Any]] = {}  # keys that change the mathematics, and the one value that is supported
    INERT: ClassVar[frozenset[str]] = frozenset()  # keys known to change nothing

    dtype: str | None = None
    extras: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> Self:
        kinds = {f.name: f.type for f in dataclasses.fields(cls) if f.name != "extras"}
        aliases = {"torch_dtype": "dtype", **cls.ALIASES}
        values: dict[str, Any] = {}
        extras = {}
        for key, value in raw.items():
            name = aliases.get(key, key)
            if name not in kinds:
                extras[key] = copy.deepcopy(value)
            elif _fits(value, kinds[name]):
                _check_sign(name, value)
                if values.get(name) is None or (key == name and value is not None):
                    values[name] = copy.deepcopy(value)
            elif value is not None:
                raise ValueError(f"config key {key!r} cannot be {value!r} in a {cls.model_type} model")
        cls._check_extras(extras)
        return cls(**values, extras=extras)

    @classmethod
    def _check_extras(cls, extras: dict[str, Any]) -> None:
        fixed: dict[str, Any] = {"quantization_config": None, "pruned_heads": {}, "per_layer_config": {}}
        fixed |= {"add_cross_attention": False, "is_encoder_decoder": False} | cls.FIXED
        unknown = []
        for key, value in extras.items():
            if value is None:
                continue
            if key in fixed and key not in cls.INERT and value != fixed[key]:
                raise ValueError(f"config key {key!r} is {value!r}; {cls.model_type} supports only {fixed[key]!r}")
            known = key in fixed or key in BOOKKEEPING or key in cls.INERT
            if not (known or key.startswith("_") or key.endswith("_token_id")):
                unknown.append(key)
        if unknown:
            warnings.warn(
                f"{cls.model_type} models have no config key {', '.join(unknown)}: it has no effect", stacklevel=2
            )

    def to_dict(self) -> dict[str, Any]:
        """The config as transformers reads it."""
        values = {key: value for key, value in self.extras.items() if key != "auto_map"}  # no remote code is saved
        for spec in dataclasses.fields(self):
            value = getattr(self, spec.name)
            if spec.name not in ("dtype", "extras") and not (value is None and spec.default is None):
                values[spec.name] = value.to_dict() if isinstance(value, Section) else value
        return copy.deepcopy(values) | {"model_type": self.model_type}

    def _derive(self, name: str, value: Any) -> None:
        """Fills in a field that the file left out."""
        if not getattr(self, name):
            object.__setattr__(self, name, value)

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if not getattr(self, name) > 0:
                raise ValueError(f"config key {name!r} must be positive, not {getattr(self, name)!r}")

    def _require_one_of(self, name: str, *options: Any) -> None:
        if getattr(self, name) not in options:
            raise ValueError(
                f"config key {name!r} is {getattr(self, name)!r}; supported: {', '.join(map(repr, options))}"
            )


@config_dataclass
class Config(Section):
    """A whole model's config."""

    architecture: ClassVar[str]  # the class that transformers loads it into

    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @property
    def text(self) -> "DecoderConfig":
        """The language model's config."""
        raise NotImplementedError

    @property
    def layout(self) -> str:
        """The `model_type` whose tensor names the checkpoint's files use."""
        return self.model_type

    @property
    def num_labels(self) -> int | None:
        """How many scores a sequence classifier gives. None for a language model."""
        if _CLASSIFIER not in str(self.extras.get("architectures")):
            return None
        return len(self.extras.get("id2label") or ()) or self.extras.get("num_labels") or 2  # transformers' default

    def as_classifier(self, num_labels: int, pad_token_id: int | None = None) -> Self:
        """The same backbone under a classifier's head, which scores the last token that is not `pad_token_id`."""
        if type(num_labels) is not int or not 0 < num_labels <= MAX_LABELS:
            raise ValueError(f"num_labels must be a whole number from 1 to {MAX_LABELS:,}, not {num_labels!r}")
        config = dataclasses.replace(copy.deepcopy(self), tie_word_embeddings=True)  # it has no lm_head of its own
        if num_labels != self.num_labels:
            labels = {f"LABEL_{index}": index for index in range(num_labels)}
            config.extras.update(label2id=labels, id2label={str(index): name for name, index in labels.items()})
            config.extras.update(architectures=[_CLASSIFIER])
            config.extras.pop("num_labels", None)
        if pad_token_id is not None:
            config.text.pad_token_id = pad_token_id  # type: ignore[misc]
        return config

    if not typing.TYPE_CHECKING:  # a type checker would then accept any attribute

        def __getattr__(self, name: str) -> typing.NoReturn:
            for_trl = name in ("sub_configs", "_attn_implementation")
            hint = ". For TRL's trainers, wrap the model in liger_models.trl.TrlModel" * for_trl
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}")

    def get_text_config(self, **_: Any) -> "DecoderConfig":
        """`text`, as transformers' Trainer asks for it."""
        return self.text

    def to_dict(self) -> dict[str, Any]:
        name = self.architecture
        if self.num_labels:
            name = name.rpartition("For")[0] + "Text" * self.model_type.endswith("_text") + _CLASSIFIER
        return super().to_dict() | {"architectures": [name]}

    def to_json_string(self) -> str:
        """For Trainer's TensorBoard log."""
        return json.dumps(self.to_dict(), indent=2, sort_keys=True)

    @classmethod
    def from_pretrained(cls, id_or_folder: str) -> Self:
        """PEFT calls this when it saves, to check that the vocabulary has kept its size."""
        local = Path(id_or_folder, "config.json")
        path = local if local.exists() else Path(hf_hub_download(id_or_folder, "config.json"))
        return cls.from_dict(json.loads(path.read_bytes()) | {"quantization_config": None})


@config_dataclass
class DecoderConfig(Config):
    """What every decoder has. A family adds its own keys, and restates the defaults in which transformers' differ."""

    FIXED: ClassVar[dict[str, Any]] = {
        "partial_rotary_factor": 1.0,
        "rope_interleaved": False,
        "is_causal": True,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
        "attention_bias": False,
        "mlp_bias": False,
        "sliding_window": None,
        "clip_qkv": None,
        "original_max_position_embeddings": None,  # it belongs in rope_scaling
    }
    DEFAULT_THETA: ClassVar[float] = 10_000.0

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 0  # 0: as many as query heads
    head_dim: int = 0  # 0: hidden_size / num_attention_heads
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_dropout: float = 0.0
    max_position_embeddings: int = 2048
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self._require_positive("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
        self._derive("num_key_value_heads", self.num_attention_heads)
        self._derive("head_dim", self.hidden_size // self.num_attention_heads)
        self._require_positive("num_hidden_layers", "num_key_value_heads", "head_dim", "max_position_embeddings")
        self._require_one_of("hidden_act", *ACTIVATIONS)
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("config key 'num_attention_heads' must be a multiple of 'num_key_value_heads'")
        if self.head_dim % 2:
            raise ValueError(f"config key 'head_dim' must be even, not {self.head_dim}")
        if not 0 <= self.attention_dropout < 1:
            raise ValueError(
                f"config key 'attention_dropout' must be at least 0 and below 1, not {self.attention_dropout}"
            )
        for kind in {self.layer_type(index) for index in range(self.num_hidden_layers)}:
            self.rope(kind)  # raises on what is not supported

    @property
    def text(self) -> Self:
        return self

    @property
    def logit_softcap(self) -> float | None:
        return None

    @property
    def logit_divisor(self) -> float:
        return 1.0

    @property
    def rotated_share(self) -> float | None:
        """The top-level `partial_rotary_factor` of a family whose attention can rotate part of a head."""
        return None

    def layer_type(self, index: int) -> str:
        return FULL

    def window(self, layer_type: str) -> int | None:
        """How many keys a query sees, its own included."""
        return None

    def rope(self, layer_type: str) -> Rope:
        parameters = self.rope_parameters or {}
        if FULL in parameters or SLIDING in parameters:
            parameters = parameters.get(layer_type) or {}
        sources = {"rope_theta": self.rope_theta or self.DEFAULT_THETA}, parameters, self.rope_scaling
        return Rope.parse(self.head_dim, self.max_position_embeddings, *sources, share=self.rotated_share)

    def to_dict(self) -> dict[str, Any]:
        # Readers that predate `rope_parameters` would silently take their default theta, and no scaling.
        values, rope = super().to_dict(), self.rope(FULL)
        if rope.rope_type != "default" and not self.rope_scaling:
            parameters = values["rope_parameters"].get(FULL, values["rope_parameters"])
            values["rope_scaling"] = {key: value for key, value in parameters.items() if key != "rope_theta"}
        if self.rotated_share is not None:
            values["partial_rotary_factor"] = rope.partial_rotary_factor
        return values | {"rope_theta": rope.theta}


@config_dataclass
class WindowedConfig(DecoderConfig):
    """A decoder in which some layers see only a window of keys."""

    sliding_window: int | None = 4096
    layer_types: list[str] | None = None

    def __post_init__(self) -> None:
        types, count = self.layer_types, self.num_hidden_layers
        if types is not None and (len(types) != count or set(types) - {FULL, SLIDING}):
            raise ValueError(f"config key 'layer_types' must hold {FULL!r} or {SLIDING!r} for each of {count} layers")
        super().__post_init__()
        if (
            any(self.layer_type(i) == SLIDING for i in range(self.num_hidden_layers))
            and (self.window(SLIDING) or 0) < 1
        ):
            raise ValueError("some layers slide, so config key 'sliding_window' must be positive and in use")

    def slides(self, index: int) -> bool:
        """The family's pattern, for a file without `layer_types`."""
        raise NotImplementedError

    def layer_type(self, index: int) -> str:
        return self.layer_types[index] if self.layer_types else SLIDING if self.slides(index) else FULL

    def window(self, layer_type: str) -> int | None:
        return self.sliding_window if layer_type == SLIDING else None

    def local_rope(self, theta: float) -> Rope:
        """For a family whose scaling belongs to its full layers alone: the sliding layers' rope."""
        parameters = self.rope_parameters or {}
        if parameters and not set(parameters) <= {FULL, SLIDING}:
            raise ValueError(f"config key 'rope_parameters' of a {self.model_type} model must be keyed by layer type")
        return Rope.parse(self.head_dim, self.max_position_embeddings, {"rope_theta": theta}, parameters.get(SLIDING))
