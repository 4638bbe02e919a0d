"""The manual's pages, taken apart into code blocks, commands and prose."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
# The code blocks of the released manual. Users' programs follow them, so they are never edited.
RELEASED = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("tests/manual/released/*.md"))
SHELL = ("sh", "bash", "text")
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


def files(page):
    """The blocks that are files, by the name in their first line."""
    return {named[1]: block for block in blocks(page) if (named := re.match(r"# (\w+\.(py|yaml))\n", block.text))}


def examples(page):
    """The page's blocks, without its files, and with each shell command as a block of its own."""
    found, own_files = [], files(page).values()
    for block in blocks(page):
        if block.language in SHELL:
            assert commands(block), f"{page}:{block.line} has no command"
            found += [Block(block.line, "command", command) for command in commands(block)]
        elif block not in own_files:
            found.append(block)
    return found


def examples_not_in(pages, page):
    """The examples of `page` that none of `pages` has word for word, and the earlier ones that they may need."""

    def with_files(example, page):
        return example.text, *(block.text for name, block in files(page).items() if name in example.text)

    covered = {with_files(example, other) for other in pages for example in examples(other)}
    kept = []
    for example in reversed(examples(page)):
        folders = re.findall(r"--output-dir (\S+)", example.text)
        needed = any(example.language == "python" or any(name in later.text for name in folders) for later in kept)
        if needed or with_files(example, page) not in covered:
            kept.insert(0, example)
    return kept
