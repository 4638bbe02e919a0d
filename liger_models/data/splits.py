"""Tells from their paths, within a folder, which split each of its files belongs to."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

_SPLITS = {  # the Hub's words for each
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_FILLERS = ("data", "dataset", "set", "sets", "split", "v", "of")
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")  # the Hub's, whose split may have any name

Words = Callable[[str], list[str]]


def splits_of(paths: list[Path]) -> dict[Path, str | None]:
    """If none names a split, all are for training. Words that are run together count only if they sort every file."""
    plain = {path: _split_of(path, _words) for path in paths}
    if any(plain.values()):
        return plain
    joined = {path: _split_of(path, _joined_words) for path in paths}
    return joined if all(joined.values()) and set(joined.values()) > {"train"} else dict.fromkeys(paths, "train")


def in_doubt(splits: dict[Path, str | None], split: str) -> Iterator[Path]:
    """The files that may be on the wrong side of `split`.

    Their paths name it and another too, or name another in passing, as `web_dev` does beside `train`.
    """
    subject = {word for path in splits if splits[path] == split for word in _telling(path.name, _words)}
    for path, found in splits.items():
        words, named = _telling(path.name, _words), set(_named(path.as_posix(), _words))
        if _SHARD.match(path.as_posix()) or _is_exact(path.name, _words):
            continue
        in_passing = found != split and len(named) == 1 and not _SPLITS.keys().isdisjoint(words[1:])
        if (split in named and len(named) > 1) or (in_passing and not subject >= set(words) - _SPLITS.keys()):
            yield path


def _split_of(path: Path, words: Words) -> str | None:
    """The innermost name that is just a split's decides, else the outermost with one split, else the first word."""
    if shard := _SHARD.match(path.as_posix()):
        return shard[1]
    exact = [part for part in reversed(path.parts) if _is_exact(part, words)]
    single = [part for part in path.parts if len(set(_named(part, words))) == 1]
    return next((split for part in (*exact, *single, *path.parts) for split in _named(part, words)), None)


def _named(name: str, words: Words) -> list[str]:
    return [_SPLITS[word] for word in words(name) if word in _SPLITS]


def _telling(name: str, words: Words) -> list[str]:
    return [word for word in words(name.partition(".")[0]) if word not in _FILLERS]


def _is_exact(name: str, words: Words) -> bool:
    return len(telling := _telling(name, words)) == 1 and telling[0] in _SPLITS


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def _joined_words(name: str) -> list[str]:
    """Parts `TestData` and `testset` too."""
    return _words(re.sub("(?<=[a-z])(?=[A-Z]|(?:dataset|data|set)(?![a-z]))", " ", name))
