"""Losses that never build the whole logits."""
