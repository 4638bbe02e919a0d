"""Upper bounds on a config's sizes. They are checked on the JSON, before anything is allocated."""

import math
from collections.abc import Mapping
from typing import Any

from liger_models.architectures.config import MAX_INTEGER

# Each is several times the largest published value. A key has its limit in whichever section it appears.
LIMITS = {
    key: limit
    for limit, keys in {
        2**6: "num_channels in_channels temporal_patch_size spatial_merge_size merge_size",
        2**10: "num_hidden_layers depth patch_size min_dynamic_patch max_dynamic_patch min_patches max_patches",
        2**12: "num_attention_heads num_heads num_key_value_heads head_dim global_head_dim",
        2**14: "num_experts num_local_experts image_size",
        2**17: "hidden_size mm_tokens_per_image image_seq_length r",
        2**20: "intermediate_size moe_intermediate_size num_position_embeddings",
        2**24: "vocab_size",
        2**27: "max_position_embeddings original_max_position_embeddings sliding_window",
    }.items()
    for key in keys.split()
}
MAX_PARAMETERS = 10**13

_SECTIONS = {"text_config", "llm_config", "vision_config", "rope_scaling", "rope_parameters"}
_SECTIONS |= {"full_attention", "sliding_attention"}  # inside rope_parameters


def check(section: Mapping[str, Any], prefix: str = "") -> None:
    """Raises on a size outside its limits, a number that is not finite, or a section that is no JSON object."""
    for key, value in section.items():
        name = f"config key {prefix + key!r}"
        if key in _SECTIONS and value is not None:
            if not isinstance(value, Mapping):
                raise ValueError(f"{name} must be a JSON object, not {value!r:.80}")
            check(value, f"{prefix}{key}.")
        elif key in ("model_type", "rope_type", "type") and isinstance(value, list | dict):
            raise ValueError(f"{name} must be a name, not {value!r:.80}")
        for number in value if isinstance(value, list | tuple) else [value]:
            if isinstance(number, float) and not math.isfinite(number):
                raise ValueError(f"{name} must be a finite number, not {number}")
            if "rope" in name and isinstance(number, int) and abs(number) > MAX_INTEGER:
                raise ValueError(f"{name} is an integer beyond the limit of 10^18. Correct it.")
            least = -1 if key == "sliding_window" else 0  # some files turn the window off with -1
            if key in LIMITS and isinstance(number, int | float) and not least <= number <= LIMITS[key]:
                raise ValueError(f"{name} is {number:,}, outside the limits of 0 to {LIMITS[key]:,}. Correct it.")


def check_parameters(count: int) -> None:
    """Sizes that are each within their limit may still multiply to far too many parameters."""
    if count > MAX_PARAMETERS:
        raise ValueError(f"The config asks for {count:,} parameters, over the limit of {MAX_PARAMETERS:,}. Correct it.")
