"""Continuing a prompt. There is no cache: every step reads the whole sequence again."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from liger_models.model import Model


@torch.no_grad()
def generate(
    model: "Model", input_ids: Tensor, attention_mask: Tensor | None = None, *, max_new_tokens: int = 20,
    do_sample: bool | None = None, temperature: float | None = None, top_k: int | None = None,
    top_p: float | None = None, eos_token_id: int | list[int] | None = None, pixel_values: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The prompts [batch, length], padded on either side, followed by the new tokens.

    Options left out come from `model.generation_config`. A row that has stopped is filled with the pad token.
    """
    given = {"do_sample": do_sample, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    options: dict[str, Any] = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "eos_token_id": []}
    for source in (model.generation_config, given | {"eos_token_id": eos_token_id}):
        options |= {key: value for key, value in source.items() if value is not None}
    stops = input_ids.new_tensor(options["eos_token_id"]).flatten()
    pad = options.get("pad_token_id", stops[0] if len(stops) else 0)

    mask = torch.ones_like(input_ids) if attention_mask is None else (attention_mask != 0).long()
    stopped = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
    was_training = model.training
    model.eval()
    try:
        for _ in range(max_new_tokens):
            left_padded, order = mask.sort(dim=1, stable=True)  # so that every row ends in its last real token
            logits = model(
                input_ids.gather(1, order), left_padded, position_ids=left_padded.cumsum(1) - 1,
                pixel_values=pixel_values, logits_to_keep=1,
            ).logits[:, 0].float()  # fmt: skip
            if options["do_sample"]:
                tokens = _sample(logits, options["temperature"], options["top_k"], options["top_p"])
            else:
                tokens = logits.argmax(-1)
            tokens = torch.where(stopped, pad, tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            mask = torch.cat([mask, (~stopped)[:, None].long()], dim=1)
            stopped |= torch.isin(tokens, stops)
            if stopped.all():
                break
    finally:
        model.train(was_training)
    return input_ids


def _sample(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    if temperature <= 0:
        raise ValueError(f"temperature is {temperature}; it must be positive, or pass do_sample=False")
    top, tokens = (logits / temperature).topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    weights = top.softmax(-1)
    weights = weights.masked_fill(weights.cumsum(-1) - weights > top_p, 0.0)
    return tokens.gather(1, torch.multinomial(weights, 1))[:, 0]
