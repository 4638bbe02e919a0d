"""Post-training losses. Each is written once, over per-token log-probs; `linear` adds the output projection."""
