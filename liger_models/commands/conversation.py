"""What `generate` does: it reads prompts from flags, a file or the keyboard, and prints the replies."""

import json
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from liger_models.commands.generate import Settings
from liger_models.completion import Completion, complete
from liger_models.data import Report
from liger_models.data.encoding import without_template
from liger_models.data.files import read_file
from liger_models.data.formats import QUESTIONS, Chat, alpaca, as_chat, asks_for_chat, format_of, image_column, nested
from liger_models.data.messages import as_list, as_text, parse_messages, plain_keys
from liger_models.data.pictures import find_picture
from liger_models.data.report import blame
from liger_models.data.sources import Row, read_rows
from liger_models.images import open_image
from liger_models.loading import check_weights, from_hub
from liger_models.model import Model
from liger_models.processor import load_processor
from liger_models.sampling import Sampling, leave_out_unsupported

DEFAULT_NEW_TOKENS = 512
NO_IMAGES = "this model takes no images. Use Gemma3 (4B and up) or InternVL."
HELP = "/image FILE attaches a picture, /reset forgets the chat, and /exit or Ctrl-D leaves. Ctrl-C stops a reply."
_FINAL_ANSWER = "<|channel|>final<|message|>"  # GPT-OSS reasons first, and its template takes back only what follows


class Prompt(NamedTuple):
    given: Any  # the text or the messages, as the user wrote them
    ids: list[int]
    images: list[Path | bytes]
    raw: bool  # whether the reply continues its text


class Speaker:
    """A model with the command's settings. It is loaded late, so that a mistake in the prompts is found at once."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        check_weights(settings.model, revision=settings.model_revision)
        empty = self._load(device="meta")
        defaults, self.vocab_size = empty.generation_config, empty.config.text.vocab_size
        self.processor = load_processor(settings.model, settings.model_revision)
        self.tokenizer, self.variables = self.processor.tokenizer, settings.template_variables()
        self.chat = self.tokenizer.chat_template is not None if settings.chat is None else settings.chat
        if not self.chat:
            settings.refuse("system chat_template_kwargs", "needs a chat template")
        count = settings.max_new_tokens or defaults.get("max_new_tokens") or DEFAULT_NEW_TOKENS
        self.options: dict[str, Any] = settings.sampling() | {"max_new_tokens": count} | leave_out_unsupported(defaults)
        Sampling.resolve(defaults, self.options)

    def _load(self, **options: Any) -> Model:
        return from_hub(self.settings.model, revision=self.settings.model_revision, **options)

    @cached_property
    def model(self) -> Model:
        model = self._load(load_in_4bit=self.settings.load_in_4bit, **self.settings.placement)
        # Once, not for each batch, which would give a repeated prompt the same reply in each.
        torch.seed() if self.settings.seed is None else torch.manual_seed(self.settings.seed)
        return model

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
            text = (processor.placeholder if processor else "") * len(images) + given
        else:
            text, images = self._render([user(given)] if isinstance(given, str) else given, images, row)
        pictures = [find_picture(image, folder) for image in images]
        if processor:
            text = processor.expand(text, [processor.count_tiles(p.width, p.height) for p in pictures])
        elif pictures:
            raise ValueError(NO_IMAGES)
        has_bos = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        if not (ids := self.tokenizer.encode(text, add_special_tokens=raw and not has_bos)):
            raise ValueError("the prompt is empty.")
        image_id = self.tokenizer.token_to_id(processor.image_token) if processor else None
        if (largest := max(set(ids) - {image_id}, default=0)) >= self.vocab_size:
            raise ValueError(f"the prompt has the token id {largest}, but the model's vocab_size is {self.vocab_size}.")
        return Prompt(given, ids, [picture.source for picture in pictures], raw)

    def _render(self, given: Any, images: list[Any], row: Mapping[str, Any]) -> tuple[str, list[Any]]:
        if self.settings.chat is False:
            raise ValueError("messages, `system` and `tools` need the chat template, so leave out --no-chat.")
        chat = as_chat({**row, "images": images}, parse_messages(given, "`messages`"))
        messages = chat.messages
        asked = "".join(str(message["content"]) for message in messages if message["role"] != "assistant")
        if special := next((token for token in self.tokenizer.special_tokens if token in asked), None):
            warnings.warn(f"A prompt holds the text {special}, which the model reads as that token.", stacklevel=1)
        if self.settings.system is not None and not any(message["role"] == "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self.settings.system})
        options = {"add_generation_prompt": True} | self.variables | chat.template_kwargs
        return self.tokenizer.apply_chat_template(messages, chat.tools, tokenize=False, **options), chat.images

    def reply(self, prompts: list[Prompt], *, show: bool) -> list[Completion]:
        """One batch. With `show`, the first reply is printed as it comes."""
        model, options, shown = self.model, dict(self.options), 0
        if max(len(prompt.ids) for prompt in prompts) >= (limit := model.config.text.max_position_embeddings):
            warnings.warn(f"A prompt is longer than the {limit:,} tokens that the model was made for.", stacklevel=1)
        if self.processor.image_processor and (images := [image for prompt in prompts for image in prompt.images]):
            options["pixel_values"] = self.processor.image_processor.pixel_values(map(open_image, images))
        replies = [Completion(self.tokenizer, prompt.ids if prompt.raw else ()) for prompt in prompts]
        for _ in complete(model, [prompt.ids for prompt in prompts], replies, **options):
            if show:
                print(replies[0].text[shown:], end="", flush=True)
                shown = len(replies[0].text)
        if show:
            print(flush=True)
        return replies

    def note_cut(self, count: int) -> None:
        if count:
            which = "The reply was" if count == 1 else f"{count} replies were"
            print(f"({which} cut at --max-new-tokens {self.options['max_new_tokens']}.)", file=sys.stderr)


def user(text: str, images: list[Any] | None = None) -> dict[str, Any]:
    parts = [*({"type": "image", "image": image} for image in images or ()), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def run(settings: Settings) -> None:
    speaker = Speaker(settings)
    if settings.interactive:
        return chat(speaker)
    prompts, cut = list(read_prompts(speaker)), 0
    if not prompts:
        raise ValueError(f"{settings.prompt_file} holds no prompt.")
    alone = len(prompts) == 1 and not settings.json
    for start in range(0, len(prompts), settings.batch_size):
        batch = prompts[start : start + settings.batch_size]
        for number, (prompt, reply) in enumerate(zip(batch, speaker.reply(batch, show=alone), strict=True), start + 1):
            cut += not reply.stopped
            if settings.json:
                ending = {"tokens": reply.tokens, "finish_reason": "stop" if reply.stopped else "length"}
                print(json.dumps({"prompt": prompt.given, "completion": reply.text} | ending, default=repr), flush=True)
            elif not alone:
                print(f"--- {number}: {prompt.given!r:.80} ---\n{reply.text}", flush=True)
    speaker.note_cut(cut)


def read_prompts(speaker: Speaker) -> Iterator[Prompt]:
    settings = speaker.settings
    rows = [Row(text, f"--prompt {number}", Path()) for number, text in enumerate(settings.prompt, 1)]
    if settings.prompt_file:
        rows += _file_rows(Path(settings.prompt_file).expanduser())
    shared = [Path(image).expanduser().absolute() for image in settings.image]
    for value, where, folder in rows:
        with blame(where):
            row = plain_keys(value) if isinstance(value, Mapping) else {"prompt": value}
            images = shared + image_column(row)
            row = {key: item for key, item in row.items() if key not in ("image", "images")}
            given, raw = _question(row, speaker)
            yield speaker.encode(given, images, folder, {} if raw and not images else row, raw and not images)


def _question(row: dict[str, Any], speaker: Speaker) -> tuple[Any, bool]:
    """A row without its answer, and whether training would give it no chat template."""
    settings = speaker.settings
    if not format_of(row) and "prompt" not in row and not row.keys().isdisjoint(QUESTIONS):
        row = row | {"answer": ""}
    name, parser, columns = format_of(row) or ("", None, [])
    if parser is alpaca and (columns[0] != "prompt" or any(map(row.get, ("input", "context", "history")))):
        example = alpaca(row, *columns)
        assert isinstance(example, Chat)
        if speaker.chat or example.needs_template:
            return example.messages[:-1], False
        return without_template(example).prompt, True
    if name in ("messages", "ShareGPT"):
        messages = as_list(row[columns[0]], f"`{columns[0]}`")
        roles = [message["role"] for message in parse_messages(messages, f"`{columns[0]}`")]
        while roles[-1:] == ["assistant"]:
            roles.pop()
        if not roles:
            raise ValueError(f"`{columns[0]}` has nothing to answer.")
        return messages[: len(roles)], False
    if (column := next((key for key in ("prompt", "text") if key in row), None)) is None:
        raise ValueError(f"a row needs `prompt`, `messages`, `question` or `text`, but this one has {list(row)}.")
    if isinstance(given := nested(row[column], f"`{column}`"), list | Mapping):
        return as_list(given, f"`{column}`"), False
    is_joined = name == "prompt/completion" and isinstance(nested(row["completion"], "it"), str | int | float)
    wants_chat = settings.chat or settings.system is not None or speaker.variables or asks_for_chat(row)
    return as_text(given, f"`{column}`"), is_joined and not wants_chat


def _file_rows(path: Path) -> list[Row]:
    if path.is_fifo() or path.is_char_device():  # the readers go back to a file's start
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, path.name)).write_bytes(path.read_bytes())
            return [Row(value, where.replace(str(copy), str(path)), Path()) for value, where, _ in _file_rows(copy)]
    report, plain = Report(), path.with_suffix("") if path.suffix.lower() in (".gz", ".bz2", ".xz") else path
    if path.is_file() and plain.suffix.lower() in ("", ".txt"):  # training reads such a file as one text
        rows = [
            Row(value, f"{path}, line {line}", path.parent) for line, value in read_file(path, report, by_line=True)
        ]
    else:
        rows = list(read_rows(path, "test", report))
    for finding in report.findings():
        warnings.warn(finding, stacklevel=1)
    return rows


def chat(speaker: Speaker) -> None:
    """A turn for each line of the input. Only the replies go to the standard output."""
    if not speaker.chat or speaker.tokenizer.chat_template is None:
        raise ValueError("A chat needs the model's chat template. To continue a text, give --prompt.")
    messages: list[dict[str, Any]] = []
    images = list(speaker.settings.image)
    speaker.encode("Hello", images)  # finds a bad image or system message before the wait for the model
    print(f"Chatting with {speaker.settings.model} on {speaker.model.device}. {HELP}", file=sys.stderr)
    for line in _typed_lines():
        command, _, argument = line.strip().partition(" ")
        try:
            if command in ("/exit", "/quit"):
                return
            elif command == "/reset":
                messages, images = [], []
            elif command == "/image":
                speaker.encode("Hello", [path := argument.strip().strip("'\"")])
                images.append(path)
            elif command[:1] == "/" and command[1:].isalpha() and not argument:
                print(HELP, file=sys.stderr)
            elif command:
                messages, images = _take_turn(speaker, [*messages, user(line, images)]), []
        except (ValueError, OSError) as error:
            if isinstance(error, BrokenPipeError) or not sys.stdin.isatty():  # a script must not go on without a turn
                raise
            print(f"error: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            print("\n(Stopped. The model will not remember this turn.)", file=sys.stderr)


def _take_turn(speaker: Speaker, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    (reply,) = speaker.reply([speaker.encode(messages, [])], show=True)
    speaker.note_cut(not reply.stopped)
    answer = reply.text.rpartition(_FINAL_ANSWER)[2]
    for special in speaker.tokenizer.special_tokens:
        answer = answer.replace(special, "")
    return [*messages, {"role": "assistant", "content": answer}]


def _typed_lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and a history)
    with suppress(EOFError):
        while True:
            yield input("> " if at_terminal else "")
