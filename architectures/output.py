"""What a model returns."""

from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

FIELDS = ("loss", "logits", "aux_loss", "token_accuracy", "token_logprobs", "hidden_states", "router_logits")


class Output(dict[str, Any]):
    """A mapping of the results that were computed. Each is also an attribute, which is None if it was not."""

    loss: Tensor
    logits: Tensor
    aux_loss: Tensor  # the routers' balance loss, before its coefficient
    token_accuracy: Tensor
    token_logprobs: Tensor
    hidden_states: tuple[Tensor, ...]  # each layer's input, then the final norm's output
    router_logits: tuple[Tensor, ...]

    def __getattr__(self, name: str) -> Any:
        if name not in FIELDS:
            raise AttributeError(f"a model's output has no {name!r}")
        return self.get(name)


# FSDP2 and DDP find the tensors to hook by flattening the output.
pytree.register_pytree_node(
    Output, lambda out: (list(out.values()), list(out)), lambda values, keys: Output(zip(keys, values, strict=True))
)
