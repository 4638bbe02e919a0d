"""What `--task` selects: each task's flags, data and objective. See docs/post-training.md."""
