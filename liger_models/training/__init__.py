"""The trainer. See docs/fine-tuning.md."""
