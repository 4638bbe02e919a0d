"""What `generate` does: it prints the replies to its prompts, or chats at the keyboard."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from liger_models.commands.generate import Settings
from liger_models.commands.prompts import read_prompts
from liger_models.commands.responder import Speaker, user
from liger_models.generation.replies import ReplyParser

HELP = "/image FILE attaches a picture, /reset forgets the chat, and /exit or Ctrl-D leaves. Ctrl-C stops a reply."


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
                ending = {"tokens": len(reply.ids), "finish_reason": "stop" if reply.stopped else "length"}
                print(json.dumps({"prompt": prompt.given, "completion": reply.text} | ending, default=repr), flush=True)
            elif not alone:
                print(f"--- {number}: {prompt.given!r:.80} ---\n{reply.text}", flush=True)
    speaker.note_cut(cut)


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
    prompt = speaker.encode(messages, [])
    (reply,) = speaker.reply([prompt], show=True)
    speaker.note_cut(not reply.stopped)
    return [*messages, ReplyParser(speaker.tokenizer).parse(reply.ids, prompt.ids, prompt.held_back)]


def _typed_lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and a history)
    with suppress(EOFError):
        while True:
            yield input("> " if at_terminal else "")
