"""The flags that say which checkpoint to load, and how. `eval`, `generate` and `verify` share them."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from typing import Any

from liger_models.options import Options, json_object, option

# Arguments of the functions that render a template, so no variable can have these names.
_NOT_VARIABLES = {"messages", "tools", "tokenize", "template", "tokenizer", "self"}


@dataclass(frozen=True)
class ModelSettings(Options):
    model: str = option(
        MISSING, "a Hub id or a folder, of a model or an adapter", alias="model_name_or_path", group="model"
    )
    model_revision: str | None = option(None, "a branch, tag or commit on the Hub")
    base_model: str | None = option(None, "the base of an adapter in --model, in place of the one that it names")
    dtype: str | None = option(
        None, "default: the checkpoint's on a GPU, float32 on a CPU", choices=("bfloat16", "float16", "float32")
    )
    device: str | None = option(None, "cpu, cuda, cuda:1, ...; default: the GPU if there is one")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device == "meta":
            raise ValueError("--device meta holds no weights. Give one such as cpu, cuda or cuda:1.")

    @property
    def where(self) -> dict[str, Any]:
        """Keywords of `check_weights`, `load_config` and `load_processor`."""
        return {"revision": self.model_revision, "base_model": self.base_model}

    @property
    def load_options(self) -> dict[str, Any]:
        """Keywords of `from_hub`."""
        return self.where | {"dtype": self.dtype, "device": self.device}


def template_variables(text: str | None) -> dict[str, Any]:
    """The value of --chat-template-kwargs."""
    variables = json_object("chat_template_kwargs", text)
    check_variables(variables, "--chat-template-kwargs")
    return variables


def check_variables(variables: Mapping[str, Any], place: str) -> None:
    if taken := variables.keys() & _NOT_VARIABLES:
        raise ValueError(
            f"{place} cannot set `{min(taken)}`. Remove that key; `messages` and `tools` are a row's columns."
        )
