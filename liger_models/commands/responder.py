"""The model behind `generate`: it turns texts and messages into prompts, and answers them."""

import sys
import warnings
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from liger_models.commands.generate_settings import GenerateSettings
from liger_models.commands.model_settings import check_variables, template_variables
from liger_models.data import chats
from liger_models.data.formats import as_chat, asks_for_chat
from liger_models.data.images import find_image
from liger_models.data.messages import parse_messages
from liger_models.generation import Engine
from liger_models.generation.completion import Reply, complete
from liger_models.generation.sampling import Sampling, leave_out_unsupported
from liger_models.images.files import open_image
from liger_models.images.processor import load_processor
from liger_models.loading import check_weights, from_hub
from liger_models.model import Model

DEFAULT_NEW_TOKENS = 512
NO_IMAGES = "this model takes no images. Use a vision model, such as Qwen3.5 or Gemma 4."


class Prompt(NamedTuple):
    given: Any  # the text or the messages, as the user wrote them
    ids: list[int]
    images: list[Path | bytes]
    raw: bool  # whether the reply continues its text
    held_back: str  # a last space that `ids` leave to the model
    columns: Mapping[str, Any] = {}  # of its row in a file


@dataclass(frozen=True)
class _Pixels:
    """Images that are opened only when their prompt is read, and are equal if their files are."""

    processor: Any
    images: list[Path | bytes]

    def __call__(self) -> dict[str, torch.Tensor]:
        return self.processor.inputs(map(open_image, self.images))


class Responder:
    """A model with the command's settings. The weights are loaded on first use, so that bad prompts fail early."""

    def __init__(self, settings: GenerateSettings) -> None:
        self.settings = settings
        check_weights(settings.model, **settings.where)
        empty = from_hub(settings.model, **settings.where, device="meta")
        defaults, self.vocab_size = empty.generation_config, empty.config.text.vocab_size
        self.processor = load_processor(settings.model, **settings.where)
        self.tokenizer, self.variables = self.processor.tokenizer, template_variables(settings.chat_template_kwargs)
        self.chat = self.tokenizer.chat_template is not None if settings.chat is None else settings.chat
        if not self.chat:
            settings.refuse(["system", "chat_template_kwargs"], "needs a chat template")
        chats.require_variables(self.tokenizer, self.variables)
        count = settings.max_new_tokens or defaults.get("max_new_tokens") or DEFAULT_NEW_TOKENS
        self.options: dict[str, Any] = settings.sampling() | {"max_new_tokens": count} | leave_out_unsupported(defaults)
        Sampling.resolve(defaults, self.options)

    @cached_property
    def model(self) -> Model:
        model = from_hub(self.settings.model, load_in_4bit=self.settings.load_in_4bit, **self.settings.load_options)
        torch.seed()
        return model

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.model, max_rows=self.settings.batch_size, remember=self.settings.interactive)

    def encode(
        self, given: Any, images: list[Any], folder: Path = Path(), row: Mapping[str, Any] = {}, raw: bool = False
    ) -> Prompt:
        """`given` is a text or a list of messages. Images that have no place in it go before the first question.

        `row` may have a system message, tools and the template's variables. A `raw` text gets no template.
        """
        processor = self.processor.image_processor
        raw = isinstance(given, str) and (raw or not self.chat) and not asks_for_chat(dict(row))
        if images and not processor:
            raise ValueError(NO_IMAGES)
        if raw:
            words = given.removeprefix(self.tokenizer.bos_token or "")
            self._warn_of_special(words)
            text = given.removesuffix(words) + (processor.placeholder if processor else "") * len(images) + words
        else:
            text, images = self._render([user(given)] if isinstance(given, str) else given, images, row)
        pictures = [find_image(image, folder) for image in images]
        if processor:
            text = processor.expand(text, [(p.width, p.height) for p in pictures])
        elif pictures:
            raise ValueError(NO_IMAGES)
        if raw:
            ids, held_back = chats.encode_text_prompt(self.tokenizer, text)
        else:
            ids = chats.encode_rendered(self.tokenizer, text)
            held_back = text[chats.prompt_end(self.tokenizer, text, len(text)) :]
        if not ids:
            raise ValueError("the prompt is empty.")
        image_id = self.tokenizer.token_to_id(processor.image_token) if processor else None
        if (largest := max(set(ids) - {image_id}, default=0)) >= self.vocab_size:
            raise ValueError(f"the prompt has the token id {largest}, but the model's vocab_size is {self.vocab_size}.")
        return Prompt(given, ids, [picture.source for picture in pictures], raw, held_back)

    def _render(self, given: Any, images: list[Any], row: Mapping[str, Any]) -> tuple[str, list[Any]]:
        if self.settings.chat is False:
            raise ValueError("messages, `system` and `tools` need the chat template, so leave out --no-chat.")
        chat = as_chat({**row, "images": images}, parse_messages(given, "`messages`"))
        messages = chat.messages
        asked = "".join(str(m["content"]) for m in messages if m["role"] != "assistant")
        self._warn_of_special(asked, chats.delimiters(self.tokenizer))
        if self.settings.system is not None and not any(message["role"] == "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self.settings.system})
        check_variables(chat.template_kwargs, "`chat_template_kwargs`")
        variables = self.variables | chat.template_kwargs
        return chats.render_prompt(self.tokenizer, messages, chat.tools, **variables), chat.images

    def _warn_of_special(self, asked: str, kept_as_text: Collection[str] = ()) -> None:
        tokens = (token for token in self.tokenizer.special_tokens if token not in kept_as_text)
        if special := next((token for token in tokens if token in asked), None):
            warnings.warn(f"A prompt holds the text {special}, which the model reads as that token.", stacklevel=1)

    def new_reply(self, prompt: Prompt, *key: int) -> Reply:
        """Its seed is made of --seed and `key`."""
        if len(prompt.ids) >= (limit := self.model.config.text.max_position_embeddings):
            warnings.warn(f"A prompt is longer than the {limit:,} tokens that the model was made for.", stacklevel=1)
        reply = Reply(self.tokenizer, prompt.ids, prompt.held_back, prompt.raw, self.settings.stop_strings)
        reply.key = key
        reply.images = _Pixels(self.processor.image_processor, prompt.images) if prompt.images else None
        return reply

    def complete(self, replies: Sequence[Reply]) -> Generator[list[Reply]]:
        return complete(self.engine, replies, seed=self.settings.seed, **self.options)

    def stream(self, prompt: Prompt, turn: int = 0) -> Reply:
        """Prints the reply as it comes."""
        reply, shown = self.new_reply(prompt, turn, 0), 0
        with closing(self.complete([reply])) as steps:
            for _ in steps:
                print(reply.text[shown:], end="", flush=True)
                shown = len(reply.text)
        print(flush=True)
        self.report_truncated(not reply.stopped)
        return reply

    def report_truncated(self, count: int) -> None:
        if count:
            which = "The reply was" if count == 1 else f"{count} replies were"
            print(f"({which} cut at --max-new-tokens {self.options['max_new_tokens']}.)", file=sys.stderr)


def user(text: str, images: list[Any] | None = None) -> dict[str, Any]:
    parts = [*({"type": "image", "image": image} for image in images or ()), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}
