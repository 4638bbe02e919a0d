"""The families, by their `model_type`."""

from typing import Any

from liger_models.architectures.config import Config
from liger_models.architectures.decoder import Backbone
from liger_models.architectures.families import internvl_native
from liger_models.architectures.families.gemma3 import Gemma3Text
from liger_models.architectures.families.gemma3_vision import Gemma3
from liger_models.architectures.families.gemma4 import Gemma4Text
from liger_models.architectures.families.gemma4_vision import Gemma4, Gemma4Unified
from liger_models.architectures.families.glm4 import Glm4
from liger_models.architectures.families.gpt_oss import GptOss
from liger_models.architectures.families.granite import Granite
from liger_models.architectures.families.hunyuan import Hunyuan, HunyuanMoe
from liger_models.architectures.families.internvl import InternVL
from liger_models.architectures.families.llama import Llama
from liger_models.architectures.families.mistral import Ministral, Ministral3, Mistral
from liger_models.architectures.families.mistral3 import Mistral3
from liger_models.architectures.families.mixtral import Mixtral
from liger_models.architectures.families.olmo2 import Olmo2
from liger_models.architectures.families.olmo3 import Olmo3
from liger_models.architectures.families.olmo_hybrid import OlmoHybrid
from liger_models.architectures.families.phi3 import Phi3
from liger_models.architectures.families.qwen2 import Qwen2
from liger_models.architectures.families.qwen3 import Qwen3, Qwen3Moe
from liger_models.architectures.families.qwen3_5 import Qwen3_5MoeText, Qwen3_5Text
from liger_models.architectures.families.qwen3_5_vision import Qwen3_5, Qwen3_5Moe
from liger_models.architectures.families.qwen3_next import Qwen3Next
from liger_models.architectures.families.qwen3_vl import Qwen3VL, Qwen3VLMoe
from liger_models.architectures.families.smollm3 import SmolLM3

__all__ = ["FAMILIES", "Config", "parse_config"]

FAMILIES: dict[str, type[Backbone]] = {
    backbone.config_class.model_type: backbone
    for backbone in (
        Llama,
        Qwen2,
        Qwen3,
        Qwen3Moe,
        Qwen3Next,
        Qwen3_5Text,
        Qwen3_5MoeText,
        Qwen3_5,
        Qwen3_5Moe,
        Qwen3VL,
        Qwen3VLMoe,
        Gemma3Text,
        Gemma3,
        Gemma4Text,
        Gemma4,
        Gemma4Unified,
        Olmo2,
        Olmo3,
        OlmoHybrid,
        GptOss,
        Hunyuan,
        HunyuanMoe,
        InternVL,
        Phi3,
        Granite,
        Glm4,
        Mistral,
        Ministral,
        Ministral3,
        Mistral3,
        Mixtral,
        SmolLM3,
    )
}


def parse_config(raw: dict[str, Any]) -> Config:
    """The contents of a `config.json`, in transformers' spelling or a maker's older one."""
    kind = raw.get("model_type")
    if kind == "internvl_chat":
        kind, raw = "internvl", internvl_native.translate(raw)
    elif kind == "hunyuan":
        kind = "hunyuan_v1_dense" if raw.get("num_experts") in (None, 1) else "hunyuan_v1_moe"
    elif kind == "mistral" and raw.get("layer_types"):  # as Ministral-8B was first published
        kind = "ministral"
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ValueError(f"config key 'model_type' is {kind!r}; supported: {', '.join(FAMILIES)}")
    return FAMILIES[kind].config_class.from_dict(raw)
