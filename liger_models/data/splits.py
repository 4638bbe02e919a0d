"""Tells from their paths, within a folder, which split each of its files belongs to."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

_SPLITS = {  # the Hub's words for each
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def splits_of(paths: list[Path]) -> dict[Path, str | None]:
    """If none names a split, all are for training. Words that are run together count only if they name that split."""
    plain, joined = ({path: _split_of(path, words) for path in paths} for words in (_words, _joined_words))
    return plain if any(plain.values()) else joined if "train" in joined.values() else dict.fromkeys(paths, "train")


def subject(paths: Iterable[Path]) -> set[str]:
    """What the files' names say besides their splits. `web_dev` beside `train` may not be meant as another split."""
    return {word for path in paths for word in _joined_words(_stem(path.name)) if word not in (*_SPLITS, "of")}


def _split_of(path: Path, words: Callable[[str], list[str]]) -> str | None:
    """A folder or file that is named just as a split decides, else the innermost that names one, else the first word.

    The Hub's `data/NAME-00000-of-00002` may have any name.
    """
    if shard := re.match(r"data/(\w+)-\d{5}-of-\d{5}", path.as_posix()):
        return shard[1]
    named = [[_SPLITS[word] for word in words(part) if word in _SPLITS] for part in path.parts]
    exact = [splits for splits, part in zip(named, path.parts, strict=True) if len(words(_stem(part))) == 1]
    single = [splits for splits in reversed(named) if len(set(splits)) == 1]
    return next((splits[0] for splits in (*exact, *single, *named) if splits), None)


def _stem(name: str) -> str:
    return name.partition(".")[0]


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def _joined_words(name: str) -> list[str]:
    """Parts `TestData` and `testset` too."""
    return _words(re.sub("(?<=[a-z])(?=[A-Z]|(?:dataset|data|set)(?![a-z]))", " ", name))
