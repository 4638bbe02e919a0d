"""Uploading a model to the Hugging Face Hub."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from liger_models.model import Model
from liger_models.saving import save_pretrained, side_files
from liger_models.weights import writing
from liger_models.weights.hub import HTTPError, http_status
from liger_models.weights.reading import INDEX_FILE, SINGLE_FILE


def push_to_hub(
    model: Model,
    repo_id: str,
    *,
    tokenizer: Any = None,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    commit_message: str = "Upload model",
    create_pr: bool = False,
    max_shard_size: int | str = "5GB",
) -> str | None:
    """Uploads what `save_pretrained` writes, creating the repository and the branch `revision` if need be.

    `tokenizer`, or a processor, replaces the repository's and the checkpoint's. Returns the commit's URL. Under
    torch.distributed rank 0 uploads and the others return None; if the model is sharded, every rank must call this.
    """
    api = HfApi(token=token)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        # Before any request, so that a refusal leaves no rank waiting, and a model that cannot be saved no repository.
        save_pretrained(model, folder, max_shard_size=max_shard_size)
        if not writing.is_writer():
            return None
        with explained(repo_id, " Keep the model with save_pretrained, and retry."):
            advice = "Make it private in its settings, or choose another name."
            repo_id, present = open_repository(api, repo_id, private, revision, advice)
            if model.lora:
                _check_adapter(model, repo_id, present)
            # Earlier weights would be read in the place of the new ones.
            weights = [name for name in present if name == INDEX_FILE or writing.WEIGHT_FILES.fullmatch(name)]
            operations = changes(folder, weights, side_files.superseded_by(present) if tokenizer is None else [])
            # upload_folder may take several commits, and a failure between two would mix old shards with new ones.
            commit = api.create_commit(
                repo_id, operations, revision=revision, commit_message=commit_message, create_pr=create_pr
            )
    return commit.commit_url


def open_repository(
    api: HfApi, repo_id: str, private: bool | None, branch: str | None, if_public: str
) -> tuple[str, list[str]]:
    """The repository's full id, and its files. `if_public` is the advice for one that should have been private."""
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and not api.model_info(repo_id).private:  # creating leaves an existing repository as it is
        raise ValueError(f"{repo_id} exists and is public. {if_public}")
    if branch and not branch.startswith("refs/pr/"):
        api.create_branch(repo_id, branch=branch, exist_ok=True)
    return repo_id, api.list_repo_files(repo_id, revision=branch)


def require_write_access(api: HfApi, repo_id: str, branch: str | None) -> None:
    """Asks how a small file should be sent, which stores nothing. Opening a repository needs only read access."""
    api.preupload_lfs_files(repo_id, [CommitOperationAdd("config.json", b"{}")], revision=branch)


def require_no_whole_model(repo_id: str, present: list[str]) -> None:
    if SINGLE_FILE in present or INDEX_FILE in present:
        raise ValueError(f"{repo_id} holds a whole model, which an adapter would hide. Choose another name.")


def changes(folder: Path, stale: list[str], left_out: list[str]) -> list[CommitOperationAdd | CommitOperationDelete]:
    """Adds the files that match no pattern in `left_out`, and deletes the `stale` ones that these do not replace."""
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    added = [name for name in files if not any(fnmatchcase(name, pattern) for pattern in left_out)]
    return [
        *(CommitOperationDelete(name) for name in stale if name not in added),
        *(CommitOperationAdd(name, files[name]) for name in added),
    ]


@contextmanager
def explained(repo_id: str, advice: str = "") -> Iterator[None]:
    """Gives a failed request a message of one line. The `advice` is for a failure other than a refusal."""
    try:
        yield
    except (HTTPError, RuntimeError) as error:  # the second is how a Xet transfer fails
        if http_status(error) in (401, 403):
            message = f"The Hub refused to write to {repo_id}. Run `hf auth login` with a write token."
            raise PermissionError(message) from error
        reason = str(error).strip().partition("\n")[0]
        raise ConnectionError(f"Could not push to {repo_id} ({reason}).{advice}") from error


def _check_adapter(model: Model, repo_id: str, present: list[str]) -> None:
    require_no_whole_model(repo_id, present)
    if model.name_or_path is None or Path(model.name_or_path).is_absolute():
        warnings.warn(
            f"The adapter's base ({model.name_or_path}) is not on the Hub, so others cannot load it. "
            "Set model.name_or_path to the base's Hub id, or call merge_lora.",
            stacklevel=3,
        )
