"""The trainer. See docs/fine-tuning.md."""

from pathlib import Path
from typing import Any, NamedTuple

from liger_models.training.settings import Settings

__all__ = ["Result", "Settings", "train"]


class Result(NamedTuple):
    output_dir: Path | None  # holds the model or adapter; None after a dry run
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl


def train(model: Any = None, **options: Any) -> Result:
    """Does what `liger-models train` does. The keywords are its flags, which are the fields of `Settings`.

    `model` is a Hub id, a folder or a family's name; or a whole `Settings`, which the keywords then override.
    `dataset` and `eval_dataset` may also be lists of rows. A resumed run takes what is left out from its checkpoint.
    """
    from liger_models.training import resuming  # torch takes seconds to import, and --help needs none of it
    from liger_models.training.run import run

    given = (model.given() if isinstance(model, Settings) else {"model": model}) | options
    if given.get("resume_from_checkpoint"):
        given = resuming.complete(given)
    if given.get("model") is None:
        raise ValueError("train needs a model: a Hub id, a folder or a family's name.")
    return run(Settings(**given))
