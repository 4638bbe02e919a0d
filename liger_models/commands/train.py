"""Trains a small model of a family from scratch (--model gemma3), or fine-tunes a checkpoint on your data."""

from liger_models.training import Settings
from liger_models.training import train as run

__all__ = ["Settings", "run"]
