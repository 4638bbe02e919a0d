"""Pinned host memory, which cannot be swapped out: how much a run may take, and taking it."""

import os
import re
from pathlib import Path

import torch
from torch import Tensor

ROOT = Path("/")


def host_bytes() -> int:
    """This process's part of a third of the memory that its job may have, or of half of what is available now."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 16 * 2**30
    shares = [limit // 3 for limit in (total, *_cgroup_limits())]
    shares += [int(kib) * 1024 // 2 for kib in re.findall(r"MemAvailable: +(\d+)", _read(ROOT / "proc/meminfo"))]
    return min(shares) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _cgroup_limits() -> list[int]:
    """A container's limit is at the root. Slurm and systemd set theirs on a group above this process's."""
    groups = map(Path, re.findall(r"^\d+:(?:memory)?:/(.*)", _read(ROOT / "proc/self/cgroup"), re.MULTILINE))
    folders, mount = {folder for group in groups for folder in (group, *group.parents)}, ROOT / "sys/fs/cgroup"
    files = [mount / folder / "memory.max" for folder in folders]
    files += [mount / "memory" / folder / "memory.limit_in_bytes" for folder in folders]  # cgroup v1
    return [int(text) for text in map(_read, files) if text.isdigit()]


def _read(path: Path) -> str:
    return path.read_text().strip() if os.access(path, os.R_OK) else ""


def pinned(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
    """None if the driver refuses. Under WSL it allows far less than the host has."""
    try:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    except RuntimeError:
        return None
