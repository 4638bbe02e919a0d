"""The flags of `generate`."""

from dataclasses import dataclass
from typing import Any

from liger_models.commands.model_settings import ModelSettings
from liger_models.options import option

_NEED_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class GenerateSettings(ModelSettings):
    load_in_4bit: bool = option(False, "hold the weights in 4 bits")

    prompt: tuple[str, ...] = option((), "one or more prompts, each in quotes", verbatim=True, group="input")
    prompt_file: str | None = option(None, "a prompt on each line; or JSON, CSV, ... with `prompt` or `messages`")
    image: tuple[str, ...] = option((), "images to put before each prompt, or a chat's first message", verbatim=True)
    chat: bool | None = option(None, "use the chat template; default: if the model has one")
    system: str | None = option(None, "a system message", verbatim=True)
    chat_template_kwargs: str | None = option(None, """the template's variables, as '{"enable_thinking": false}'""")

    max_new_tokens: int | None = option(None, "default: the checkpoint's, or 512", least=1, group="decoding")
    do_sample: bool | None = option(None, "default: as the checkpoint says; any of the next four turns it on")
    temperature: float | None = option(None, "divides the logits; 0 is greedy", least=0)
    top_k: int | None = option(None, "draw from this many tokens; 0 has no limit", least=0)
    top_p: float | None = option(None, "draw from the likeliest tokens that reach this probability", least=0)
    min_p: float | None = option(None, "leave out tokens below this fraction of the likeliest's probability", least=0)
    repetition_penalty: float | None = option(None, "above 1, discourages tokens that have appeared", least=0)
    stop_strings: tuple[str, ...] = option((), "a reply ends before any of these", verbatim=True)
    num_return_sequences: int = option(1, "replies to each prompt; above 1, it turns sampling on", least=1)
    seed: int | None = option(None, "makes sampling repeatable", least=0, below=2**63)

    batch_size: int = option(256, "the most replies under way at once", least=1, group="output")
    json: bool = option(False, "print a line of JSON for each reply")
    output: str | None = option(None, "write those lines to this file; the same command resumes it")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.interactive:
            self.refuse(["json", "batch_size", "output", "num_return_sequences"], "needs --prompt or --prompt-file")
        if not all(self.stop_strings):
            raise ValueError("--stop-strings has an empty one.")
        if self.do_sample and self.temperature == 0:
            raise ValueError("--temperature 0 is greedy, so leave out --do-sample.")
        if self.do_sample is False or self.temperature == 0:
            ignored = _NEED_SAMPLING[1:] if self.temperature == 0 else _NEED_SAMPLING
            self.refuse([*ignored, "num_return_sequences"], "has no effect on greedy decoding")

    @property
    def interactive(self) -> bool:
        return not (self.prompt or self.prompt_file)

    def sampling(self) -> dict[str, Any]:
        """Options of `generate`. Those that are None come from the checkpoint."""
        options = {name: getattr(self, name) for name in (*_NEED_SAMPLING, "do_sample", "repetition_penalty")}
        if self.num_return_sequences > 1 or any(options[name] is not None for name in _NEED_SAMPLING):
            options["do_sample"] = self.temperature != 0
        return options
