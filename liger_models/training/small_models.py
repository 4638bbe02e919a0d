"""What `--model FAMILY` trains: a model of that architecture, small enough for a minute on two cores."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from liger_models.architectures.config import TOKEN_IDS
from liger_models.architectures.registry import FAMILIES, Config, parse_config
from liger_models.images.loading import image_processor_for
from liger_models.images.processor import Processor
from liger_models.options import suggest
from liger_models.tokenizer import train_tokenizer
from liger_models.training.settings import TrainSettings

ROW_LENGTH = 128  # short rows give more steps in the same minute

DECODER = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
TOWER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "image_size": 32,
    "patch_size": 8,
}
WINDOW = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA3 = WINDOW | {"query_pre_attn_scalar": 64}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
HYBRID |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
SHARED_EXPERT = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED_EXPERT |= {"shared_expert_intermediate_size": 64}
GEMMA4 = WINDOW | {"global_head_dim": 128, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
GEMMA4_PATCHES = {"patch_size": 2, "pooling_kernel_size": 2}

QWEN_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 1, "out_hidden_size": 128}
QWEN_TOWER |= {"patch_size": 8, "num_position_embeddings": 16}
QWEN_IMAGES = {"min_pixels": 32**2, "max_pixels": 48**2}
QWEN3_VL = {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [12, 10, 10]}}


class SmallModel(NamedTuple):
    model_type: str  # of the decoder
    published: str  # a checkpoint to fine-tune instead
    keys: dict[str, Any] = {}  # on top of DECODER  # noqa: RUF012
    outer: dict[str, Any] = {}  # a vision model's own keys, around the decoder's  # noqa: RUF012
    images: dict[str, Any] = {}  # on top of the published image processor's  # noqa: RUF012


SMALL = {
    "gemma3": SmallModel("gemma3_text", "google/gemma-3-1b-it", GEMMA3),
    "llama": SmallModel("llama", "meta-llama/Llama-3.2-1B-Instruct"),
    "qwen2": SmallModel("qwen2", "Qwen/Qwen2.5-0.5B-Instruct"),
    "qwen3": SmallModel("qwen3", "Qwen/Qwen3-0.6B"),
    "qwen3_moe": SmallModel(
        "qwen3_moe",
        "Qwen/Qwen3-30B-A3B",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True},
    ),
    "qwen3_next": SmallModel("qwen3_next", "Qwen/Qwen3-Next-80B-A3B-Instruct", HYBRID | SHARED_EXPERT),
    "qwen3_5": SmallModel("qwen3_5_text", "Qwen/Qwen3.5-0.8B", HYBRID),
    "qwen3_5_moe": SmallModel("qwen3_5_moe_text", "Qwen/Qwen3.5-35B-A3B", HYBRID | SHARED_EXPERT),
    "qwen3_5_vision": SmallModel(
        "qwen3_5_text", "Qwen/Qwen3.5-0.8B", HYBRID, {"model_type": "qwen3_5", "vision_config": QWEN_TOWER}, QWEN_IMAGES
    ),
    "qwen3_5_moe_vision": SmallModel(
        "qwen3_5_moe_text",
        "Qwen/Qwen3.5-35B-A3B",
        HYBRID | SHARED_EXPERT,
        {"model_type": "qwen3_5_moe", "vision_config": QWEN_TOWER},
        QWEN_IMAGES,
    ),
    "qwen3_vl": SmallModel(
        "qwen3_vl_text", "Qwen/Qwen3-VL-2B-Instruct", MROPE, QWEN3_VL | {"model_type": "qwen3_vl"}, QWEN_IMAGES
    ),
    "qwen3_vl_moe": SmallModel(
        "qwen3_vl_moe_text",
        "Qwen/Qwen3-VL-30B-A3B-Instruct",
        MROPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
        QWEN3_VL | {"model_type": "qwen3_vl_moe"},
        QWEN_IMAGES,
    ),
    "olmo2": SmallModel("olmo2", "allenai/OLMo-2-0425-1B"),
    "olmo3": SmallModel("olmo3", "allenai/Olmo-3-1025-7B", WINDOW),
    "olmo_hybrid": SmallModel("olmo_hybrid", "allenai/Olmo-Hybrid-7B", HYBRID),
    "gpt_oss": SmallModel(
        "gpt_oss",
        "openai/gpt-oss-20b",
        WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128},
    ),
    "hunyuan": SmallModel("hunyuan_v1_dense", "tencent/Hunyuan-1.8B-Instruct"),
    "hunyuan_moe": SmallModel(
        "hunyuan_v1_moe", "tencent/Hunyuan-A13B-Instruct", {"num_experts": 4, "moe_topk": 2, "intermediate_size": 64}
    ),
    "phi3": SmallModel("phi3", "microsoft/Phi-3.5-mini-instruct"),
    "granite": SmallModel(
        "granite",
        "ibm-granite/granite-3.3-2b-instruct",
        {"embedding_multiplier": 2.0, "attention_multiplier": 0.0625, "residual_multiplier": 0.5},
    ),
    "glm4": SmallModel("glm4", "zai-org/GLM-4-9B-0414"),
    "mistral": SmallModel("mistral", "mistralai/Mistral-7B-Instruct-v0.3", {"sliding_window": 32}),
    "ministral": SmallModel("ministral", "mistralai/Ministral-8B-Instruct-2410", WINDOW),
    "ministral3": SmallModel("ministral3", "mistralai/Devstral-2-123B-Instruct-2512"),
    "mixtral": SmallModel(
        "mixtral", "mistralai/Mixtral-8x7B-Instruct-v0.1", {"num_local_experts": 4, "intermediate_size": 128}
    ),
    "smollm3": SmallModel("smollm3", "HuggingFaceTB/SmolLM3-3B", {"no_rope_layer_interval": 2}),
    "mistral3": SmallModel(
        "ministral3", "mistralai/Ministral-3-3B-Instruct-2512", {}, {"model_type": "mistral3", "vision_config": TOWER}
    ),
    "gemma3_vision": SmallModel(
        "gemma3_text",
        "google/gemma-3-4b-it",
        GEMMA3,
        {"model_type": "gemma3", "mm_tokens_per_image": 4, "vision_config": TOWER | {"vision_use_head": False}},
    ),
    "gemma4": SmallModel(
        "gemma4_text",
        "google/gemma-4-E2B-it",
        GEMMA4
        | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
        | {"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 1024},
    ),
    "gemma4_vision": SmallModel(
        "gemma4_text",
        "google/gemma-4-26B-A4B-it",
        GEMMA4_LARGE | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
        {
            "model_type": "gemma4",
            "vision_config": GEMMA4_PATCHES
            | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "position_embedding_size": 2240}
            | {"num_attention_heads": 1, "num_key_value_heads": 1, "default_output_length": 70},
        },
    ),
    "gemma4_unified": SmallModel(
        "gemma4_unified_text",
        "google/gemma-4-12B-it",
        GEMMA4_LARGE,
        {
            "model_type": "gemma4_unified",
            "vision_config": GEMMA4_PATCHES | {"mm_embed_dim": 64, "output_proj_dims": 64, "num_soft_tokens": 70},
        },
    ),
    "internvl": SmallModel(
        "qwen2",
        "OpenGVLab/InternVL3-1B-hf",
        {},
        {"model_type": "internvl", "image_seq_length": 4, "vision_config": TOWER},
    ),
}


def families() -> dict[str, SmallModel]:
    """The table, and under its `model_type` every registered decoder that has no such entry."""
    listed = {small.model_type: small for small in reversed(SMALL.values())}
    decoders = (name for name, family in FAMILIES.items() if hasattr(family.config_class, "num_key_value_heads"))
    return {name: listed.get(name, SmallModel(name, "HUB_ID")) for name in decoders} | SMALL


def family_named(model: str) -> str | None:
    """The family that `--model` names, or None if it names a checkpoint. A checkpoint's folder wins over a family."""
    path, name = Path(model).expanduser(), model.lower().replace("-", "_")
    if "/" in model or any(path.glob("*config.json")) or any(path.glob("checkpoint-*")):
        return None
    if name in families():
        return name
    if path.exists():
        return None
    raise ValueError(
        f"--model {model} is not a family, a folder or a Hub id (owner/name)."
        f"{suggest(name, families())} The families are {', '.join(SMALL)}."
    )


def introduction(family: str, tokenizer_source: str | None = None) -> str:
    tokenizer = f"the tokenizer of {tokenizer_source}" if tokenizer_source else "a new tokenizer, no download"
    return (
        f"Training a small {family} from scratch: random weights, {tokenizer}. "
        f"To fine-tune a published one instead: --model {families()[family].published}"
    )


def defaults(family: str, settings: TrainSettings) -> dict[str, Any]:
    """The settings that differ from fine-tuning's."""
    steps, rate, warmup = (400, 1e-3, 0.05) if families()[family].outer else (600, 2.5e-3, 0.2)
    warmup *= settings.max_steps != 1  # a first warm-up step changes nothing
    sampling = {"max_completion_length": 32} if settings.task_settings.ROWS == "prompts" else {}
    return {"max_steps": steps, "learning_rate": rate, "warmup_steps": warmup, **sampling}


def config(family: str, decoder_keys: dict[str, Any] | None = None, **outer_keys: Any) -> Config:
    small = families()[family]
    decoder = {"model_type": small.model_type} | DECODER | small.keys | (decoder_keys or {})
    if "vocab_size_per_layer_input" in decoder:
        decoder["vocab_size_per_layer_input"] = decoder["vocab_size"]
    if not small.outer:
        return parse_config(decoder)
    return parse_config(small.outer | {"text_config": decoder, "tie_word_embeddings": True} | outer_keys)


def fit_to_texts(family: str, texts: Iterable[str]) -> tuple[Config, Processor]:
    """Trains a tokenizer on `texts`, and gives the family's config its vocabulary."""
    images = image_processor_for(config(family))
    images = images and replace(images, **families()[family].images)
    tokenizer = train_tokenizer(texts, config(family).text.vocab_size, images.special_tokens if images else ())
    keys = {name: getattr(tokenizer, name) for name in TOKEN_IDS}
    outer = {"image_token_id": tokenizer.token_to_id(images.image_token)} if images else {}
    return config(family, keys | {"vocab_size": len(tokenizer)}, **outer), Processor(tokenizer, images)
