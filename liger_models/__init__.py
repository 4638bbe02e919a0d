"""Open language models written from scratch on Triton kernels."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from liger_models import functional as functional
    from liger_models import nn as nn
    from liger_models.ecosystem import PretrainedModel as PretrainedModel
    from liger_models.evaluation import evaluate as evaluate
    from liger_models.evaluation import verify as verify
    from liger_models.images.processor import load_processor as load_processor
    from liger_models.loading import from_config as from_config
    from liger_models.loading import from_hub as from_hub
    from liger_models.lora import add_lora as add_lora
    from liger_models.lora import merge_lora as merge_lora
    from liger_models.model import Model as Model
    from liger_models.tokenizer import load_tokenizer as load_tokenizer
    from liger_models.training.fp8 import enable_fp8 as enable_fp8
    from liger_models.training.optimizer import AdamW as AdamW
    from liger_models.training.planned_step import PlannedStep as PlannedStep
    from liger_models.training.run import train as train

# Where git makes no symbolic links, as on Windows, a checkout has small text files in place of the three links.
if Path(__file__).with_name("kernels").is_file():
    __path__.append(str(Path(__file__).parents[1]))

# Imported on first use, so that a command's `--help` does not wait for torch.
_MODULES = {
    "AdamW": "training.optimizer",
    "Model": "model",
    "PlannedStep": "training.planned_step",
    "PretrainedModel": "ecosystem",
    "add_lora": "lora",
    "enable_fp8": "training.fp8",
    "evaluate": "evaluation",
    "from_config": "loading",
    "from_hub": "loading",
    "load_processor": "images.processor",
    "load_tokenizer": "tokenizer",
    "merge_lora": "lora",
    "train": "training.run",
    "verify": "evaluation",
}
__all__ = [*_MODULES, "functional", "nn"]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"liger_models.{_MODULES[name]}"), name)
    if name in __all__:
        return import_module(f"liger_models.{name}")
    raise AttributeError(f"module 'liger_models' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
