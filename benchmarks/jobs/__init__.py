"""Whole fine-tuning jobs, each started as its users start it and timed from outside its process."""
