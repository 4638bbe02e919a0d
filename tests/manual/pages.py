"""The manual's pages, taken apart into code blocks, commands and prose."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)(?:```|~~~)([^\n]*)\n(.*?)^ *(?:```|~~~)", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    line: int  # of the opening fence
    language: str
    text: str


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    text = read(page)
    return [
        Block(text.count("\n", 0, found.start()) + 1, found[2], re.sub(f"(?m)^{found[1]}", "", found[3]))
        for found in FENCE.finditer(text)
    ]


def prose(page):
    return FENCE.sub("", read(page))


def spans(page):
    """The code inside sentences and tables."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def commands(block):
    """A shell block's commands, without comments and `.venv/bin/`. In a transcript they are the lines after `$`."""
    text = block.text.replace("\\\n", " ").replace(".venv/bin/", "")
    lines = re.findall(r"(?m)^\$ (.*)", text) if block.language == "text" else text.splitlines()
    return [part for line in lines for part in shlex.join(shlex.split(line, comments=True)).split(" '&&' ") if part]
