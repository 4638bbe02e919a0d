"""What a run writes: its directory, checkpoints, metrics and export."""
