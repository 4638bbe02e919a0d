"""Finding the special tokens that LoRA cannot teach, because pre-training left their head rows alike.

Two tokens with one head row get the same logit from every hidden state, whatever an adapter does to the layers.
"""

from collections.abc import Iterable

import torch

from liger_models.tokenizer import Tokenizer
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source
from liger_models.weights.reading import Stored

# The distance, over the rows' root-mean-square norm, below which two rows count as duplicates. In SmolLM2-135M,
# unused tokens are within 0.03 of another row, and half of all tokens are 0.6 or more from their nearest.
NEAR = 0.1
_CHUNK_ROWS = 4096


def untrained_special_tokens(
    model: str, revision: str | None, tokenizer: Tokenizer, trained_ids: Iterable[int], *, dry_run: bool = False
) -> tuple[int, ...]:
    """The added tokens among `trained_ids` whose row in the head of the checkpoint `model` nearly equals another.

    They are for `add_lora`'s `trainable_token_indices`. A run that adapts lm_head itself needs none.
    A dry run downloads no weights, so it finds none for a Hub id, or for a folder whose weights cannot be read.
    """
    candidates = sorted(tokenizer.added_tokens.keys() & set(map(int, trained_ids)))
    if not candidates:
        return ()
    checkpoint = Checkpoint(Source(model, revision))
    try:
        tensors = {} if dry_run and not checkpoint.source.folder else checkpoint.tensors
    except (OSError, ValueError):
        if dry_run:
            return ()
        raise
    embedding = next((tensor for name, tensor in tensors.items() if name.endswith("embed_tokens.weight")), None)
    head, text = tensors.get("lm_head.weight", embedding), checkpoint.config.text
    if head is None or head.shape != (text.vocab_size, text.hidden_size):
        return ()  # a dry run; or a damaged checkpoint, which loading will refuse
    candidates = [token for token in candidates if token < text.vocab_size]  # a model object may have grown
    return _near_duplicates(head, candidates) if candidates else ()


def _near_duplicates(head: Stored, tokens: list[int]) -> tuple[int, ...]:
    def read(start: int, count: int) -> torch.Tensor:
        return head.read(torch.device("cpu"), torch.float32, start, start + count)

    rows, ids = torch.cat([read(token, 1) for token in tokens]), torch.tensor(tokens)
    nearest, squares = torch.full(ids.shape, torch.inf), 0.0
    for start in range(0, head.shape[0], _CHUNK_ROWS):
        chunk = read(start, _CHUNK_ROWS)
        itself = ids[:, None] == torch.arange(start, start + len(chunk))
        nearest = nearest.minimum(torch.cdist(rows, chunk).masked_fill(itself, torch.inf).amin(1))
        squares += chunk.square().sum().item()
    return tuple(ids[nearest < NEAR * (squares / head.shape[0]) ** 0.5].tolist())
