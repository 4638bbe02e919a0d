"""Qwen3.5 as it is published: its decoders behind Qwen3-VL's tower and M-RoPE, without DeepStack."""

from typing import Any, ClassVar

from liger_models.architectures.config import config_dataclass
from liger_models.architectures.families.qwen3_5 import (
    Qwen3_5MoeText,
    Qwen3_5MoeTextConfig,
    Qwen3_5Text,
    Qwen3_5TextConfig,
)
from liger_models.architectures.families.qwen3_vl import Qwen3VL, Qwen3VLConfig


@config_dataclass
class Qwen3_5Config(Qwen3VLConfig):
    model_type = "qwen3_5"
    architecture = "Qwen3_5ForConditionalGeneration"
    FIXED: ClassVar[dict[str, Any]] = {"language_model_only": False}
    TEXT = Qwen3_5TextConfig
    TOWER_KEYS: ClassVar[dict[str, Any]] = {"deepstack_visual_indexes": []}
    DEFAULT_SECTION = (11, 11, 10)

    image_token_id: int = 248056


@config_dataclass
class Qwen3_5MoeConfig(Qwen3_5Config):
    model_type = "qwen3_5_moe"
    architecture = "Qwen3_5MoeForConditionalGeneration"
    TEXT = Qwen3_5MoeTextConfig


class Qwen3_5(Qwen3VL):
    config_class = Qwen3_5Config
    DECODER = Qwen3_5Text

    @classmethod
    def unused_weights(cls, config: Any) -> tuple[str, ...]:
        return cls.DECODER.unused_weights(config.text)


class Qwen3_5Moe(Qwen3_5):
    config_class = Qwen3_5MoeConfig
    DECODER = Qwen3_5MoeText
