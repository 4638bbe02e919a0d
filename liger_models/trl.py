"""Our models as transformers' `PreTrainedModel`, which TRL's trainers require. Nothing else imports this file."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import MoeModelOutputWithPast

from liger_models.architectures.config import TOKEN_IDS
from liger_models.ecosystem import PretrainedModel
from liger_models.model import Model
from liger_models.weights import layouts
from liger_models.weights.reading import Stored


class Router(nn.Module):
    """A router that is no `nn.Linear`, as in transformers, where PEFT's "all-linear" therefore leaves it out."""

    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


class TrlModel(transformers.PreTrainedModel):
    """It has the very modules of `model`, so what TRL and PEFT do to one they do to both.

    `config` is transformers' class, from which TRL reads how the logits are scaled and capped.
    """

    _supports_sdpa = True

    def __init__(self, model: PretrainedModel) -> None:
        if not isinstance(model, PretrainedModel) or model.config.num_labels:
            raise TypeError(
                f"TrlModel takes a language model from liger_models.from_hub, not a {type(model).__name__}."
            )
        if model.lora and (model.lora.trainable_token_indices or "lm_head" in model.lora.target_modules):
            raise ValueError("TRL reads the head's weight alone, so it would miss this adapter's head or token rows.")
        # TRL loads its default tokenizer and DPO's reference by this name. A trained adapter's base would be wrong.
        name = model.origin.name if model.origin and model.name_or_path else ""
        config = transformers.AutoConfig.for_model(**model.config.to_dict(), name_or_path=name)
        # Our attention ignores this. DPOTrainer passes it on to the reference that it loads, if it is given none.
        config._attn_implementation = "eager" if model.model.decoder.has_sinks else "sdpa"
        super().__init__(config)
        for path, module in model.named_modules():
            if type(module) is nn.Linear and path.endswith((".mlp.gate", ".mlp.router")):
                module.__class__ = Router  # type: ignore[assignment]
        self.__dict__.update(liger_model=model, _modules=model._modules, training=model.training)
        self.generation_config, self.loss_type = model.generation_config, model.loss_type

    @classmethod
    def can_generate(cls) -> bool:
        """Not with transformers' loop, which spares its warning that `generate` will be lost. Ours is used."""
        return False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("lm_head", "generation_config", "training") and "liger_model" in vars(self):
            setattr(self.liger_model, name, value)
        super().__setattr__(name, value)

    @functools.wraps(Model.forward)  # Trainer reads the signature
    def forward(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **inputs: Any) -> Any:
        embedding = self.get_input_embeddings()
        if hasattr(embedding, "neftune_noise_alpha") and input_ids is not None:  # the hook needs padded rows
            input_ids, inputs["inputs_embeds"] = None, embedding(input_ids)
        inputs.pop("seq_idx", None)  # position_ids mark the same documents
        return self.liger_model(input_ids, attention_mask, **inputs)

    @property
    def base_model(self) -> Callable[..., MoeModelOutputWithPast]:
        """TRL calls this, and applies the head itself."""
        return self._hidden_states

    def _hidden_states(self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any) -> Any:
        # Every real token is labelled, so that `score` gets its state. TRL has replaced this object's `forward`.
        inputs |= {"shift_labels": torch.zeros_like(input_ids), "score": lambda hidden, _: {"hidden": hidden}}
        out = TrlModel.forward(self, input_ids, attention_mask, **inputs)
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask != 0

        def padded(x: Tensor) -> Tensor:
            return x.new_zeros(*real.shape, x.shape[-1]).masked_scatter(real[..., None], x)

        router_logits: Any = out.router_logits and tuple(padded(x).flatten(0, 1) for x in out.router_logits)
        return MoeModelOutputWithPast(padded(out["hidden"]), router_logits=router_logits)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """In one file, as transformers would, since `load_state_dict` needs all of a layer's experts at once."""
        model, text = self.liger_model, self.config.get_text_config()
        for name in TOKEN_IDS:  # which TRL and Trainer align with the tokenizer
            setattr(model.config.text, name, getattr(text, name, None))
        model.save_pretrained(save_directory, **{"max_shard_size": 2**60} | options)
        if Path(save_directory).name.startswith("checkpoint-") and not model.lora:
            model.save_config(save_directory, for_trainer=True)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """Trainer resumes through this, with the names and shapes that the tensors have in the file."""
        model, state = self.liger_model, dict(state_dict)
        if not state.keys() <= model.state_dict(keep_vars=True).keys():
            stored = {key: Stored.computed(key, x.shape, "F32", x.detach) for key, x in state.items()}
            dtype = functools.reduce(torch.promote_types, (x.dtype for x in state.values()))
            named = layouts.from_disk(stored, model.config.model_type)
            state = {name: tensor.read(torch.device("cpu"), dtype) for name, tensor in named.items()}
        return model.load_state_dict(state, strict, assign)

    def resize_token_embeddings(self, *args: Any, **options: Any) -> nn.Embedding:
        embedding = self.liger_model.resize_token_embeddings(*args, **options)
        self.config.get_text_config().vocab_size = embedding.num_embeddings
        return embedding


def _delegate(name: str) -> Any:
    return property(lambda self: getattr(self.liger_model, name))


# transformers has these too, for its own layers.
for _name in """
    get_input_embeddings get_output_embeddings generate prepare_inputs_for_generation enable_input_require_grads
    gradient_checkpointing_enable gradient_checkpointing_disable is_gradient_checkpointing push_to_hub
    activation_checkpointing_enable activation_checkpointing_disable is_activation_checkpointing device dtype
    _keys_to_ignore_on_save _tied_weights_keys _get_name
    """.split():  # noqa: SIM905
    setattr(TrlModel, _name, _delegate(_name))
