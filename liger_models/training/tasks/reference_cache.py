"""The reference's log-probs of a fixed data set. They are computed in the first epoch, and kept on the device."""

import base64
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from liger_models.data.sequence_loader import SequenceLoader, SequenceStep
from liger_models.losses.reductions import per_sequence
from liger_models.training.objective import Batch
from liger_models.training.parallel import Ranks
from liger_models.training.tasks.reference import Reference
from liger_models.training.tasks.scoring import reference_logprobs


class ReferenceCache:
    """Holds each answer's mean log-prob, or NaN until it is known. The losses use only an answer's sum or mean.

    Their rounding depends on the batch that they were computed in, so an exact resume needs them `stored`.
    """

    def __init__(self, loader: SequenceLoader, ranks: Ranks, stored: str | None) -> None:
        self.width, self.ranks = loader.width, ranks
        means = np.full(len(loader.corpus), np.nan, "<f4")
        if stored is not None:
            means[:] = np.frombuffer(base64.b64decode(stored), "<f4")
        self.known = ~np.isnan(means).reshape(-1, self.width).any(1)  # by row; the same on every rank
        self.means = torch.from_numpy(means).to(ranks.device)  # CUDA graphs hold the addresses of these two
        self.new_means = torch.full_like(self.means, torch.nan)  # this rank's, since the last `_merge`
        self.has_new = False

    def prepare(self, step: SequenceStep, *, reuse: bool) -> SequenceStep:
        """Tells each batch the numbers of its documents, as `cached_documents` or else `new_documents`."""
        numbers = np.array(step.numbers)
        if reuse and self.known[numbers].all():  # all ranks decide alike, since they meet in the reference's layers
            name = "cached_documents"
            self._merge()
        else:
            name, self.known[numbers], self.has_new = "new_documents", True, True

        def documents(batch: Batch) -> Tensor:
            firsts = numbers[batch["row_numbers"]] * self.width
            return torch.from_numpy(np.concatenate([firsts + side for side in range(self.width)]))

        return replace(step, batches=(batch | {name: documents(batch)} for batch in step.batches))

    def logprobs(self, reference: Reference, batch: Batch) -> Tensor:
        """[sequences, most labels], for a batch from `prepare`."""
        if "cached_documents" in batch:
            return self.means[batch["cached_documents"], None].expand(batch["mask"].shape)
        values = reference_logprobs(reference, batch)
        self.new_means.index_copy_(0, batch["new_documents"], per_sequence(values, batch["mask"], True).float())
        return values

    def stored(self) -> str:
        """Every rank must call this."""
        self._merge()
        return base64.b64encode(self.means.cpu().numpy().astype("<f4").tobytes()).decode()

    def _merge(self) -> None:
        """Gives every rank what each has computed."""
        if self.has_new:
            total, count = self.ranks.sum(torch.stack([self.new_means.nan_to_num(), (~self.new_means.isnan()).float()]))
            self.means.copy_(torch.where(count > 0, total / count, self.means))
            self.new_means.fill_(torch.nan)
            self.has_new = False
