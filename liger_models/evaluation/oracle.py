"""A checkpoint as transformers runs it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_models.architectures.vision import VisionLanguageConfig
from liger_models.evaluation.trace import Sample, Trace, decoding_logits, recording, subsample
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source

_INSTALL = 'run `pip install ".[verify]"` in the checkout.'
try:
    import transformers
except ImportError as error:
    raise ImportError(f"Verifying needs transformers: {_INSTALL}") from error

VERSION = transformers.__version__


def open_config(checkpoint: Checkpoint, notes: list[str]) -> Any:
    """transformers' own reading of the config, with what it is known to misread corrected and noted."""
    source, text = checkpoint.source, checkpoint.config.text
    raw = source.read_json("config.json") or {}
    if raw["model_type"] not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers can load {source} ({raw['model_type']}) only by running the checkpoint's own code, which "
            "is never done here. Verify its edition for transformers, or a copy written by "
            "liger_models.from_hub(...).save_pretrained(...), which checks everything but the conversion."
        )
    if checkpoint.adapter and not find_spec("peft"):
        raise ImportError(f"Verifying an adapter needs PEFT: {_INSTALL}")
    config = load("AutoConfig", source)
    if text.model_type.startswith("hunyuan") and not raw.get("head_dim"):
        config.head_dim = text.head_dim
        notes.append(f"transformers fails on a Hunyuan config without head_dim, so it was given {text.head_dim}.")
    if text.model_type == "olmo3" and (theta := raw.get("rope_theta")):
        sliding = config.rope_parameters.get("sliding_attention") or {}
        if sliding.get("rope_theta", theta) != theta:
            sliding["rope_theta"] = theta
            notes.append(f"transformers ignores rope_theta in Olmo3's sliding layers, so they were given {theta}.")
    return config


def load(auto_class: str, source: Source, **options: Any) -> Any:
    """`from_pretrained` on the commit that we read, and without remote code."""
    where = {"revision": source.commit or source.revision, "token": source.token, "trust_remote_code": False}
    with _load_errors(source):
        return getattr(transformers, auto_class).from_pretrained(str(source.folder or source), **where, **options)


@contextmanager
def _load_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:  # its errors have no common base class
        raise ValueError(
            f"transformers {VERSION} cannot load {source} without remote code or at all: {error}"
        ) from error


class Oracle:
    def __init__(
        self, checkpoint: Checkpoint, config: Any, dtype: torch.dtype, device: torch.device, notes: list[str]
    ) -> None:
        self.config, self.device = checkpoint.config, device
        options = {"config": config, "dtype": dtype, "experts_implementation": "eager", "use_safetensors": True}
        if find_spec("accelerate"):  # without it, the weights pass through the host's memory
            options["device_map"] = device
        if checkpoint.quantization:
            config.quantization_config = checkpoint.quantization | {"dequantize": True}
            notes.append(f"Both libraries decode the {checkpoint.quantization['quant_method']} weights first.")
        has_tower = isinstance(self.config, VisionLanguageConfig)
        auto_class = "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
        self.model, report = load(auto_class, checkpoint.source, output_loading_info=True, **options)
        if missing := report["missing_keys"]:
            notes.append(f"transformers found no {min(missing)} ({len(missing)} tensors), and drew it at random.")
        if checkpoint.adapter:
            import peft

            source, size = checkpoint.adapter.source, self.config.text.vocab_size
            tables = [path for path, _ in self.model.named_modules() if path.endswith(("embed_tokens", "lm_head"))]
            if (resized := checkpoint.adapter.vocab_size(tables, self.config.model_type, size)) != size:
                self.model.resize_token_embeddings(resized, mean_resizing=False)
            with _load_errors(source):  # it adds the adapter in place
                where = {"revision": source.commit or source.revision, "token": source.token}
                peft.PeftModel.from_pretrained(self.model, str(source.folder or source), **where)
        for param in self.model.to(device).eval().parameters():
            if param.dtype == torch.bfloat16:  # it decodes MXFP4 to that, whatever it is asked for
                param.data = param.data.to(dtype)
        self._correct(notes)

    def _correct(self, notes: list[str]) -> None:
        """Applies the config keys that transformers' code ignores."""
        text = self.config.text
        self.cap = text.logit_softcap if self.config.model_type == "gemma3" else None
        if self.cap:
            notes.append("transformers ignores final_logit_softcapping in this class, so its logits were capped here.")
        if (limit := getattr(text, "swiglu_limit", 7)) != 7:
            for module in self.model.modules():
                if hasattr(module, "limit"):
                    module.limit = limit
            notes.append(f"transformers ignores swiglu_limit, so its experts were given {limit}.")

    @torch.no_grad()
    def trace(self, sample: Sample, layers: Sequence[str]) -> Trace:
        inputs = sample.on(self.device)
        if self.config.model_type == "gemma3":  # without these, its image tokens see only those before them
            inputs["token_type_ids"] = (inputs["input_ids"] == self.model.config.image_token_id).long()
        elif getattr(self.config, "size_argument", None) in ("image_grid_thw", "image_position_ids"):  # or positions
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == self.model.config.image_token_id).long()
        if self.config.model_type == "gemma4_unified" and "pixel_values" in inputs:
            # Its forward opens images in full layers too. Its generation, like Google's code, does not.
            embeds, types = self.model.get_input_embeddings()(inputs["input_ids"]), inputs["mm_token_type_ids"]
            masks = self.model.create_masks_for_generate(self.model.config, embeds, None, None, None, types)
            inputs["attention_mask"] = masks
        # cuDNN would run a tower's float32 convolution in TF32.
        with recording(self.model, layers, split_residual=False) as states, torch.backends.cudnn.flags(enabled=False):
            logits = self.model(**inputs, use_cache=False).logits
        if self.cap:
            logits = self.cap * torch.tanh(logits / self.cap)
        labels = sample.labels[0, 1:].to(self.device)
        losses = F.cross_entropy(logits[0, :-1].float(), labels, reduction="none")[labels >= 0]
        return Trace(states, subsample(logits), losses.cpu(), decoding_logits(logits, sample))

    def upcast(self, layers: Sequence[str]) -> None:
        """Makes it compute in float32. A layer's weights are float32 only while it runs, so the model still fits."""
        modules = [self.model.get_submodule(path) for path in layers]
        stored: dict[Tensor, Tensor] = {param: param.data for module in modules for param in module.parameters()}
        for param in self.model.parameters():
            if param not in stored:
                param.data = param.data.float()

        def before(module: nn.Module, *_: Any) -> None:
            for param in module.parameters():
                param.data = param.data.float()

        def after(module: nn.Module, *_: Any) -> None:
            for param in module.parameters():
                param.data = stored[param]

        for module in modules:
            module.register_forward_pre_hook(before)
            module.register_forward_hook(after)
