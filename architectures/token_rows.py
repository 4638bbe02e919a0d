"""Trainable rows for a few tokens of a frozen embedding or head: PEFT's `trainable_token_indices`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_models.architectures.constants import constant
from liger_models.kernels.layers.embedding import embedding

_ALIGNMENT = 64  # of the head's width, which keeps its rows on 128-byte lines for the matmul


class TokenRows(nn.Module):
    """Replaces the rows `indices` of `table.weight`. It is that module's child `token_rows`.

    `weight` is stored transposed, as [hidden, tokens], so that FSDP2 gives every rank a part even of a single row.
    """

    def __init__(self, table: nn.Module, indices: tuple[int, ...]) -> None:
        super().__init__()
        self.indices, self.enabled = indices, True
        self.weight = nn.Parameter(self.rows_in(table.get_parameter("weight").detach()))

    def rows_in(self, table: Tensor) -> Tensor:
        """The rows that these replace, laid out as `weight`."""
        return table[list(self.indices)].T.contiguous()

    def write_into(self, table: Tensor) -> Tensor:
        table[list(self.indices)] = self.weight.T
        return table

    def embed(self, input_ids: Tensor, frozen: Tensor) -> Tensor:
        """The embeddings of `input_ids`, given those from the `frozen` table."""
        replaced, slot = (input_ids[..., None] == self._index()).max(-1)
        return torch.where(replaced[..., None], embedding(slot, self.weight.T), frozen)

    def logits(self, hidden: Tensor, frozen: Tensor) -> Tensor:
        """The logits of `hidden`, given those from the `frozen` head."""
        return frozen.index_copy(-1, self._index(), (hidden @ self.weight).to(frozen.dtype))

    def add_to_logits(self, hidden: Tensor, logits: Tensor, head: Tensor) -> Tensor:
        """As `logits`, but it keeps what an adapter has added to those of the frozen `head`."""
        change = self.weight - head.index_select(0, self._index()).T
        return logits.index_add(-1, self._index(), (hidden @ change).to(logits.dtype))

    def head_columns(self, hidden: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        """Columns to append to `hidden` and to `head`, so that their product has these rows' logits.

        The first holds each token's change of logit, and the second is one-hot and adds it to that token's class.
        The head thus stays frozen, and the loss computes no gradient of its size.
        """
        index, padding = self._index(), -len(self.indices) % _ALIGNMENT
        change = F.pad(self.weight - head.index_select(0, index).T, (0, padding))
        one_hot = head.new_zeros(len(head), change.shape[1]).scatter_(0, index[None], 1.0)
        return (hidden @ change).to(hidden.dtype), one_hot

    def _index(self) -> Tensor:
        return constant(self.indices, torch.int64, self.weight.device)


def active_rows(table: nn.Module) -> TokenRows | None:
    """The token rows of an embedding or a head, unless it has none or they are turned off."""
    rows = getattr(table, "token_rows", None)
    return rows if rows is not None and rows.enabled else None
