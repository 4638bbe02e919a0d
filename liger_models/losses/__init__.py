"""Post-training losses. Each is written once, over per-token log-probs; `linear` puts a head in front of them."""
