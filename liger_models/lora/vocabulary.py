"""Changes the size of a model's vocabulary, and remembers how its two tables then differ from its checkpoint's."""

import dataclasses
import operator
from dataclasses import dataclass, field

from torch import nn

from liger_models.architectures.config import Config
from liger_models.architectures.vision import VisionLanguageConfig
from liger_models.model import Model
from liger_models.weights.filling import is_sharded
from liger_models.weights.reading import Stored
from liger_models.weights.resizing import NewRows, resized


@dataclass(frozen=True)
class TableChanges:
    """How the embedding and the head differ from the base checkpoint's. An adapter must carry the difference."""

    new_rows: NewRows = field(default_factory=dict)
    replaced: bool = False  # they were cut short, or came with an adapter


def table_changes(model: Model) -> TableChanges:
    return getattr(model.get_input_embeddings(), "changes", TableChanges())


def set_table_changes(model: Model, changes: TableChanges) -> None:
    vars(model.get_input_embeddings())["changes"] = changes


def resize_token_embeddings(
    model: Model, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None
) -> nn.Embedding:
    """Gives the embedding and the head `new_num_tokens` rows, and returns the embedding.

    New rows start as the mean of the others. Call it before `add_lora`, which then trains them.
    """
    size = model.config.text.vocab_size if new_num_tokens is None else operator.index(new_num_tokens)
    multiple = 1 if pad_to_multiple_of is None else operator.index(pad_to_multiple_of)
    if size < 1 or multiple < 1:
        raise ValueError(f"new_num_tokens and pad_to_multiple_of must be positive, not {size} and {multiple}")
    renew_rows(model, size + -size % multiple, {})
    return model.get_input_embeddings()


def renew_rows(model: Model, size: int, new_rows: NewRows) -> None:
    """Resizes the two tables, and starts `new_rows` afresh. On the meta device, `load_weights` does the latter."""
    embedding, head, before = model.get_input_embeddings(), model.lm_head, model.config.text.vocab_size
    if size == before and not new_rows:
        return
    wrapped = any(".base_layer." in name for name, _ in model.named_parameters())
    if model.lora or wrapped or is_sharded(embedding.weight):
        raise ValueError("The vocabulary cannot change under an adapter, or once it is sharded. Resize it first.")
    if (embedding.padding_idx or 0) >= size:
        raise ValueError(f"{size:,} rows would leave out the padding token, {embedding.padding_idx:,}.")
    config = with_vocab_size(model.config, size)  # which may refuse, so it comes before any change
    new_rows = dict.fromkeys(range(before, size)) | dict(new_rows)
    tied = head.weight is embedding.weight
    for table in (embedding,) if tied else (embedding, head):
        old = table.weight
        values = old.new_empty(size, old.shape[1])
        if not old.is_meta:
            resized(Stored.computed("", old.shape, "F32", old.detach), size, new_rows).copy_to(values, 0)
        table.weight = nn.Parameter(values, old.requires_grad)
    if tied:
        head.weight = embedding.weight
    embedding.num_embeddings = head.out_features = size

    model.config = config
    model.model.decoder.config = model.config.text
    earlier = table_changes(model)
    kept = {row: like for row, like in earlier.new_rows.items() if row < size}
    set_table_changes(model, TableChanges(kept | new_rows, earlier.replaced or size < before))


def with_vocab_size(config: Config, size: int) -> Config:
    text = dataclasses.replace(config.text, vocab_size=size)
    return dataclasses.replace(config, text_config=text) if isinstance(config, VisionLanguageConfig) else text
