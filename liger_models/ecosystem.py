"""What transformers' Trainer and PEFT ask of a model. Neither library is imported: they only look for these names."""

import dataclasses
import json
import os
from typing import TYPE_CHECKING, Any, Self, cast

from torch import nn

from liger_models.architectures.config import Config
from liger_models.architectures.decoder import checkpointed

if TYPE_CHECKING:
    from liger_models.model import Model
    from liger_models.saving.side_files import Origin

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_HEAD = "lm_head.weight"


class GenerationConfig(dict[str, Any]):
    """The content of generation_config.json. Its keys are attributes too, which is how Trainer aligns token ids."""

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in TOKEN_IDS:
            raise AttributeError(f"this generation config has no {name!r}")
        return self.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class Ecosystem(nn.Module):
    """The base class of `Model`."""

    loss_type = "ForCausalLM"  # tells Trainer to count shifted labels for `num_items_in_batch`
    config: Config
    origin: "Origin | None" = None  # the checkpoint whose tokenizer a save carries over
    _tied_weights_keys = (_HEAD,)
    _keys_to_ignore_on_save = None

    @property
    def _model(self) -> "Model":
        return cast("Model", self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "config":
            _open_to_tools(type(value))
        elif name == "generation_config" and type(value) is dict:
            value = GenerationConfig(value)
        elif name == "lm_head" and hasattr(value, "get_base_layer"):
            self._untie_under_adapter(value.get_base_layer())
        super().__setattr__(name, value)

    def _untie_under_adapter(self, head: nn.Linear) -> None:
        """PEFT merges an adapter into the head's weight in place, which would change a tied embedding as well."""
        embedding = self._model.get_input_embeddings()
        if isinstance(embedding, nn.Embedding) and head.weight is embedding.weight:
            head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
            self.config = dataclasses.replace(self._model.config, tie_word_embeddings=False)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """A tied head's entry is a copy. Trainer hands this to safetensors, which refuses tensors that share memory."""
        state, key = super().state_dict(*args, **options), options.get("prefix", "") + _HEAD
        tied = key in state and self._model.lm_head.weight is self._model.get_input_embeddings().weight
        if tied and not options.get("keep_vars"):
            state[key] = state[key].clone()
        return state

    def train(self, mode: bool = True) -> Self:
        if mode and hasattr(self._model.get_input_embeddings(), "neftune_noise_alpha"):
            raise ValueError("NEFTune needs padded embeddings, which are never built. Unset neftune_noise_alpha.")
        return super().train(mode)

    def _get_name(self) -> str:
        """Trainer's label smoothing shifts the labels only under the name of a text model that it knows."""
        return self._model.config.text.architecture

    def gradient_checkpointing_enable(
        self,
        gradient_checkpointing_kwargs: dict[str, Any] | None = None,
        every_n_layers: int = 1,
        offload: bool = False,
    ) -> None:
        """Has backward recompute every n-th layer. Either value of `use_reentrant` gives the same gradients."""
        unknown = (gradient_checkpointing_kwargs or {}).keys() - {"use_reentrant"}
        if unknown or offload:
            raise ValueError(f"Gradient checkpointing has no option {min(unknown, default='offload')!r}. Leave it out.")
        if every_n_layers < 1:
            raise ValueError(f"every_n_layers must be at least 1, not {every_n_layers}.")
        for index, block in enumerate(self._model.blocks()):
            block.wrapper = None if index % every_n_layers else checkpointed

    def gradient_checkpointing_disable(self) -> None:
        for block in self._model.blocks():
            block.wrapper = None

    @property
    def is_gradient_checkpointing(self) -> bool:
        return any(block.wrapper for block in self._model.blocks())

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: dict[str, Any] | None = None, *args: Any, **options: Any
    ) -> None:
        """This and the next two are newer transformers' names for the three above."""
        self.gradient_checkpointing_enable(activation_checkpointing_kwargs, *args, **options)

    activation_checkpointing_disable = gradient_checkpointing_disable
    is_activation_checkpointing = is_gradient_checkpointing

    def enable_input_require_grads(self) -> None:
        """Scripts call this for reentrant checkpointing. Here adapters get their gradients without it."""

    def prepare_inputs_for_generation(self, *args: Any, **options: Any) -> Any:
        """PEFT requires the name, but only transformers' own decoding loop would call it."""
        raise NotImplementedError("This model has its own decoding loop. Call generate.")

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        skipped = self._model.get_input_embeddings().weight if exclude_embeddings else None
        return sum(p.numel() for p in self.parameters() if p is not skipped and (p.requires_grad or not only_trainable))

    def save_config(self, folder: str | os.PathLike[str]) -> None:
        """Writes all that `save_pretrained` does but the weights. This completes a folder that Trainer has saved."""
        from liger_models.saving import save_config  # which imports this module

        save_config(self._model, folder)

    def push_to_hub(self, repo_id: str, **options: Any) -> str | None:
        """Uploads what `save_pretrained` writes. The options are those of `liger_models.saving.pushing.push_to_hub`."""
        from liger_models.saving.pushing import push_to_hub  # which imports this module

        return push_to_hub(self._model, repo_id, **options)


def _open_to_tools(kind: Any) -> None:
    """Gives a config class what the tools call. `dataclass` lets no frozen class define or inherit a `__setattr__`."""
    kind.__setattr__ = _assign
    kind.to_json_string = _to_json_string  # for Trainer's TensorBoard log
    kind.from_pretrained = staticmethod(_from_pretrained)  # PEFT's save checks that the vocabulary has kept its size


def _assign(config: Config, name: str, value: Any) -> None:
    """Trainer assigns these. No layer reads them once it is built, and `use_cache` is not even saved."""
    if name not in (*TOKEN_IDS, "use_cache"):
        raise dataclasses.FrozenInstanceError(f"cannot assign to {name!r}: the model is already built from this config")
    object.__setattr__(config, name, value)


def _to_json_string(config: Config) -> str:
    return json.dumps(config.to_dict(), indent=2, sort_keys=True)


def _from_pretrained(id_or_folder: str) -> Config:
    from liger_models.loading import load_config  # which imports this module

    return load_config(id_or_folder)
