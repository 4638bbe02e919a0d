"""The lines of JSON that `generate` writes, and the file from which it resumes."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from PIL.Image import Image

from liger_models.commands.responder import Prompt, Responder
from liger_models.generation.completion import Reply
from liger_models.weights.texts import write_texts

Key = tuple[int, int]  # a prompt's number, and which of its replies


def record(prompt: Prompt, reply: Reply, key: Key) -> dict[str, Any]:
    """The row's own columns follow. One whose name is taken, such as a known `completion`, gets `input_` before it."""
    own = {"prompt": prompt.given, "completion": reply.text, "tokens": len(reply.ids)}
    own |= {"finish_reason": "stop" if reply.stopped else "length", "logprob": reply.logprob}
    own |= {"index": key[0], "sample": key[1]}
    for name, value in prompt.columns.items():
        if not (name == "prompt" and value == prompt.given):
            while name in own or name == "request":
                name = f"input_{name}"
            own[name] = value
    return own


def as_line(values: Mapping[str, Any]) -> str:
    """Embedded images are left out."""
    return json.dumps(values, default=lambda value: None if isinstance(value, bytes | Image) else str(value)) + "\n"


def request_ids(responder: Responder, prompts: Sequence[Prompt]) -> list[str]:
    """For each prompt, a hash of it, of the decoding options and of a sample of the weights."""
    settings = responder.settings
    common = hashlib.sha256(repr((responder.options, settings.seed, settings.stop_strings)).encode())
    for parameter in responder.model.parameters():
        common.update(parameter.detach().flatten()[:: parameter.numel() // 61 + 1].float().cpu().numpy().tobytes())
    described = (repr((p.ids, [i.name if isinstance(i, Path) else i for i in p.images])).encode() for p in prompts)
    return [hashlib.sha256(common.digest() + text).hexdigest()[:12] for text in described]


def _is_cut_short(line: bytes) -> bool:
    """Whether it is the start of one of our lines, as a kill or a full disk leaves it."""
    try:
        json.loads(line)
    except ValueError:
        return b'{"request": "'.startswith(line[:13])
    return False


class ResultFile:
    """Each reply is appended as it finishes, so a kill loses only those under way. At the end they are put in order."""

    def __init__(self, path: Path, requests: Sequence[str]) -> None:
        self.path, self.requests, self.lines = path, requests, dict[Key, str]()
        *lines, last = (path.read_bytes() if path.exists() else b"").split(b"\n")
        for number, line in enumerate(lines if _is_cut_short(last) else [*lines, last], 1):
            if line.strip():
                self.lines[self._key(line, number)] = line.decode().strip() + "\n"
        self.write_in_order()

    def _key(self, line: bytes, number: int) -> Key:
        try:
            values = json.loads(line)
            if values["request"] == self.requests[values["index"]]:
                return values["index"], values["sample"]
        except (ValueError, LookupError, TypeError):
            pass
        raise ValueError(
            f"{self.path}, line {number}, is no reply to these prompts from this model with these settings. "
            "Give another --output, or delete that file."
        )

    def append(self, key: Key, values: Mapping[str, Any]) -> None:
        self.lines[key] = as_line({"request": self.requests[key[0]], **values})
        with self.path.open("a", encoding="utf-8") as file:
            file.write(self.lines[key])

    def write_in_order(self) -> None:
        write_texts(self.path.parent, {self.path.name: "".join(line for _, line in sorted(self.lines.items()))})


@contextmanager
def open_results(name: str, responder: Responder, prompts: Sequence[Prompt]) -> Iterator[ResultFile]:
    path = Path(name).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"--output {name} is not a file. To print the lines instead, use --json.")
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(f"Another process is writing {name}.") from None
    try:
        yield (results := ResultFile(path, request_ids(responder, prompts)))
        results.write_in_order()
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
