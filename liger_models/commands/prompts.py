"""The prompts of `generate`, from its flags or a file. A row of training data gives its prompt, without the answer."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from liger_models.commands.responder import Prompt, Responder
from liger_models.data import Report
from liger_models.data.encoding import without_template
from liger_models.data.files import read_file
from liger_models.data.formats import QUESTIONS, Chat, alpaca, as_chat, asks_for_chat, format_of, image_column, nested
from liger_models.data.images import fallback_images
from liger_models.data.messages import as_list, as_text, parse_messages, plain_keys
from liger_models.data.report import blame
from liger_models.data.sources import Row, read_rows


def read_prompts(responder: Responder) -> Iterator[Prompt]:
    settings = responder.settings
    rows = [Row(text, f"--prompt {number}", Path()) for number, text in enumerate(settings.prompt, 1)]
    if settings.prompt_file:
        rows += _file_rows(Path(settings.prompt_file).expanduser())
    shared = [Path(image).expanduser().absolute() for image in settings.image]
    for value, where, folder in rows:
        with blame(where):
            row = plain_keys(value) if isinstance(value, Mapping) else {"prompt": value}
            images = shared + (image_column(row) or _other_image_column(row, responder))
            row = {key: item for key, item in row.items() if key not in ("image", "images")}
            given, raw = _question(row, responder)
            prompt = responder.encode(given, images, folder, {} if raw and not images else row, raw and not images)
            yield prompt._replace(columns=value if isinstance(value, Mapping) else {})


def _other_image_column(row: dict[str, Any], responder: Responder) -> list[Any]:
    """As in training, a column such as `image_path` counts for a vision model, unless the messages have images."""
    if not (responder.processor.image_processor and (images := fallback_images(row))):
        return []
    given, _ = _question(row, responder)
    if not isinstance(given, str):
        try:
            as_chat({"images": images}, parse_messages(given, "`messages`"))
        except ValueError:
            return []
    return images


def _question(row: dict[str, Any], responder: Responder) -> tuple[Any, bool]:
    """A row without its answer, and whether training would give it no chat template."""
    settings = responder.settings
    if not format_of(row) and "prompt" not in row and not row.keys().isdisjoint(QUESTIONS):
        row = row | {"answer": ""}
    name, parser, columns = format_of(row) or ("", None, [])
    if parser is alpaca and (columns[0] != "prompt" or any(map(row.get, ("input", "context", "history")))):
        example = alpaca(row, *columns)
        assert isinstance(example, Chat)
        if responder.chat or example.needs_template:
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
    is_plain_pair = name == "prompt/completion" and isinstance(nested(row["completion"], "it"), str | int | float)
    wants_chat = settings.chat or settings.system is not None or responder.variables or asks_for_chat(row)
    return as_text(given, f"`{column}`"), is_plain_pair and not wants_chat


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
