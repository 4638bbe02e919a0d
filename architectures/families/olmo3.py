"""Olmo3: Olmo2 in which three layers in four see a window, without the full layers' YaRN."""

from typing import Any

from liger_models.architectures.config import FULL, SLIDING, WindowedConfig, config_dataclass
from liger_models.architectures.decoder import Decoder
from liger_models.architectures.families.olmo2 import Olmo2, Olmo2Layer
from liger_models.architectures.rope import Rope


@config_dataclass
class Olmo3Config(WindowedConfig):
    model_type = "olmo3"
    architecture = "Olmo3ForCausalLM"
    DEFAULT_THETA = 500_000.0

    vocab_size: int = 50304
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    eos_token_id: int | list[int] | None = 50279
    pad_token_id: int | None = 1

    def slides(self, index: int) -> bool:
        return (index + 1) % 4 != 0

    def rope(self, layer_type: str) -> Rope:
        return super().rope(FULL) if layer_type == FULL else self.local_rope(self.rope_theta or self.DEFAULT_THETA)

    def to_dict(self) -> dict[str, Any]:
        values, theta = super().to_dict(), self.rope(SLIDING).theta
        # transformers gives a flat theta to full layers only.
        if theta != self.DEFAULT_THETA and not self.rope_parameters:
            values["rope_parameters"] = {
                kind: {"rope_type": "default", "rope_theta": theta} for kind in (FULL, SLIDING)
            }
        return values


class Olmo3(Decoder):
    config_class = Olmo3Config
    NORM = Olmo2.NORM

    def layer(self, config: Olmo3Config, index: int) -> Olmo2Layer:
        return Olmo2Layer(config, index, config.attention_bias)
