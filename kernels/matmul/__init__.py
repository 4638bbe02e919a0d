"""Projections in bf16, FP8 and four bits, with LoRA."""
