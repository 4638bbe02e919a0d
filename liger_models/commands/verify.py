"""Loads a checkpoint here and in transformers, and compares token ids, every layer, logits, loss and greedy tokens."""

from dataclasses import dataclass

from liger_models.commands.model_settings import ModelSettings
from liger_models.options import option


@dataclass(frozen=True)
class VerifySettings(ModelSettings):
    text: str | None = option(None, "the prompt; default: from Python's manual", group="input", verbatim=True)
    max_length: int | None = option(None, "tokens of the prompt; default: 256 more than any sliding window", least=1)
    max_new_tokens: int = option(16, "tokens of the greedy continuation", least=1)


def run(settings: VerifySettings) -> None:
    from liger_models.evaluation import verify

    verdict = verify(
        settings.model,
        text=settings.text,
        max_length=settings.max_length,
        max_new_tokens=settings.max_new_tokens,
        **settings.load_options,
    )
    print(verdict, flush=True)
    if not verdict:
        raise ValueError(f"{settings.model} does not give transformers' results.")
