"""Where a checkpoint's files come from: a folder, or one commit of a repository on the Hugging Face Hub."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils

from liger_models.weights import runs
from liger_models.weights.format_1 import TEMPLATE_FILES, Format1, template_role
from liger_models.weights.texts import read_json

# The base class of the HTTP client's errors, and so of the Hub's. The client depends on huggingface_hub's version.
HTTPError: type[Exception] = next(base for base in errors.HfHubHTTPError.__mro__ if base.__name__ == "HTTPError")
LFS_POINTER = b"version https://git-lfs"


class Source:
    """The files of one checkpoint. An existing folder wins over a Hub id of the same spelling.

    Hub files go through huggingface_hub's cache, token and offline mode. The first answer from the Hub fixes the
    commit, so a push in the middle of a load cannot mix two versions. Without a network, the cache serves alone.

    A training run's folder stands for its newest weights, which may be a checkpoint in it, unless `follow_run` is off.
    With `base_model`, an adapter's config reads as if it named that base.
    """

    def __init__(
        self,
        id_or_folder: str | os.PathLike[str],
        revision: str | None = None,
        token: str | bool | None = None,
        *,
        follow_run: bool = True,
        base_model: str | os.PathLike[str] | None = None,
    ) -> None:
        self.name = os.fspath(id_or_folder)
        self.revision, self.token = revision, token
        self.base_model = None if base_model is None else os.fspath(base_model)
        self.commit: str | None = None
        path = Path(self.name).expanduser()
        self.folder = path if self.name and path.is_dir() else None
        if self.folder and revision:
            raise ValueError(f"{self.name} is a folder, which has no revision {revision!r}. Leave the revision out.")
        if not self.folder and path.suffix.lower() == ".gguf" and (path.is_file() or self.name.count("/") != 1):
            raise NotADirectoryError(
                f"{self.name} names a GGUF file, and GGUF is not read. Give the folder or Hub id of the safetensors "
                "checkpoint that it was made from."
            )
        if path.is_file():
            raise NotADirectoryError(f"{self.name} is a file. Give the folder that holds config.json, or a Hub id.")
        if not self.folder and (isinstance(id_or_folder, os.PathLike) or not _is_repo_id(self.name)):
            raise FileNotFoundError(f"There is no folder {self.name!r}. Give a folder, or a Hub id like Qwen/Qwen3-8B.")
        if self.folder and follow_run and (newest := runs.newest_weights(path)) != path:
            self.folder, self.name = newest, str(newest)
        self.format_1 = Format1.find(self.folder) if self.folder else None

    def __str__(self) -> str:
        return self.name

    def get(self, filename: str) -> Path | None:
        """The local path of one file, downloaded if need be, or None if the checkpoint has no such file."""
        if self.format_1 and not (self.format_1.folder / filename).exists():
            return self._inherited_file(self.format_1, filename)
        path = self.folder / filename if self.folder else self._download(filename)
        if path is not None and path.is_symlink() and not path.exists():
            raise FileNotFoundError(
                f"{path} is a link to a file that is gone. Copy a folder out of the Hub's cache with `cp -rL`."
            )
        if path is None or not path.is_file():
            return None
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise OSError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
        return path

    def has(self, filename: str) -> bool:
        """Whether there is such a file. It is downloaded only if the Hub fails to say."""
        if self.folder or self.offline:
            return self.get(filename) is not None
        if self.commit and isinstance(hub.try_to_load_from_cache(self.name, filename, revision=self.commit), str):
            return True
        try:
            self._metadata(filename)
        except HTTPError as error:
            return http_status(error) != 404 and self.get(filename) is not None  # a download retries, or explains
        return True

    def require(self, filename: str) -> Path:
        """As `get`, but a missing file is an error."""
        if (path := self.get(filename)) is None:
            raise self.missing(filename)
        return path

    def missing(self, what: str) -> FileNotFoundError:
        """The error for a file that should be there."""
        if not self.folder and self.offline:
            return FileNotFoundError(f"{what} of {self} is not in the cache, and {self.offline}.")
        return FileNotFoundError(f"{self} has no {what}. Check the name, or download or copy the checkpoint again.")

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """The object in a JSON file, or None if the checkpoint has no such file."""
        if (path := self.get(filename)) is None:
            return None
        content, base = read_json(path), "base_model_name_or_path"
        if self.base_model is not None and filename == "adapter_config.json":
            content |= {base: self.base_model, "revision": None}
        elif self.folder and filename == "adapter_config.json" and isinstance(content.get(base), str) and content[base]:
            content[base] = content[base] if content.get("revision") else runs.locate_base(content[base], path.parent)
        if self.format_1 and filename in ("tokenizer_config.json", "special_tokens_map.json"):
            content |= {"eos_token": token} if (token := self.format_1.settings["eos_token"]) else {}
        return content

    def filenames(self) -> list[str]:
        """The names of the files, as far as they can be listed. This serves error messages, never loading."""
        if self.folder:
            return sorted(path.name for path in self.folder.iterdir())
        if self.offline:
            return []
        try:
            return hub.list_repo_files(self.name, revision=self.commit or self.revision, token=self.token)
        except (OSError, HTTPError):
            return []

    @cached_property
    def offline(self) -> str | None:
        """Why the Hub is out of reach, if it is. `hf_hub_download` would retry each optional file for a long time."""
        try:
            if self._metadata("config.json").commit_hash is None:
                return f"what answers at {constants.ENDPOINT} is not the Hub. Check the network and HF_ENDPOINT"
        except errors.OfflineModeIsEnabled:
            return "HF_HUB_OFFLINE is set. Unset it to download the files"
        except HTTPError as error:
            if (status := http_status(error)) is None:
                return f"the Hub cannot be reached ({error}). Check the network, or give a local folder"
            if (status == 429 or status >= 500) and self._is_cached():
                return f"the Hub answers with status {status}. Try again later, or give a local folder"
        return None

    def _inherited_file(self, checkpoint: Format1, filename: str) -> Path | None:
        """A file that a checkpoint of format 1 lacks: the export's, or that of the model that the run started with."""
        if checkpoint.export:
            return Source(checkpoint.export, follow_run=False).get(filename)
        if filename not in TEMPLATE_FILES or (template := checkpoint.template()) is None:
            return None if (checkpoint.folder / "tokenizer_config.json").exists() else self._initial_model.get(filename)
        if isinstance(template, Path):
            return template if filename == template_role(template) else None
        model = Source(template, token=self.token)
        return model.get(filename) or (model.get("tokenizer_config.json") if filename.endswith(".json") else None)

    @cached_property
    def _initial_model(self) -> "Source":
        assert self.format_1 is not None
        if self.format_1.start is None:
            raise self.format_1.needs_its_data("its tokenizer")
        try:
            initial = Source(*self.format_1.start, self.token, follow_run=False)
            if self.format_1.base and not initial.get("config.json") and not initial.get("tokenizer_config.json"):
                initial = Source(*self.format_1.base, self.token, follow_run=False)  # an adapter without a tokenizer
        except OSError as error:
            raise type(error)(
                f"{self} takes its tokenizer from the model that {runs.STATE_FILE} names, which fails: {error} "
                f"Correct the name there, or save the tokenizer into {self}."
            ) from error
        return initial

    def _metadata(self, filename: str) -> hub.HfFileMetadata:
        url = hub.hf_hub_url(self.name, filename, revision=self.commit or self.revision)
        return hub.get_hf_file_metadata(url, token=self.token, timeout=constants.HF_HUB_ETAG_TIMEOUT)

    def _download(self, filename: str) -> Path | None:
        revision = self.commit or self.revision
        try:
            path = hub.hf_hub_download(
                self.name, filename, revision=revision, token=self.token, local_files_only=bool(self.offline)
            )
        except errors.RemoteEntryNotFoundError as error:
            self.commit = self.commit or error.response.headers.get("x-repo-commit")
            return None
        except (errors.LocalEntryNotFoundError, HTTPError) as error:
            if self.offline and self._is_cached():
                return None  # the cache does not always record which optional files a repository lacks
            cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
            if type(cause) is errors.HfHubHTTPError and cause.response.status_code == 404:
                return None  # a proxy's plain 404, without the Hub's error code
            raise self._explain(cause, filename) from error
        except (OSError, RuntimeError) as error:  # the second is how a Xet transfer fails
            raise OSError(
                f"Could not download {filename} of {self} ({error}). Check the network, and that "
                f"{constants.HF_HUB_CACHE} is writable and has room; HF_HOME moves it."
            ) from error
        self.commit = Path(path).parents[filename.count("/")].name  # snapshots/<commit>/<filename>
        return Path(path)

    def _is_cached(self) -> bool:
        names = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")
        found = (hub.try_to_load_from_cache(self.name, name, revision=self.revision) for name in names)
        return any(isinstance(path, str) for path in found)

    def _explain(self, cause: BaseException, filename: str) -> OSError:
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        if self.offline:
            return ConnectionError(f"{self} is neither a folder nor in the cache, and {self.offline}.")
        if isinstance(cause, errors.GatedRepoError):
            return PermissionError(f"{self} is gated. Ask for access at https://huggingface.co/{self}, then {log_in}.")
        if isinstance(cause, errors.RevisionNotFoundError):
            return FileNotFoundError(f"{self} has no revision {self.revision!r}. Give a branch, a tag or a commit.")
        if isinstance(cause, errors.RepositoryNotFoundError):
            return FileNotFoundError(
                f"{self} is neither a folder nor a repository on the Hub. Check the spelling; if private, {log_in}."
            )
        if http_status(cause) in (401, 403):
            return PermissionError(f"The Hub refused access to {self}. Check the spelling, and {log_in}.")
        reason = str(cause).strip().partition("\n")[0]
        return ConnectionError(
            f"Could not download {filename} of {self} ({reason}). Try again, or give a local folder."
        )


def http_status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _is_repo_id(name: str) -> bool:
    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True
