"""InternVL's config in the maker's own spelling, `internvl_chat`, translated into transformers'."""

from typing import Any

FIXED = {"select_layer": -1, "ps_version": "v2", "use_backbone_lora": 0, "use_llm_lora": 0, "pad2square": False}
KEPT = ("torch_dtype", "dtype", "downsample_ratio", "image_token_id", "eos_token_id", "pad_token_id")
# The tower's other keys describe experts that it does not have, or stochastic depth, which transformers leaves out too.
TOWER_KEPT = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "image_size",
    "patch_size",
    "num_channels",
    "hidden_act",
    "layer_norm_eps",
    "norm_type",
    "attention_dropout",
    "dropout",
)
TOWER_RENAMED = {
    "qkv_bias": "attention_bias",
    "qk_normalization": "use_qk_norm",
    "initializer_factor": "layer_scale_init_value",
}


def translate(raw: dict[str, Any]) -> dict[str, Any]:
    tower, text = raw.get("vision_config") or {}, raw.get("llm_config") or {}
    for section, fixed in ((raw, FIXED | {"force_image_size": tower.get("image_size")}), (tower, {"use_moe": False})):
        for key, supported in fixed.items():
            if section.get(key) not in (None, supported):
                raise ValueError(f"config key {key!r} is {section[key]!r}; internvl_chat supports only {supported!r}")
    names = {key: key for key in TOWER_KEPT} | TOWER_RENAMED
    defaults = {"norm_type": "rms_norm", "use_qk_norm": True}  # the maker's class defaults to the 6B tower
    return {key: raw[key] for key in KEPT if key in raw} | {
        "model_type": "internvl",
        "makers_layout": True,
        "text_config": text,
        "vision_config": defaults | {new: tower[old] for old, new in names.items() if old in tower},
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }
