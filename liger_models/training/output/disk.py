"""Whether the disk holds all that a run will write."""

import shutil
import tempfile
from pathlib import Path

from liger_models.loading import from_config
from liger_models.training import schedule
from liger_models.training.loop import Trainer
from liger_models.training.output import checkpoint, directory, export


def require_room(trainer: Trainer, run: Path | None, start: Path | None) -> None:
    """Raises, with the figures, unless the most that the run keeps at one time fits in `run`."""
    job, model = trainer.job, trainer.model
    with tempfile.TemporaryDirectory() as temporary:
        job.processor.save_pretrained(temporary)
        tokenizer = _size_on_disk(Path(temporary))
    replaced = directory.replaced(run, start, trainer.step) if run else []
    existing = len(set(checkpoint.checkpoints(run).values()) - set(replaced)) if run else 0
    exported = checkpoint.export_bytes(model) + tokenizer
    each = exported if job.settings.save_only_model else checkpoint.size_in_bytes(trainer.optimizer, model) + tokenizer
    count = _new_checkpoints(trainer, existing)
    parts = {f"{count:,} checkpoint{'s' * (count > 1)} of {_show(each)}": count * each} if count else {}
    if count and job.settings.save_total_limit and job.settings.push_to_hub and job.settings.hub_strategy != "end":
        parts[f"an upload of {_show(each)}"] = each  # which holds on to the files of a pruned checkpoint
    parts[f"the export of {_show(exported)}"] = exported
    whole = checkpoint.export_bytes(from_config(job.config, dtype=job.settings.dtype, device="meta")) + tokenizer
    whole += sum(tensor.nbytes for tensor in model.carried.values())
    if export.merges_adapter(job, model, run if directory.continues(run, start) else None):
        parts[f"the merged model of {_show(whole)}"] = whole
    for role in trainer.frozen_weights.to_copy(run):
        name, size = ("base", whole) if role == "base" else ("reference", exported)
        parts[f"a copy of the {name} of {_show(size)}"] = size

    place = (run or Path(directory.RUNS_FOLDER)).absolute()
    free = shutil.disk_usage(next(path for path in (place, *place.parents) if path.exists())).free
    free, needed = free + sum(map(_size_on_disk, replaced)), sum(parts.values())
    if needed <= free:
        return
    room = (free - needed + count * each) // each  # for this many checkpoints
    limit = room + existing - 1
    fewer = ""
    if room >= 1 and limit >= 1 + trainer.saves_best:
        fewer = f", or keep fewer checkpoints with --save-total-limit {limit}"
    elif room >= 0:
        fewer = ", or save no checkpoints with --save-strategy no"
        fewer += " and without --load-best-model-at-end" * job.settings.load_best_model_at_end
    raise OSError(
        f"The run needs {_show(needed)} in {place}, for {' and '.join(parts)}, but the disk has {_show(free)} free. "
        f"Make room, or choose an --output-dir on another disk{fewer}."
    )


def _new_checkpoints(trainer: Trainer, existing: int) -> int:
    """The most that there will be beside the `existing` ones. An old one goes only after the next is whole."""
    step, total, count = trainer.step, trainer.job.total_steps, 0
    if step >= total:
        return 0
    every = schedule.count_steps(trainer.save_steps, total) if trainer.save_steps else total
    if trainer.save_steps or trainer.saves_best:
        count = 1 + (total - 1) // every - step // every
    if trainer.saves_best and (between := schedule.count_steps(trainer.eval_steps, total)) % every:
        count += between < total
    if limit := trainer.settings.save_total_limit:
        count = min(count, max(max(limit, 1 + trainer.saves_best + len(trainer.best.earlier)) + 1 - existing, 1))
    return count


def _size_on_disk(path: Path) -> int:
    return sum(file.lstat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _show(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
