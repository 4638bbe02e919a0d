"""Trains a small model of a family from scratch (--model gemma3), or fine-tunes or post-trains a checkpoint."""

from liger_models.training import Settings
from liger_models.training import train as run

__all__ = ["Settings", "run"]
