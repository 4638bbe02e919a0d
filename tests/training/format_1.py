"""Rewrites a run's folder in checkpoint format 1: the trained tensors beside AdamW's state, and no model files."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from liger_models.training.output import checkpoint
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source

NEWER = "chat_template_kwargs max_tokens_per_micro_batch train_special_tokens ignore_data_skip metric_for_best_model"
NEWER += " greater_is_better load_best_model_at_end early_stopping_patience"


def as_format_1(folder, ranks=1, **changes):
    """`changes` replace keys of each trainer_state.json."""
    run = Path(folder)
    (run / "settings.json").write_text(json.dumps(_older(json.loads((run / "settings.json").read_text()), folder)))
    for name in "export.json", "adapter_base.json":
        (run / name).unlink(missing_ok=True)
    for path in checkpoint.checkpoints(run).values():
        state, tensors = checkpoint.read_state(path), _tensors(path)
        shutil.rmtree(path)
        path.mkdir()
        files = [_write_rank(path, tensors, rank, ranks) for rank in range(ranks)]
        for record in state["frozen_weights"].values():
            record["fingerprint"] = record["fingerprint"][:16]
        del state["folder"], state["paths"], state["best"]
        state |= {"format_version": 1, "settings": _older(state["settings"], folder)}
        state |= {"files": {file.name: file.stat().st_size for file in files}} | changes
        (path / checkpoint.STATE_FILE).write_text(json.dumps(state))


def _older(settings, folder):
    return {name: value for name, value in settings.items() if name not in NEWER.split()} | {"output_dir": str(folder)}


def _tensors(path):
    tensors = {key: value for file in path.glob("optimizer/*.safetensors") for key, value in load_file(file).items()}
    if (path / "config.json").exists():
        for name, stored in Checkpoint(Source(path)).tensors.items():
            if (moment := tensors.get(f"exp_avg.{name}")) is not None:
                dtype = getattr(torch, checkpoint.read_state(path)["settings"]["dtype"])
                tensors[f"weight.{name}"] = stored.read(moment.device, dtype)
    return tensors


def _write_rank(path, tensors, rank, ranks):
    """Rows are split as FSDP2 splits them, which may leave the last ranks none."""
    rows, offsets = {}, {}
    for key, tensor in tensors.items():
        count = -(-len(tensor) // ranks)
        start = min(rank * count, len(tensor))
        rows[key] = tensor[start : start + count].clone()
        offsets[key] = {"saved_offsets": [start] + [0] * (tensor.ndim - 1)}
    file = path / f"shard-{rank + 1:05d}-model-00001-of-00001.safetensors"
    save_file(rows, file, {"DCP_SHARDING_INFO": json.dumps(offsets), "DCP_VERSION": "1.0", "format": "pt"})
    return file
