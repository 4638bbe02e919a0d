"""Where a run's metrics go: the terminal, metrics.jsonl, TensorBoard, W&B and a picture."""

import importlib
import importlib.util
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from liger_models.training.output.metrics import as_jsonl, read_metrics
from liger_models.training.settings import TrainSettings
from liger_models.weights import runs
from liger_models.weights.texts import read_json, write_texts

_SHOWN = {
    "loss": "loss {:.4f}",
    "mean_token_accuracy": "accuracy {:.1%}",
    "rewards/margins": "margin {:.4f}",
    "rewards/accuracies": "accuracy {:.1%}",
    "margin": "margin {:.4f}",
    "accuracy": "accuracy {:.1%}",
    "reward": "reward {:.4f}",
    "completions/mean_length": "length {:.1f}",
    "kl": "kl {:.4f}",
    "learning_rate": "lr {:.1e}",
    "grad_norm": "grad norm {:.2f}",
    "tokens_per_second": "{:,.0f} tokens/s",
}


def require_trackers(settings: TrainSettings) -> None:
    """Fails before any weights load, not after. A dry run reports to none."""
    for name in () if settings.dry_run else set(settings.report_to) - {"none"}:
        try:
            importlib.import_module(name)
        except ImportError:
            raise ImportError(f'--report-to {name} needs it installed: pip install ".[{name}]".') from None


def wandb_run_of(start: Path | None) -> str | None:
    """The id of the W&B run that goes on from the checkpoint `start`.

    W&B ignores steps that it has had, so a run that goes back to an earlier checkpoint gets a new one.
    """
    is_latest = start and runs.latest_checkpoint(start.parent) in (start, None)
    return read_json(start / runs.STATE_FILE).get("wandb_id") if start and is_latest else None


def _start_wandb(run: Path, settings: TrainSettings, run_id: str | None) -> Any:
    import wandb

    if settings.hub_token:  # W&B records the command line
        sys.argv[:] = [word.replace(settings.hub_token, "...") for word in sys.argv]
    return wandb.init(
        name=settings.run_name or run.name,
        project=settings.wandb_project,
        entity=settings.wandb_entity,
        group=settings.wandb_run_group,
        dir=str(run),
        config=settings.to_dict(),
        **{"id": run_id, "resume": "allow", "allow_val_change": True} if run_id else {},
    )


class Reporter:
    """The record of a run that goes from `step` to `total`. A terminal also gets a bar below the lines.

    Only rank 0's is `active`; the others write nothing. A file or a tracker that fails draws a warning.
    """

    def __init__(
        self, run: Path, settings: TrainSettings, step: int, total: int, *, active: bool, wandb_id: str | None = None
    ) -> None:
        self.run, self.total, self.active, self.wandb_id = run, total, active, wandb_id
        self.lines = read_metrics(run) if active else []
        self.failed: set[str] = set()
        self.board: Any = None
        self.wandb: Any = None
        if active and "tensorboard" in settings.report_to:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(run / runs.TENSORBOARD_FOLDER), purge_step=step + 1)
        if active and "wandb" in settings.report_to:
            self.wandb = _start_wandb(run, settings, wandb_id)
            self.wandb_id = getattr(self.wandb, "id", None)
        quiet = None if active else True  # None: unless it is a terminal
        self.bar = tqdm(initial=step, total=total, unit="step", leave=False, disable=quiet, file=sys.stdout)
        self._restart_clock()

    def _restart_clock(self) -> None:
        self.since, self.steps, self.tokens = time.perf_counter(), 0, 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps evaluating and saving out of the training speed."""
        start = time.perf_counter()
        yield
        self.since += time.perf_counter() - start

    @contextmanager
    def _optional(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self.failed:
                print(f"warning: could not write to {what} ({error}). The run goes on.", file=sys.stderr)
            self.failed.add(what)

    def advance(self, tokens: int) -> None:
        self.steps, self.tokens = self.steps + 1, self.tokens + tokens
        self.bar.update()

    def say(self, text: str) -> None:
        if self.active:
            self.bar.write(text, file=sys.stdout)
            sys.stdout.flush()

    def log_training(self, step: int, metrics: dict[str, Any]) -> None:
        """Adds the speed since the last call, and the time left at that speed."""
        seconds = time.perf_counter() - self.since
        left = tqdm.format_interval(seconds / self.steps * (self.total - step))
        ending = [gibibytes(metrics["peak_memory"])]
        if step > 1:  # the first step also compiles the kernels
            ending.append(f"{left} left")
        self.log(step, metrics | {"tokens_per_second": self.tokens / seconds}, *ending)
        self._restart_clock()

    def log(self, step: int, metrics: dict[str, Any], *ending: str) -> None:
        if not self.active:
            return
        self.lines.append({"step": step, **metrics})
        with self._optional(path := str(self.run / runs.METRICS_FILE)):
            if path in self.failed:  # lines are missing from the file, and its last may be cut off
                write_texts(self.run, {runs.METRICS_FILE: as_jsonl(self.lines)})
                self.failed.remove(path)
            else:
                with Path(path).open("a") as file:
                    file.write(as_jsonl(self.lines[-1:]))
        with self._optional("TensorBoard"):
            for name, value in metrics.items() if self.board else ():
                self.board.add_scalar(name, value, step)
        if self.wandb:
            with self._optional("W&B"):
                self.wandb.log(metrics, step=step)
        formats = _SHOWN | {f"eval_{name}": f"eval {text}" for name, text in _SHOWN.items()}
        shown = [text.format(metrics[name]) for name, text in formats.items() if name in metrics]
        self.say("  ".join([f"step {step:>{len(str(self.total))}}/{self.total}", *shown, *ending]))

    def close(self) -> None:
        self.bar.close()
        if self.board:
            with self._optional("TensorBoard"):
                self.board.close()
        if self.wandb:
            with self._optional("W&B"):
                self.wandb.finish()

    def plot(self) -> None:
        """Draws the loss curve, where matplotlib is installed."""
        if self.active and importlib.util.find_spec("matplotlib"):
            with self._optional(str(self.run / runs.PLOT_FILE)):
                _plot(self.run, self.lines)


def _plot(run: Path, lines: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    shown = "reward" if any("reward" in line for line in lines) else "loss"  # GRPO's loss says nothing of progress
    for name, label, marker in ((shown, "training", ""), (f"eval_{shown}", "evaluation", "o")):
        if points := [(line["step"], line[name]) for line in lines if name in line]:
            axes.plot(*zip(*points, strict=True), label=label, marker=marker)
            axes.legend()
    axes.set(xlabel="step", ylabel=shown, title=run.name)
    figure.savefig(run / runs.PLOT_FILE)


def peak_memory(device: torch.device) -> int:
    """Bytes: the most that tensors have taken on a GPU, or that the process has on a CPU (0 on Windows)."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device.index)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB"
