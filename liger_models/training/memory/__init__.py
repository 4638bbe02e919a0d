"""Fitting a step into memory: the plan, its prediction, and what carries it out. See docs/memory.md."""
