"""The model that users get: it generates, saves, and has what transformers' Trainer and PEFT look for by name."""

import dataclasses
from typing import Any, Self

from torch import nn

from liger_models.architectures.config import TOKEN_IDS
from liger_models.architectures.decoder import checkpointed
from liger_models.generation import generate
from liger_models.lora.vocabulary import resize_token_embeddings
from liger_models.model import Model
from liger_models.saving import save_config, save_pretrained
from liger_models.saving.pushing import push_to_hub

_HEAD = "lm_head.weight"


class GenerationConfig(dict[str, Any]):
    """The content of generation_config.json. Its keys are attributes too, which is how Trainer aligns token ids."""

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in TOKEN_IDS:
            raise AttributeError(f"this generation config has no {name!r}")
        return self.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class PretrainedModel(Model):
    """What `from_hub` and `from_config` return."""

    generate = generate
    save_pretrained = save_pretrained
    save_config = save_config
    push_to_hub = push_to_hub
    resize_token_embeddings = resize_token_embeddings

    loss_type = "ForCausalLM"  # tells Trainer to count shifted labels for `num_items_in_batch`
    _tied_weights_keys = (_HEAD,)
    _keys_to_ignore_on_save = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "generation_config" and type(value) is dict:
            value = GenerationConfig(value)
        elif name == "lm_head" and hasattr(value, "get_base_layer"):
            self._untie_under_adapter(value.get_base_layer())
        super().__setattr__(name, value)

    def _untie_under_adapter(self, head: nn.Linear) -> None:
        """PEFT merges an adapter into the head's weight in place, which would change a tied embedding as well."""
        embedding = self.get_input_embeddings()
        if isinstance(embedding, nn.Embedding) and head.weight is embedding.weight:
            head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
            self.config = dataclasses.replace(self.config, tie_word_embeddings=False)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """A tied head's entry is a copy. Trainer hands this to safetensors, which refuses tensors that share memory."""
        state, key = super().state_dict(*args, **options), options.get("prefix", "") + _HEAD
        tied = key in state and self.lm_head.weight is self.get_input_embeddings().weight
        if tied and not options.get("keep_vars"):
            state[key] = state[key].clone()
        return state

    def train(self, mode: bool = True) -> Self:
        if mode and hasattr(self.get_input_embeddings(), "neftune_noise_alpha"):
            raise ValueError(
                "NEFTune needs padded embeddings, which are never built. Unset neftune_noise_alpha, or wrap the model "
                "in liger_models.trl.TrlModel."
            )
        return super().train(mode)

    def _get_name(self) -> str:
        """Trainer's label smoothing shifts the labels only under the name of a text model that it knows."""
        return self.config.text.architecture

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
        for index, block in enumerate(self.blocks()):
            block.wrapper = None if index % every_n_layers else checkpointed

    def gradient_checkpointing_disable(self) -> None:
        for block in self.blocks():
            block.wrapper = None

    @property
    def is_gradient_checkpointing(self) -> bool:
        return any(block.wrapper for block in self.blocks())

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

    def add_model_tags(self, tags: Any) -> None:
        """TRL's trainers call this before they train."""
        raise TypeError("TRL's trainers need a class of transformers. Wrap the model in liger_models.trl.TrlModel.")

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        skipped = self.get_input_embeddings().weight if exclude_embeddings else None
        return sum(p.numel() for p in self.parameters() if p is not skipped and (p.requires_grad or not only_trainable))
