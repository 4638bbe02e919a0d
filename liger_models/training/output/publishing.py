"""--push-to-hub: which of a run's files go to the Hub, and when. Only --hub-private-repo false makes any public."""

import json
import shutil
import sys
import tempfile
import threading
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from liger_models.saving import pushing
from liger_models.saving.card import CARD_FILE, model_card
from liger_models.training.job import Job
from liger_models.training.output import checkpoint, guards
from liger_models.training.parallel import Ranks
from liger_models.weights import adapters, runs
from liger_models.weights.texts import read_json

LAST_CHECKPOINT = "last-checkpoint"  # as transformers names it
_NOT_THE_MODEL = (runs.EXPORT_FILE, runs.PLOT_FILE, runs.HALF_APPLIED_FOLDER)
_MAY_NAME_A_FOLDER = {adapters.CONFIG_FILE: "base_model_name_or_path", "config.json": "_name_or_path"}
_WAYS_OUT = "Choose another --hub-model-id, or add --no-push-to-hub."


class Publisher:
    """Making one creates the repository, checks that it may be written, and says so. A dry run only says so.

    Every rank calls the methods, and rank 0 uploads. Without --push-to-hub they do nothing.
    """

    def __init__(self, job: Job, output_dir: Path | None, ranks: Ranks) -> None:
        settings = self.settings = job.settings
        self.ranks, self.total = ranks, job.total_steps
        self.upload: threading.Thread | None = None
        if not settings.push_to_hub:
            return
        if not (name := settings.hub_model_id or (output_dir and output_dir.resolve().name)):
            raise ValueError("--push-to-hub needs a repository's name: add --hub-model-id, or an --output-dir.")
        validate_repo_id(name)
        self.repo_id, self.branch, self.private = name, settings.hub_revision, settings.hub_private_repo is not False
        self.api = HfApi(token=settings.hub_token and settings.hub_token.strip())
        self.with_checkpoints = settings.hub_strategy in ("checkpoint", "all_checkpoints")
        has_weights = False
        if not settings.dry_run:
            self.repo_id, has_weights = ranks.on_first(self._check_access)
        ranks.say(self._announcement(has_weights))

    def saved(self, folder: Path, step: int) -> None:
        """Starts to upload a new checkpoint's model while training goes on. The last step's is left to `finish`."""
        if self.settings.push_to_hub and self.settings.hub_strategy != "end" and step < self.total:
            self.ranks.on_first(lambda: self._start_upload(folder, step))

    def finish(self, run: Path) -> None:
        """Uploads the export. It may outlast a collective's time limit, so the ranks have left their groups."""
        if not self.settings.push_to_hub or self.ranks.rank > 0:
            return
        self.ranks.say(f"Pushing to {self.repo_id}.")
        if self.upload:
            self.upload.join()
        try:
            url = self._push(self._stage(run, run, runs.latest_checkpoint(run)), "End of training")
        except (OSError, ValueError) as error:
            branch = f", revision={self.branch!r}" * bool(self.branch)
            call = f"from_hub({str(run.absolute())!r}).push_to_hub({self.repo_id!r}, private={self.private}{branch})"
            advice = f"The run is complete, in {run}. To push it later, in Python:\n  liger_models.{call}"
            raise ConnectionError(f"{error} {advice}") from error
        self.ranks.say(f"Pushed {url}")

    def _open(self) -> tuple[str, list[str]]:
        """The repository's full id, and its files. It may have been made public since the last call."""
        advice = "Only --hub-private-repo false lets a run publish its model."
        repo_id, present = pushing.open_repository(self.api, self.repo_id, self.private, self.branch, advice)
        if self.settings.lora:
            pushing.require_no_whole_model(repo_id, present)
        return repo_id, present

    def _check_access(self) -> tuple[str, bool]:
        try:
            with pushing.explained(self.repo_id):
                repo_id, present = self._open()
                pushing.require_write_access(self.api, repo_id, self.branch)
        except (OSError, ValueError) as error:
            kind = ValueError if isinstance(error, ValueError) else OSError
            raise kind(f"--push-to-hub: {error} {_WAYS_OUT}") from error
        return repo_id, any(name.endswith(".safetensors") for name in present)

    def _announcement(self, has_weights: bool) -> str:
        settings = self.settings
        what = "adapter" if settings.lora else "model"
        where = f"the private repository {self.repo_id}" if self.private else f"{self.repo_id}, which may be PUBLIC"
        where += f" (branch {self.branch})" * bool(self.branch)
        when = "at the end" if settings.hub_strategy == "end" else "at each save and at the end"
        text = f"The {what} {'would' if settings.dry_run else 'will'} be pushed to {where}, {when}."
        if settings.lora and Path(settings.base_model or settings.model).expanduser().exists():
            text += " It will not name a base that is a local folder, so load it with --base-model."
        text += " It replaces the weights that are there." * has_weights
        return text + " Checkpoints go too, with the run's state, settings and local paths." * self.with_checkpoints

    def _start_upload(self, folder: Path, step: int) -> None:
        if self.upload and self.upload.is_alive():
            if not (self.settings.hub_always_push or self.with_checkpoints):
                return  # a later save replaces this one anyway
            self.upload.join()

        def warn(error: Exception) -> None:
            print(f"warning: step {step} was not pushed. {error} The run goes on.", file=sys.stderr)

        def upload(staging: Path) -> None:
            try:
                self._push(staging, f"Training in progress, step {step}")
            except Exception as error:
                warn(error)

        try:
            staging = self._stage(folder.parent, folder, folder)
        except (OSError, ValueError) as error:
            warn(error)
            return
        self.upload = threading.Thread(target=upload, args=[staging], daemon=True)  # an interrupt does not wait for it
        self.upload.start()

    def _stage(self, run: Path, model: Path, saved: Path | None) -> Path:
        """Lays the repository's files out as hard links, which outlast the pruning of their checkpoint."""
        for abandoned in run.glob(f"upload-*{checkpoint.PARTIAL}"):
            shutil.rmtree(abandoned, ignore_errors=True)
        staging = Path(tempfile.mkdtemp(checkpoint.PARTIAL, "upload-", run))
        for path in model.iterdir():
            if _is_model_file(path.name) and (path.name != runs.MERGED_FOLDER or self.settings.merge_lora):
                checkpoint.link(path, staging / path.name)
        for name, key in _MAY_NAME_A_FOLDER.items():
            for path in list(staging.rglob(name)):
                _drop_local_path(path, key)
        (staging / CARD_FILE).write_text(model_card(model, self.repo_id), encoding="utf-8")
        if saved and self.with_checkpoints:
            name = LAST_CHECKPOINT if self.settings.hub_strategy == "checkpoint" else saved.name
            checkpoint.link(saved, staging / name)
        return staging

    def _push(self, staging: Path, message: str) -> str:
        """One commit, which also deletes what is left of an earlier model. A README that is there already stays."""
        try:
            with pushing.explained(self.repo_id):
                _, present = self._open()
                staged = {path.name for path in staging.iterdir()}
                stale = [name for name in present if (top := name.partition("/")[0]) in staged or _is_model_file(top)]
                kept = [CARD_FILE] * (CARD_FILE in present)
                changes = pushing.changes(staging, [name for name in stale if name not in kept], kept)
                commit = self.api.create_commit(self.repo_id, changes, revision=self.branch, commit_message=message)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return commit.commit_url


def _is_model_file(name: str) -> bool:
    return bool(guards.EXPORT.fullmatch(name)) and name not in _NOT_THE_MODEL


def _drop_local_path(path: Path, key: str) -> None:
    values = read_json(path)
    if Path(values.get(key) or "").is_absolute():
        path.unlink()  # it is a link to the run's own file
        path.write_text(json.dumps(values | {key: None}, indent=2))
