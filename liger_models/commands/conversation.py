"""What `generate` does: it prints the replies to its prompts, or chats at the keyboard."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from tqdm import tqdm

from liger_models.commands import results
from liger_models.commands.generate_settings import GenerateSettings
from liger_models.commands.prompts import read_prompts
from liger_models.commands.responder import Prompt, Responder, user
from liger_models.generation.replies import ReplyParser

HELP = "/image FILE attaches a picture, /reset forgets the chat, and /exit or Ctrl-D leaves. Ctrl-C stops a reply."


def run(settings: GenerateSettings) -> None:
    responder = Responder(settings)
    if settings.interactive:
        return chat(responder)
    if not (prompts := list(read_prompts(responder))):
        raise ValueError(f"{settings.prompt_file} holds no prompt.")
    keys = list(product(range(len(prompts)), range(settings.num_return_sequences)))
    if settings.output:
        with results.open_results(settings.output, responder, prompts) as file:
            if len(missing := [key for key in keys if key not in file.lines]) < len(keys):
                print(f"{settings.output} has {len(keys) - len(missing):,} of {len(keys):,} replies.", file=sys.stderr)
            for key, values in _answer(responder, prompts, missing):
                file.append(key, values)
                if settings.json:
                    print(results.as_line(values), end="", flush=True)
    elif len(keys) == 1 and not settings.json:
        responder.stream(prompts[0])
    else:
        finished, unprinted = {}, deque(keys)
        for key, values in _answer(responder, prompts, keys):
            finished[key] = values
            while unprinted and (values := finished.pop(unprinted[0], {})):
                text = f"--- {unprinted.popleft()[0] + 1}: {values['prompt']!r:.80} ---\n{values['completion']}\n"
                tqdm.write(results.as_line(values) if settings.json else text, end="")
            sys.stdout.flush()


def _answer(
    responder: Responder, prompts: list[Prompt], keys: list[results.Key]
) -> Iterator[tuple[results.Key, dict[str, Any]]]:
    """The replies, as they finish."""
    replies, cut = {responder.new_reply(prompts[key[0]], *key): key for key in keys}, 0
    with tqdm(total=len(keys), desc="Generating", unit=" replies", delay=2, mininterval=1) as progress:
        for finished in responder.complete(list(replies)) if replies else ():
            progress.update(len(finished))
            for reply in finished:
                cut += not reply.stopped
                yield (key := replies[reply]), results.record(prompts[key[0]], reply, key)
    responder.report_truncated(cut)


def chat(responder: Responder) -> None:
    """A turn for each line of the input. Only the replies go to the standard output."""
    if not responder.chat or responder.tokenizer.chat_template is None:
        raise ValueError("A chat needs the model's chat template. To continue a text, give --prompt.")
    messages: list[dict[str, Any]] = []
    images = list(responder.settings.image)
    responder.encode("Hello", images)  # finds a bad image or system message before the wait for the model
    print(f"Chatting with {responder.settings.model} on {responder.model.device}. {HELP}", file=sys.stderr)
    for line in _typed_lines():
        command, _, argument = line.strip().partition(" ")
        try:
            if command in ("/exit", "/quit"):
                return
            elif command == "/reset":
                messages, images = [], []
            elif command == "/image":
                responder.encode("Hello", [path := argument.strip().strip("'\"")])
                images.append(path)
            elif command[:1] == "/" and command[1:].isalpha() and not argument:
                print(HELP, file=sys.stderr)
            elif command:
                messages, images = _take_turn(responder, [*messages, user(line, images)]), []
        except (ValueError, OSError) as error:
            if isinstance(error, BrokenPipeError) or not sys.stdin.isatty():  # a script must not go on without a turn
                raise
            print(f"error: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            print("\n(Stopped. The model will not remember this turn.)", file=sys.stderr)


def _take_turn(responder: Responder, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    prompt = responder.encode(messages, [])
    reply, parser = responder.stream(prompt, turn=len(messages) // 2), ReplyParser(responder.tokenizer)
    ids = reply.ids
    if responder.settings.stop_strings:  # the model remembers what was shown
        ids = responder.tokenizer.encode(prompt.held_back + reply.text, add_special_tokens=False)
    return [*messages, parser.parse(ids, prompt.ids, prompt.held_back)]


def _typed_lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and a history)
    with suppress(EOFError):
        while True:
            yield input("> " if at_terminal else "")
