"""A batch as the layers see it: one axis of real tokens, with document boundaries. Padding is removed here."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from liger_models.kernels.attention.spans import Tree, run_starts
from liger_models.kernels.runtime import require

IGNORE = -100


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int]  # the caller's [batch, length]
    positions: Tensor  # [tokens]
    begins: Tensor  # bool [tokens]: each document's first token; in a `tree`, the first that it does not share
    whole_rows: bool  # every row is known to be one whole document
    order: Tensor | None = None  # each token's flat index in that shape; None if nothing is padding
    real: Tensor | None = None  # bool [tokens], only where padding had to stay in to keep shapes static
    targets: Tensor | None = None  # [tokens]: the label that each token predicts
    labelled: Tensor | None = None  # the tokens that have a label; None if that is not known
    tree: Tree | None = None  # where documents share prefixes
    forks: int | None = None  # at least the number of documents that share a prefix, if the host knows it

    @classmethod
    def for_decoding(cls, positions: Tensor) -> Self:
        """One new token for each row."""
        return cls((len(positions), 1), positions, begins=torch.ones_like(positions, dtype=torch.bool), whole_rows=True)

    @classmethod
    def build(
        cls,
        shape: tuple[int, int],
        device: torch.device,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seq_lens: Tensor | None = None,
        labels: Tensor | None = None,
        shift_labels: Tensor | None = None,
        label_index: Tensor | None = None,
        static: bool = False,
    ) -> Self:
        """Syncs once to count padding and labels, unless there is no mask and `label_index` is given, or `static`."""
        if position_ids is not None and position_ids.shape in ((1, shape[1]), (shape[1],)):
            position_ids = position_ids.expand(shape)
        given = {"attention_mask": attention_mask, "position_ids": position_ids}
        for name, tensor in (given | {"labels": labels, "shift_labels": shift_labels}).items():
            if tensor is not None and tensor.shape != shape:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but the input has shape {shape}")

        index = torch.arange(shape[0] * shape[1], device=device)
        order, real = index, None
        if attention_mask is not None:  # real tokens first, in their order
            padding, order = (attention_mask.flatten() == 0).sort(stable=True)
            real = ~padding

        def flat(x: Tensor) -> Tensor:
            return x.flatten() if real is None else x.flatten()[order]

        segment = order // shape[1]
        if cu_seq_lens is not None:
            require(cu_seq_lens[-1] == len(index), "cu_seq_lens_q must end at the number of tokens")
            segment = segment + torch.searchsorted(cu_seq_lens.long(), order, right=True)
        begins = (index == 0) | (segment != segment.roll(1))
        if real is not None:
            begins |= ~real
        if position_ids is None:
            positions = index - run_starts(begins)
        else:
            positions = flat(position_ids)
            begins |= positions <= positions.roll(1)

        targets = None
        if shift_labels is not None:
            targets = flat(shift_labels) if real is None else flat(shift_labels).masked_fill(~real, IGNORE)
        elif labels is not None:  # no token predicts the first of a document
            targets = flat(labels).masked_fill(begins, IGNORE).roll(-1)

        whole_rows = position_ids is None and cu_seq_lens is None
        if static or (real is None and (targets is None or label_index is not None)):
            if real is None:
                return cls(shape, positions, begins, whole_rows, targets=targets, labelled=label_index)
            return cls(shape, positions, begins, whole_rows=False, order=order, real=real, targets=targets)
        counted = torch.zeros_like(begins) if targets is None else targets != IGNORE
        tokens, count = torch.stack([(torch.ones_like(begins) if real is None else real).sum(), counted.sum()]).tolist()
        padded = tokens < len(index)
        return cls(
            shape,
            positions[:tokens],
            begins[:tokens],
            whole_rows=whole_rows and not padded,
            order=order[:tokens] if padded else None,
            targets=None if targets is None else targets[:tokens],
            labelled=torch.nonzero_static(counted, size=count)[:, 0],
        )

    def with_shared_prefixes(self, forks: int | None = None) -> Self:
        """A document whose positions restart above 0 shares the tokens before them with the document before it."""
        return replace(self, tree=Tree.from_positions(self.positions), forks=forks)

    @property
    def row_lengths(self) -> Tensor:
        """[batch]: each row's real tokens."""
        return self.restore(torch.ones_like(self.positions)).sum(1)

    def select(self, x: Tensor) -> Tensor:
        """[batch, length, ...] → [tokens, ...]."""
        return x.flatten(0, 1) if self.order is None else x.flatten(0, 1).index_select(0, self.order)

    def restore(self, x: Tensor) -> Tensor:
        """[tokens, ...] → [batch, length, ...], with 0 for padding."""
        if self.real is not None:
            x = x * self.real.view(-1, *[1] * (x.ndim - 1))
        if self.order is not None:
            x = x.new_zeros(self.shape[0] * self.shape[1], *x.shape[1:]).index_copy(0, self.order, x)
        return x.unflatten(0, self.shape)
