"""What `generate` does: it prints the replies to its prompts, or chats at the keyboard."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from liger_models.commands.generate_settings import GenerateSettings
from liger_models.commands.prompts import read_prompts
from liger_models.commands.responder import Responder, user
from liger_models.generation.replies import ReplyParser

HELP = "/image FILE attaches a picture, /reset forgets the chat, and /exit or Ctrl-D leaves. Ctrl-C stops a reply."


def run(settings: GenerateSettings) -> None:
    responder = Responder(settings)
    if settings.interactive:
        return chat(responder)
    prompts, cut = list(read_prompts(responder)), 0
    if not prompts:
        raise ValueError(f"{settings.prompt_file} holds no prompt.")
    streamed = len(prompts) == 1 and not settings.json
    for start in range(0, len(prompts), settings.batch_size):
        batch = prompts[start : start + settings.batch_size]
        replies = responder.reply(batch, show=streamed)
        for number, (prompt, reply) in enumerate(zip(batch, replies, strict=True), start + 1):
            cut += not reply.stopped
            if settings.json:
                ending = {"tokens": len(reply.ids), "finish_reason": "stop" if reply.stopped else "length"}
                print(json.dumps({"prompt": prompt.given, "completion": reply.text} | ending, default=repr), flush=True)
            elif not streamed:
                print(f"--- {number}: {prompt.given!r:.80} ---\n{reply.text}", flush=True)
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
    (reply,) = responder.reply([prompt], show=True)
    responder.report_truncated(not reply.stopped)
    return [*messages, ReplyParser(responder.tokenizer).parse(reply.ids, prompt.ids, prompt.held_back)]


def _typed_lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and a history)
    with suppress(EOFError):
        while True:
            yield input("> " if at_terminal else "")
